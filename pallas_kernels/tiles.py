"""Tile sizes."""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike

SMALLEST_DOT = 16  # Triton multiplies nothing narrower, and its sizes are powers of two


@dataclasses.dataclass(frozen=True)
class Tiles:
    """One program's block: `rows` rows or pairs, by `inputs` and `outputs` channels."""

    rows: int
    inputs: int
    outputs: int
    warps: int = 4
    stages: int = 3


def choose_tiles(dtype: DTypeLike, inputs: int, outputs: int) -> Tiles:
    """Tiles for a group with these channel counts."""
    narrow = jnp.dtype(dtype).itemsize == 2
    return Tiles(64, _cover(inputs, 64 if narrow else 32), _cover(outputs, 128 if narrow else 64))


def _cover(channels: int, most: int) -> int:
    return min(max(1 << (channels - 1).bit_length(), SMALLEST_DOT), most)
