"""No command removes or changes a file that it did not write, regardless of creation time."""

import contextlib
import json
import os
import random
import shutil
import threading

import numpy as np
import pytest

from tests.conftest import run_cli, run_converter, to_config_flags, write_jsonl
from tests.data_prep.test_candidates import make_row
from tests.few_shot.conftest import write_coco_dataset
from tests.text.test_parser import generate_sentences
from tests.training.runs import SMALL_RUN_OVERRIDES

pytestmark = pytest.mark.slow

ROUND_COUNT = 4
COMMON_NAMES = ["notes.txt", "draft.partial", "data.json", "config.json", ".hidden"]
MODEL_NAMES = ["config.json", "inventory.json", "weights.safetensors"]
RUN_NAMES = [
    *("data.json", "config.json", "inventory.json", "metrics.jsonl", "scores-val.json"),
    *("checkpoints/notes.txt", "tensorboard/events.txt"),
]
# The names that each command writes under the test's root directory, and names that resemble them.
COLLIDING_NAMES = {
    "train": [f"out/{name}" for name in RUN_NAMES],
    "sweep": [f"out/base/seed0/{name}" for name in RUN_NAMES],
    "reproduce": [f"out/base/seed0/{name}" for name in RUN_NAMES],
    "prepare": [
        *("out/prepared.json", "out/dataset_info.json", "out/features.json"),
        *("out/grounding-notes.txt", "out/grounding-test.array_record-00000-of-00009"),
        *("out/grounding-train.array_record-00000-of-00001", "out/outlines/val-00000.jsonl"),
    ],
    "label": [
        *("out/annotations.json", "out/train.json", "out/data.yaml", "out/errors.jsonl"),
        *("out/images/0.png", "out/images/mine.jpg", "out/labels/a.txt", "out/Annotations/0.xml"),
        *("out/labels/train/0.txt", "out/sheet.jpg", "out/counts.csv", "out/candidates.jsonl"),
    ],
    "predict": [
        *("out.jsonl", "coco.json", "coco.categories.json"),
        ".out.jsonl.notes_about_this-job.journal",
    ],
    "ground": ["out.png", "out.html"],
    "check": ["out.png"],
    "teach": [f"out/{name}" for name in [*MODEL_NAMES, "classes/classes.json"]],
    "export": [f"out/{name}" for name in MODEL_NAMES],
    "train-parser": ["out/parser.json", "out/weights.safetensors"],
    "shapes": ["out.jsonl", *(f"out_images/0-00000{index}.png" for index in range(4))],
    "bottom_up": ["out.jsonl", "out_features/mine.npy"],
}
SLOW_COMMANDS = {"ground", "reproduce", "teach", "train-parser"}
EXPECTED_TABLE = """
[table]
config = "mlp"
splits = ["val"]
data = "data"
prepare = []
photos = {}
phrases = {}
rows.base.lacks = "a measurement"
"""


def build_commands(name, request, input_directory, root):
    """Returns the arguments of a first run and of its resumption, which may write other content."""
    get_fixture, output_path = request.getfixturevalue, root / "out"
    input_path = input_directory / "input.jsonl"
    match name:
        case "train" | "sweep" | "reproduce":
            (table_path := input_directory / "expected.toml").write_text(EXPECTED_TABLE)
            options = {
                "train": ["--config", "mlp"],
                "sweep": ["--config", "mlp", "--variants", "base", "--seeds", 1],
                "reproduce": ["table", "--expected", table_path, "--seeds", 1],
            }[name]
            options += ["--data", get_fixture("labels_data"), "--workdir", output_path]
            first_command = [
                name,
                *options,
                *to_config_flags(SMALL_RUN_OVERRIDES | {"train.steps": 2}),
            ]
            return first_command, [
                name,
                *options,
                *to_config_flags(SMALL_RUN_OVERRIDES),
            ] if name == "train" else first_command
        case "prepare":
            first_command = [
                name,
                get_fixture("shapes"),
                "--config",
                "dga_labels",
                "--out",
                output_path,
            ]
        case "label":
            (image_directory := input_directory / "images").mkdir(exist_ok=True)
            shutil.copy(get_fixture("image_file"), image_directory / "0.png")
            options = [name, image_directory, "--model", get_fixture("dga_run"), "--class=circle"]
            options += ["--threshold", 0, "--out", output_path, "--format"]
            return [*options, "coco"], [*options, "yolo"]
        case "predict":
            record = {"image": str(get_fixture("image_file")), "sentences": [{"text": "circle"}]}
            options = [name, write_jsonl(input_path, [record]), "--model", get_fixture("dga_run")]
            first_command = [*options, "--out", root / "out.jsonl", "--coco", root / "coco.json"]
        case "ground":
            options = [name, get_fixture("image_file"), "circle", "--model", get_fixture("dga_run")]
            first_command = [*options, "--draw", root / "out.png", "--explain", root / "out.html"]
        case "check":
            first_command = [name, get_fixture("shapes"), "--sheet", root / "out.png"]
        case "teach":
            source = write_coco_dataset(input_directory / "export", range(2))
            first_command = [name, source, "--model", get_fixture("dga_run"), "--out", output_path]
        case "export":
            first_command = [name, "--model", get_fixture("dga_run"), "--out", output_path]
        case "train-parser":
            write_jsonl(input_path, generate_sentences(8))
            first_command = [name, input_path, "--epochs", 1, "--out", output_path]
        case "shapes":
            options = [name, "--out", root / "out.jsonl", "--count"]
            return [*options, 2], [*options, 4]
        case "bottom_up":
            write_jsonl(input_path, [{"id": 1, "width": 400, "height": 200, "sentences": []}])
            source = input_directory / "features.tsv"
            source.write_text(make_row(1, [[0, 0, 9, 9]], np.ones((1, 8), "f4")))
            options = [name, "--source", source, "--annotations", input_path]
            first_command = [*options, "--out", root / "out.jsonl"]
    return first_command, first_command


@contextlib.contextmanager
def interrupt_at_rename(root, rename_index):
    """Raises KeyboardInterrupt at the main thread's rename number `rename_index` under `root`."""
    targets = []

    def wrap_rename(rename):
        def rename_or_interrupt(source, target, **options):
            is_main_thread = threading.current_thread() is threading.main_thread()
            if is_main_thread and str(target).startswith(str(root)):
                targets.append(target)
                if len(targets) == rename_index + 1:
                    raise KeyboardInterrupt
            return rename(source, target, **options)

        return rename_or_interrupt

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, wrap_rename(getattr(os, name)))
        yield


def write_foreign_files(root, names, rng):
    """Creates or edits each of `names`, and returns their contents by path."""
    contents = {}
    for path in (root / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        contents[path] = json.dumps({"step": rng.randrange(9), "loss": rng.random()}) + "\n"
        path.write_text(contents[path])
    return contents


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_COMMANDS))
        for name in COLLIDING_NAMES
    ],
)
def test_foreign_files_are_never_removed_or_changed(name, request, tmp_path):
    run_command = run_converter if name in ("shapes", "bottom_up") else run_cli
    colliding_names = COLLIDING_NAMES[name]
    for seed in range(ROUND_COUNT):
        rng, root = random.Random(f"{name}/{seed}"), tmp_path / f"seed{seed}"
        first_command, second_command = build_commands(name, request, tmp_path, root)
        # Only the first round collides from the start, because a refused run leaves no state.
        names = [*COMMON_NAMES, "out.partial", ".out.backup.partial"]
        if seed == 0:
            names += colliding_names
        expected = write_foreign_files(root, names, rng)

        with interrupt_at_rename(root, rng.randrange(6)):
            result = run_command(*first_command)
        assert result.exit_code in ((1,) if seed == 0 else (0, 130)), result.stderr
        assert {path: path.read_text() for path in expected} == expected

        names = rng.sample(colliding_names, rng.randint(1, min(3, len(colliding_names))))
        expected |= write_foreign_files(root, [*names, "out/draft.partial"], rng)
        result = run_command(*second_command)
        assert result.exit_code == 0 or result.error
        assert {path: path.exists() and path.read_text() for path in expected} == expected
