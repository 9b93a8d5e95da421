"""Classifies a cloud of any size, a block at a time."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import ArrayLike
from tqdm import tqdm

import sparsejax as sj
from sparsejax import data, nn, quant
from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.ahead import one_ahead
from sparsejax.cli._segment.clouds import Cloud
from sparsejax.cli._segment.crops import WINDOWS, Crops
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.features import point_features
from sparsejax.cli._segment.neighbours import Surroundings
from sparsejax.cli._segment.network import Batch, Head, Segmenter, as_tensor, with_room
from sparsejax.cli._segment.terrain import Terrain
from sparsejax.cli._segment.tiling import MARGIN, Tile, tiles
from sparsejax.cli._segment.voxels import Voxels, joined, voxelise
from sparsejax.lidar._scan import Scan, chunks

WINDOW_VOXELS = 131_072
BATCH_SIZE = 64  # small windows share a batch
_BLOCK_POINTS = 2_000_000  # are turned into voxels at once
_NARROWEST_BLOCK = 6 * MARGIN  # voxels; a dense cloud is not cut into blocks that are mostly margin
_HEAD_POINTS = 65_536
_CALIBRATION_FILES, _CALIBRATION_BATCHES = 4, 4
_PERIOD = 64  # the network gives the same for a window that is moved by a multiple of this

Features = Callable[[np.ndarray], np.ndarray]  # of some rows; to keep them all would double a dense block's memory


class Prediction(NamedTuple):
    choices: np.ndarray  # [N]; indices of the merged classes
    confidence: np.ndarray  # float32 [N]; the probability of each


def capacity_for(points: int) -> int:
    """The rows of a batch, for clouds with no more points than this."""
    return min(WINDOW_VOXELS, sj.bucket(points))


class Classifier(Protocol):
    """What gives a test file its classes."""

    def predict(
        self, scan: Scan, seen: np.ndarray, merger: np.ndarray, around: Sequence[Surroundings]
    ) -> tuple[np.ndarray, np.ndarray]:
        """A `Prediction` of the points that are `seen`. `merger` is the matrix of a `Merger`."""

    def quantized(self, scans: Iterable[tuple[Scan, np.ndarray]], seed: int) -> "Classifier":
        """In int8, calibrated on random crops of the first few scans, each with its `seen`."""


class BlockClassifier(NamedTuple):
    """The `Classifier` of a trained network, with the rows of its batches."""

    model: Segmenter
    capacity: int

    def predict(self, scan: Scan, seen: np.ndarray, merger: np.ndarray, around: Sequence[Surroundings]) -> Prediction:
        return predict(self.model, Cloud(scan, seen, self.model.design), self.capacity, merger, around)

    def quantized(self, scans: Iterable[tuple[Scan, np.ndarray]], seed: int) -> Classifier:
        design = self.model.design
        clouds = [Cloud(*each, design) for each in itertools.islice(scans, _CALIBRATION_FILES)]
        crops = Crops([(cloud, np.zeros(len(cloud), np.int32)) for cloud in clouds], design, _PERIOD, seed)
        samples = [as_tensor(crops.batch(step), WINDOWS) for step in range(_CALIBRATION_BATCHES)]
        small = quant.quantize(with_room(self.model), samples, skip=["head"])  # which runs it eagerly
        return self._replace(model=nn.set_capacities(small, nn.get_capacities(self.model)))


def predict(
    model: Segmenter,
    cloud: Cloud,
    capacity: int,
    merger: np.ndarray,
    around: Sequence[Surroundings] = (),
    quiet: bool = False,
) -> Prediction:
    choices = np.empty(len(cloud), np.min_scalar_type(len(model.design.classes)))
    confidence = np.empty(len(cloud), np.float32)
    with (
        one_ahead(_blocks(cloud, model.design, around)) as blocks,
        tqdm(total=len(cloud), desc=cloud.name, unit="point", unit_scale=True, disable=quiet) as bar,
    ):
        if len(cloud) > WINDOW_VOXELS:  # the network compiles on one voxel while the first block is prepared
            lone = voxelise(np.zeros((1, 3)), np.zeros((1, model.design.point_features)))
            _descriptions(model, lone, np.ones(1, bool), capacity)
        for block, voxels, features_of in blocks:
            descriptions = _descriptions(model, voxels, block.core, capacity)
            for start in range(0, len(block.rows), _HEAD_POINTS):
                part = start + np.flatnonzero(block.core[start : start + _HEAD_POINTS])
                points = {"descriptions": descriptions[voxels.inverse[part]], "features": features_of(block.rows[part])}
                results = _classify(model.head, data.collate([points], capacity=_HEAD_POINTS), merger)
                choices[block.rows[part]], confidence[block.rows[part]] = (np.asarray(x)[: len(part)] for x in results)
                bar.update(len(part))
    if not np.isfinite(confidence).all():
        raise Refusal(cloud.name, "the model's output is not finite")
    return Prediction(choices, confidence)


def _blocks(cloud: Cloud, design: Design, around: Sequence[Surroundings]) -> Iterator[tuple[Tile, Voxels, Features]]:
    """Each with its voxels, which also hold the nearby points of other files."""
    rim, lows = Surroundings.joined(around, cloud)
    heights = np.broadcast_to(np.float32(0), len(cloud))
    if "terrain" in design.inputs:
        terrain = Terrain(cloud.positions, len(cloud), design.voxel_size)
        heights, rim.columns["terrain"] = terrain.heights(lows, rim.positions)
        del terrain

    def features_of(rows: np.ndarray) -> np.ndarray:
        positions, columns = cloud.points(rows)
        return point_features(positions, columns | {"terrain": heights[rows]}, design.inputs)

    rim_features = point_features(*rim, design.inputs)
    cells = np.empty((3, len(cloud)), np.int32)
    for rows in chunks(len(cloud)):
        cells[:, rows] = np.floor(cloud.positions(rows)).T
    for block in tiles(cells, np.ones(len(cloud), bool), _BLOCK_POINTS, _NARROWEST_BLOCK):
        parts = [
            voxelise(cloud.positions(block.rows[part]), features_of(block.rows[part]))
            for part in chunks(len(block.rows))
        ]
        if (near := _near(rim.positions, parts)).any():
            parts.append(voxelise(rim.positions[near], rim_features[near]))
        yield block, joined(parts), features_of


def _near(positions: np.ndarray, parts: Sequence[Voxels]) -> np.ndarray:
    """Whether each is within the margin of the box around the voxels."""
    near = np.ones(len(positions), bool)
    for axis in range(3) if len(positions) else ():
        along = np.concatenate([part.coords[:, axis] for part in parts])
        near &= (positions[:, axis] >= along.min() - MARGIN) & (positions[:, axis] < along.max() + 1 + MARGIN)
    return near


def _batches(voxels: Voxels, wanted_points: np.ndarray, capacity: int) -> Iterator[dict[str, np.ndarray]]:
    def window(tile: Tile) -> dict[str, np.ndarray]:
        coords = voxels.coords[tile.rows]
        corner = np.array([axis.min() for axis in coords.T]) // _PERIOD * _PERIOD
        return {"coords": coords - corner, "means": voxels.means[tile.rows], **tile._asdict()}

    wanted = np.zeros(len(voxels.coords), bool)
    wanted[voxels.inverse[: len(wanted_points)][wanted_points]] = True
    # Even a solid window fits once its core is this narrow.
    windows = tiles(np.ascontiguousarray(voxels.coords.T), wanted, WINDOW_VOXELS, narrowest=MARGIN)
    return data.pack(map(window, windows), capacity=capacity, batch_size=BATCH_SIZE)


def _descriptions(model: Segmenter, voxels: Voxels, wanted_points: np.ndarray, capacity: int) -> np.ndarray:
    descriptions = np.empty((len(voxels.coords), model.design.widths[0]), np.float32)
    for batch in _batches(voxels, wanted_points, capacity):
        rows, core = batch.pop("rows"), batch.pop("core")
        features, fits = _describe(model, batch)
        if not fits:  # a sparse scan has more coarse voxels than the model was fitted for
            model = with_room(model)
            features, _ = _describe(model, batch)
        descriptions[rows[core]] = np.asarray(features)[core]
    return descriptions


@nnx.jit  # `auto_jit` would fit the voxel on which it compiles ahead, and then compile again
def _describe(model: Segmenter, batch: Batch) -> tuple[jax.Array, jax.Array]:
    described = model(as_tensor(batch, BATCH_SIZE))
    return described.features, described.grid.ok


@nnx.jit
def _classify(head: Head, points: Batch, merger: ArrayLike) -> tuple[jax.Array, jax.Array]:
    probabilities = jax.nn.softmax(head(points["descriptions"], points["features"]))
    probabilities = jnp.minimum(jnp.matmul(probabilities, merger, precision="highest"), 1)
    return probabilities.argmax(1), probabilities.max(1)
