"""The batches of a training run: random windows of its scenes."""

import functools
from collections.abc import Sequence

import numpy as np

import sparsejax as sj
from sparsejax import data
from sparsejax.cli._segment import variations
from sparsejax.cli._segment.clouds import Cloud, Points
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.features import point_features
from sparsejax.cli._segment.scenes import Scene, Scenes, labelled_first
from sparsejax.cli._segment.voxels import voxelise

WINDOWS = 12  # the most in a batch; only sparse ones leave room for so many
_WINDOW_VOXELS, _BATCH_VOXELS = 1792, 12_288
_WIDEST = 2048  # voxels
_REPEATED_SHARE = 0.08
# A scene takes longer to make than a window, so each serves many. A new one replaces the oldest every few steps.
_SCENES_IN_USE, _STEPS_FOR_A_SCENE = 32, 3

Arrays = dict[str, np.ndarray]


class Crops:
    """Each batch follows from the seed and its step alone, so a run can be resumed.

    Args:
        clouds: each with its points' targets, which are indices of classes or `NO_CODE`.
        design: of the model that takes them.
        width: of a window, in voxels.
        seed: of the run.
    """

    def __init__(self, clouds: Sequence[tuple[Cloud, np.ndarray]], design: Design, width: float, seed: int) -> None:
        self._inputs, self._width, self._seed = design.inputs, min(width, _WIDEST), seed
        scenes = Scenes(clouds, design, self._width)
        self._scene = functools.lru_cache(_SCENES_IN_USE + 8)(
            lambda number: scenes.make(np.random.default_rng([seed, 1, number]))
        )
        self._capacity = sj.bucket(min(_BATCH_VOXELS, 3 * max(len(cloud) for cloud, _ in clouds)))

    def batch(self, step: int) -> Arrays:
        rng, windows, room = np.random.default_rng([self._seed, 0, step]), [], self._capacity
        for number in rng.choice(_SCENES_IN_USE, WINDOWS, replace=False).tolist():
            if room > self._capacity // 20:
                scene = self._scene(step // _STEPS_FOR_A_SCENE + number)
                windows.append(self._window(scene, min(room, _WINDOW_VOXELS), rng))
                room -= len(windows[-1]["coords"])
        return data.collate(windows, capacity=self._capacity)

    def _window(self, scene: Scene, most: int, rng: np.random.Generator) -> Arrays:
        points, targets = self._cut(scene, most, rng)
        centre = rng.uniform(0, 64, 3)  # anywhere on the lattices of all levels
        positions = variations.turned(points.positions, rng) + centre
        features = point_features(positions, variations.from_another_sensor(points.columns, rng), self._inputs)
        voxels = voxelise(positions, features)
        offsets = abs(voxels.coords - np.floor(centre))
        nearest = np.sort(np.argsort(np.maximum(offsets[:, 0], offsets[:, 1]), kind="stable")[:most])
        # Each voxel is judged by one of its points, at random.
        return {
            "coords": voxels.coords[nearest],
            "means": voxels.means[nearest],
            "points": features[voxels.chosen[nearest]],
            "targets": targets[voxels.chosen[nearest]],
            "weights": np.sqrt(voxels.counts[nearest], dtype=np.float32),
        }

    def _cut(self, scene: Scene, most: int, rng: np.random.Generator) -> tuple[Points, np.ndarray]:
        """The points of a square about one of the scene's centres, in a random order, and their targets."""
        middle = scene.points.positions[rng.choice(scene.centres)]
        # Where nearly every column has a voxel, a wider square would only be cut down again.
        reach = min(self._width, 1.1 * np.sqrt(most / -np.expm1(-scene.density))) / 2
        x, y = (abs(scene.points.positions[:, axis] - middle[axis]) for axis in range(2))
        rows = np.flatnonzero(np.maximum(x, y) <= reach)
        positions = scene.points.positions[rows] - middle
        if rng.random() < _REPEATED_SHARE:
            repeats, positions = variations.repeated_patch(positions, reach, rng)
            rows = rows[repeats]
        shuffled = rng.permutation(len(rows))
        order = shuffled[labelled_first(scene.targets[rows[shuffled]])]
        columns = {name: values[rows[order]] for name, values in scene.points.columns.items()}
        return Points(positions[order], columns), scene.targets[rows[order]]
