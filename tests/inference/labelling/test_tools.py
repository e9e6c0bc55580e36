"""Round trips through third-party labelling tools, which `make test-tools` installs."""

import json
import shutil

import numpy as np
import pytest

from grounding_jax.few_shot import labelled_images
from tests.conftest import run_cli_checked

CLASS_NAMES = "round thing", "square"


@pytest.fixture(scope="module")
def datasets(tmp_path_factory, shapes, dga_run):
    pytest.importorskip("datumaro")
    root = tmp_path_factory.mktemp("tools")
    (image_directory := root / "photos").mkdir()
    for path in sorted((shapes.parent / "shapes_images").rglob("*.*"))[:5]:
        shutil.copy(path, image_directory)
    flags = "--model", dga_run, "--threshold", 0, *(f"--class={name}" for name in CLASS_NAMES)
    run_cli_checked("label", image_directory, *flags, "--format", "coco", "--out", root / "coco")
    for format_name in ("yolo", "voc"):
        run_cli_checked(
            "label",
            image_directory,
            "--from",
            root / "coco",
            "--format",
            format_name,
            "--out",
            root / format_name,
        )
    return root


def assert_same_boxes(source, datasets, image_root=None):
    """Asserts that the boxes that `teach` loads from `source` match `label`'s within 1.5 pixels."""
    actual, expected = (
        {
            ground_truth.image.digest: ground_truth
            for ground_truth in labelled_images.load_ground_truth(*paths)
        }
        for paths in [(source, image_root), (datasets / "coco/annotations.json", None)]
    )
    assert actual.keys() == expected.keys() and len(expected) == 5
    for digest, ground_truth in expected.items():
        for name in CLASS_NAMES:
            expected_boxes, actual_boxes = (
                np.sort(x.get_class_boxes(name), 0) for x in (ground_truth, actual[digest])
            )
            np.testing.assert_allclose(
                actual_boxes, expected_boxes, atol=1.5 / min(ground_truth.image.size)
            )
    assert any(ground_truth.labels for ground_truth in expected.values())


@pytest.mark.parametrize("export_format", ["coco_instances", "voc"])
@pytest.mark.parametrize("format_name", ["coco", "voc"])
def test_cvat_round_trip_preserves_boxes(datasets, format_name, export_format, tmp_path):
    import datumaro

    source = datasets / format_name
    if format_name == "coco":  # The directory layout that the manual gives.
        shutil.copytree(source / "images", (source := tmp_path / "zip") / "images/default")
        (source / "annotations").mkdir()
        shutil.copy(
            datasets / "coco/annotations.json", source / "annotations/instances_default.json"
        )
    dataset = datumaro.Dataset.import_from(str(source), format_name)
    assert all(item.media.has_data for item in dataset)
    options = {"label_map": "source"} if export_format == "voc" else {}
    dataset.export(
        str(output_directory := tmp_path / "out"), export_format, save_media=True, **options
    )
    assert_same_boxes(
        output_directory
        if export_format == "voc"
        else next(output_directory.glob("annotations/*.json")),
        datasets,
    )


def test_label_studio_round_trip_preserves_boxes(datasets, tmp_path):
    from label_studio_sdk.converter import Converter
    from label_studio_sdk.converter.imports.coco import convert_coco_to_ls

    source, path = datasets / "coco", tmp_path / "tasks.json"
    image_root_url = "/data/local-files/?d=images"
    convert_coco_to_ls(str(source / "annotations.json"), str(path), image_root_url=image_root_url)
    tasks = json.loads(path.read_text())
    path.write_text(json.dumps([task | {"id": task_id} for task_id, task in enumerate(tasks, 1)]))
    config = (tmp_path / "tasks.label_config.xml").read_text()
    converter = Converter(config, str(tmp_path), download_resources=False)
    converter.convert_to_coco(str(path), str(tmp_path / "out"), is_dir=False)
    assert_same_boxes(tmp_path / "out/result.json", datasets, source / "images")


def test_ultralytics_loads_the_yolo_dataset(datasets, tmp_path, monkeypatch):
    monkeypatch.setenv("YOLO_OFFLINE", "true")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    from ultralytics.data import YOLODataset, utils

    monkeypatch.setattr(utils, "check_font", lambda font: None)  # Avoids a font download.
    source = shutil.copytree(datasets / "yolo", tmp_path / "yolo")
    data = utils.check_det_dataset(str(source / "data.yaml"), autodownload=False)
    assert tuple(data["names"].values()) == CLASS_NAMES
    splits = [YOLODataset(data[split], data=data, augment=False) for split in ("train", "val")]
    box_count = sum(len(image_labels["cls"]) for split in splits for image_labels in split.labels)
    assert box_count == len(
        json.loads((datasets / "coco/annotations.json").read_text())["annotations"]
    )
    assert_same_boxes(source, datasets)  # `source` now also contains Ultralytics' cache files.
