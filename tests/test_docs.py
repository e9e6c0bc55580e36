"""Checks the commands and links in the documentation, and runs the examples."""

import itertools
import json
import re
import runpy
import shlex
import subprocess
import sys

import pytest

from benchmarks import linked, results
from data_prep import arguments as convert_arguments
from grounding_jax import Grounder
from grounding_jax.cli import arguments
from grounding_jax.config import loading as configs
from grounding_jax.models import registry
from tests.conftest import (
    ROOT,
    read_jsonl,
    run_cli,
    run_cli_checked,
    run_converter,
    to_config_flags,
)

PAGES = [ROOT / "CHANGELOG.md", *results.list_pages()]
PROGRAMS = {"grounding-jax": run_cli, "grounding-jax-convert": run_converter}


def iter_commands(page, language_pattern=r"sh.*"):
    """Yields the argv of each call of `PROGRAMS` in `page`, with shell variables expanded."""
    variables = {}
    for block in re.findall(rf"^```{language_pattern}\n((?s:.*?))^```", page.read_text(), re.M):
        for line in block.replace("\\\n", "").splitlines():
            line = re.sub(r"\$(\w+)", lambda name: variables[name[1]], line)
            first_token, *argv = shlex.split(line, comments=True) or [""]
            if "=" in first_token:
                variables.update([first_token.split("=", 1)])
            elif first_token in PROGRAMS:
                yield first_token, *argv


def parametrize_pages(language_pattern):
    pages = [page for page in PAGES if any(iter_commands(page, language_pattern))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@parametrize_pages("sh.*")
def test_documented_commands_have_valid_flags_and_configs(page, checkout):
    for program, *argv in iter_commands(page):
        if program == "grounding-jax-convert":
            convert_arguments.build_parser().parse_args(argv)
        elif vars(args := arguments.parse_arguments(argv)).get("config"):
            variants = (vars(args).get("variants") or "").split(",")
            for config, variant in itertools.product(args.config.split(","), variants):
                name = f"{config}:{variant}".removesuffix(":")
                registry.resolve_model(configs.resolve_config(name, args.overrides).model)


@parametrize_pages("sh offline")
def test_documented_offline_commands_succeed(page, checkout):
    for program, *argv in iter_commands(page, "sh offline"):
        result = PROGRAMS[program](*argv)
        assert result.exit_code == 0, result.stderr


@pytest.mark.slow
def test_make_shapes(checkout):
    make_command = [
        "make",
        "--dry-run",
        "--old-file=x/installed",
        "shapes",
        "VENV=x",
        "PICTURES=10",
    ]
    recipe = subprocess.run(
        make_command, cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    generate_argv, *other_argvs = (
        line.split()[1:] for line in recipe.splitlines() if line.startswith("x/")
    )
    assert run_converter(*generate_argv[2:]).exit_code == 0
    assert "two hops" in [run_cli_checked(*argv[1:]).stdout for argv in other_argvs][-1]


@pytest.mark.parametrize(
    ("variant", "min_accuracy", "max_accuracy"), [("dgn", 0.9, 1), ("mlp", 0, 0.6)]
)
@pytest.mark.slow
def test_dign_learns_the_linked_task_only_with_edges(
    tmp_path, monkeypatch, variant, min_accuracy, max_accuracy
):
    monkeypatch.setattr(linked, "_SCENE_COUNTS", {"train": 150, "val": 30})
    linked.main(path := tmp_path / "linked.jsonl")
    features = {"features.visual": "none", "features.text_encoder": ""}
    inputs = {"inputs.text": "vocabulary", "inputs.labels": True, "inputs.parser": ""}
    overrides = {
        "model.width": 32,
        "model.dropout": 0,
        "train.steps": 400,
        "train.validate_every": 400,
        "train.validation_loss": False,
        "optimizer.learning_rate": 0.01,
    }
    options = "--config", f"dign_small:{variant}", *to_config_flags(features, inputs, overrides)
    run_cli_checked("prepare", path, *options, "--out", tmp_path / "data")
    run_cli_checked("train", *options, "--data", tmp_path / "data", "--workdir", tmp_path / "run")
    assert (
        min_accuracy
        <= read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["val/accuracy"]
        <= max_accuracy
    )


def test_linked_task_is_ambiguous_by_label_and_unique_by_edge(tmp_path):
    linked.main(path := tmp_path / "linked.jsonl")
    run_cli_checked("check", path)
    for record in read_jsonl(path)[:50]:
        labels = [region["label"] for region in record["regions"]]
        for sentence in record["sentences"]:
            mentioned_labels = sentence["text"].split(" by ")
            matching_pairs = [
                pair
                for pair in record["relations"]
                if {labels[i] for i in pair} == set(mentioned_labels)
            ]
            assert [labels.count(label) for label in mentioned_labels] == [2, 2]
            assert matching_pairs == [[phrase["region"] for phrase in sentence["phrases"]]]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings
            ]


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run_script(name, *argv):
        monkeypatch.setattr(sys, "argv", [name, *map(str, argv)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run_script


def test_ask_many_example_prints_a_line_per_query(run_example, dign_run, image_file):
    stdout = run_example("ask_many.py", image_file, "the circle", "a square", "--model", dign_run)
    assert [line.split("  ")[-1] for line in stdout.splitlines()] == ["the circle", "a square"]


def test_own_loop_example_fits_the_target_box(run_example, dga_run, image_file, tmp_path):
    grounder, text = Grounder(dga_run), "my souvenir"
    *_, lowest_ranked = grounder.ground(image_file, text, top_k=3)
    options = "--model", dga_run, "--out", tmp_path / "tuned", "--steps", 150
    run_example("own_loop.py", image_file, text, *lowest_ranked.box, *options)
    [best] = Grounder(tmp_path / "tuned").ground(image_file, text)
    assert best.box == pytest.approx(lowest_ranked.box, abs=2)  # Box voting shifts it slightly.


def test_captions_example_predicts_every_sentence(dign_run, tmp_path):
    output_path = tmp_path / "results.jsonl"
    run_cli_checked(
        "predict", ROOT / "examples/captions.jsonl", "--model", dign_run, "--out", output_path
    )
    assert [len(line["sentences"]) for line in read_jsonl(output_path)] == [2, 2, 2]


def test_convert_csv_example_converts_and_validates_rows(run_example, image_file, tmp_path):
    csv_path, output_path = tmp_path / "boxes.csv", tmp_path / "photos.jsonl"
    rows = ["Image,Split,Text,x1,y1,x2,y2", f'{image_file},val,"big, red",1,2,30,40', ",,,,,,", ""]
    csv_path.write_text("\r\n".join(rows), "utf-8-sig")
    output_path.write_text(run_example("convert_csv.py", csv_path))
    run_cli_checked("check", output_path)
    [record] = read_jsonl(output_path)
    assert record["sentences"][0]["phrases"] == [{"span": [0, 8], "boxes": [[1, 2, 30, 40]]}]

    csv_path.write_text(
        f"My boxes;;\n{rows[0].replace(',', ';')}\n"
        f"{image_file};val;big, red;1,0;2;30;40\nTotal;;;1;2;30;40"
    )
    assert run_example("convert_csv.py", csv_path) == output_path.read_text()
    csv_path.write_text(f"{rows[0]}\n{image_file},val,red,1,2,30\n")
    with pytest.raises(SystemExit, match=r"boxes\.csv:2: y2 is empty"):
        run_example("convert_csv.py", csv_path)


def test_true_boxes_example_writes_coco_annotations(run_example, shapes, image_file, tmp_path):
    categories = [
        {"id": i, "name": name} for i, name in enumerate(["circle", "square", "triangle"], 1)
    ]
    coco = {"images": [{"id": 7, "file_name": image_file.name}], "categories": categories}
    (path := tmp_path / "first.json").write_text(json.dumps(coco))
    annotations = json.loads(run_example("true_boxes.py", shapes, path))["annotations"]
    regions = read_jsonl(shapes)[0]["regions"]
    assert [annotation["bbox"][:2] for annotation in annotations] == [
        region["box"][:2] for region in regions
    ]
    assert categories[annotations[0]["category_id"] - 1]["name"] in regions[0]["label"]
