"""Runs the page's sample queries on the shipped models, with the page's request parameters."""

import numpy as np
import pytest

from grounding_jax import Grounder
from grounding_jax.ops.boxes import iou
from grounding_jax.server import samples
from grounding_jax.server.queries import FindRequest, GroundRequest
from grounding_jax.server.service import GroundingService

pytestmark = [pytest.mark.real_weights, pytest.mark.shipped]

# Model-labelled, by inspecting the images. An integer is the expected count of distinct boxes.
WOMAN, FLAG, ROCKET = (20, 15, 365, 512), (0, 0, 95, 512), (355, 0, 465, 290)
CUP, COFFEE = (170, 18, 410, 305), (204, 92, 372, 192)
EXPECTED_BOXES = {
    "the flag left of the woman in an orange suit": [FLAG],
    "A woman sits between a flag and a model rocket": [WOMAN, FLAG, ROCKET],
    "a zebra": 0,
    "coins": 24,
    "the coin at the bottom right": [(672, 496, 762, 578)],
    "the coffee in the cup": [COFFEE],
    "a cup of coffee": [CUP, COFFEE],
    "a bicycle": 0,
}


def test_every_sample_query_returns_the_expected_boxes():
    service = GroundingService(Grounder.from_pretrained())
    for file_name, queries in samples.QUERIES.items():
        scene_key = service.add_scene(
            (samples.IMAGE_DIRECTORY / file_name).read_bytes(), file_name
        )["scene"]
        for mode, text in queries:
            fields = {"text": text, "threshold": service.threshold}
            if mode == "caption":
                response = service.handle_ground_request(
                    scene_key, GroundRequest(**fields, caption=True)
                )
            else:
                response = service.handle_find_request(
                    scene_key, FindRequest(**fields, top_k=1 if mode == "one" else None)
                )
            boxes = np.reshape([grounding["box"] for grounding in response["groundings"]], (-1, 4))
            if isinstance(expected := EXPECTED_BOXES[text], int):
                assert len(boxes) == expected == (iou(boxes[:, None], boxes) > 0.1).sum(), text
            else:
                assert (
                    len(boxes) == len(expected) and (iou(boxes, np.array(expected)) >= 0.5).all()
                ), text
