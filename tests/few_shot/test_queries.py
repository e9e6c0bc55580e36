"""How a class name or a counted plural becomes a query, and how names match custom classes."""

import inspect
import json
from pathlib import Path

import pytest

from grounding_jax import Grounder, pipeline
from grounding_jax.api.pipeline import Pipeline
from tests.conftest import read_jsonl, run_cli_checked, run_converter
from tests.few_shot.conftest import make_labelled_image, write_coco_dataset


@pytest.fixture(scope="module")
def scene(base):
    return base.encode(make_labelled_image(100)[0])


def find_boxes(grounder, scene, text=None, **options):
    return [(x.box, x.score) for x in grounder.find(scene, text, threshold=0, **options)]


@pytest.mark.parametrize(
    ("red_name", "blue_name"),
    [("CD4+", "CD4-"), ("C++", "C#"), ("C", "C++"), ("A+", "A-"), ("<5", ">5"), ("1.5", "1/5")],
)
def test_names_that_differ_only_in_symbols_are_distinct(base, scene, red_name, blue_name):
    images, boxes, labels = zip(*map(make_labelled_image, range(4)), strict=True)
    labels = [
        [red_name if x == "red_thing" else blue_name for x in image_labels]
        for image_labels in labels
    ]
    grounder = base.teach(images, boxes, labels)
    predictions = grounder.find(scene)
    for name in (red_name, blue_name):
        expected = {x.box for x in predictions if x.label == name}
        assert len(expected) == 2
        assert {x.box for x in grounder.find(scene, f"all the {name.lower()}")} == expected
        assert {x.box for x in grounder.ground(scene, f"the left {name}.", top_k=2)} == expected
    list_predictions = grounder.find(scene, f"{red_name}, {blue_name}")
    assert {(x.label, x.box) for x in list_predictions} == {(x.label, x.box) for x in predictions}


@pytest.mark.parametrize(
    ("class_name", "query"),
    [
        ("mouse_(computer_equipment)", "computer equipment mouse"),
        ("monitor_(computer_equipment) computer_monitor", "computer monitor"),
        ("pan_(for_cooking)", "cooking pan"),
        ("Bat (Animal)", "animal bat"),
        ("person (with a hat)", "person with a hat"),
        ("diningtable", "dining table"),
        ("aerosol can/spray can", "aerosol can"),
    ],
)
def test_a_class_name_finds_what_its_query_finds(base, scene, class_name, query):
    assert find_boxes(base, scene, classes=[class_name]) == find_boxes(base, scene, query)


def test_every_entry_point_makes_the_same_query(base, scene, dga_run, tmp_path):
    name, query = "mouse_(computer_equipment)", "computer equipment mouse"
    assert find_boxes(base, scene, name) == find_boxes(base, scene, query)
    detect = pipeline(model=dga_run)
    actual, expected = (
        detect(make_labelled_image(100)[0], [x], threshold=0) for x in (name, query)
    )
    assert actual == [detection | {"label": name} for detection in expected]

    export = write_coco_dataset(tmp_path / "export", range(2))
    export.write_text(export.read_text().replace("red_thing", name))
    assert run_converter("coco", "--source", export, "--out", tmp_path / "out.jsonl").exit_code == 0
    assert query in [x["text"] for x in read_jsonl(tmp_path / "out.jsonl")[0]["sentences"]]
    run_cli_checked("teach", export, "--model", dga_run, "--out", tmp_path / "model")
    classes = json.loads((tmp_path / "model/classes/classes.json").read_text())["classes"]
    assert (classes[1]["name"], classes[1]["phrase"]) == (name, query)


@pytest.mark.parametrize(
    ("counted_text", "plural"),
    [
        ("three stools", "stools"),
        ("12 stools", "stools"),
        ("all twenty-four red cups", "red cups"),
        ("The two men on the left", "men on the left"),
        ("both sheep", "sheep"),
        ("a couple of people", "people"),
        ("two or three of the boxes", "boxes"),
        ("half a dozen eggs", "eggs"),
    ],
)
def test_a_count_before_a_plural_is_ignored(base, scene, counted_text, plural):
    expected = find_boxes(base, scene, plural)
    assert find_boxes(base, scene, counted_text) == expected
    assert find_boxes(base, scene, classes=[counted_text]) == expected
    assert {x.label for x in base.find(scene, counted_text, threshold=0)} == {counted_text}


@pytest.mark.parametrize(
    ("text", "without_number"),
    [("7 up can", "up can"), ("2 liter bottles", "liter bottles"), ("one of the cups", "cups")],
)
def test_a_number_that_is_not_a_count_is_kept(base, scene, text, without_number):
    assert find_boxes(base, scene, text) != find_boxes(base, scene, without_number)


def test_a_count_before_a_custom_class_is_ignored(taught, scene):
    assert find_boxes(taught, scene, "two red things") == find_boxes(taught, scene, "red_thing")


def test_the_channel_order_is_documented_wherever_an_array_is_taken():
    methods = "encode", "ground", "find", "teach", "explain", "batch", "inputs"
    assert [x for x in methods if "RGB" not in inspect.getdoc(getattr(Grounder, x))] == []
    api_page = (Path(__file__).parents[2] / "docs/api.md").read_text()
    for text in (api_page, Grounder.encode.__doc__, Pipeline.__call__.__doc__):
        assert "cv2.COLOR_BGR2RGB" in text
