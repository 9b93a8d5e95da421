"""Gives a tile's edge its context from the files that adjoin it."""

import io
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsejax.cli._segment.clouds import Cloud, Points
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.terrain import REACH, Terrain, cell_in_voxels
from sparsejax.cli._segment.tiling import MARGIN
from sparsejax.lidar._scan import chunks

_MOST_OVERLAP = 0.5  # of the smaller box; files that share more are scans of one place, or have their own origins

Box = np.ndarray  # float64 [2, 2]: the least and the greatest x and y, in voxels from the origin of the coordinates


class Surroundings(NamedTuple):
    """What one file shows another, outside the other's box. Positions are in voxels from their common origin."""

    rim: Points  # within the network's margin
    lows: np.ndarray  # [m, 3]; the lowest points within the terrain's

    @classmethod
    def joined(cls, parts: Sequence["Surroundings"], cloud: Cloud) -> "Surroundings":
        """On the cloud's own lattice."""
        parts = [cls(cloud.points(slice(0)), np.empty((0, 3))), *parts]
        columns = {name: np.concatenate([part.rim.columns[name] for part in parts]) for name in parts[0].rim.columns}
        rim = Points(np.concatenate([part.rim.positions for part in parts]) - cloud.corner, columns)
        return cls(rim, np.concatenate([part.lows for part in parts]) - cloud.corner)


def box_of(cloud: Cloud) -> Box:
    return np.array([cloud.corner[:2], (cloud.corner + cloud.size)[:2]])


class Neighbours:
    """The surroundings of each file. They wait in a nameless file, so memory does not grow with the number of tiles.

    Args:
        boxes: of the files that may adjoin each other.
        design: of the model.
        folder: on the disk where the surroundings wait.
    """

    def __init__(self, boxes: Mapping[Path, Box], design: Design, folder: Path) -> None:
        self._boxes, self._design = boxes, design
        self._reach = REACH * cell_in_voxels(design.voxel_size) if "terrain" in design.inputs else MARGIN
        self._takers = _takers(boxes, self._reach)
        self._places: dict[Path, list[tuple[int, int]]] = {}
        self._store = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115  (`close` does it)
        self.rim_points = dict.fromkeys(boxes, 0)

    @property
    def givers(self) -> list[Path]:
        """The files that must be `add`ed."""
        return list(self._takers)

    def add(self, path: Path, cloud: Cloud) -> None:
        lows = np.empty((0, 3))
        if "terrain" in self._design.inputs:
            lows = Terrain(cloud.positions, len(cloud), self._design.voxel_size).lowest_points() + cloud.corner
        for taker in self._takers[path]:
            box = self._boxes[taker]
            rim = cloud.points(_rows_beside(cloud.positions, len(cloud), box - cloud.corner[:2], MARGIN))
            near = lows[_rows_beside(lows.__getitem__, len(lows), box, self._reach)]
            arrays = {"positions": rim.positions + cloud.corner, "lows": near, **rim.columns}
            np.savez(packed := io.BytesIO(), allow_pickle=False, **arrays)
            place = self._store.seek(0, io.SEEK_END), self._store.write(packed.getbuffer())
            self._places.setdefault(taker, []).append(place)
            self.rim_points[taker] += len(rim.positions)

    def around(self, path: Path) -> list[Surroundings]:
        found = []
        for start, length in self._places.get(path, ()):
            self._store.seek(start)
            arrays = dict(np.load(io.BytesIO(self._store.read(length))))
            positions, lows = arrays.pop("positions"), arrays.pop("lows")
            found.append(Surroundings(Points(positions, arrays), lows))
        return found

    def close(self) -> None:
        self._store.close()


def _takers(boxes: Mapping[Path, Box], reach: float) -> dict[Path, list[Path]]:
    """For each file, those that take context from it.

    Where two files cover one place, nothing tells which of them a third goes on into, so neither gives any.
    """
    paths, all_boxes = list(boxes), np.reshape(list(boxes.values()), (-1, 2, 2))
    areas, found = np.prod(all_boxes[:, 1] - all_boxes[:, 0], 1), {}
    for number, (low, high) in enumerate(all_boxes):
        shared = np.minimum(all_boxes[:, 1], high) - np.maximum(all_boxes[:, 0], low)  # negative across a gap
        is_other, overlap = np.arange(len(paths)) != number, np.prod(np.maximum(shared, 0), 1)
        if (is_other & (overlap > _MOST_OVERLAP * areas[number])).any():
            continue
        if (is_near := is_other & (shared.min(1) > -reach) & (overlap <= _MOST_OVERLAP * areas)).any():
            found[paths[number]] = [paths[other] for other in np.flatnonzero(is_near)]
    return found


def _rows_beside(positions: Callable[[slice], np.ndarray], count: int, box: Box, reach: float) -> np.ndarray:
    """Outside the box, and within `reach` of it. Tiles that overlap hold the same points, which must count once."""
    found = [np.empty(0, np.intp)]
    for rows in chunks(count):
        axes = zip(positions(rows).T[:2], *box, strict=True)
        distance = np.maximum(*(np.maximum(low - along, along - high) for along, low, high in axes))
        found.append(rows.start + np.flatnonzero((distance > 1e-4) & (distance <= reach + 1)))
    return np.concatenate(found)
