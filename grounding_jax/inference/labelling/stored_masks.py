"""Adds masks to the objects of `label`, and reuses those that an earlier job stored."""

from collections.abc import Callable

from PIL import Image

from grounding_jax.inference.journal import Result
from grounding_jax.inference.segmentation import MaskPredictor
from grounding_jax.ops import masks
from grounding_jax.results import Grounding


def attach_masks(
    result: Result,
    get_image: Callable[[], Image.Image],
    load_mask_predictor: Callable[[], MaskPredictor],
) -> Result:
    """Returns `result` with a mask for each object. Boxes with no stored mask are segmented."""
    masks_by_box = dict(result["masks"])
    if missing_boxes := sorted(
        {labelled_object.box for labelled_object in result["objects"]} - masks_by_box.keys()
    ):
        prompts = [Grounding("", (0, 0), box, 1) for box in missing_boxes]
        for grounding in load_mask_predictor().segment_image(get_image(), prompts):
            assert grounding.mask is not None
            masks_by_box[grounding.box] = masks.encode_rle(grounding.mask)
    objects = [
        labelled_object._replace(mask=masks_by_box[labelled_object.box])
        for labelled_object in result["objects"]
    ]
    return result | {"objects": objects, "masks": list(masks_by_box.items())}
