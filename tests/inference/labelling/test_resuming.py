"""Unfinished jobs of `label`: what a repeated command reuses, redoes and skips."""

import os
import shutil

import pytest
from PIL import Image
from pycocotools.coco import COCO

from grounding_jax.inference import journal
from tests.conftest import run_cli, run_cli_checked
from tests.inference.labelling.conftest import (
    CLASS_FLAGS,
    IMAGE_NAMES,
    read_yolo_splits,
    run_with_broken_image,
)


@pytest.fixture
def unfinished_job_directory(build_label_command, image_directory, tmp_path, monkeypatch):
    """An image directory that contains the output of a job that failed at its last step."""
    copied_directory = shutil.copytree(image_directory, tmp_path / "photos")
    with monkeypatch.context() as patch:
        patch.setattr(journal.ResumableJob, "remove_journals", lambda _: os.close(-1))
        assert (
            run_cli(
                *build_label_command(
                    "yolo", copied_directory / "out", image_directory=copied_directory
                )
            ).exit_code
            == 1
        )
    (copied_directory / "out/sheet.jpg").unlink()
    return copied_directory


def test_job_with_changed_settings_leaves_no_stale_files(unfinished_job_directory, dga_run):
    output_directory = unfinished_job_directory / "out"
    (unfinished_job_directory / "turned.jpg").unlink()
    swapped_flags = (
        *CLASS_FLAGS[2:],
        *CLASS_FLAGS[:2],
        "--model",
        dga_run,
        "--threshold",
        0,
        "--format",
        "yolo",
    )
    for directory in (
        output_directory,
        fresh_directory := unfinished_job_directory.parent / "fresh",
    ):
        run_with_broken_image("label", unfinished_job_directory, *swapped_flags, "--out", directory)
    actual, expected = (
        {
            path.relative_to(directory): path.read_bytes()
            for path in directory.rglob("[!.]*")
            if path.is_file()
        }
        for directory in (output_directory, fresh_directory)
    )
    assert actual == expected


def test_unfinished_dataset_in_the_image_directory_is_skipped(
    unfinished_job_directory, build_label_command
):
    output_directory = unfinished_job_directory.parent / "next"
    run_with_broken_image(
        *build_label_command("coco", output_directory, image_directory=unfinished_job_directory)
    )
    assert [
        entry["file_name"] for entry in COCO(output_directory / "annotations.json").imgs.values()
    ] == IMAGE_NAMES
    copies_directory = unfinished_job_directory / "out/images"
    assert (
        "contains the input images"
        in run_cli(
            *build_label_command("yolo", copies_directory.parent, image_directory=copies_directory)
        ).error
    )


def test_changing_the_format_reuses_results_and_a_finished_job_is_not_overwritten(
    unfinished_job_directory, build_label_command
):
    command = build_label_command(
        "voc",
        output_directory := unfinished_job_directory / "out",
        image_directory=unfinished_job_directory,
    )
    assert (
        "resumed: 4 " in run_with_broken_image(*command).stderr
        and not (output_directory / "labels").exists()
    )
    assert "already exists" in run_cli(*command).error


def test_image_modified_during_the_job_is_labelled_again(
    build_label_command, image_directory, tmp_path, monkeypatch
):
    copied_directory, process_items = (
        shutil.copytree(image_directory, tmp_path / "photos"),
        journal.ResumableJob.process_items,
    )

    def process_and_replace_image(*arguments):
        failed_count = process_items(*arguments)
        shutil.copy(copied_directory / "turned.jpg", copied_directory / "a.JPG")
        return failed_count

    command = build_label_command("yolo", tmp_path / "out", image_directory=copied_directory)
    with monkeypatch.context() as patch:
        patch.setattr(journal.ResumableJob, "process_items", process_and_replace_image)
        assert "a.JPG changed while the job ran" in run_cli(*command).error
    assert "resumed: 3 " in run_with_broken_image(*command).stderr


def test_job_with_no_readable_image_can_be_rerun_and_a_gif_is_copied_as_jpeg(
    build_label_command, image_file, tmp_path
):
    (source := tmp_path / "photos/a.gif").parent.mkdir()
    source.write_text("<html>")
    _, _, *options = build_label_command("yolo", output_directory := tmp_path / "out")
    assert "no image could be read" in run_cli("label", source.parent, *options).error
    Image.open(image_file).save(source)
    assert "has no val split" in run_cli_checked("label", source.parent, *options).stderr
    assert read_yolo_splits(output_directory) == {"train": {"a"}}
    assert not (output_directory / "errors.jsonl").exists()
    with Image.open(output_directory / "images/train/a.jpg") as copy:
        assert (copy.format, copy.size) == ("JPEG", Image.open(image_file).size)
