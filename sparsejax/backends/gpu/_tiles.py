"""The caller's choice of tile sizes for the GPU kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, NamedTuple

import numpy as np

from sparsejax._core import jax_compat
from sparsejax.backends._backend import Tiles

_SIZES = (16, 32, 64, 128, 256)
_TILE_CHOICES = {
    "rows": _SIZES,
    "inputs": _SIZES,
    "outputs": _SIZES,
    "warps": (1, 2, 4, 8, 16),
    "stages": tuple(range(1, 9)),
    "splits": tuple(range(1, 65)),
}
_tiles = jax_compat.Setting[Tiles](())

Pass = Literal["forward", "feature_grad", "kernel_grad", "pool", "edge_dots"]


class Work(NamedTuple):
    """One launch that is cut into tiles."""

    kind: Pass
    dtype: np.dtype
    kernel_shape: tuple[int, ...]  # taps, a group's inputs, and outputs; `feature_grad` has the channels exchanged
    groups: int
    rows: int  # the capacity of the edges' targets, which for `feature_grad` are the layer's inputs
    capability: int


@contextmanager
def gpu_tiles(
    *,
    rows: int | None = None,
    inputs: int | None = None,
    outputs: int | None = None,
    warps: int | None = None,
    stages: int | None = None,
    splits: int | None = None,
) -> Iterator[None]:
    """A context that overrides the GPU kernels' tile sizes, in both passes. It is part of `jit`'s cache key.

    A tile is the share of the work that one GPU program does. A size left as `None` is chosen from the layer's shape.

    Args:
        rows: a tile's output rows, or for the kernel's gradient its pairs; a power of two from 16 to 256.
        inputs, outputs: a tile's input and output channels; powers of two from 16 to 256.
        warps: how many warps run a tile; a power of two up to 16.
        stages: the depth of the pipeline of loads, up to 8. Five keep two steps' loads in flight.
        splits: into how many partial sums a tile's taps, or on average a tap's pairs, are cut; up to 64.
    """
    values = zip(_TILE_CHOICES, (rows, inputs, outputs, warps, stages, splits), strict=True)
    given = {name: value for name, value in values if value is not None}
    for name, value in given.items():
        choices = _TILE_CHOICES[name]
        if type(value) is not int or value not in choices:
            allowed = f"one of {choices}" if len(choices) < 8 else f"from 1 to {choices[-1]}"
            raise ValueError(f"{name} must be an int, {allowed}; got {value!r}")
    with _tiles.set_to(tuple(sorted((dict(_tiles.value) | given).items()))):
        yield


def requested_tiles() -> Tiles:
    return _tiles.value


def given_sizes(tiles: Tiles, work: Work) -> dict[str, int]:
    """Those that the caller has chosen for this launch."""
    return dict(tiles)
