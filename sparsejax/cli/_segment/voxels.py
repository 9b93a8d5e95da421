"""The voxels of some points, with the mean of their features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsejax import data


class Voxels(NamedTuple):
    """`V` voxels of `n` points."""

    coords: np.ndarray  # int32 [V, 3]
    means: np.ndarray  # float32 [V, features]
    counts: np.ndarray  # [V]
    chosen: np.ndarray  # [V]; the first point of each
    inverse: np.ndarray  # int32 [n]; each point's voxel


def voxelise(positions: np.ndarray, features: np.ndarray) -> Voxels:
    coords, chosen, inverse = data.grid_sample(positions, 1.0)
    places = inverse.astype(np.intp)  # or each sum would convert it
    counts = np.bincount(places)
    means = np.stack([np.bincount(places, column) / counts for column in features.T], 1, dtype=np.float32)
    return Voxels(coords, means, counts, chosen, inverse)


def joined(parts: Sequence[Voxels]) -> Voxels:
    """The voxels of all the parts' points, in that order. Voxelising at once takes several times the memory."""
    coords, firsts, places = data.grid_sample(np.concatenate([part.coords for part in parts]), 1.0)
    weights = np.concatenate([part.counts for part in parts])
    counts = np.bincount(places, weights)
    columns = np.concatenate([part.means for part in parts]).T
    means = np.stack([np.bincount(places, weights * column) / counts for column in columns], 1, dtype=np.float32)
    voxels_before = np.cumsum([0, *(len(part.coords) for part in parts[:-1])])
    points_before = np.cumsum([0, *(len(part.inverse) for part in parts[:-1])])
    chosen = np.concatenate([part.chosen + start for part, start in zip(parts, points_before, strict=True)])
    inverse = np.concatenate([places[start:][part.inverse] for part, start in zip(parts, voxels_before, strict=True)])
    return Voxels(coords, means, counts, chosen[firsts], inverse)
