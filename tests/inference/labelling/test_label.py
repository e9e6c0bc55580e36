"""The `label` command: COCO, YOLO and VOC output, and round trips."""

import re
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools.coco import COCO

from grounding_jax import Grounder
from grounding_jax.inference.labelling.image_listing import list_image_names
from grounding_jax.io.images import load_image
from grounding_jax.text.spans import is_single_line
from tests.conftest import read_jsonl, run_cli, run_cli_checked, run_converter
from tests.inference.labelling.conftest import IMAGE_NAMES, read_yolo_splits, run_with_broken_image


@pytest.fixture(scope="module")
def datasets(build_label_command, tmp_path_factory):
    root = tmp_path_factory.mktemp("datasets")
    for format_name in ("coco", "yolo", "voc"):
        run_with_broken_image(*build_label_command(format_name, root / format_name))
    return root


def list_coco_objects(coco):
    """Returns, for each image, its objects as (zero-based class id, x1, y1, x2, y2)."""
    annotations_by_image = [coco.imgToAnns[image_id] for image_id in coco.imgs]
    return [
        [
            (
                annotation["category_id"] - 1,
                *annotation["bbox"][:2],
                *np.add(annotation["bbox"][:2], annotation["bbox"][2:]),
            )
            for annotation in annotations
        ]
        for annotations in annotations_by_image
    ]


def assert_same_objects(actual, expected, atol):
    """Asserts that each image of `expected` matches one of `actual`, with objects in any order."""

    def has_same_objects(actual_objects, expected_objects):
        distances = np.abs(np.array(actual_objects)[:, None] - np.array(expected_objects)).max(-1)
        return len(actual_objects) == len(expected_objects) and distances.min(0).max() <= atol

    assert len(actual) == len(expected)
    assert all(
        any(has_same_objects(actual_objects, expected_objects) for actual_objects in actual)
        for expected_objects in expected
    )


def test_coco_output_matches_find_in_exif_oriented_coordinates(datasets, image_directory, dga_run):
    coco = COCO(datasets / "coco/annotations.json")
    assert [(entry["file_name"], entry["width"]) for entry in coco.imgs.values()] == list(
        zip(IMAGE_NAMES, [200, 200, 200, 120], strict=True)
    )
    assert [entry["name"] for entry in coco.cats.values()] == ["round thing", "<square>"]
    classes = {"round thing": "a red circle", "<square>": "<square>"}
    predictions = Grounder(dga_run).find(
        [image_directory / name for name in IMAGE_NAMES], classes=classes, threshold=0
    )
    assert_same_objects(
        list_coco_objects(coco),
        [
            [(list(classes).index(grounding.label), *grounding.box) for grounding in groundings]
            for groundings in predictions
        ],
        0.02,
    )
    assert [entry["image"] for entry in read_jsonl(datasets / "coco/errors.jsonl")] == [
        "broken.jpg"
    ]
    assert {path.name for path in (datasets / "coco").iterdir()} == {
        ".grounding-jax-label-0.manifest",
        "annotations.json",
        "candidates.jsonl",
        "counts.csv",
        "errors.jsonl",
        "images",
        "sheet.jpg",
    }


@pytest.mark.parametrize(
    ("format_name", "source", "atol"),
    [("coco", "annotations.json", 0.02), ("yolo", "", 0.02), ("voc", "Annotations", 1)],
)
def test_converting_the_output_back_preserves_boxes(datasets, tmp_path, format_name, source, atol):
    output_path = tmp_path / "back.jsonl"
    assert (
        run_converter(
            format_name, "--source", datasets / format_name / source, "--out", output_path
        ).exit_code
        == 0
    )
    actual = [
        [(region["label"] == "<square>", *region["box"]) for region in record["regions"]]
        for record in read_jsonl(output_path)
    ]
    assert_same_objects(actual, list_coco_objects(COCO(datasets / "coco/annotations.json")), atol)
    run_cli_checked("check", output_path)


def test_supervision_loads_each_format(datasets):
    loader = pytest.importorskip("supervision").DetectionDataset
    coco, yolo, voc = (str(datasets / format_name) for format_name in ("coco", "yolo", "voc"))
    expected = sorted(map(len, list_coco_objects(COCO(f"{coco}/annotations.json"))))
    splits = [
        loader.from_yolo(f"{yolo}/images/{split}", f"{yolo}/labels/{split}", f"{yolo}/data.yaml")
        for split in ("train", "val")
    ]
    for dataset in [
        loader.from_coco(f"{coco}/images", f"{coco}/annotations.json"),
        loader.merge(splits),
        loader.from_pascal_voc(f"{voc}/JPEGImages", f"{voc}/Annotations"),
    ]:
        assert sorted(map(len, dataset.annotations.values())) == expected


def test_image_without_detections_gets_an_empty_label_file(build_label_command, tmp_path):
    run_with_broken_image(*build_label_command("yolo", tmp_path, threshold=1))
    assert [path.read_text() for path in tmp_path.glob("labels/*/*")] == [""] * 4


def test_threshold_can_be_set_per_class(build_label_command, tmp_path):
    run_with_broken_image(*build_label_command("coco", tmp_path, "--threshold", "round thing=1"))
    assert {
        annotation["category_id"]
        for annotation in COCO(tmp_path / "annotations.json").anns.values()
    } == {2}
    assert (
        "none of the classes"
        in run_cli(*build_label_command("coco", tmp_path / "b", "--threshold", "x=1")).error
    )


def test_yolo_train_and_val_splits_are_disjoint(datasets):
    splits = read_yolo_splits(datasets / "yolo")
    assert len(splits["val"]) == 1 and len(splits["train"] | splits["val"]) == 4
    assert not splits["train"] & splits["val"]


def test_val_split_is_identical_across_formats_and_keeps_duplicates_together(
    build_label_command, image_file, tmp_path
):
    (image_directory := tmp_path / "photos").mkdir()
    for index in range(4):
        image = Image.open(image_file).resize((40 + index, 40))
        image.save(image_directory / f"p{index}_jpg.rf.aaaa.jpg")
        image.rotate(9).save(image_directory / f"p{index}_jpg.rf.bbbb.jpg")
        shutil.copy(
            image_directory / f"p{index}_jpg.rf.aaaa.jpg", image_directory / f"saved {index}.jpg"
        )
    for format_name in ("coco", "yolo", "voc"):
        run_cli_checked(
            *build_label_command(
                format_name, tmp_path / format_name, "--val", 0.5, image_directory=image_directory
            )
        )
    splits = read_yolo_splits(tmp_path / "yolo")
    for split, stems in splits.items():
        assert len(stems) == 6 and len({re.search(r"\d", stem)[0] for stem in stems}) == 2
        assert stems == {*(tmp_path / f"voc/ImageSets/Main/{split}.txt").read_text().splitlines()}
        coco = COCO(tmp_path / f"coco/{split}.json")
        assert stems == {entry["file_name"].removesuffix(".jpg") for entry in coco.imgs.values()}
        assert {entry["image_id"] for entry in coco.anns.values()} == set(coco.imgs)
    assert (
        "--val must be" in run_cli(*build_label_command("yolo", tmp_path / "all", "--val", 1)).error
    )


@pytest.mark.parametrize("format_name", ["coco", "yolo", "voc"])
def test_copied_images_have_exif_orientation_applied(datasets, image_directory, format_name):
    [rotated_copy] = (datasets / format_name).rglob("turned.jpg")
    with Image.open(rotated_copy) as stored:
        assert ExifTags.Base.Orientation not in stored.getexif()
        assert np.abs(np.int16(stored) - load_image(image_directory / "turned.jpg")).mean() < 2
    [unrotated_copy] = (datasets / format_name).rglob("a.JPG")
    assert unrotated_copy.read_bytes() == (image_directory / "a.JPG").read_bytes()


def test_unsupported_files_are_counted_and_animations_are_copied_as_one_frame(
    build_label_command, image_file, tmp_path
):
    (image_directory := tmp_path / "photos").mkdir()
    first, second = Image.open(image_file), Image.open(image_file).rotate(90)
    for name in ("a.gif", "b.tif", "c.webp"):
        first.save(image_directory / name, save_all=True, append_images=[second])
    first.save(image_directory / "a.jpg", "MPO", save_all=True, append_images=[second])
    for name in ("clip.MP4", "clip.mov", "raw.dng"):
        (image_directory / name).touch()
    stderr = run_cli_checked(
        *build_label_command("coco", tmp_path / "out", image_directory=image_directory)
    ).stderr
    assert "skipped 2 videos" in stderr and "skipped 1 images" in stderr
    assert "first frame of 3 animations" in stderr
    names = [entry["file_name"] for entry in COCO(tmp_path / "out/annotations.json").imgs.values()]
    assert names == ["a_2.jpg", "a.jpg", "b.tif", "c.webp"]
    frame_counts = [
        getattr(Image.open(tmp_path / "out/images" / name), "n_frames", 1) for name in names
    ]
    assert frame_counts == [1, 2, 1, 1]  # A camera's JPEG keeps its preview.


def test_masks_are_written_as_rle_and_polygons(build_label_command, tmp_path, segmenter):
    for format_name in ("coco", "yolo"):
        run_with_broken_image(*build_label_command(format_name, tmp_path / format_name, "--masks"))
    coco = COCO(tmp_path / "coco/annotations.json")
    for annotation in coco.anns.values():
        mask, image = coco.annToMask(annotation), coco.imgs[annotation["image_id"]]
        assert mask.shape == (image["height"], image["width"]) and mask.sum() == annotation["area"]
    polygons = COCO(tmp_path / "coco/polygons.json").anns  # Label Studio draws a box and a polygon.
    assert polygons.keys() == coco.anns.keys()
    assert all(
        "bbox" not in annotation and len(annotation["segmentation"]) == 1
        for annotation in polygons.values()
    )
    lines = next(tmp_path.glob("yolo/labels/*/a.txt")).read_text().splitlines()
    assert len(lines) == len(coco.imgToAnns[1]) and all(len(line.split()) > 6 for line in lines)
    assert (
        "--masks needs" in run_cli(*build_label_command("voc", tmp_path / "voc", "--masks")).error
    )


@pytest.mark.exhaustive
def test_training_on_corrected_labels_validates_by_average_precision(
    datasets, image_directory, dga_options, tmp_path
):
    annotations, data = tmp_path / "mine.jsonl", tmp_path / "data"
    source = "--source", datasets / "coco/annotations.json", "--images", image_directory
    assert run_converter("coco", *source, "--val", 0.6, "--out", annotations).exit_code == 0
    options = *dga_options, "--config.train.validation_loss=False", "--config.train.steps=1"
    run_cli_checked("prepare", annotations, *options, "--out", data)
    assert (
        "val ap"
        in run_cli_checked("train", *options, "--data", data, "--workdir", tmp_path / "run").stderr
    )
    evaluate_flags = "--model", tmp_path / "run", "--data", data, "--split", "val"
    report = run_cli(
        "evaluate", *evaluate_flags, "--json", "--report", tmp_path / "page.html"
    ).json["detection"]
    assert report["ap"] == pytest.approx(read_jsonl(tmp_path / "run/metrics.jsonl")[-1]["val/ap"])
    assert report["classes"].keys() <= {"round thing", "<square>"}
    assert 'id="classes"' in (tmp_path / "page.html").read_text()


def test_earlier_dataset_in_the_image_directory_is_skipped(datasets, image_file, tmp_path):
    shutil.copytree(datasets / "yolo", tmp_path / "first")
    shutil.copy(
        image_file, tmp_path / (name := "Screenshot at 9.41\N{NARROW NO-BREAK SPACE}AM.png")
    )
    assert list_image_names(tmp_path, tmp_path / "second") == [name] and is_single_line(name)
