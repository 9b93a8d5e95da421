"""Parts of the training files, each changed at random as a whole, with the terrain that is then found under it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparsejax import data
from sparsejax.cli._segment import variations
from sparsejax.cli._segment.clouds import Cloud, Points
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.terrain import Terrain, cell_in_voxels
from sparsejax.lidar._scan import NO_CODE, chunks

_CELLS = 96  # of the terrain, along a scene
_MOST_POINTS = 150_000
_COLUMN = 8  # voxels
_FINEST = 0.25  # voxels; closer points would tell a voxel little that is new
_BALANCE = 0.7  # a class is in the middle as often as this power of its number of points says
_LEAST_SHARE = 0.25  # of what it would have if all classes were alike


class Scene(NamedTuple):
    points: Points
    targets: np.ndarray  # int32 [n]; indices of classes, or NO_CODE
    centres: np.ndarray  # the rows on which a crop may be centred
    density: float  # the points over a voxel's base


class _Source:
    """A labelled cloud, thinned and sorted into square columns, so a scene costs no more in a large or dense one."""

    def __init__(self, cloud: Cloud, targets: np.ndarray, classes: int) -> None:
        self.cloud, self.targets = cloud, targets
        keys = np.concatenate([_key(*_column(cloud.positions(rows)).T) for rows in chunks(len(cloud))])
        order = np.argsort(keys, kind="stable").astype(np.min_scalar_type(len(cloud)))
        self._rows = np.concatenate([self._thinned(order[part]) for part in chunks(len(order))])
        self._keys = keys[self._rows]
        self.density = len(self._keys) / (np.count_nonzero(np.diff(self._keys)) + 1) / _COLUMN**2
        by_class = self._rows[np.argsort(targets[self._rows], kind="stable")]
        self.rows_of_class = np.split(by_class, np.searchsorted(targets[by_class], np.arange(classes)))[1:]

    def around(self, centre: int, width: float) -> np.ndarray:
        """The rows of the columns in a square about a point. A square with too many is narrowed."""
        middle, reach = self.cloud.positions(np.array([centre]))[0], width / 2
        while True:
            low, high = _column(middle - reach), _column(middle + reach)
            strips = np.arange(low[0], high[0] + 1)
            starts, ends = (np.searchsorted(self._keys, _key(strips, y)) for y in (low[1], high[1] + 1))
            if (ends - starts).sum() <= _MOST_POINTS or reach <= _COLUMN / 2:
                return np.concatenate([self._rows[start:end] for start, end in zip(starts, ends, strict=True)])
            reach *= 0.8

    def _thinned(self, rows: np.ndarray) -> np.ndarray:
        order = labelled_first(self.targets[rows])
        return rows[np.sort(order[data.grid_sample(self.cloud.positions(rows[order]), _FINEST)[1]])]


def labelled_first(targets: np.ndarray) -> np.ndarray:
    """An order of the rows. A voxel stands for its first point, which should have a label if any has."""
    return np.argsort(targets == NO_CODE, kind="stable")


def _column(positions: np.ndarray) -> np.ndarray:
    return np.floor(positions[..., :2] / _COLUMN).astype(np.int64)


def _key(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x * 2**32 + y


class Scenes:
    """Makes them from the training files. A rare class is in the middle more often than its share of the points.

    Args:
        clouds: each with its points' targets, which are indices of the design's classes or `NO_CODE`.
        design: of the model that is trained.
        width: of a crop, in voxels.
    """

    def __init__(self, clouds: Sequence[tuple[Cloud, np.ndarray]], design: Design, width: float) -> None:
        self._sources = [_Source(cloud, targets, len(design.classes)) for cloud, targets in clouds]
        self._design, self._width = design, max(width, _CELLS * cell_in_voxels(design.voxel_size))
        counts = np.array([[len(rows) for rows in source.rows_of_class] for source in self._sources])
        totals = np.maximum(counts.sum(0), 1)
        shares = np.maximum(totals**_BALANCE / (totals**_BALANCE).sum(), _LEAST_SHARE / len(totals))
        self._favour = shares / totals  # of one point of each class
        self._shares = counts * self._favour / (counts * self._favour).sum()

    def make(self, rng: np.random.Generator) -> Scene:
        number, target = np.unravel_index(rng.choice(self._shares.size, p=self._shares.ravel()), self._shares.shape)
        source = self._sources[number]
        centre = int(rng.choice(source.rows_of_class[target]))
        rows, share = source.around(centre, self._width), variations.kept_share(source.density, rng)
        rows = rows[(rng.random(len(rows)) < share) | (rows == centre)]
        copied, lifts = variations.strays(len(rows), rng)
        targets = np.concatenate([source.targets[rows], np.full(len(copied), NO_CODE, np.int32)])
        positions, columns = source.cloud.points(np.concatenate([rows, rows[copied]]))
        positions -= source.cloud.positions(np.array([centre]))
        positions[len(rows) :, 2] += lifts
        positions[:, 2] += variations.relief(positions, rng)
        positions -= [along.min() for along in positions.T]
        if "terrain" in self._design.inputs:
            terrain, nothing = Terrain(positions.__getitem__, len(positions), self._design.voxel_size), positions[:0]
            columns["terrain"] = terrain.heights(nothing, nothing)[0]
        favour = np.where(targets == NO_CODE, 0, self._favour[targets])
        centres = np.append(rng.choice(len(targets), 3, p=favour / favour.sum()), np.flatnonzero(rows == centre))
        return Scene(Points(positions, columns), targets, centres, source.density * share)
