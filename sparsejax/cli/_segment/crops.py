"""Random windows of the training files."""

from collections.abc import Sequence

import numpy as np

import sparsejax as sj
from sparsejax import data
from sparsejax.cli._segment.voxels import Cloud, point_features, voxelise
from sparsejax.lidar._scan import NO_CODE, chunks

WINDOWS = 3  # in a batch
WINDOW_VOXELS = 4096
_WINDOW_POINTS = 24 * WINDOW_VOXELS
_WIDEST = 2048  # voxels
_COLUMN = 8  # voxels
_FINEST = 0.25  # voxels; closer points would tell a voxel little that is new

Arrays = dict[str, np.ndarray]


class _Source:
    """A labelled cloud, thinned and sorted into square columns, so a window costs no more in a large or dense one."""

    def __init__(self, cloud: Cloud, targets: np.ndarray) -> None:
        self.cloud, self.targets = cloud, targets
        keys = np.concatenate([_key(*_column(cloud.positions(rows)).T) for rows in chunks(len(cloud))])
        order = np.argsort(keys, kind="stable").astype(np.min_scalar_type(len(cloud)))
        self._rows = np.concatenate([self._thinned(order[part]) for part in chunks(len(order))])
        self._keys = keys[self._rows]
        self.labelled = self._rows[targets[self._rows] != NO_CODE]

    def labelled_first(self, rows: np.ndarray) -> np.ndarray:
        """An order of the rows. A voxel stands for its first point, which should have a label if any has."""
        return np.argsort(self.targets[rows] == NO_CODE, kind="stable")

    def around(self, centre: int, width: float) -> tuple[np.ndarray, np.ndarray]:
        """The rows in a square about a point, and their positions from it. A square with too many is narrowed."""
        middle, reach = self.cloud.positions(np.array([centre]))[0], width / 2
        while True:
            low, high = _column(middle - reach), _column(middle + reach)
            strips = np.arange(low[0], high[0] + 1)
            starts, ends = (np.searchsorted(self._keys, _key(strips, y)) for y in (low[1], high[1] + 1))
            if (ends - starts).sum() <= _WINDOW_POINTS or reach <= _COLUMN / 2:
                break
            reach *= 0.8
        rows = np.concatenate([self._rows[start:end] for start, end in zip(starts, ends, strict=True)])
        positions = self.cloud.positions(rows) - middle
        inside = np.maximum(abs(positions[:, 0]), abs(positions[:, 1])) <= reach
        return rows[inside], positions[inside]

    def _thinned(self, rows: np.ndarray) -> np.ndarray:
        order = self.labelled_first(rows)
        return rows[np.sort(order[data.grid_sample(self.cloud.positions(rows[order]), _FINEST)[1]])]


def _column(positions: np.ndarray) -> np.ndarray:
    return np.floor(positions[..., :2] / _COLUMN).astype(np.int64)


def _key(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x * 2**32 + y


class Crops:
    """The batches of a training run. Each follows from the seed and its step alone, so a run can be resumed.

    Args:
        clouds: each with its points' targets, which are indices of classes or `NO_CODE`.
        width: of a window, in voxels.
        seed: of the run.
    """

    def __init__(self, clouds: Sequence[tuple[Cloud, np.ndarray]], width: float, seed: int) -> None:
        self._sources = [_Source(cloud, targets) for cloud, targets in clouds]
        self._width, self._seed = min(width, _WIDEST), seed
        sizes = np.array([len(source.labelled) for source in self._sources])
        self._shares = sizes / sizes.sum()
        self._capacity = sj.bucket(WINDOWS * min(WINDOW_VOXELS, max(len(cloud) for cloud, _ in clouds)))

    def batch(self, step: int) -> Arrays:
        rng = np.random.default_rng([self._seed, step])
        return data.collate([self._window(rng) for _ in range(WINDOWS)], capacity=self._capacity)

    def _window(self, rng: np.random.Generator) -> Arrays:
        source = self._sources[rng.choice(len(self._sources), p=self._shares)]
        rows, positions = source.around(int(rng.choice(source.labelled)), self._width)
        shuffled = rng.permutation(len(rows))
        order = shuffled[source.labelled_first(rows[shuffled])]
        centre = rng.uniform(0, 64, 3)  # anywhere on the lattices of all levels
        rows, positions = rows[order], _turned(positions[order], rng) + centre
        features = point_features(positions, _dimmed(source.cloud.attributes(rows), rng))
        voxels = voxelise(positions, features)
        # Each voxel is judged by one of its points, at random.
        window = {
            "coords": voxels.coords,
            "means": voxels.means,
            "points": features[voxels.chosen],
            "targets": source.targets[rows[voxels.chosen]],
            "weights": np.sqrt(voxels.counts, dtype=np.float32),
        }
        offsets = abs(voxels.coords - np.floor(centre))
        nearest = np.argsort(np.maximum(offsets[:, 0], offsets[:, 1]), kind="stable")[:WINDOW_VOXELS]
        return {name: values[np.sort(nearest)] for name, values in window.items()}


def _turned(positions: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Also mirrored and scaled."""
    angle, mirror, scale = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1]), rng.uniform(0.85, 1.15)
    cos, sin, (x, y, z) = np.cos(angle), np.sin(angle), positions.T
    return np.column_stack([cos * x - sin * y, mirror * (sin * x + cos * y), z]) * scale


def _dimmed(attributes: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    attributes[:, 0] = attributes[:, 0] * rng.uniform(0.8, 1.2) + rng.normal(0, 0.3)
    return attributes
