"""The images and commands that the tests of `label` share."""

import pytest
import yaml
from PIL import ExifTags, Image

from tests.conftest import read_jsonl, run_cli

IMAGE_NAMES = ["a.JPG", "a.png", "deep/er/é & b.png", "turned.jpg"]

CLASS_FLAGS = "--class", "round thing=a red circle", "--class", "<square>"


def run_with_broken_image(*command):
    """Runs `command`, which must write its dataset and then report broken.jpg as an error."""
    result = run_cli(*command)
    assert "1 image(s) could not be read" in result.error
    return result


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory, shapes):
    root, exif = tmp_path_factory.mktemp("photos"), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    for name, record in zip([*IMAGE_NAMES, ".hidden/c.png"], read_jsonl(shapes), strict=False):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image = Image.open(shapes.parent / record["image"]).resize((200, 120))
        image.save(root / name, **{"exif": exif} if "turned" in name else {})
    (root / "broken.jpg").write_text("<html>")
    (root / "notes.txt").write_text("no photo")
    return root


@pytest.fixture(scope="module")
def build_label_command(image_directory, dga_run):
    def build_command(
        format_name, output_directory, *extra_flags, threshold=0, image_directory=image_directory
    ):
        options = "--model", dga_run, "--threshold", threshold, *extra_flags
        return (
            "label",
            image_directory,
            *CLASS_FLAGS,
            "--format",
            format_name,
            "--out",
            output_directory,
            *options,
        )

    return build_command


def read_yolo_splits(output_directory):
    """Returns each split's image stems, and checks the directory layout that CVAT requires."""
    fields, stems = yaml.safe_load((output_directory / "data.yaml").read_text()), {}
    for split in fields.keys() - {"names"}:  # CVAT treats any other key as a split.
        assert fields[split] == f"images/{split}"
        stems[split] = {path.stem for path in (output_directory / fields[split]).iterdir()}
        assert stems[split] == {
            path.stem for path in (output_directory / "labels" / split).iterdir()
        }
    return stems
