"""Gives a tile's edge its context from the files that adjoin it."""

import io
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sparsejax.cli._errors import warn
from sparsejax.cli._segment.clouds import Cloud, Points
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.terrain import REACH, Terrain, cell_in_voxels
from sparsejax.cli._segment.tiling import MARGIN
from sparsejax.lidar._scan import chunks

_MOST_OVERLAP = 0.5  # of the smaller box; files that share more are scans of one place, or have their own origins
_STRAY_SHARE, _SAMPLE = 0.002, 20_000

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
    """Without a few points far from the rest, with which it would seem to cover its neighbours."""
    sample = cloud.positions(slice(None, None, len(cloud) // _SAMPLE + 1))[:, :2]
    low, high = np.quantile(sample, [_STRAY_SHARE, 1 - _STRAY_SHARE], axis=0, method="nearest")
    slack, box = MARGIN + 0.1 * (high - low), np.array([low, high])
    if (low - slack <= 0).all() and (high + slack >= cloud.size[:2]).all():
        return np.array([cloud.corner[:2], (cloud.corner + cloud.size)[:2]])
    for rows in chunks(len(cloud)):
        for axis, along in enumerate(cloud.positions(rows).T[:2]):
            near = (along >= low[axis] - slack[axis]) & (along <= high[axis] + slack[axis])
            box[:, axis] = along.min(initial=box[0, axis], where=near), along.max(initial=box[1, axis], where=near)
    return box + cloud.corner[:2]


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
    """For each file, those that take context from it."""
    paths, all_boxes = list(boxes), np.reshape(list(boxes.values()), (-1, 2, 2))
    areas = np.prod(all_boxes[:, 1] - all_boxes[:, 0], 1)
    found: dict[Path, list[Path]] = {}
    rivals: set[Path] = set()
    for taker, box in enumerate(all_boxes):
        is_apart = _overlaps(all_boxes, box) <= _MOST_OVERLAP * np.minimum(areas, areas[taker])
        is_near = (_shared_sides(all_boxes, box) > -reach).all(1)
        givers = np.flatnonzero(is_apart & is_near & (np.arange(len(paths)) != taker))
        for giver in givers:
            # Where two neighbours cover one place, nothing tells into which of them the taker goes on.
            if (_overlaps(all_boxes[givers], all_boxes[giver]) > _MOST_OVERLAP * areas[giver]).sum() > 1:
                rivals.add(paths[giver])
            else:
                found.setdefault(paths[giver], []).append(paths[taker])
    for path in sorted(rivals):
        warn(path, "another test file covers the same place, so the tiles around take no context from this one")
    return found


def _shared_sides(boxes: np.ndarray, box: Box) -> np.ndarray:
    """`[n, 2]`, which is negative across a gap."""
    return np.minimum(boxes[:, 1], box[1]) - np.maximum(boxes[:, 0], box[0])


def _overlaps(boxes: np.ndarray, box: Box) -> np.ndarray:
    return np.prod(np.maximum(_shared_sides(boxes, box), 0), 1)


def _rows_beside(positions: Callable[[slice], np.ndarray], count: int, box: Box, reach: float) -> np.ndarray:
    """Outside the box, and within `reach` of it. Tiles that overlap hold the same points, which must count once."""
    found = [np.empty(0, np.intp)]
    for rows in chunks(count):
        axes = zip(positions(rows).T[:2], *box, strict=True)
        distance = np.maximum(*(np.maximum(low - along, along - high) for along, low, high in axes))
        found.append(rows.start + np.flatnonzero((distance > 1e-4) & (distance <= reach + 1)))
    return np.concatenate(found)
