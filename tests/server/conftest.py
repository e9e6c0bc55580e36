import contextlib
import socket
import threading

import httpx
import pytest
import uvicorn

from grounding_jax import Grounder, Grounding, GroundingError
from grounding_jax.few_shot import exemplars
from grounding_jax.server import app
from grounding_jax.text import class_lists
from tests.server import browsers

STUB_SCORES = {"coin": [0.94, 0.9, 0.81, 0.2], "cat": [0.88, 0.1, 0.02], "remote": [0.7]}
BACKGROUND_TOP = 150  # The stub of `find` rejects an exemplar below this y coordinate.


@contextlib.contextmanager
def run_server(grounder, port=0):
    server = uvicorn.Server(uvicorn.Config(app.create_app(grounder), log_level="warning"))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def grounder(thorough_dga):
    return Grounder(thorough_dga)


@pytest.fixture(scope="module")
def address(grounder):
    with run_server(grounder) as address:
        yield address


@pytest.fixture(scope="module")
def client(address):
    with httpx.Client(base_url=address, timeout=120, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module", params=browsers.EXECUTABLES)
def browser(request):
    with browsers.launch_browser(request.param) as browser:
        yield browser


@pytest.fixture
def page(browser, request):
    with browsers.open_page(browser, getattr(request, "param", "narrow")) as page:
        yield page


@pytest.fixture
def fixed(grounder, monkeypatch):
    """Stubs `find` and `ground` with the `STUB_SCORES` entry for each phrase's last word.

    The top score for any other phrase is 0.05. Returns the list that records each query's text.
    """
    query_texts = []

    def make_groundings(text, span):
        label = text[slice(*span)]
        return [
            Grounding(label, span, (60.0 * i + 10, 20, 60 * i + 50, 80), score)
            for i, score in enumerate(STUB_SCORES.get(label.split()[-1], [0.05, 0.03]))
        ]

    def find(scene, text=None, *, like, threshold=0):
        query_texts.append(text)
        for index, (_, box) in enumerate(like or ()):
            if box[1] > BACKGROUND_TOP:
                raise GroundingError(f"example {index + 1}: no object in the box")
        if not text:
            return [Grounding(exemplars.LABEL, (0, 0), box, 0.9) for _, box in like]
        groundings = (
            box
            for span in class_lists.split_class_list(text)
            for box in make_groundings(text, span)
        )
        return sorted(
            (box for box in groundings if box.score >= threshold), key=lambda box: -box.score
        )

    def ground(scene, text, *, caption, top_k):
        query_texts.append(text)
        phrases = grounder._parse_sentence(text, caption).phrases
        return [box for phrase in phrases for box in make_groundings(text, phrase.span)[:top_k]]

    monkeypatch.setattr(grounder, "find", find)
    monkeypatch.setattr(grounder, "ground", ground)
    return query_texts
