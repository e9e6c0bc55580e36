"""User actions on the `serve` page, for the browser tests."""

import base64
import io
import json

from PIL import Image
from playwright.sync_api import expect

# Records the clipboard text, the downloaded blob and file name, and the text drawn on a canvas.
EXPORT_SPY_SCRIPT = """
    const value = { writeText: async (text) => { window.copied = text; } };
    Object.defineProperty(navigator, "clipboard", { value });
    const createObjectURL = URL.createObjectURL;
    URL.createObjectURL = (blob) => createObjectURL(window.saved = blob);
    HTMLAnchorElement.prototype.click = function () { window.savedAs = this.download; };
    const fillText = CanvasRenderingContext2D.prototype.fillText;
    CanvasRenderingContext2D.prototype.fillText = function (text, ...position) {
        window.written = (window.written || "") + text.replace(/[\\u2068\\u2069]/g, "");
        fillText.call(this, text, ...position);
    };
"""


def drop_file(page, name, content):
    script = """([name, content]) => {
        const files = [new File([Uint8Array.from(atob(content), (x) => x.charCodeAt(0))], name)];
        document.ondrop({ preventDefault() {}, dataTransfer: { files, getData: () => "" } });
    }"""
    page.evaluate(script, [name, base64.b64encode(content).decode()])


def submit_query(page, address, image_path, text, mode="one", threshold=0):
    page.goto(address)
    page.check(f"[value={mode}]")
    page.fill("#threshold", str(threshold))
    page.set_input_files("#file", image_path)
    expect(page.locator("#text")).to_be_focused()
    page.fill("#text", text)
    expect(page.locator("#sentence")).to_have_text(text)


def copy_json(page):
    page.click("#copy")
    expect(page.locator("#copy span:visible")).to_have_text("Copied")
    return json.loads(page.evaluate("copied"))


def save_image(page):
    """Clicks the save button, and returns the exported image and its legend text."""
    page.click("#save")
    page.wait_for_function("() => window.savedAs")
    content = page.evaluate("""() => new Promise((done) => {
        const onload = (event) => done(event.target.result.split(",")[1]);
        Object.assign(new FileReader(), { onload }).readAsDataURL(saved);
    })""")
    return Image.open(io.BytesIO(base64.b64decode(content))).convert("RGB"), page.evaluate(
        "written"
    )


def open_explanation(page):
    with page.context.expect_page() as page_event:
        page.click("#why")
    return page_event.value
