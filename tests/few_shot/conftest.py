"""Images of coloured squares, and fake proposals that, unlike random weights, encode colour."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from grounding_jax import Grounder
from grounding_jax.few_shot import proposals

IMAGE_SIZE, SQUARE_SIZE = 120, 20
CLASS_COLOURS = {"red_thing": (220, 30, 30), "Blue, tall": (30, 30, 220), None: (30, 200, 30)}
CLASS_NAMES = sorted(filter(None, CLASS_COLOURS), key=str.lower)


def make_labelled_image(seed, square_size=SQUARE_SIZE, image_size=IMAGE_SIZE):
    """Draws two squares per class and two distractors. A blue box extends below its square."""
    rng, image = np.random.default_rng(seed), Image.new("RGB", (image_size, image_size), "grey")
    cells, boxes, labels = rng.permutation(9), [], []
    for cell, name in zip(cells, [*CLASS_COLOURS] * 2, strict=False):
        x, y = (np.array(divmod(cell, 3)) * image_size // 3 + rng.integers(4, 10, 2)).tolist()
        image.paste(CLASS_COLOURS[name], (x, y, x + square_size, y + square_size))
        if name:
            boxes.append([x, y, x + square_size, y + square_size * (1.4 if "tall" in name else 1)])
            labels.append(name)
    return image, boxes, labels


def _make_grid_proposals(encoders, scene):
    """Returns boxes of 1/6 of the image's side, with their quadrants' mean colours as features."""
    image = Image.open(io.BytesIO(scene.preview)).resize((24, 24), Image.Resampling.BOX)
    corners = np.array([(x, y) for x in range(21) for y in range(21)])
    patches = [np.asarray(image, float)[y : y + 4, x : x + 4] for x, y in corners]
    features = np.reshape(patches, (-1, 2, 2, 2, 2, 3)).mean((2, 4)).reshape(len(corners), -1)
    keys = np.random.default_rng(0).normal(size=(3, encoders.detector.head.key_width))
    colours = (np.mean(patches, (1, 2)) - 128) / 50
    zeros = np.zeros(len(corners))
    return proposals.ImageProposals(
        np.float32(np.c_[corners, corners + 4] / 24),
        np.float16(np.tile(features, 8)),
        np.float16(colours @ keys + 0.01),
        zeros,
        zeros.astype(int),
    )


@pytest.fixture(scope="package", autouse=True)
def grid():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(proposals, "_extract_scene_proposals", _make_grid_proposals)
        yield


def write_coco_dataset(directory, seeds, file_name="boxes.json"):
    images, annotations = [], []
    directory.mkdir(exist_ok=True)
    for seed in seeds:
        image, boxes, labels = make_labelled_image(seed)
        image.save(directory / f"{seed}.png")
        images.append(
            {"id": seed, "file_name": f"{seed}.png", "width": IMAGE_SIZE, "height": IMAGE_SIZE}
        )
        for (x1, y1, x2, y2), label in zip(boxes, labels, strict=True):
            ids = {
                "id": len(annotations),
                "image_id": seed,
                "category_id": CLASS_NAMES.index(label),
            }
            annotations.append(ids | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": index, "name": label} for index, label in enumerate(CLASS_NAMES)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (directory / file_name).write_text(json.dumps(content))
    return directory / file_name


@pytest.fixture(scope="package")
def base(dga_run):
    return Grounder(dga_run)


@pytest.fixture(scope="package")
def taught(base, grid):
    return base.teach(*map(list, zip(*map(make_labelled_image, range(8)), strict=True)))
