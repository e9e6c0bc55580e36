"""Tests of error classification and the HTML report of `evaluate --report`."""

import json
import re

import numpy as np
import pytest

from grounding_jax.data.example import Outline
from grounding_jax.evaluation.error_analysis import classify_error
from grounding_jax.evaluation.report import ErrorReport
from grounding_jax.evaluation.scoring import PhraseOutcome
from grounding_jax.features.scene import Phrase
from tests.conftest import read_jsonl, run_cli_checked, run_converter, to_config_flags, write_jsonl

SUMMARY = {"split": "val", "accuracy": 0, "count": 1, "ceiling": 1, "sets": {"threshold": 0.4}}
TWO_BOXES = [[0, 0, 10, 10], [60, 60, 70, 70]]


def make_outcome(
    box, *, reachable=True, region=None, is_correct=False, words="a dog", true=TWO_BOXES[:1]
):
    phrase = Phrase((0, len(words)), true, ["animals"], region)
    outline = Outline(1, (100, 100), region is None, [], [], "moved.jpg")
    return PhraseOutcome(outline, words, phrase, box and np.array(box), 0.5, reachable, is_correct)


def write_report(path, outcomes, prepared_at=0):
    report = ErrorReport()
    for phrase_outcome in outcomes:
        report.add_outcome(phrase_outcome)
    report.write_html(path, SUMMARY, model="m", data="d", prepared_at=prepared_at)
    return " ".join(path.read_text().split())


def extract_text(page):
    return " ".join(re.sub(r"(?s)<(script|style).*?</\1>|<[^>]*>", "", page).split())


@pytest.mark.parametrize(
    ("error_outcome", "expected_type"),
    [
        (make_outcome([0, 0, 10, 30]), "loose box"),
        (make_outcome([8, 8, 20, 20]), "wrong object"),
        (make_outcome([0, 0, 10, 30], region=0), "wrong object"),
        (make_outcome([0, 0, 10, 14], region=0), "wrong object"),
        (make_outcome([0, 0, 10, 30], reachable=False), "no candidate"),
        (make_outcome(None, reachable=False), "no candidate"),
        (make_outcome([60, 60, 70, 71], true=TWO_BOXES), "one of several"),
        (make_outcome([60, 60, 70, 71], true=TWO_BOXES, reachable=False), "one of several"),
        (make_outcome([80, 0, 90, 10], true=TWO_BOXES), "wrong object"),
        (make_outcome([0, 0, 10, 10], true=[]), "false find"),
    ],
)
def test_classify_error_returns_the_error_type(error_outcome, expected_type):
    assert classify_error(error_outcome) == expected_type


def test_report_counts_all_outcomes_and_shows_a_sample(tmp_path):
    correct_outcome = make_outcome([0, 0, 10, 10], is_correct=True, words="a very small dog")
    page = write_report(
        tmp_path / "r.html", [*[make_outcome([50, 50, 60, 60])] * 100, correct_outcome]
    )
    for row, count in [
        ("wrong object 100</span> ", "1 of 101"),
        ("3 or 4 words", "1 of 1"),
        ("1% to 5%", "1 of 101"),
    ]:
        assert f'{row}</th> <td class="quiet">{count}<' in page
    assert page.count("<figure") == 30 and "30 of these have no photo" in page


def test_report_samples_a_rare_category_and_detects_a_modified_image(image_file, tmp_path):
    common_outcome = make_outcome([50, 50, 60, 60])
    rare_outcome = common_outcome._replace(
        phrase=common_outcome.phrase._replace(types=["rare"]),
        outline=common_outcome.outline._replace(photo=str(image_file)),
    )
    for age_seconds, has_changed in [(9, False), (-9, True)]:  # Data of format 1 has no digests.
        page = write_report(
            tmp_path / "r.html",
            [*[common_outcome] * 1000, rare_outcome],
            image_file.stat().st_mtime + age_seconds,
        )
        assert page.count('"category">rare<') == 1
        assert ("The photo has changed" in page) == has_changed != ("data:image/jpeg" in page)


def test_report_describes_the_matching_rule_of_each_error(tmp_path):
    near_threshold_outcome, region_outcome = (
        make_outcome([0, 0, 10, 20.12]),
        make_outcome([0, 0, 10, 14], region=0),
    )
    iou_text, region_text, combined_text = (
        extract_text(write_report(tmp_path / "r.html", outcomes))
        for outcomes in (
            [near_threshold_outcome],
            [region_outcome],
            [near_threshold_outcome, region_outcome],
        )
    )
    assert (
        "IoU 0.49." in iou_text and "at least 0.5" in iou_text and "given regions" not in iou_text
    )
    assert "not the region that the phrase names" in region_text and "IoU" not in region_text
    assert (
        "only that region is right" in combined_text
        and "Elsewhere, a box is right if" in combined_text
    )


def test_report_on_a_coco_export_preserves_class_name_case(
    dign_run, encoders, image_file, tmp_path
):
    class_names = ["USB_Port", "RBC"]
    export = {
        "images": [{"id": 1, "file_name": image_file.name}],
        "categories": [{"id": i, "name": name} for i, name in enumerate(class_names)],
        "annotations": [{"image_id": 1, "category_id": i, "bbox": [i, 0, 4, 4]} for i in (0, 1)],
    }
    (source := tmp_path / "val.json").write_text(json.dumps(export))
    annotations_path, data_directory, report_path = (
        tmp_path / name for name in ("a.jsonl", "data", "report.html")
    )
    assert (
        run_converter(
            "coco", "--source", source, "--images", image_file.parent, "--out", annotations_path
        ).exit_code
        == 0
    )
    [record] = read_jsonl(annotations_path)
    absent_sentence = {"text": "a zebra", "phrases": [{"span": [0, 7], "absent": True}]}
    write_jsonl(
        annotations_path,
        [record, record | {"id": "other", "split": "test", "sentences": [absent_sentence]}],
    )
    run_cli_checked(
        "prepare",
        annotations_path,
        "--config",
        "dign",
        "--out",
        data_directory,
        *to_config_flags(encoders),
    )

    def render_report(*options):
        run_cli_checked(
            "evaluate",
            "--model",
            dign_run,
            "--data",
            data_directory,
            "--report",
            report_path,
            *options,
        )
        return report_path.read_text()

    table = re.search(r'(?s)<table id="categories">.*?</table>', render_report("--split", "val"))[0]
    assert sorted(re.findall("<bdi>(.*?)</bdi>", table)) == ["RBC", "USB_Port"]
    # The other split has only an absent phrase.
    rejected_text, accepted_text = (
        extract_text(render_report("--split", "test", "--threshold", threshold))
        for threshold in (1, 0)
    )
    assert (
        "finds nothing for 100.0% of 1 phrases" in rejected_text
        and "There are none" in rejected_text
    )
    assert (
        "finds nothing for 0.0% of 1 phrases" in accepted_text
        and "False find. The thing is" in accepted_text
    )
