"""Reads the arrays and checkpoints that people have. Every problem ends the program with one line."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from flax import nnx

from sparsejax import interop

Model = TypeVar("Model", bound=nnx.Module)
_NUMPY, _TORCH = (".npz", ".npy"), (".pt", ".pth", ".ckpt")


def fail(path: Path, cause: object) -> NoReturn:
    sys.exit(f"error: {path}: {' '.join(str(cause).split())}")


def is_numpy(path: Path) -> bool:
    return path.suffix.lower() in _NUMPY


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """The arrays of an `.npz`, or that of an `.npy` under the name `""`."""
    if not path.is_file():
        fail(path, "no such file")
    try:
        stored = np.load(path)
        return {"": stored} if isinstance(stored, np.ndarray) else {name: np.asarray(stored[name]) for name in stored}
    except Exception:  # from zipfile, zlib or NumPy
        fail(path, "cut off, or not a NumPy file of plain arrays")


def load_weights(model: Model, path: Path, source: str) -> Model:
    """Fills the model from an `.npz` of a torch state, or from a torch checkpoint."""
    state = read_arrays(path) if is_numpy(path) else _read_torch(path)
    try:
        # DataParallel puts `module.` before every name.
        return interop.load_state_dict(model, state, source=source, rename=lambda name: name.removeprefix("module."))
    except (TypeError, ValueError) as error:
        fail(path, f"not weights of {type(model).__name__}: {error}")


def _read_torch(path: Path) -> Any:
    if path.suffix.lower() not in _TORCH:
        fail(path, f"weights must be .npz, or torch's {', '.join(_TORCH)}")
    if not path.is_file():
        fail(path, "no such file")
    try:
        import torch
    except ImportError:
        fail(path, "reading it needs torch (a CPU build will do); or save its state with numpy.savez, and pass that")
    try:
        state = torch.load(path, map_location="cpu", weights_only=True)  # which runs no code from the file
    except Exception as error:  # torch has no common exception
        fail(path, f"cut off, or not a torch checkpoint of plain tensors ({type(error).__name__})")
    for key in ("state_dict", "model_state_dict", "model"):  # where training loops keep it
        if isinstance(state, Mapping) and isinstance(state.get(key), Mapping):
            return state[key]
    return state
