"""Headless Chromium and Firefox, launched from the system's executables."""

import contextlib
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

EXECUTABLES = {"chromium": ["chromium", "google-chrome"], "firefox": ["firefox-esr", "firefox"]}
LAUNCH_OPTIONS = {
    "chromium": {"args": ["--disable-quic"]},
    # Playwright hangs on a page that Firefox restores from its back/forward cache.
    "firefox": {
        "channel": "moz-firefox",
        "firefox_user_prefs": {"browser.sessionhistory.max_total_viewers": 0},
    },
}
XSS_PAYLOAD = "</script><script>window.broken=1</script><img src=x onerror=window.broken=1>"
VIEWPORT_HEIGHT = 700
DEVICES = {
    "narrow": {"viewport": {"width": 375, "height": VIEWPORT_HEIGHT}},
    "phone": {"viewport": {"width": 375, "height": VIEWPORT_HEIGHT}, "has_touch": True},
    "desktop": {"viewport": {"width": 1280, "height": VIEWPORT_HEIGHT}},
}
TIMEOUT_MILLISECONDS = 120_000  # The first query of each shape waits for its compilation.
expect.set_options(timeout=TIMEOUT_MILLISECONDS)


def run_on_devices(*devices):
    """Runs a test in Chromium on each of `devices`, instead of in each engine at a narrow width."""
    select_engine = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
    return lambda test: select_engine(pytest.mark.parametrize("page", devices, indirect=True)(test))


@contextlib.contextmanager
def launch_browser(engine):
    if not (executable_path := next(filter(None, map(shutil.which, EXECUTABLES[engine])), None)):
        pytest.skip(f"needs {engine} on the PATH")
    with sync_playwright() as playwright:
        yield getattr(playwright, engine).launch(
            executable_path=executable_path, **LAUNCH_OPTIONS[engine]
        )


@contextlib.contextmanager
def open_page(browser, device):
    """Yields a page, then asserts no script error, XSS, horizontal overflow or remote request."""
    errors, requested_urls = [], []
    context = browser.new_context(**DEVICES[device])
    context.set_default_timeout(TIMEOUT_MILLISECONDS)
    context.on("weberror", lambda error: errors.append(error.error))
    context.on("request", lambda request: requested_urls.append(request.url))
    yield context.new_page()
    for page in context.pages:
        assert page.evaluate("!window.broken && document.documentElement.scrollWidth <= innerWidth")
    assert not errors
    assert all(
        url.startswith(("http://127.0.0.1:", "file:", "data:", "blob:")) for url in requested_urls
    )
    context.close()


def are_labels_inside_image(page):
    return page.locator(".tag rect").evaluate_all("""(tags) => tags.length && tags.every((tag) => {
        const [a, b] = [tag, tag.ownerSVGElement].map((node) => node.getBoundingClientRect());
        const gaps = [a.left - b.left, a.top - b.top, b.right - a.right, b.bottom - a.bottom];
        return Math.min(...gaps) > -1;
    })""")
