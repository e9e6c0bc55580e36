"""Config resolution: config files, variants, overrides and validation errors."""

import subprocess
import sys

import pytest

from grounding_jax.cli import arguments
from grounding_jax.config import loading
from grounding_jax.errors import GroundingError
from tests.conftest import ROOT


def test_a_user_config_extends_a_built_in_config(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(
        "from grounding_jax import load_config\n"
        "VARIANTS = {'wide': {'model.width': 1024}}\n"
        "def get_config():\n"
        "    config = load_config('dign_paper:k8')\n"
        "    config.train.steps = 7\n"
        "    return config\n"
    )
    config = loading.resolve_config(f"{path}:wide", {"seed": "3", "inputs.labels": "true"})
    assert (config.model["motifs"], config.model["width"]) == (8, 1024)
    assert (config.train.steps, config.seed, config.inputs.labels) == (7, 3, True)


def test_get_config_may_take_the_variant_and_inherit_base_defaults(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config(seed='0'):\n    return {'seed': int(seed)}\n")
    config = loading.resolve_config(f"{tmp_path}/mine.py:5")
    assert (config.seed, config.parallel) == (5, "jit")


def test_an_exception_in_a_config_file_reports_its_line_number(tmp_path):
    (tmp_path / "mine.py").write_text("def get_config():\n    return 1 / 0\n")
    with pytest.raises(GroundingError, match=r"mine\.py:2: ZeroDivisionError"):
        loading.resolve_config(tmp_path / "mine.py")


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("dign_papr", {}, "did you mean 'dign_paper'"),
        ("dign_paper:k3", {}, "no variant 'k3'"),
        ("dign", {"train.batchsize": 4}, "train: no field 'batchsize'; did you mean 'batch_size'"),
        ("dign", {"train.steps": "many"}, "train.steps: .*integer.*'many'"),
        ("dign", {"seed.x": 1}, "seed has no fields"),
        ("mlp", {"train.weights": "0,0"}, "at least one must be above 0"),
        ("mlp", {"train.weights": "1,-1"}, r"train.weights\[1\]"),
        ("mlp", {"train.profile": "5,2"}, "the first step, and then the last"),
        ("mlp", {"optimizer.rate_multipliers": {"a.b": 1, "a": 2}}, "has fields, such as b"),
        ("dign", {"parallel": "xmap"}, "'jit' or 'pmap'"),
        ("dga_paper", {"inputs.text": "encoder"}, "needs features.text_encoder"),
    ],
)
def test_validation_errors_name_the_field(name, overrides, message):
    with pytest.raises(GroundingError, match=message):
        loading.resolve_config(name, overrides)


def test_command_line_overrides_are_parsed():
    command = "train --config dign --config.seed 2 --data a --config.train.steps=None --workdir b"
    assert arguments.parse_arguments(command.split()).overrides == {
        "seed": "2",
        "train.steps": None,
    }


@pytest.mark.parametrize("program", [["launch.py"], ["-m", "data_prep"]])
def test_help_does_not_import_jax(program):
    command = [sys.executable, "-X", "importtime", *program, "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported_modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert (
        "usage:" in result.stdout
        and "argparse" in imported_modules
        and "jax" not in imported_modules
    )


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("dga", "model.margin"),
        ("dign", "model.heads"),
        ("dga_paper", "model.members"),
        ("mlp", "inputs.classifiers"),
    ],
)
def test_overriding_an_unused_field_is_rejected(name, field):
    with pytest.raises(GroundingError, match=f"{field} has no effect"):
        loading.resolve_config(name, {field: 2})


@pytest.mark.parametrize("name", loading.list_built_in_configs())
def test_each_variant_changes_its_config(name):
    variants = [
        loading.resolve_config(f"{name}:{variant}") for variant in loading.variants_of(name)
    ]
    assert loading.resolve_config(name) not in variants
