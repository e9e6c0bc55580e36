"""Tests of the HTTP API, over a loopback connection."""

import asyncio
import concurrent.futures
import dataclasses
import gc
import io
import json
import threading

import huggingface_hub.constants
import jax
import numpy as np
import pytest
from PIL import Image, ImageOps

from grounding_jax import Grounder, Scene
from grounding_jax.inference.segmentation import SEGMENTER
from grounding_jax.ops import masks
from grounding_jax.runtime import hub
from grounding_jax.server import app, queries, service
from grounding_jax.server.warm_up import warm_up
from tests.conftest import read_jsonl, run_cli


def upload_image(client, image_path):
    return (
        "/api/scenes/" + client.post("/api/scenes", content=image_path.read_bytes()).json()["scene"]
    )


def test_concurrent_clients_each_get_the_results_of_their_query(client, grounder, shapes):
    image_paths = [shapes.parent / record["image"] for record in read_jsonl(shapes)[:8]]
    texts, barrier = [f"the red circle{' left' * i}" for i in range(8)], threading.Barrier(8)

    def run_queries(image_path, text):
        barrier.wait()
        url = f"{upload_image(client, image_path)}/ground"
        return [client.post(url, json={"text": text}).json()["groundings"] for _ in range(3)]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        client_results = list(pool.map(run_queries, image_paths, texts))
    for image_path, text, actual in zip(image_paths, texts, client_results, strict=True):
        expected = json.dumps(
            [dataclasses.asdict(grounding) for grounding in grounder.ground(image_path, text)]
        )
        assert actual == 3 * [json.loads(expected)]
    assert len({actual[0][0]["score"] for actual in client_results}) == 8


def test_scene_cache_evicts_the_least_recently_used(client, image_file):
    def count_live_scenes():
        gc.collect()
        return sum(type(instance) is Scene for instance in gc.get_objects())

    initial_count, evicted_url, retained_url = (
        count_live_scenes(),
        upload_image(client, image_file),
        upload_image(client, image_file),
    )
    for _ in range(200):
        upload_image(client, image_file)
        assert client.get(f"{retained_url}/photo").status_code == 200
    assert "upload the image again" in client.get(f"{evicted_url}/photo").json()["error"]
    assert count_live_scenes() - initial_count <= service.MAX_SCENES


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b'{"text": " "}', 400, "the text is empty"),
        (b'{"text": "???"}', 400, "the text has no words"),
        (b'{"text": "a", "top_k": 0}', 400, "top_k"),
        (b'{"text": "a", "threshold": 2}', 400, "between 0 and 1"),
        (b'{"text": "a", "image": "photo.jpg"}', 400, "no field 'image'"),
        (b'{"text": "\\ud800"}', 400, "Invalid JSON"),
        (b"[" * 9999, 400, "Invalid JSON"),
        (json.dumps({"text": "a" * 2001}).encode(), 400, "limit of 2,000"),
        (b" " * 64_001, 413, "limit of 64,000 bytes"),
    ],
    ids=range(9),
)
def test_invalid_query_returns_one_error(client, image_file, body, status, message):
    response = client.post(f"{upload_image(client, image_file)}/ground", content=body)
    assert response.status_code == status and message in response.json()["error"]


def test_upload_accepts_only_raw_image_bytes(client, image_file, monkeypatch):
    def get_upload_error(**request):
        return client.post("/api/scenes?name=a.jpg", **request).json()["error"]

    assert get_upload_error(content=str(image_file)).startswith("a.jpg: not an image")
    assert "truncated" in get_upload_error(content=image_file.read_bytes()[:-200])
    assert "not a form" in get_upload_error(files={"photo": image_file.read_bytes()})
    monkeypatch.setattr(app, "MAX_IMAGE_BYTES", 100)
    assert "limit of 100" in get_upload_error(
        content=iter([b"a" * 60] * 2)
    )  # No Content-Length header.


def test_preview_applies_the_exif_orientation(client):
    exif, content = Image.Exif(), io.BytesIO()
    exif[274] = 6
    Image.new("RGB", (40, 20)).save(content, "JPEG", exif=exif)
    response_body = client.post("/api/scenes", content=content.getvalue()).json()
    preview = Image.open(
        io.BytesIO(client.get(f"/api/scenes/{response_body['scene']}/photo").content)
    )
    assert (response_body["width"], response_body["height"]) == preview.size == (20, 40)


def test_foreign_host_and_origin_are_rejected(client):
    for headers in ({"host": "site.invalid"}, {"origin": "http://site.invalid"}):
        assert client.get("/", headers=headers).status_code == 403
    assert client.get("/docs").status_code == 404


def test_port_in_use_reports_one_error(address):
    assert "cannot listen on 127.0.0.1" in run_cli("serve", "--port", address.split(":")[-1]).error


def test_query_body_may_start_with_a_bom(client, image_file):
    url, query = f"{upload_image(client, image_file)}/ground", '{"text": "the circle"}'
    plain_response, bom_response = (
        client.post(url, content=query.encode(encoding)) for encoding in ("utf-8", "utf-8-sig")
    )
    assert bom_response.status_code == 200 and bom_response.json() == plain_response.json()


def test_client_disconnect_during_upload_returns_400(grounder):
    events = [
        {"type": "http.disconnect"},
        {"type": "http.request", "body": b"half", "more_body": True},
    ]
    scope = {"type": "http", "method": "POST", "path": "/api/scenes", "query_string": b""}
    sent_messages = []

    async def receive():
        return events.pop()

    async def send(message):
        sent_messages.append(message)

    request = app.create_app(grounder)(
        scope | {"headers": [(b"host", b"localhost")]}, receive, send
    )
    # Playwright already runs an event loop in this thread.
    with concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, request).result()
    assert sent_messages[0]["status"] == 400


def test_find_returns_masks_and_warnings_for_each_query(client, grounder, image_file, segmenter):
    def post_find_query(text, **fields):
        return client.post(
            f"{upload_image(client, image_file)}/find", json={"text": text, **fields}
        ).json()

    expected = grounder.find(image_file, "circles", threshold=0, masks=True)
    response_body = post_find_query("circles", threshold=0, masks=True)
    assert len(expected) > 1 and not response_body["warnings"]
    for expected_grounding, actual_grounding in zip(
        expected, response_body["groundings"], strict=True
    ):
        np.testing.assert_array_equal(
            masks.decode_rle(actual_grounding["mask"]), expected_grounding.mask
        )
    for _ in range(2):  # The log deduplicates warnings; responses must not.
        assert "read English" in post_find_query("собака")["warnings"][0]
    assert client.get("/samples/README.md").status_code == 404


def test_response_has_each_phrases_match_count_and_alternatives(client, image_file, fixed):
    url = upload_image(client, image_file)
    query = {"text": "zebra, cat, coin", "threshold": 0.4, "top_k": 2}
    response_body = client.post(f"{url}/find", json=query).json()
    assert [box["score"] for box in response_body["groundings"]] == [0.94, 0.9, 0.88]
    assert [
        (
            phrase["label"],
            phrase["count"],
            [alternative["score"] for alternative in phrase["others"]],
        )
        for phrase in response_body["phrases"]
    ] == [("zebra", 0, [0.05, 0.03]), ("cat", 1, [0.1, 0.02]), ("coin", 3, [0.81, 0.2])]


def test_exemplar_may_come_from_another_scene(client, grounder, image_file, tmp_path):
    ImageOps.mirror(Image.open(image_file)).save(mirrored_path := tmp_path / "other.png")
    url, box = (
        upload_image(client, mirrored_path),
        grounder.find(image_file, "a circle", threshold=0)[0].box,
    )

    def post_find_query(**exemplar):
        return client.post(f"{url}/find", json={"like": [exemplar], "threshold": 0})

    response_body = post_find_query(
        box=box, scene=upload_image(client, image_file).split("/")[-1]
    ).json()
    expected = grounder.find(mirrored_path, like=[(image_file, box)], threshold=0)
    assert [grounding["score"] for grounding in response_body["groundings"]] == [
        grounding.score for grounding in expected
    ]
    assert response_body["phrases"][0]["label"] == "like the example" and expected
    assert post_find_query(box=box, scene="forgotten").status_code == 404
    error_body = post_find_query(box=[300, 300, 400, 400]).json()
    assert "example 1" in error_body["error"] and error_body["like_index"] == 0
    assert "the text is empty" in client.post(f"{url}/find", json={}).json()["error"]


def test_custom_class_explanation_has_no_steps(grounder, shapes, image_file):
    records = read_jsonl(shapes)[:3]
    boxes = [[region["box"] for region in record["regions"]] for record in records]
    image_paths, labels = (
        [shapes.parent / record["image"] for record in records],
        [["RBC"] * len(image_boxes) for image_boxes in boxes],
    )
    fitted_grounder = grounder.teach(image_paths, boxes, labels, classes={"RBC": "a red circle"})
    scene, request = (
        fitted_grounder.encode(image_file),
        queries.FindRequest(text="RBC, a square", threshold=0),
    )
    phrases = queries.run_find_request(fitted_grounder, scene, request)
    explanation = queries.explain_find_results(fitted_grounder, scene, request.text, phrases, 0)
    assert [bool(trace.steps) for trace in explanation.traces] == [False, True]
    assert f"{phrases[0].groundings[0].score:.2f}" in explanation.html()
    class_threshold = fitted_grounder._engine.custom_detector.lookup_class("RBC").threshold
    assert explanation.default_thresholds[phrases[0].span] == class_threshold


def test_segmenter_download_size_is_zero_once_weights_are_cached(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    assert service.get_segmenter_download_megabytes() > 0
    repo = tmp_path / f"models--{SEGMENTER.replace('/', '--')}"
    (snapshot_directory := repo / "snapshots" / hub._PINNED_REVISIONS[SEGMENTER]).mkdir(
        parents=True
    )
    (snapshot_directory / "model.safetensors").touch()
    assert service.get_segmenter_download_megabytes() == 0


def test_error_response_is_html_only_if_the_client_accepts_html(client):
    url, html_headers = "/api/scenes/gone/explanation?text=a", {"accept": "text/html,*/*"}
    assert "upload the image again" in client.get(url).json()["error"]
    response = client.get(url, headers=html_headers)
    assert response.status_code == 404 and "no longer has this photo" in response.text
    assert "top_k: " in client.get(f"{url}&top_k=0", headers=html_headers).text


def test_slow_query_does_not_block_other_queries(client, grounder, image_file, monkeypatch):
    original_ground, started_event, resume_event = (
        grounder.ground,
        threading.Event(),
        threading.Event(),
    )

    def ground_with_blocking(scene, text, **options):
        if text == "slow":
            started_event.set()
            resume_event.wait(100)
        return original_ground(scene, text, **options)

    monkeypatch.setattr(grounder, "ground", ground_with_blocking)
    url = f"{upload_image(client, image_file)}/ground"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        slow_future = pool.submit(client.post, url, json={"text": "slow"})
        started_event.wait(100)
        assert client.post(url, json={"text": "quick"}).is_success and not slow_future.done()
        resume_event.set()


@pytest.mark.exhaustive
def test_no_query_compiles_after_warm_up(dga_run, image_file):
    warm_up(grounder := Grounder(dga_run))
    grounding_service, events = service.GroundingService(grounder), []

    def record_event(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    scene_key = grounding_service.add_scene(image_file.read_bytes(), "")["scene"]
    for word_count in (1, 2, 7, 16, 17, 33, 64):
        words = [f"{'xyz'[index % 3]}{word_count}{index}" for index in range(word_count)]
        text, bracketed_text = " ".join(words), " ".join(f"[{word}]" for word in words[:32])
        grounding_service.handle_find_request(scene_key, service.FindRequest(text=text))
        for caption_text in (text, bracketed_text):
            grounding_service.handle_ground_request(
                scene_key, service.GroundRequest(text=caption_text, caption=True, top_k=3)
            )
        grounding_service.render_explanation(scene_key, text, None, caption=False, every=False)
    serving_events = list(events)
    grounder.ground(image_file, "x " * 70)
    jax.monitoring.unregister_event_duration_listener(record_event)
    assert not serving_events and any("compile" in event for event in events)
