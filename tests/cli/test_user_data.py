"""`check` and `predict` on user data: invalid records, coordinate frames and interruptions."""

import gc
import re
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image

from grounding_jax import Scene
from grounding_jax.inference import predict
from tests.conftest import read_jsonl, run_cli, run_cli_checked, run_converter, write_jsonl


def build_record(image_path, *boxes, **fields):
    sentences = [{"text": "a dog", "phrases": [{"span": [0, 5], "boxes": boxes}]}]
    return {"image": str(image_path), "sentences": sentences, **fields}


def test_check_reports_all_problems_in_one_run(image_file, tmp_path):
    (tmp_path / "cut.png").write_bytes(image_file.read_bytes()[:-200])
    lines = [
        build_record(image_file, [10, -2, 80, 60], id=1),
        build_record(image_file, [9, 9, 5, 5], width="wide", height=9),
        build_record(image_file, [0.1, 0.1, 0.5, 0.5], [300, 300, 400, 400]),
        build_record("cut.png", [1, 1, 9, 9]),
        build_record(shutil.copy(image_file, tmp_path / "twin.png"), id=2, split="val"),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", lines)
    path.write_text(path.read_text() + "{oops\n")
    result = run_cli("check", path, "--sheet", tmp_path / "sheet.png")
    issues = [line.removeprefix(f"{path}:") for line in result.stdout.splitlines()[:6]]
    causes = ["width", "xywh", "normalised", "outside", "truncated", "not JSON"]
    assert [(issue[0], cause in issue) for issue, cause in zip(issues, causes, strict=True)] == [
        (line_number, True) for line_number in "223346"
    ]
    summary = " ".join(result.stdout.split())
    for fragment in [
        "wrong fields 2",
        "train 1 1 1",
        "1 boxes overshoot",
        "are in both train and val",
    ]:
        assert fragment in summary
    assert "6 problem" in result.error and Image.open(tmp_path / "sheet.png").width < 500


def test_check_reports_multiple_problems_per_line_and_does_not_overwrite_images(tmp_path):
    Image.new("RGB", (40, 20)).save(wide_image_path := tmp_path / "wide.png")
    lines = [
        build_record("gone.png", [9, 9, 5, 5]),
        build_record(wide_image_path, width=20, height=40),
        build_record(wide_image_path, split="validation"),
    ]
    path = write_jsonl(tmp_path / "a.jsonl", lines)
    for fragment in [
        "xywh",
        "no such image",
        "width and height are swapped",
        "reads only train and val",
    ]:
        assert fragment in run_cli("check", path).stdout
    assert "would overwrite an input" in run_cli("check", path, "--sheet", wide_image_path).error


def test_the_contact_sheet_draws_boxes_in_record_coordinates(tmp_path):
    Image.new("RGB", (50, 50)).save(tmp_path / "black.png")
    line = build_record("black.png", [500, 500, 1000, 1000], width=1000, height=1000)
    run_cli_checked(
        "check", write_jsonl(tmp_path / "a.jsonl", [line]), "--sheet", tmp_path / "sheet.png"
    )
    row_mask = np.asarray(Image.open(tmp_path / "sheet.png"))[26 + 315, 4:424].any(-1)
    assert np.flatnonzero(row_mask)[[0, -1]].tolist() == [210, 419]


@pytest.mark.slow
def test_predicted_boxes_are_scaled_to_the_record_size(dign_run, image_file, tmp_path):
    lines = [build_record(image_file), build_record(image_file, width=512, height=768)]
    run_cli_checked(
        "predict",
        write_jsonl(tmp_path / "a.jsonl", lines),
        "--model",
        dign_run,
        "--out",
        tmp_path / "r",
    )
    image_box, scaled_box = (
        line["sentences"][0]["groundings"][0]["box"] for line in read_jsonl(tmp_path / "r")
    )
    np.testing.assert_allclose(scaled_box, np.multiply(image_box, [2, 3, 2, 3]), atol=0.05)


@pytest.mark.slow
def test_an_interrupted_predict_resumes_and_bounds_scenes_in_memory(
    dign_run, image_file, tmp_path, monkeypatch
):
    lines = [
        build_record("gone.png" if i == 1 else image_file, id=i, width=9 + i, height=99)
        for i in range(20)
    ]
    command = "predict", write_jsonl(tmp_path / "a.jsonl", lines), "--model", dign_run, "--out"
    ground_requests, processed_line_numbers, live_scene_counts = predict._finish_requests, [], []

    def ground_or_interrupt(chunk, *arguments):
        if len(processed_line_numbers) == 8 and len(live_scene_counts) == 2:
            live_scene_counts.append(live_scene_counts[-1])
            raise KeyboardInterrupt
        gc.collect()
        live_scene_counts.append(sum(type(instance) is Scene for instance in gc.get_objects()))
        processed_line_numbers.extend(request.result["id"] + 1 for request in chunk)
        return ground_requests(chunk, *arguments)

    monkeypatch.setattr(predict, "_LINES_PER_CHUNK", 4)
    monkeypatch.setattr("os.cpu_count", lambda: 2)  # Each thread prefetches one image.
    assert "1 line(s) failed" in run_cli(*command, tmp_path / "whole.jsonl").error
    monkeypatch.setattr(predict, "_finish_requests", ground_or_interrupt)
    output_path = tmp_path / "out.jsonl"
    assert run_cli(*command, output_path).exit_code == 130 and not output_path.exists()
    with next(tmp_path.glob(".out.jsonl*")).open("a") as journal:
        journal.write('{"id": 8}')  # Valid JSON, but the trailing newline was not written.
    result = run_cli(*command, output_path)
    assert "resumed: 7 are" in result.stderr and "1 line(s) failed" in result.error
    assert (
        processed_line_numbers == [*range(1, 9), 2, *range(9, 21)]
        and max(live_scene_counts) - min(live_scene_counts) < 8
    )
    # Resuming changes the batch composition, which can change a score's last digits.
    resumed_parts, expected_parts = (
        re.split(r"(\d+\.\d+)", path.read_text())
        for path in (output_path, tmp_path / "whole.jsonl")
    )
    assert resumed_parts[::2] == expected_parts[::2]
    assert [*map(float, resumed_parts[1::2])] == pytest.approx(
        [*map(float, expected_parts[1::2])], rel=1e-4
    )
    assert [path.suffix for path in tmp_path.glob(".*")] == [".manifest"]

    del processed_line_numbers[:], live_scene_counts[:]
    assert run_cli(*command, output_path).exit_code == 130
    assert "resumed" not in run_cli(*command, output_path, "--top-k", 2).stderr


def test_every_command_reports_a_size_swapped_by_exif_orientation(dign_run, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (80, 60)).save(tmp_path / "a.jpg", exif=exif)
    regions = [{"box": [1, 1, 20, 20], "label": "cup"}]
    record = {"image": "a.jpg", "width": 4032, "height": 3024, "regions": regions}
    path = write_jsonl(tmp_path / "a.jsonl", [record | {"sentences": [{"text": "cup"}]}])
    for result in [
        run_cli("predict", path, "--model", dign_run, "--out", tmp_path / "out.jsonl"),
        run_cli("prepare", path, "--config", "dga_labels", "--out", tmp_path / "data"),
        run_cli("check", path),
        run_converter("compose", "--annotations", path, "--out", tmp_path / "more.jsonl"),
    ]:
        assert (
            result.exit_code == 1
            and "a.jsonl:1: width and height are swapped" in result.stdout + result.stderr
        )


def test_a_box_with_only_negative_coordinates_is_reported_as_outside(tmp_path):
    record = {"width": 99, "height": 99, "regions": [{"box": [-90, -80, -10, -5]}], "sentences": []}
    assert "lies outside" in run_cli("check", write_jsonl(tmp_path / "a.jsonl", [record])).stdout
