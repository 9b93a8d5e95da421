"""A scan as the network takes it: positions in voxels, and the features of points and of voxels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from sparsejax import data
from sparsejax.cli._errors import Refusal
from sparsejax.lidar._scan import Rows, Scan

POINT_FEATURES = 7
INTENSITY_LIMIT = 4  # standard deviations
_WIDEST = 2**28  # voxels


class Cloud:
    """The points of a scan that are `seen`, numbered from 0, on a lattice that starts at their corner."""

    def __init__(self, scan: Scan, seen: np.ndarray, voxel_size: float) -> None:
        self.name = scan.path.name
        rows = slice(None) if seen.all() else seen
        self._stored, self._intensity, self._echoes = scan.stored[rows], scan.intensity[rows], scan.echoes[rows]
        self._step = scan.step_in_metres / voxel_size
        self._corner, far = (np.array([float(end(axis)) for axis in self._stored.T]) for end in (np.min, np.max))
        if (widest := abs((far - self._corner) * self._step).max()) > _WIDEST:
            raise Refusal(scan.path, f"it is {widest:.2g} voxels wide, and the limit is 2^28; are its points damaged?")
        # Scanners differ in their range of intensities.
        self._mean, self._deviation = self._intensity.mean(dtype=float), self._intensity.std(dtype=float) + 1e-9

    def __len__(self) -> int:
        return len(self._stored)

    def positions(self, rows: Rows) -> np.ndarray:
        """float64 `[n, 3]`, in voxels."""
        return (self._stored[rows] - self._corner) * self._step

    def attributes(self, rows: Rows) -> np.ndarray:
        """float32 `[n, 3]`: the standardised intensity, and the two flags of `Scan.echoes`."""
        intensity = ((self._intensity[rows] - self._mean) / self._deviation).clip(-INTENSITY_LIMIT, INTENSITY_LIMIT)
        return np.column_stack([intensity.astype(np.float32), self._echoes[rows]])


def point_features(positions: Any, attributes: Any) -> Any:
    """`[n, POINT_FEATURES]`, in NumPy or JAX: the place in the voxel, its height squared, and the attributes."""
    xp = positions.__array_namespace__()
    place = 2 * (positions - xp.floor(positions)).astype(np.float32) - 1
    return xp.concatenate([place, place[:, 2:] ** 2, attributes], axis=1)


class Voxels(NamedTuple):
    """`V` voxels of `n` points."""

    coords: np.ndarray  # int32 [V, 3]
    means: np.ndarray  # float32 [V, POINT_FEATURES]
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
