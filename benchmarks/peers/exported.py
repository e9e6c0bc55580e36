"""Exports a PyTorch module to ONNX, and runs it on the CPU."""

import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import torch


def export_onnx(model: torch.nn.Module, example: tuple[np.ndarray, ...], path: Path) -> Path:
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(model.eval(), tuple(map(torch.from_numpy, example)), path, dynamo=False)
    return path


def load_onnx(path: Path) -> Callable[..., np.ndarray]:
    """Returns a function of the module's arguments, which gives its first result."""
    options = onnxruntime.SessionOptions()
    # Sessions run one after another, and a finished one's threads would spin on the next's cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    names = [argument.name for argument in session.get_inputs()]
    return lambda *arguments: session.run(None, dict(zip(names, arguments, strict=True)))[0]
