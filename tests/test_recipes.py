"""The recipes: their shell scripts, and their configs on another detector's architecture."""

import os
import subprocess
from pathlib import Path

import pytest
from etils import epath

from data_prep import arguments as converter_arguments
from grounding_jax.cli import arguments
from grounding_jax.config import loading as configs
from grounding_jax.errors import GroundingError
from grounding_jax.models import registry, storage
from recipes import join, translate
from tests import tiny
from tests.conftest import ROOT, run_cli, run_cli_checked, run_converter, to_config_flags

# Each stage's config, and its changes. All but the first start from the stage before.
STAGES = {
    "dga": [
        ("dga:steps", {"features.from_labels": True}),
        ("dga:verifier", {"optimizer.only": "verifier."}),
        ("dga:glance", {"optimizer.only": "glance."}),
        ("dga:checker", {"optimizer.only": "checker."}),
        ("dga:namer", {"optimizer.only": "namer."}),
    ],
    "dign": [
        ("dign:no_presence", {"features.from_labels": True}),
        ("dign", {"optimizer.only": "presence."}),
    ],
}


def run_translate(annotations, fields, run):
    """The translator starts at zero, and the script gives it a direction for each word."""
    overrides = {name: value for group in fields for name, value in group.items()}
    output_directory = run.with_name("translated")
    config = configs.resolve_config(
        "dga:checker", overrides | {"init_from": str(run), "optimizer.only": "checker."}
    )
    translate.export_with_translator(config, [annotations], epath.Path(output_directory))
    assert storage.load_trained_model(output_directory).weights["translator.kernel"].any()
    return output_directory


def run_join(checker, namer):
    parts, output_directory = (
        [storage.load_trained_model(run) for run in (checker, namer)],
        namer.with_name("joined"),
    )
    join.join_models(*parts).export_model(epath.Path(output_directory))
    assert storage.load_trained_model(output_directory).weights.keys() == {
        *parts[0].weights,
        *parts[1].weights,
    }
    parts[1].weights["reader.need.bias"] = parts[1].weights["reader.need.bias"] + 1
    with pytest.raises(GroundingError, match=r"differ in reader\.need\.bias"):
        join.join_models(*parts)
    return output_directory


@pytest.mark.parametrize(("model", "composed"), [("dga", "--count"), ("dign", "--captions")])
@pytest.mark.exhaustive
def test_the_stages_run_with_owlv2(model, composed, shapes, image_file, encoders, tmp_path):
    """First from boxes and labels alone, and then each further head on images."""
    annotations = shapes.with_name(f"recipe_{model}.jsonl")
    assert (
        run_converter(
            "compose", "--annotations", shapes, composed, 4, "--out", annotations
        ).exit_code
        == 0
    )
    detector = {"features.detector": encoders["features.detector"].replace("owlvit", "owlv2")}
    overrides = {"train.steps": 1, "train.buckets": 1, "candidates": "given"}
    overrides["train.validation_loss"] = False  # It would be one more compilation for each stage.
    start = {}
    for stage, (config, changes) in enumerate(STAGES[model]):
        reranking = tiny.get_reranking_overrides(encoders) if config == "dga:checker" else {}
        fields = (
            encoders,
            reranking,
            detector,
            tiny.get_model_overrides(model),
            overrides,
            start,
            changes,
        )
        if config == "dga:checker":
            start = {"init_from": run_translate(annotations, fields[:-2], start["init_from"])}
            fields = *fields[:-2], start, changes
        options, data = ("--config", config, *to_config_flags(*fields)), tmp_path / f"data{stage}"
        run_cli_checked("prepare", annotations, *options, "--out", data)
        run_cli_checked("train", *options, "--data", data, "--workdir", tmp_path / f"run{stage}")
        start = {"init_from": tmp_path / f"run{stage}"}
    last = start["init_from"]
    if model == "dga":
        last = run_join(tmp_path / f"run{stage - 1}", last)
    [grounding] = run_cli("ground", image_file, "a circle", "--model", last, "--json").json
    assert 0 < grounding["score"] < 1


# Replaces each program that a recipe calls. It logs its arguments, fails on an input that no
# earlier command wrote, and creates its output.
FAKE_PROGRAM = r"""#!/usr/bin/env bash
(IFS=$'\t'; echo "${0##*/}${IFS}$*") >>"$COMMAND_LOG"
for argument; do
  path=${argument#*=}
  if [[ $flag != --out && $flag != --workdir ]]; then
    [[ $path != "$OUTPUT_DIRECTORY"/* || -e $path ]] || { echo "missing: $path" >&2; exit 1; }
  elif [[ $path == *.jsonl ]]; then
    mkdir -p "${path%/*}" && printf '{"split":"%s"}\n' train val test >"$path"
  else
    mkdir -p "$path"
  fi
  flag=$argument
done
"""


@pytest.mark.parametrize("name", ["dga", "dga_joint", "dign"])
def test_a_recipe_script_issues_valid_commands_in_dependency_order(name, tmp_path):
    for program in ("grounding-jax", "grounding-jax-convert", "python"):
        (tmp_path / program).write_text(FAKE_PROGRAM)
        (tmp_path / program).chmod(0o755)
    log, output_directory = tmp_path / "commands.tsv", tmp_path / "output"
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "COMMAND_LOG": log,
        "OUTPUT_DIRECTORY": output_directory,
        "FULL_SIZE": "full/train.json",
        "SHARP_PHOTOS": "sharp",
    }
    sources = "refer", "coco", "entities", "flickr"
    subprocess.run(
        [ROOT / f"recipes/{name}.sh", *sources, output_directory], env=environment, check=True
    )
    assert (output_directory / "model").is_dir()
    for program, *words in (line.split("\t") for line in log.read_text().splitlines()):
        if program == "python":
            assert Path(words[0]).is_file()
        elif program == "grounding-jax-convert":
            converter_arguments.build_parser().parse_args(words)
        elif vars(args := arguments.parse_arguments(words)).get("config"):
            registry.resolve_model(configs.resolve_config(args.config, args.overrides).model)
