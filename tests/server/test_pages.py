"""Browser tests of the `serve` page, in Chromium and Firefox."""

import base64
import json
import threading

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from grounding_jax import GroundingError
from grounding_jax.results import serialize_grounding
from grounding_jax.server import app, samples
from tests.server.actions import (
    EXPORT_SPY_SCRIPT,
    copy_json,
    drop_file,
    open_explanation,
    save_image,
    submit_query,
)
from tests.server.browsers import (
    VIEWPORT_HEIGHT,
    XSS_PAYLOAD,
    are_labels_inside_image,
)
from tests.server.conftest import run_server


def test_query_and_explanation_support_keyboard_navigation(page, address, image_file, grounder):
    text = f"☕🐕 the red circle{'s' * 16} {XSS_PAYLOAD}"  # One word exceeds the token limit.
    submit_query(page, address, image_file, text)
    expected = grounder.find(image_file, text, threshold=0)[0]
    expect(page.locator("#tables td")).to_have_text([f"{expected.score:.2f}"])
    coordinates = ", ".join(str(int(side + 0.5)) for side in expected.box)
    expect(page.locator("#tables th")).to_contain_text(coordinates)
    image_bounds = page.locator("#picture").bounding_box()
    relative_x = float(page.locator(".box").get_attribute("x")) / image_bounds["width"]
    assert 256 * relative_x == pytest.approx(expected.box[0], abs=1) and are_labels_inside_image(
        page
    )
    assert image_bounds["y"] + image_bounds["height"] < VIEWPORT_HEIGHT
    expect(page.locator("#warnings")).to_contain_text("reads only the first")

    for _ in range(2):  # Tabs past the mode selector.
        page.keyboard.press("Tab")
    expect(page.locator("#why")).to_be_focused()
    with page.context.expect_page() as page_event:
        page.keyboard.press("Enter")
    explanation_page, sentence_markups = page_event.value, set()
    expect(explanation_page.locator("#source")).to_contain_text("thorough_dga")
    expect(explanation_page.locator("#story .sentence")).to_have_text([text] * 5)
    expect(explanation_page.locator(".told").first).to_contain_text(
        f"a score of {expected.score:.2f}"
    )
    explanation_page.locator("[aria-selected=true]").focus()
    for step in (1, 2, 3):
        expect(explanation_page.locator("[aria-selected=true]")).to_contain_text(f"Step {step}")
        assert are_labels_inside_image(explanation_page)
        sentence_markups.add(explanation_page.locator("#sentence").inner_html())
        explanation_page.keyboard.press("ArrowRight")
    assert len(sentence_markups) == 3
    expect(explanation_page.locator("#summary")).to_contain_text("It compared")


def test_every_mode_exports_all_boxes_and_shows_masks(
    page, address, image_file, grounder, segmenter
):
    page.add_init_script(EXPORT_SPY_SCRIPT)
    submit_query(page, address, image_file, "circles", "every")
    expected = grounder.find(image_file, "circles", threshold=0)
    assert len(expected) > 1
    expect(page.locator(".box")).to_have_count(len(expected))
    assert copy_json(page)["groundings"] == json.loads(
        json.dumps(list(map(serialize_grounding, expected)))
    )

    saved_image, original_image = save_image(page)[0], Image.open(image_file).convert("RGB")
    is_changed = (
        np.abs(np.asarray(saved_image.crop((0, 0, 256, 256)), int) - original_image).max(-1) > 80
    )
    assert (
        0.005 < is_changed.mean() < 0.9
        and page.evaluate("savedAs") == f"{image_file.stem}-boxes.png"
    )

    page.check("#masks")
    masked_groundings = grounder.find(image_file, "circles", threshold=0, masks=True)
    mask_count = sum(bool(grounding.mask.any()) for grounding in masked_groundings)
    assert mask_count
    expect(page.locator(".mask")).to_have_count(mask_count)


def test_absent_object_is_not_found_in_any_mode_and_best_guess_is_not_a_result(
    page, address, image_file, fixed
):
    page.add_init_script(EXPORT_SPY_SCRIPT)
    submit_query(page, address, image_file, "[a cat] on [a zebra]", "caption", 0.4)
    expect(page.locator("#status")).to_have_text("Found 1 of 2 phrases.")
    expect(page.locator("#tables td")).to_have_text(["0.88", "not found"])
    expect(page.locator(".box")).to_have_count(1)
    assert copy_json(page)["not_found"] == [{"label": "a zebra", "span": [12, 19]}]
    assert save_image(page)[1].endswith("1 a cat: 0.882 a zebra: not found")

    page.check("[value=every]")
    expect(page.locator("#tables td")).to_have_count(1)
    for mode, text in [("every", "zebras"), ("one", "a zebra")]:
        page.check(f"[value={mode}]")
        page.fill("#text", text)
        expect(page.locator("#sentence")).to_have_text(text)
        expect(page.locator("#status")).to_have_text("Not found.")
        expect(page.locator(".box")).to_have_count(0)
        page.click("#guess")
        expect(page.locator(".box[stroke-dasharray='7 4']")).to_have_count(1)
        expect(page.locator("#tables td")).to_have_text("not found")
    assert fixed.count("a zebra") == 1
    exported = copy_json(page)
    assert exported["groundings"] == []
    assert exported["not_found"][0]["best_guess"] == {"box": [10, 20, 50, 80], "score": 0.05}
    explanation_page = open_explanation(page)
    expect(explanation_page.locator(".told").first).to_contain_text(
        "only a best guess, which scores 0.05"
    )


def test_page_handles_multiple_matches_class_lists_and_text_without_words(
    page, address, image_file, fixed
):
    submit_query(page, address, image_file, "a coin", "one", 0.4)
    expect(page.locator("#status")).to_have_text("3 fit. This is the best.")
    expect(page.locator("#tables td")).to_have_text(["0.94"])
    page.fill("#text", "???")
    expect(page.locator("#status.error")).to_contain_text("no words")
    expect(page.locator(".box")).to_have_count(0)
    page.check("[value=every]")
    page.fill("#text", "remote, zebra, coin")
    expect(page.locator("#sentence mark")).to_have_text(["remote", "zebra", "coin"])
    expect(page.locator("#tables td")).to_have_text(["0.70", "not found", "0.94", "0.90", "0.81"])
    colours = page.locator(".box").evaluate_all("(all) => all.map((x) => x.getAttribute('stroke'))")
    assert colours[0] != colours[1] == colours[3]
    explanation_page = open_explanation(page)
    expect(explanation_page.locator("#story li").first.locator("mark")).to_have_text(
        ["remote", "zebra", "coin"]
    )


def test_exports_of_a_large_image_keep_the_text_and_original_size(page, address, fixed, tmp_path):
    Image.new("RGB", (2000, 1000), "gray").save(large_image_path := tmp_path / "large.jpg")
    page.add_init_script(EXPORT_SPY_SCRIPT)
    submit_query(
        page, address, large_image_path, text := f"the {'very ' * 30}sleepy cat", "one", 0.4
    )
    exported, (saved_image, legend_text) = copy_json(page), save_image(page)
    assert (exported["width"], exported["height"], exported["text"]) == (2000, 1000, text)
    assert legend_text == f"{text}: 0.88" and saved_image.width == 1280
    legend_pixels = np.asarray(saved_image)[640:]
    assert (
        0.01 < (legend_pixels.max(-1) < 100).mean() < 0.3 and (legend_pixels[:, -5:] == 255).all()
    )


def test_controls_do_not_shift_on_click(page, address, image_file, fixed):
    def get_control_positions():
        script = "(all) => all.map((x) => [x.offsetLeft, x.offsetTop, x.offsetWidth])"
        return page.locator("button, input").evaluate_all(script)

    page.add_init_script(EXPORT_SPY_SCRIPT)
    submit_query(page, address, image_file, "[a cat] by [a remote] and [a coin]", "caption", 0.4)
    initial_positions = get_control_positions()
    page.locator("#sentence mark").first.click()
    expect(page.locator(".box[stroke-dasharray='7 4']")).to_have_count(2)
    assert get_control_positions() == initial_positions
    assert len(copy_json(page)["groundings"]) == 3 and get_control_positions() == initial_positions
    expect(page.locator("#copy span:visible")).to_be_in_viewport()


def test_pasting_text_keeps_the_image(page, address, image_file, fixed):
    def paste_clipboard(text, name):
        script = """([text, name, content]) => {
            const bytes = Uint8Array.from(atob(content), (x) => x.charCodeAt(0));
            const clipboardData = { files: [new File([bytes], name)], getData: () => text };
            document.onpaste({ preventDefault() {}, target: document.body, clipboardData });
        }"""
        page.evaluate(script, [text, name, base64.b64encode(image_file.read_bytes()).decode()])

    submit_query(page, address, image_file, "a cat")
    paste_clipboard("a coin", "image.png")
    expect(page.locator("#sentence")).to_have_text("a coin")
    expect(page.locator("#name")).to_have_text(image_file.name)
    for text, name in [("", "image.png"), ("copied.png", "copied.png")]:
        paste_clipboard(text, name)
        expect(page.locator("#name")).to_have_text(name)
    expect(page.locator("#text")).to_have_value("a coin")


def test_invalid_file_preserves_the_page_state(page, address, image_file):
    submit_query(page, address, image_file, "a circle")
    drop_file(page, XSS_PAYLOAD, b"<html>")
    expect(page.locator("#status.error")).to_contain_text(f"{XSS_PAYLOAD}: not an image")
    expect(page.locator(".box")).to_have_count(1)
    expect(page.locator("#name")).to_have_text(image_file.name)
    page.fill("#text", "a square")
    expect(page.locator("#status")).to_contain_text("This is the best.")
    drop_file(page, "other.png", image_file.read_bytes())
    expect(page.locator("#name")).to_have_text("other.png")


def test_page_state_survives_a_reload_and_a_server_restart(page, grounder, image_file, fixed):
    with run_server(grounder) as address:
        submit_query(page, address, image_file, "a cat", "every", 0.3)
        explanation_page = open_explanation(page)
        expect(explanation_page.locator("#sentence")).to_have_text("a cat")
    page.fill("#text", "a coin")
    expect(page.locator("#status.error")).to_contain_text("does not answer")
    with run_server(grounder, int(address.split(":")[-1])):
        explanation_page.reload()
        expect(explanation_page.locator("body")).to_contain_text('press "Show why" again')
        page.reload()
        expect(page.locator("#status")).to_have_text("Found 3.")
        expect(page.locator("#name")).to_have_text(image_file.name)
        expect(page.locator("#text")).to_have_value("a coin")
        expect(page.locator("#level")).to_have_text("0.30")
        expect(open_explanation(page).locator("#sentence")).to_have_text("a coin")


def test_sample_queries_load_their_sample_images(
    page, address, grounder, image_file, fixed, monkeypatch
):
    original_find, resume_event = grounder.find, threading.Event()
    monkeypatch.setattr(
        grounder,
        "find",
        lambda *args, **kwargs: resume_event.wait(60) and original_find(*args, **kwargs),
    )
    page.goto(address)
    page.get_by_alt_text("Try coins.jpg").click()
    expect(page.locator("#status.busy")).to_have_text("Finding…")
    resume_event.set()
    expect(page.locator("#sentence")).to_have_text(samples.QUERIES["coins.jpg"][0][1])
    drop_file(page, "coffee.jpg", image_file.read_bytes())
    expect(page.locator("#picture img")).to_have_js_property("naturalWidth", 256)
    page.locator("[data-photo='coffee.jpg']").last.click()
    expect(page.locator("#picture img")).to_have_js_property("naturalWidth", 600)


def test_mask_option_shows_the_download_size_and_download_errors(
    page, address, grounder, image_file, fixed, monkeypatch
):
    def raise_download_error(*_):
        resume_event.wait(60)
        raise GroundingError("it could not be downloaded")

    resume_event = threading.Event()
    monkeypatch.setattr(app, "get_segmenter_download_megabytes", lambda: 380)
    monkeypatch.setattr(grounder._runner.object_detector, "_mask_predictor", raise_download_error)
    submit_query(page, address, image_file, "a cat")
    page.get_by_label("Masks (downloads 380 MB, once)").check()
    expect(page.locator("#status.busy")).to_contain_text("Downloading 380 MB")
    resume_event.set()
    expect(page.locator("#status.error")).to_contain_text("could not be downloaded")
    page.uncheck("#masks")
    expect(page.locator(".box")).to_have_count(1)


def test_right_to_left_text_keeps_its_order(page, address, image_file):
    submit_query(page, address, image_file, "[כלב] [חתול]", "caption")
    expect(page.locator("#warnings")).to_contain_text("read English")
    first_x, second_x = (mark.bounding_box()["x"] for mark in page.locator("#sentence mark").all())
    assert first_x > second_x
    character_x_script = (
        "(x) => [1, x.getNumberOfChars() - 1].map((i) => x.getStartPositionOfChar(i).x)"
    )
    word_x, score_x = page.locator(".tag text").first.evaluate(character_x_script)
    assert word_x < score_x
