"""Cuts a lattice into boxes that overlap by a margin."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

MARGIN = 16  # voxels
_WIDEST = 2048


class Tile(NamedTuple):
    rows: np.ndarray
    core: np.ndarray  # bool, for each of those; the others are only its surroundings


def tiles(cells: np.ndarray, wanted: np.ndarray, most: int, narrowest: int) -> Iterator[Tile]:
    """Tiles whose cores hold each wanted row once, and which hold all rows within `MARGIN` of their core's box.

    Args:
        cells: integers `[3, n]`, each row's voxel.
        wanted: bool `[n]`.
        most: the rows of a tile.
        narrowest: a core with no longer side is not cut, however many rows its tile has.
    """
    pending = [Tile(np.arange(len(wanted), dtype=np.min_scalar_type(len(wanted))), wanted)]
    while pending:
        tile, low, high = _trimmed(cells, pending.pop())
        axis, side = (high - low).argmax(), (high - low).max() + 1
        if side <= narrowest or (len(tile.rows) <= most and side <= _WIDEST):
            yield tile
            continue
        # Uneven cuts give a whole number of nearly full tiles, where halves could end little more than half full.
        pieces = max(2, math.ceil(len(tile.rows) / (0.85 * most)))
        along = cells[axis][tile.rows]
        sample = along[tile.core][:: tile.core.sum() // 10_000 + 1]
        cut = max(int(np.quantile(sample, pieces // 2 / pieces)), low[axis] + 1)
        for near, own in ((along >= cut - MARGIN, along >= cut), (along < cut + MARGIN, along < cut)):
            pending.append(Tile(tile.rows[near], (tile.core & own)[near]))


def _trimmed(cells: np.ndarray, tile: Tile) -> tuple[Tile, np.ndarray, np.ndarray]:
    """Without the rows that are too far from the core, and with the corners of its box."""
    near, corners = np.ones(len(tile.rows), bool), []
    for axis in cells:
        along = axis[tile.rows]
        own = along[tile.core]
        corners.append((own.min(), own.max()))
        near &= (along >= corners[-1][0] - MARGIN) & (along <= corners[-1][1] + MARGIN)
    low, high = np.transpose(corners)
    return Tile(tile.rows[near], tile.core[near]), low, high
