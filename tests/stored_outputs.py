"""Computes the outputs that tests/stored/v4/pretrained/expected.json records.

It uses only the public API, so it also runs on the release that wrote the samples. The samples
name their encoders by relative paths, so the working directory must be theirs.
"""

from grounding_jax import Grounder

IMAGE = "shapes_images/0-000008.png"
EXPRESSIONS = ["circle", "the red triangle", "the circle left of the triangle above the square"]
CAPTIONS = ["[a red triangle] above [the yellow circle] left of [a square]"]


def compute_dga_outputs(model):
    grounder = Grounder.from_pretrained(model)
    scene = grounder.encode(IMAGE)
    return {
        "ground": _to_rows(grounder.ground(scene, EXPRESSIONS, top_k=3)),
        "find": _to_rows(grounder.find(scene, EXPRESSIONS, threshold=0)),
    }


def compute_dign_outputs(model):
    grounder = Grounder.from_pretrained(model)
    return {"ground": _to_rows(grounder.ground(IMAGE, CAPTIONS, caption=True, top_k=3))}


def compute_taught_outputs(model):
    grounder = Grounder.from_pretrained(model)
    scene = grounder.encode(IMAGE)
    return {
        "find": _to_rows([grounder.find(scene, threshold=0)]),
        "ground": _to_rows(grounder.ground(scene, ["the widget above the circle"], top_k=3)),
    }


def _to_rows(answers):
    """Returns [label, x1, y1, x2, y2, score] for each grounding of each answer."""
    return [[x.label, *map(float, x.box), float(x.score)] for answer in answers for x in answer]
