"""Latency of `serve`: time to the first response, and jitter as a text is typed word by word."""

import functools
import http.client
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import timing
from grounding_jax import Grounder
from grounding_jax.server.service import FindRequest, GroundingService, GroundRequest
from grounding_jax.server.warm_up import warm_up

_ROOT = Path(__file__).parents[1]
_IMAGE = _ROOT / "examples/astronaut.jpg"
_FIRST_QUERY = "the woman in an orange suit"  # It has attributes, so it also runs reranking.
_TEXT = """A smiling woman with short brown hair wears an orange suit with a blue badge and a
silver collar while she sits between a striped flag on a pole and a white model rocket behind a
black helmet on a table"""


def first_answer(checkout: Path | None) -> dict[str, Any]:
    """Times a new server with an empty cache, from launch. The encoders are already downloaded."""
    command = sys.executable, (checkout or _ROOT) / "launch.py", "serve", "--port", "0"
    with tempfile.TemporaryDirectory() as cache:
        start, environment = time.perf_counter(), os.environ | {"GROUNDING_JAX_CACHE": cache}
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, env=environment, text=True
        ) as server:
            try:
                if not (address := server.stdout.readline().strip().partition("//")[2]):
                    raise SystemExit("the server did not start")
                seconds_to_listen = time.perf_counter() - start
                scene = _post_request(address, "/api/scenes", _IMAGE.read_bytes())["scene"]
                body = json.dumps({"text": _FIRST_QUERY}).encode()
                _post_request(address, f"/api/scenes/{scene}/ground", body)
                return {
                    "seconds": time.perf_counter() - start,
                    "seconds_to_listen": seconds_to_listen,
                }
            finally:
                server.kill()


def _post_request(address: str, path: str, body: bytes) -> dict[str, Any]:
    connection = http.client.HTTPConnection(address)
    connection.request("POST", path, body)
    if "error" in (response := json.load(connection.getresponse())):
        raise SystemExit(response["error"])
    return response


def typing() -> dict[str, Any]:
    """Returns each mode's median latency, and its maximum as a multiple of that."""
    grounder, words = Grounder.from_pretrained(), _TEXT.split()
    results = {
        "words": len(words),
        "warm_up_seconds": timing.measure_seconds(lambda: warm_up(grounder)),
    }
    service = GroundingService(grounder)
    scene = service.add_scene(_IMAGE.read_bytes(), _IMAGE.name)["scene"]
    modes = {
        "every": lambda text: service.handle_find_request(scene, FindRequest(text=text)),
        "one": lambda text: service.handle_ground_request(scene, GroundRequest(text=text, top_k=3)),
        "caption": lambda text: service.handle_ground_request(
            scene, GroundRequest(text=text, caption=True, top_k=3)
        ),
    }
    for mode, run_query in modes.items():
        texts = (" ".join(words[:word_count]) for word_count in range(1, len(words) + 1))
        seconds = [timing.measure_seconds(functools.partial(run_query, text)) for text in texts]
        median = statistics.median(seconds)
        results |= {f"{mode}_median_seconds": median, f"{mode}_slowest": max(seconds) / median}
    return results
