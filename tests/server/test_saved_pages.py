"""Browser tests of saved explanations and reports, in Chromium and Firefox."""

import dataclasses
import itertools
import json
import shutil
import types
from unittest import mock

import numpy as np
import pytest
from playwright.sync_api import expect

from grounding_jax.evaluation import detection_report
from grounding_jax.few_shot.labelled_images import GroundTruthImage, LazyImage
from grounding_jax.ops.average_precision import ImageDetections, build_detection_report
from grounding_jax.ops.boxes import area, intersection
from grounding_jax.visualization import attention, narrative
from grounding_jax.visualization.draw import normalise_text
from tests.conftest import (
    build_once,
    read_jsonl,
    run_cli,
    run_cli_checked,
    to_config_flags,
    write_jsonl,
)
from tests.server.browsers import XSS_PAYLOAD, are_labels_inside_image, run_on_devices
from tests.visualization import test_report, traces

RECTANGLES_SCRIPT = (
    "(all) => all.map((x) => ['x', 'y', 'width', 'height'].map((n) => +x.getAttribute(n)))"
)


def open_explanation(page, explanation, tmp_path):
    explanation.save(tmp_path / "why.html")
    page.goto((tmp_path / "why.html").as_uri())


def get_drawn_boxes(image_locator, selector):
    """Returns the rectangles that match `selector` as x1, y1, x2, y2, in displayed pixels."""
    rectangles = np.array(image_locator.locator(selector).evaluate_all(RECTANGLES_SCRIPT))
    return np.hstack([rectangles[:, :2], rectangles[:, :2] + rectangles[:, 2:]])


def test_expression_page_shows_each_summary_with_its_boxes(page, tmp_path):
    open_explanation(
        page,
        explanation := dataclasses.replace(traces.make_expression_explanation(), model=XSS_PAYLOAD),
        tmp_path,
    )
    panels = narrative.build_panels(explanation.text, explanation._build_trace_rankings())
    expect(page.locator(".told")).to_have_text([panel.summary for panel in panels])
    for panel, image_locator in zip(panels, page.locator("#story .picture").all(), strict=True):
        scale = traces.SCENE.size[0] / image_locator.bounding_box()["width"]
        expected = [mark.box for mark in panel.marks]
        np.testing.assert_allclose(scale * get_drawn_boxes(image_locator, ".box"), expected, atol=1)
    assert are_labels_inside_image(page)

    page.get_by_role("tab", name="Step 2").click()
    weight_labels_script = (
        "(all) => all.map((x) => [x.dataset.weight, getComputedStyle(x, '::after').display])"
    )
    expected = [
        [f"{weight:.2f}", "block"] for weight in explanation.traces[0].steps[1].word_weights
    ]
    assert page.locator("#sentence mark").evaluate_all(weight_labels_script) == expected
    expect(page.locator("#tables")).not_to_contain_text("From")  # These steps have no edge weights.


@run_on_devices("phone", "desktop")
def test_first_screen_has_the_winner_the_runner_up_and_the_reason(page, tmp_path):
    crop_terms = [traces.make_term("crop", [1, -1, 0, 0])]
    for explanation, reason in [
        (traces.make_expression_explanation(terms=crop_terms), "Its crop fails “brown”."),
        (traces.make_edge_attention_explanation(), "It lost on “cup left of the brown dog”"),
        (traces.make_caption_explanation(), "with “a café cup”, though “cup” alone does not"),
    ]:
        # A tall image leaves the least space for the text.
        scene = types.SimpleNamespace(**vars(traces.SCENE) | {"size": (400, 600)})
        open_explanation(page, dataclasses.replace(explanation, scene=scene), tmp_path)
        first_panel = page.locator("#story li").first
        expect(first_panel).to_be_in_viewport(ratio=1)
        assert reason in normalise_text(first_panel.inner_text())
        assert first_panel.locator(".box[stroke-dasharray=none]").count() == len(
            explanation.groundings
        )
        expect(first_panel.locator(".tag").last).to_contain_text("runner-up")
    link_panel = page.locator("#story li", has_text="The strongest link")
    expect(link_panel.locator("mark")).to_have_text(["a woman", "a café cup"])
    expect(page.get_by_role("tab").first).to_have_text("Motif 1")
    page.get_by_role("tab", name="Logit terms").click()
    expect(page.locator("#tables table").last.locator("tr")).to_have_count(5)


@run_on_devices("phone", "desktop")
def test_phrase_under_its_default_threshold_is_shown_as_a_guess(page, tmp_path):
    scores = np.array([[0.98, 0, 0, 0], [0.17, 0, 0, 0], [0, 0.01, 0, 0]])
    explanation = traces.make_caption_explanation(threshold=None, scores=scores)
    thresholds = dict(zip(explanation.traces[0].phrases, (0.5, 0.12, 0.5), strict=True))
    open_explanation(
        page, dataclasses.replace(explanation, default_thresholds=thresholds), tmp_path
    )
    first_panel = page.locator("#story li").first
    assert "and “a dress” (0.17). It did not find “a café cup” (a guess, 0.01)." in normalise_text(
        first_panel.inner_text()
    )
    expect(first_panel.locator(".box[stroke-dasharray=none]")).to_have_count(2)
    assert "against it is “café”" in normalise_text(page.locator("#story").inner_text())


def test_caption_tabs_show_each_motifs_top_edges_and_the_alternatives(page, tmp_path):
    open_explanation(page, explanation := traces.make_caption_explanation(), tmp_path)
    panels = attention.build_panels(explanation.text, explanation._build_trace_rankings())
    tabs = page.get_by_role("tab")
    expect(tabs).to_have_count(6)  # One tab for each of the 4 motifs, the terms and the answer.
    *motif_tabs, _, answer_tab = tabs.all()
    expect(answer_tab).to_have_text("Answer")
    for tab, panel in zip(motif_tabs, panels[:-1], strict=True):
        tab.click()
        rows = [row for table in panel.tables for row in table.rows]
        expect(page.locator("#tables th")).to_have_text([name for name, _ in rows])
        expect(page.locator("#tables td:nth-child(2)")).to_have_text(
            [f"{weight:.2f}" for _, weight in rows]
        )
        expect(page.locator("#picture .arrow")).to_have_count(len(panel.arrows))
        expect(page.locator("#picture .tag")).to_contain_text(["a woman", "a dress", "a café cup"])
    answer_tab.click()
    expect(page.locator("#picture .box")).to_have_count(3)
    page.locator("#sentence mark").last.focus()
    expect(page.locator("#picture .tag")).to_contain_text(["0.66", "0.31", "0.01"])


def test_small_target_boxes_are_visible_and_can_be_enlarged(page, image_file, tmp_path):
    target_boxes = [[40, 40, 43, 43], [44, 36, 47, 39], [44, 45, 47, 48]]
    error_outcome = test_report.make_outcome([40, 40, 43, 43.2], true=target_boxes)
    error_outcome = error_outcome._replace(
        outline=error_outcome.outline._replace(photo=str(image_file))
    )
    test_report.write_report(
        path := tmp_path / "report.html", [error_outcome], image_file.stat().st_mtime + 1
    )
    page.goto(path.as_uri())
    expect(page.locator("figcaption")).to_contain_text("One of several. IoU 0.11 with the target")
    card = page.locator("figure .picture")
    expect(card.locator(".box")).to_have_count(5)  # Includes the merged target and the prediction.
    boxes, tags = (
        card.bounding_box()["width"] / 100 * np.array(target_boxes),
        get_drawn_boxes(card, ".tag rect"),
    )
    assert (intersection(tags[:, None], boxes) <= 0.15 * area(boxes)).all()
    is_adjacent = intersection(
        (tags + np.array([-1, -1, 1, 1]))[:, None], get_drawn_boxes(card, ".box")
    ).any(1)
    assert card.locator(".leader").count() >= (~is_adjacent).sum()

    thumbnail_box_width = np.ptp(get_drawn_boxes(card, ".box")[0, ::2])
    card.press("Enter")
    close_up = page.locator("dialog .close-ups .picture").first
    expect(close_up.locator("img")).to_be_visible()
    expect(close_up.locator(".box").first).to_be_visible()
    assert np.ptp(get_drawn_boxes(close_up, ".box")[0, ::2]) > 4 * thumbnail_box_width
    page.get_by_role("button", name="Close").click()
    expect(page.locator("dialog")).to_have_count(0)


@run_on_devices("phone", "desktop")
def test_report_states_the_matching_rule_for_each_error(page, tmp_path):
    near_threshold_outcome = test_report.make_outcome(
        [0, 0, 10, 20.12], words="RBC"
    )  # Its IoU is 0.497.
    class_name_outcome = near_threshold_outcome._replace(
        phrase=near_threshold_outcome.phrase._replace(types=[], bare_name="RBC")
    )
    region_outcome = test_report.make_outcome([0, 0, 10, 14], region=0)
    test_report.write_report(path := tmp_path / "report.html", [class_name_outcome, region_outcome])
    page.goto(path.as_uri())
    expect(page.locator("#categories button")).to_have_text(["RBC", "animals"])
    expect(page.locator("figcaption")).to_contain_text(["IoU 0.49.", "not the region that"])
    expect(page.locator("#rules")).to_contain_text("only that region is right")

    boundary_outcomes = [test_report.make_outcome([0, 0, 10, bottom]) for bottom in (40, 40.4)]
    test_report.write_report(path := tmp_path / "boundary.html", boundary_outcomes)
    page.goto(path.as_uri())
    expect(page.locator("figcaption")).to_contain_text(
        ["Wrong object. IoU 0.24.", "Loose box. IoU 0.25."]
    )

    absent_outcome = test_report.make_outcome([0, 0, 10, 10], true=[])
    test_report.write_report(path := tmp_path / "absent.html", [absent_outcome])
    page.goto(path.as_uri())
    expect(page.locator("figcaption")).to_contain_text("False find. The thing is absent")
    expect(page.locator("#rules")).to_contain_text("no box reaches the threshold of 0.4.")


@run_on_devices("phone", "desktop")
def test_detection_report_counts_filters_and_enlarges_the_errors_of_a_class(
    page, image_file, tmp_path
):
    first_box, second_box, third_box = ([x, 0.4, x + 0.2, 0.6] for x in (0.1, 0.4, 0.7))
    common_errors = [ImageDetections.from_lists(XSS_PAYLOAD, [], [], [first_box, second_box])]
    rare_errors = [
        ImageDetections.from_lists("RBC", [first_box, second_box], [0.9, 0.8], [first_box]),
        ImageDetections.from_lists("Platelets", [third_box], [0.7], [second_box]),
        ImageDetections.from_lists(XSS_PAYLOAD, [], [], []),
    ]
    # More images than the gallery holds have more errors than the last one.
    image_detections = [*[common_errors * 2] * 3, rare_errors]
    metrics = build_detection_report(
        itertools.chain(*image_detections[::-1]),
        dict.fromkeys(["RBC", "Platelets", XSS_PAYLOAD], 0.5),
    )
    image = GroundTruthImage(LazyImage.from_image(image_file), np.zeros((0, 4)), [], "")
    with mock.patch.object(detection_report, "_MAX_IMAGES", 3):
        detection_report.write_report(
            path := tmp_path / "report.html",
            {"detection": metrics, "split": "train"},
            [image] * len(image_detections),
            image_detections,
            model="m",
            data="cells_odd.json",
        )
    page.goto(path.as_uri())
    expect(page.locator("#totals")).to_contain_text("In 4 images of cells_odd.json, it finds 1 of")
    class_button = page.get_by_role("button", name="Platelets")
    assert class_button.bounding_box()["height"] < 40  # One line.
    row = page.locator("#classes tr", has=class_button)
    for label in ("Objects", "Missed", "Wrong boxes"):
        expect(row.locator(f"[data-label='{label}']")).to_have_text("1")
    expect(row).to_be_in_viewport(ratio=1)
    matrix_script = (
        "(x) => [...x.rows].map((row) => [...row.cells].slice(1).map((y) => y.innerText))"
    )
    assert page.locator("#confusion").evaluate(matrix_script)[1:] == [
        ["1", "", "", ""],
        ["1", "", "", ""],
        ["", "", "", "12"],
        ["", "1", "", ""],
    ]

    card = page.locator("figure:visible")
    expect(card).to_have_count(3)
    class_button.click()
    expect(card).to_contain_text("wrong box 1, wrong class 1")
    page.get_by_label("Wrong box", exact=True).uncheck()
    expect(card.locator(".box")).to_have_count(1)
    assert normalise_text(card.locator(".tag").text_content()) == "Platelets as RBC 0.80"
    assert card.locator(".tag text").bounding_box()["height"] >= 13
    card.locator("button").click()
    expect(page.locator("dialog .box")).to_have_count(1)
    card_width, dialog_width = (
        x.locator(".picture").last.bounding_box()["width"] for x in (card, page.locator("dialog"))
    )
    assert dialog_width > 1.5 * card_width


@pytest.fixture(scope="module")
def report(shared, dign_run, shapes, encoders):
    """Returns a report's directory. The second of its two images was replaced after `prepare`."""

    def build_report(directory):
        directory.mkdir()
        records = read_jsonl(shapes)[:2]
        for index, (record, category) in enumerate(
            zip(records, [XSS_PAYLOAD, "other"], strict=True)
        ):
            shutil.copy(shapes.parent / record["image"], directory / f"{index}.png")
            record.update(id=XSS_PAYLOAD, image=f"{index}.png", split="val")
            for sentence in record["sentences"]:
                sentence["text"] += XSS_PAYLOAD
                sentence["phrases"][0]["types"] = [category]
        data_directory, annotations_path = (
            directory / "<b>data",
            write_jsonl(directory / "a.jsonl", records),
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
        shutil.copy2(shapes.parent / read_jsonl(shapes)[2]["image"], directory / "1.png")
        options = (
            "--data",
            data_directory,
            "--split",
            "val",
            "--json",
            "--report",
            directory / "report.html",
        )
        (directory / "scores.json").write_text(
            run_cli("evaluate", "--model", dign_run, *options).stdout
        )

    return build_once(shared / "report", build_report)


def test_report_filters_errors_by_category_and_error_type(page, report, tmp_path):
    (tmp_path / "elsewhere.html").write_text("<p>Another page")
    category_metrics = json.loads((report / "scores.json").read_text())["categories"]
    error_counts = {
        name: round(row["count"] * (1 - row["accuracy"])) for name, row in category_metrics.items()
    }
    page.goto((report / "report.html").as_uri())
    expect(page.locator("p").first).to_contain_text("<b>data")
    expect(page.locator("figure:visible")).to_have_count(sum(error_counts.values()))
    expect(page.locator(".warning")).to_contain_text(
        f"{error_counts['other']} of these are on a blank"
    )
    sorted_categories = sorted(
        category_metrics, key=lambda name: category_metrics[name]["accuracy"]
    )
    expect(page.locator("#categories button")).to_have_text(sorted_categories)
    assert all(error_counts.values()) and are_labels_inside_image(page)
    for name, image_count in [("other", 0), (XSS_PAYLOAD, error_counts[XSS_PAYLOAD])]:
        page.locator("#categories button").nth(sorted_categories.index(name)).press("Enter")
        expect(page.locator("figure:visible .category")).to_have_text([name] * error_counts[name])
        expect(page.locator("figure img:visible")).to_have_count(image_count)
    page.get_by_label("Wrong object").uncheck()
    expect(page.locator("figure:visible")).to_have_count(0)

    page.goto((tmp_path / "elsewhere.html").as_uri())
    for is_checked, figure_count in [(False, 0), (True, error_counts[XSS_PAYLOAD])]:
        page.evaluate("history.back()")
        expect(page.get_by_label("Wrong object")).to_be_checked(checked=is_checked)
        expect(page.locator("#category")).to_have_value(str(sorted_categories.index(XSS_PAYLOAD)))
        expect(page.locator("figure:visible")).to_have_count(figure_count)
