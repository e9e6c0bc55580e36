import contextlib
import io
import json
import os
from pathlib import Path
from typing import NamedTuple

import filelock
import huggingface_hub.constants
import pytest

# The tests spend their time compiling tiny programs, not running them.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
os.environ.setdefault("GROUNDING_JAX_PRECISION", "float32")  # Or predictions vary by CPU.

from data_prep import cli as convert_cli
from grounding_jax import models
from grounding_jax.cli import main as cli
from grounding_jax.inference import segmentation
from grounding_jax.runtime.compilation import enable_compilation_cache
from tests import tiny

ROOT = Path(__file__).parents[1]

_SLOWEST_MODULES = (
    "faults",
    "devices",
    "models",
    "user_data",
    "pages",
    "exemplar_mode",
    "end_to_end",
    "label",
    "sweep",
)


_SLOW_FIXTURES = {"composed_data", "page"}  # They compile the pretrained `dga`, or start a browser.


def pytest_itemcollected(item):
    if _SLOW_FIXTURES.intersection(item.fixturenames):
        item.add_marker(pytest.mark.slow)


def pytest_collection_modifyitems(items):
    """Moves `_SLOWEST_MODULES` to the front, to balance the load across xdist workers."""
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in _SLOWEST_MODULES)


class CliResult(NamedTuple):
    exit_code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        assert self.exit_code == 0, self.stderr
        return json.loads(self.stdout)

    @property
    def error(self):
        """The single `error:` line of a command that exited with code 1."""
        errors = [line for line in self.stderr.splitlines() if line.startswith("error: ")]
        assert (self.exit_code, len(errors)) == (1, 1), self.stderr
        return errors[0]


def _call_main(main, arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()) as stdout,
        contextlib.redirect_stderr(io.StringIO()) as stderr,
    ):
        exit_code = main([str(argument) for argument in arguments])
    return CliResult(exit_code, stdout.getvalue(), stderr.getvalue())


def run_cli(*arguments):
    return _call_main(cli.main, arguments)


def run_converter(*arguments):
    return _call_main(convert_cli.main, arguments)


def run_cli_checked(*arguments):
    result = run_cli(*arguments)
    assert result.exit_code == 0, result.stderr
    return result


def to_config_flags(*overrides):
    return [f"--config.{name}={value}" for fields in overrides for name, value in fields.items()]


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A temporary directory that all xdist workers of the run share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


def build_once(path, build):
    """Calls `build(path)` once across all workers, under a file lock, and returns `path`."""
    with filelock.FileLock(f"{path}.lock"):
        if not (marker_path := Path(f"{path}.done")).exists():
            build(path)
            marker_path.touch()
    return path


@pytest.fixture(scope="session", autouse=True)
def cache(shared):
    """Enables one compilation cache for all workers and the tests' subprocesses.

    Runs that set GROUNDING_JAX_TEST_CACHE to the same directory share the cache too.
    """
    directory = os.environ.get("GROUNDING_JAX_TEST_CACHE", str(shared / "cache"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GROUNDING_JAX_CACHE", directory)
        enable_compilation_cache()
        yield


@pytest.fixture(autouse=True)
def offline(request, monkeypatch):
    if not request.node.get_closest_marker("real_weights"):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="session")
def encoders(shared):
    return tiny.get_encoder_overrides(build_once(shared / "encoders", tiny.write_encoders))


@pytest.fixture
def segmenter(encoders, monkeypatch):
    monkeypatch.setattr(
        segmentation, "SEGMENTER", encoders["features.detector"].replace("owlvit", "sam")
    )


@pytest.fixture(scope="session")
def shapes(shared):
    """An annotation file of 16 training, 2 validation and 2 test images."""

    def write_annotations(path):
        assert run_converter("shapes", "--out", path, "--count", 20).exit_code == 0

    return build_once(shared / "shapes.jsonl", write_annotations)


@pytest.fixture(scope="session")
def image_file(shapes):
    return shapes.parent / read_jsonl(shapes)[0]["image"]


@pytest.fixture(scope="session")
def labels_data(shared, shapes):
    command = "prepare", shapes, "--config", "dga_labels"
    return build_once(
        shared / "labels",
        lambda output_directory: run_cli_checked(*command, "--out", output_directory),
    )


@pytest.fixture(scope="session")
def detector_data(shared, shapes, encoders):
    command = "prepare", shapes, "--config", "dign", *to_config_flags(encoders)
    return build_once(
        shared / "given",
        lambda output_directory: run_cli_checked(*command, "--out", output_directory),
    )


@pytest.fixture(scope="session")
def dign_run(shared, detector_data, encoders):
    """A training run of the `dign` config at a small width."""
    options = to_config_flags(
        encoders, tiny.get_model_overrides("dign"), {"train.steps": 4, "train.buckets": 1}
    )
    command = "train", "--config", "dign", "--data", detector_data, *options
    return build_once(
        shared / "dign_run",
        lambda output_directory: run_cli_checked(*command, "--workdir", output_directory),
    )


@pytest.fixture(scope="session")
def dga_options(encoders):
    overrides = {
        "train.steps": 2,
        "train.buckets": 1,
        "candidates": "given",
        "features.mirror": True,
    }
    return (
        "--config",
        "dga",
        *to_config_flags(
            encoders,
            tiny.get_reranking_overrides(encoders),
            tiny.get_model_overrides("dga"),
            overrides,
        ),
    )


@pytest.fixture(scope="session")
def composed_data(shared, shapes, dga_options):
    def prepare_data(output_directory):
        annotations_path = shared / "composed.jsonl"
        assert (
            run_converter("compose", "--annotations", shapes, "--out", annotations_path).exit_code
            == 0
        )
        run_cli_checked("prepare", annotations_path, *dga_options, "--out", output_directory)

    return build_once(shared / "composed", prepare_data)


@pytest.fixture(scope="session")
def dga_run(shared, composed_data, dga_options):
    """A training run of the `dga` config at small widths, on composed expressions."""
    command = "train", *dga_options, "--data", composed_data
    return build_once(
        shared / "dga_run",
        lambda output_directory: run_cli_checked(*command, "--workdir", output_directory),
    )


@pytest.fixture(scope="session")
def thorough_dga(shared, dga_run):
    """An export of `dga_run`, biased to run all three steps and reranking for any text."""

    def save_model(output_directory):
        model = models.load(dga_run)
        for layer in (model.reader.need, model.verifier.describes):
            layer.bias[...] += 20
        model.namer.word_roles.bias[...] += 20  # No text is routed as a bare class name.
        model.checker.weigh.kernel[...] += 0.005
        model.save(output_directory)

    return build_once(shared / "thorough_dga", save_model)
