"""Converts our weights and batches to PyTorch tensors, for both training peers."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from grounding_jax.runtime.weights import Weights

Tensors = dict[str, Tensor]


def load_linear(weights: Weights, name: str) -> nn.Linear:
    has_bias = f"{name}.bias" in weights
    layer = nn.Linear(*weights[f"{name}.kernel"].shape, bias=has_bias)
    layer.weight = load_parameter(weights, f"{name}.kernel")
    if has_bias:
        layer.bias = load_parameter(weights, f"{name}.bias")
    return layer


def load_parameter(weights: Weights, name: str) -> nn.Parameter:
    """Returns a parameter that records `name`, so that the gradients can be compared."""
    parameter = nn.Parameter(torch.from_numpy(np.array(to_torch_layout(weights, name), order="C")))
    parameter.weight_name = name
    return parameter


def to_torch_layout(weights: Weights, name: str) -> np.ndarray:
    return np.asarray(weights[name]).T if name.endswith(".kernel") else np.asarray(weights[name])


def to_tensors(
    batch: Any, image_fields: dict[str, Any], row_fields: dict[str, Any], shared: bool
) -> Tensors:
    """Drops the padding rows and image slots. Unless `shared`, each row has its own image."""
    rows = np.flatnonzero(batch.phrases.mask.any(1))
    image_slots, image_indices = batch.image[rows], np.arange(len(rows))
    if shared:
        image_slots, image_indices = np.unique(image_slots, return_inverse=True)
    fields = {name: x[image_slots] for name, x in image_fields.items()}
    fields |= {name: x[rows] for name, x in row_fields.items()} | {"image": image_indices}
    wider_dtypes = {np.dtype("float16"): np.float32, np.dtype("int32"): np.int64}
    return {
        name: torch.from_numpy(x.astype(wider_dtypes.get(x.dtype, x.dtype)))
        for name, x in fields.items()
    }


def masked_softmax(logits: Tensor, mask: Tensor) -> Tensor:
    return logits.masked_fill(~mask, -1e9).softmax(-1)
