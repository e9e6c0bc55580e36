"""Browser tests of finding by example on the `serve` page."""

import json

import numpy as np
from playwright.sync_api import expect

from grounding_jax.few_shot import exemplars
from grounding_jax.results import serialize_grounding
from tests.server.actions import EXPORT_SPY_SCRIPT, copy_json, drop_file, submit_query
from tests.server.browsers import (
    run_on_devices,
)


def to_screen_points(page, corners):
    image_bounds = page.locator("#picture").bounding_box()
    origin = image_bounds["x"], image_bounds["y"]
    return np.reshape(corners, (2, 2)) * image_bounds["width"] / 256 + origin


def drag_box(page, *corners):
    start, end = to_screen_points(page, corners)
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=2)
    page.mouse.up()


def drag_by_touch(page, *corners, long_press=False):
    def dispatch_touch(event_type, *points):
        touch_points = [{"x": x, "y": y} for x, y in points]
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": touch_points})

    session, (start, end) = page.context.new_cdp_session(page), to_screen_points(page, corners)
    dispatch_touch("touchStart", start)
    if long_press:
        page.clock.run_for(500)
    for point in np.linspace(start, end, 6)[1:]:
        dispatch_touch("touchMove", point)
    dispatch_touch("touchEnd")


def test_dragged_box_runs_an_exemplar_query(page, address, image_file, grounder):
    def assert_exemplar_results(exemplar_count, text=None):
        """Asserts that the export matches `find`, and returns the exported exemplar boxes."""
        expect(page.locator(".box[stroke='#ffffff']")).to_have_count(exemplar_count)
        expect(page.locator("#status")).to_contain_text("Found")
        exported = copy_json(page)
        exemplar_pairs = [(image_file, exemplar["box"]) for exemplar in exported["like"]]
        expected = grounder.find(image_file, text, like=exemplar_pairs, threshold=0)
        assert exported["groundings"] == json.loads(
            json.dumps(list(map(serialize_grounding, expected)))
        )
        return [box for _, box in exemplar_pairs]

    page.add_init_script(EXPORT_SPY_SCRIPT)
    submit_query(page, address, image_file, "a circle")
    drag_box(page, 100, 100, 101, 101)  # A 1-pixel drag counts as a click.
    expect(page.locator("[value=one]")).to_be_checked()
    dragged_box = np.clip(grounder.find(image_file, "a circle", threshold=0)[0].box, 2, 254).round()
    drag_box(page, *dragged_box[[2, 3, 0, 1]])
    expect(page.locator("[value=like]")).to_be_checked()
    expect(page.locator("#level")).to_have_text(f"{exemplars.THRESHOLD:.2f}")
    page.fill("#threshold", "0")
    expect(page.locator("#tables td")).to_have_count(
        len(grounder.find(image_file, like=[(image_file, dragged_box)], threshold=0))
    )
    np.testing.assert_allclose(assert_exemplar_results(1), [dragged_box], atol=2)
    expect(page.locator("#why")).to_be_disabled()

    page.get_by_role("button", name="More like this").last.press("Enter")
    page.fill("#text", "a square")
    expect(page.locator("#sentence")).to_have_text("a square")
    exemplar_boxes = assert_exemplar_results(2, "a square")
    page.reload()
    assert assert_exemplar_results(2, "a square") == exemplar_boxes
    page.click("#clear")
    expect(page.locator("#examples li")).to_have_count(0)


@run_on_devices("phone", "desktop")
def test_examples_can_be_rejected_removed_and_cleared(page, address, image_file, fixed):
    status, example_buttons = page.locator("#status"), page.locator("#examples button")
    example_labels = page.locator(".tag:has([fill='#ffffff'])")
    submit_query(page, address, image_file, "a cat", "every", 0.4)
    drag_box(page, 20, 160, 80, 220)
    expect(status).to_have_text("Dropped example 1: no object in the box")
    drag_box(page, 20, 40, 80, 100)
    advice = "If it misses some, add an example, or lower the threshold."
    expect(status).to_have_text(f"Found 1. {advice}")
    drag_box(page, 20, 160, 80, 220)
    expect(status).to_have_text("Dropped example 2: no object in the box")
    page.reload()
    expect(status).to_contain_text("Found 1.")
    for index, left in enumerate((100, 180), 2):
        drag_box(page, left, 40, left + 60, 100)
        expect(status).to_contain_text(f"Found {index}.")
    expect(example_labels).to_contain_text(["1", "2", "3"])

    example_buttons.nth(1).press("Enter")
    expect(example_buttons).to_have_text(["Remove example 1", "Remove example 2"])
    expect(example_buttons.last).to_be_focused()
    expect(page.locator("#tables th")).to_contain_text(["20, 40, 80, 100", "180, 40, 240, 100"])
    page.locator("#clear").press("Enter")
    expect(page.locator("[value=like]")).to_be_focused()
    expect(status).to_contain_text("a box around one object.")
    expect(page.locator(".box")).to_have_count(0)


@run_on_devices("phone", "desktop")
def test_new_image_in_example_mode_answers_the_text(page, address, image_file, fixed):
    submit_query(page, address, image_file, "a cat", "every", 0.4)
    drag_box(page, 20, 40, 80, 100)
    expect(page.locator("#level")).to_have_text(f"{exemplars.THRESHOLD:.2f}")
    drop_file(page, "other.png", image_file.read_bytes())
    expect(page.locator("#text")).to_be_focused()
    page.keyboard.type("coin, cat")
    expect(page.locator("#status")).to_have_text("Found 2 of 2 phrases.")
    expect(page.locator("#level")).to_have_text("0.40")
    expect(page.locator("#why")).to_be_enabled()
    box_numbers = ["1.1", "1.2", "1.3", "2"]
    expect(page.locator("#tables .key")).to_have_text(box_numbers)
    assert [x.split(":")[0] for x in page.locator(".tag").all_text_contents()] == box_numbers

    transfer = page.evaluate_handle("new DataTransfer()")
    transfer.evaluate("(x, url) => x.setData('text/uri-list', url)", f"{address}/samples/coins.jpg")
    page.dispatch_event("body", "drop", {"dataTransfer": transfer})
    expect(page.locator("#status.error")).to_contain_text("opens no addresses")
    expect(page.locator(".box")).to_have_count(4)


@run_on_devices("phone")
def test_touch_scrolls_in_example_mode_and_a_long_press_draws(page, address, image_file, fixed):
    page.clock.install()
    submit_query(page, address, image_file, "a cat", "like")
    page.clock.pause_at(
        page.evaluate("Date.now() / 1000") + 60
    )  # Only `run_for` makes a long press.
    drag_by_touch(page, 20, 20, 60, 120, long_press=True)
    expect(page.locator("#examples li")).to_have_count(1)
    assert page.evaluate("scrollY") == 0
    drag_by_touch(page, 100, 140, 130, 20)
    page.clock.resume()
    page.wait_for_function("() => scrollY > 0")
    expect(page.locator("#examples li")).to_have_count(1)
