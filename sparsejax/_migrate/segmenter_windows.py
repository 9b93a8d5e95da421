"""How a segmenter of format version 1 predicts: windows of a fixed number of points overlap, and vote."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx
from tqdm import tqdm

import sparsejax as sj
from sparsejax import data, models, nn, quant
from sparsejax.lidar import Scan
from sparsejax.lidar._gaps import located
from sparsejax.lidar._reading import strays

_POINTS, _FEATURES = 16384, 6


class Window(NamedTuple):
    """`_POINTS` rows, nearest to the centre first."""

    points: np.ndarray  # float32 [_POINTS, 3]; in voxels
    features: np.ndarray  # float32 [_POINTS, _FEATURES]
    mask: np.ndarray  # [_POINTS]


class Network(nnx.Module):
    def __init__(self, classes: list[int], voxel_size: float, widths: list[int], voxels: int, seed: int) -> None:
        self.voxel_size, self.voxels = voxel_size, voxels
        self.unet = models.UNet(_FEATURES, len(classes), widths=widths, blocks=1, rngs=nnx.Rngs(seed))

    def __call__(self, window: Window) -> tuple[jax.Array, sj.Grid]:
        x, rows = sj.voxelize(window.points, window.features, 1.0, mask=window.mask, capacity=self.voxels)
        logits = self.unet(x)
        return logits.gather(rows), logits.grid


class Cutter:
    """Cuts windows from all the points of a scan but its strays and its rows with no position."""

    def __init__(self, scan: Scan, model: Network) -> None:
        from scipy.spatial import KDTree

        self.near = located(scan) & ~strays(scan)
        # Survey coordinates lose half a metre in float32, so they stay float64 until a window's centre is subtracted.
        self.points = scan.points[self.near] / model.voxel_size
        if scan.z_down:
            self.points[:, 2] *= -1
        self._tree = KDTree(self.points[:, :2])
        intensity = scan.intensity[self.near]
        intensity = (intensity - intensity.mean()) / (intensity.std() + 1e-9)
        self._attributes = np.column_stack([intensity.clip(-4, 4), scan.echoes[self.near]])
        self._capacities = [model.voxels, *(int(rows or 0) for rows in nn.get_capacities(model).values())]

    def around(self, centre: int) -> tuple[np.ndarray, Window]:
        """The rows nearest to a point, and their window. Its mask is halved until the voxels fit the model."""
        nearest = np.atleast_1d(self._tree.query(self.points[centre, :2], min(_POINTS, len(self.points)), p=np.inf)[1])
        rows = np.concatenate([[centre], nearest[nearest != centre]])[:_POINTS]
        points = self.points[rows] - [*self.points[centre, :2], np.percentile(self.points[rows, 2], 2)]
        height = points[:, 2]
        features = [np.ones(len(rows)), np.tanh(height / 20), 2 * (height % 1) - 1, self._attributes[rows]]
        points = points.astype(np.float32)
        window = data.collate([{"points": points, "features": np.float32(np.column_stack(features))}], capacity=_POINTS)
        room = self._room(points)
        seen = next(len(rows) >> halvings for halvings in itertools.count() if len(rows) >> halvings <= room)
        return rows, Window(window["points"], window["features"], np.arange(_POINTS) < seen)

    def _room(self, points: np.ndarray) -> int:
        """How many of the first points fit on every level."""
        room, cells, firsts = len(points), points, np.arange(len(points))
        for level, capacity in enumerate(self._capacities):
            cells, kept, _ = data.grid_sample(cells, 2 if level else 1)
            cells, firsts = cells[np.argsort(kept)], firsts[np.sort(kept)]
            room = min(room, firsts[capacity]) if capacity < len(firsts) else room
        return max(room, 1)


class Classifier:
    """Has the methods of the command's `Classifier`."""

    def __init__(self, model: Network) -> None:
        self.model = model

    def predict(
        self, scan: Scan, seen: np.ndarray, merger: np.ndarray, around: object
    ) -> tuple[np.ndarray, np.ndarray]:
        """It takes nothing from the files `around`."""
        cutter = Cutter(scan, self.model)
        votes = np.zeros((len(cutter.points), len(merger)), np.float32)
        waiting = np.ones(len(votes), bool)
        with tqdm(total=len(waiting), desc=scan.path.name, unit="point", unit_scale=True) as bar:
            while waiting.any():
                rows, window = cutter.around(int(waiting.argmax()))
                count = int(window.mask.sum())
                found = np.asarray(probabilities(self.model, window)[0])[:count]
                votes[rows[:count]] += found * np.linspace(1, 0.05, count)[:, None]
                done = rows if count == len(waiting) else rows[: count // 2 + 1]
                bar.update(int(waiting[done].sum()))
                waiting[done] = False
        votes = votes[seen[cutter.near]] @ merger
        return votes.argmax(1), votes.max(1) / votes.sum(1)

    def quantized(self, scans: Iterable[tuple[Scan, np.ndarray]], seed: int) -> "Classifier":
        cutters = [Cutter(scan, self.model) for scan, _ in itertools.islice(scans, 12)]
        return Classifier(quant.quantize(self.model, _random_windows(cutters, seed)))


def _random_windows(cutters: Sequence[Cutter], seed: int) -> Iterator[tuple[Window]]:
    rng = np.random.default_rng(seed)
    for cutter in itertools.islice(itertools.cycle(cutters), 12):
        yield (cutter.around(int(rng.integers(len(cutter.points))))[1],)


@nn.auto_jit
def probabilities(model: Network, window: Window) -> tuple[jax.Array, sj.Grid]:
    logits, grid = model(window)
    return jax.nn.softmax(logits), grid
