"""Names the layer that overflowed. A record holds only numbers, so the layer marks it with a hash of its place.

A layer knows nothing of its model. An id of its own would not do: two models of one architecture would no longer be
the same pytree. So while it is traced, it finds the model among its callers.
"""

import sys
import traceback
import zlib
from collections.abc import Mapping

from flax import nnx

from sparsejax._core.faults import MOST_MARKS
from sparsejax.nn._base import GeneratingModule, generating_layers, named_modules


def mark_of(layer: GeneratingModule) -> int:
    """By its path in the outermost module that holds it and is running."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = [frame.f_locals.get("self") for frame in frames if frame.f_code.co_varnames[:1] == ("self",)]
    for caller in reversed(callers):
        layers = generating_layers(caller) if isinstance(caller, nnx.Module) else {}
        for path, held in layers.items():
            if held is layer:
                return _mark(layers, path)
    return _mark({"": layer}, "")


def marked_layers(model: nnx.Module, mark: int, capacity: int) -> list[str]:
    """The paths of the layers that may have left this mark, when they had room for `capacity`.

    There are several only if like parts of the model ran apart from it, as each does under its own `remat`.
    """
    suspects = set()
    for part in named_modules(model).values():
        layers = generating_layers(part)
        suspects |= {id(layer) for path, layer in layers.items() if _mark(layers, path) == mark}
    found = {path: layer.capacity for path, layer in generating_layers(model).items() if id(layer) in suspects}
    return [path for path, own in found.items() if len(found) == 1 or not isinstance(own, int) or own == capacity]


def _mark(layers: Mapping[str, GeneratingModule], path: str) -> int:
    outline = [(name, type(layer).__name__) for name, layer in layers.items()]
    return 1 + zlib.crc32(repr((outline, path)).encode()) % MOST_MARKS
