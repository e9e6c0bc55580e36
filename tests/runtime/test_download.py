"""Downloads by the real Hub client from a mock Hub on loopback that injects network faults."""

import hashlib
import http.server
import json
import threading
import time
from pathlib import Path

import huggingface_hub.constants
import pytest

from grounding_jax import GroundingError
from grounding_jax.encoders import loading

REPO, COMMIT = "someone/encoder", "a" * 40


class MockHubHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        files, fault, path = self.server.files, self.server.fault, self.path.split("?")[0]
        listing = [
            {"type": "file", "path": name, "rfilename": name, "size": len(content), "oid": COMMIT}
            for name, content in files.items()
        ]
        metadata = listing if "/tree/" in path else {"id": REPO, "sha": COMMIT, "siblings": listing}
        name = path.rsplit("/")[-1]
        body = files.get(name) or json.dumps(metadata).encode()
        is_weights_request = name == loading.WEIGHTS_FILE_NAME and self.command == "GET"
        self.send_response(
            503 if fault == "down" or (is_weights_request and fault == "refused") else 200
        )
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            # After one truncated response, send no bytes, or the client retries indefinitely.
            self.wfile.write(
                body[: self.server.bytes_left] if is_weights_request and fault else body
            )
            self.server.bytes_left *= not is_weights_request

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(encoders, tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        directory = Path(encoders["features.resnet"])
        server.files = {path.name: path.read_bytes() for path in directory.iterdir()}
        server.bytes_left, address = 1000, f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda _: None)  # Skips the client's retry backoff.
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("fault", ["down", "refused", "cut off"])
def test_a_failed_download_raises_one_error_and_a_retry_completes(hub, fault):
    resolve_directory, hub.fault = loading.resolve_directory.__wrapped__, fault
    with pytest.raises(
        GroundingError, match=rf"could not be downloaded .*\(\w+: .+\).* `hf download {REPO}`"
    ):
        resolve_directory(REPO)
    hub.fault = None
    assert (resolve_directory(REPO) / loading.WEIGHTS_FILE_NAME).read_bytes() == hub.files[
        loading.WEIGHTS_FILE_NAME
    ]
    hub.fault = "down"
    assert (resolve_directory(REPO) / "config.json").exists()


@pytest.mark.parametrize("setting", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_a_download_succeeds_with_a_timeout_of_decades(hub, monkeypatch, setting):
    hub.fault = None
    monkeypatch.setattr(huggingface_hub.constants, setting, 1_500_000_000)
    directory = loading.resolve_directory.__wrapped__(REPO)
    assert (directory / loading.WEIGHTS_FILE_NAME).read_bytes() == hub.files[
        loading.WEIGHTS_FILE_NAME
    ]
