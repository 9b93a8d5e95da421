"""The height of points above the bare terrain, which gives the network a view that is wider than a crop.

The plane is cut into blocks, so that no raster grows with the cloud. Each block's terrain is found with a margin.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from sparsejax.cli._segment import ground_filter, rasters
from sparsejax.lidar._scan import Rows, chunks

BLOCK, REACH = 512, 128  # cells; a block's side, and its margin
_FINEST_CELL = 1.0  # metres

Key = tuple[int, int]
Positions = Callable[[Rows], np.ndarray]  # gives `[n, 3]` in voxels


def cell_in_voxels(voxel_size: float) -> float:
    """A metre, or two voxels if that is more. The ground filter counts all its lengths in cells."""
    return max(_FINEST_CELL / voxel_size, 2.0)


class Terrain:
    """That under some points.

    Args:
        positions: gives those of any of their rows.
        count: how many there are.
        voxel_size: in metres.
    """

    def __init__(self, positions: Positions, count: int, voxel_size: float) -> None:
        self._positions, self._count, self._cell = positions, count, cell_in_voxels(voxel_size)
        self._rows = _rows_by_block(lambda rows: positions(rows) / self._cell, count)
        self._lows = {key: self._lowest_points(key) for key in self._rows}

    def lowest_points(self) -> np.ndarray:
        """`[m, 3]` in voxels, one for each cell. They stand for all the points in another cloud's terrain."""
        return np.concatenate(list(self._lows.values())) * self._cell

    def heights(self, other_lows: np.ndarray, other_points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """In voxels, as float32: how far the points are above it, and how far `other_points [k, 3]` are.

        `other_lows [m, 3]` are the `lowest_points` of the clouds around, and `other_points` lie among those.
        """
        lows, others = dict(self._lows), other_points / self._cell
        other_lows = other_lows / self._cell
        for key, added in _rows_by_block(other_lows.__getitem__, len(other_lows)).items():
            lows[key] = np.concatenate([lows.get(key, np.empty((0, 3))), other_lows[added]])
        own, beside = np.empty(self._count, np.float32), np.zeros(len(others), np.float32)
        # A point just beyond the outermost blocks lies in their margin, and needs no raster of its own.
        ends = [(end(list(self._rows), axis=0) + 0.5) * BLOCK for end in (np.min, np.max)]
        other_rows = _rows_by_block(others[:, :2].clip(*ends).__getitem__, len(others))
        for key in self._rows.keys() | other_rows.keys():
            if not len(near := _near(lows, key)):
                continue
            surface, corner = _surface(near)
            for rows in _parts(self._rows.get(key, ())):
                own[rows] = _above(surface, self._positions(rows) / self._cell - corner)
            for rows in _parts(other_rows.get(key, ())):
                beside[rows] = _above(surface, others[rows] - corner)
        own *= self._cell
        return own, beside * self._cell

    def _lowest_points(self, key: Key) -> np.ndarray:
        corner, cells, heights = np.multiply(key, BLOCK), [], []
        for rows in _parts(self._rows[key]):
            places = self._positions(rows) / self._cell
            cells.append([(places[:, axis] - corner[axis]).astype(np.int16) for axis in range(2)])
            heights.append(places[:, 2].astype(np.float32))
        x, y = (np.concatenate(along) for along in zip(*cells, strict=True))
        first, stride = (int(x.min()), int(y.min())), int(np.ptp(y)) + 1
        flat = (x - first[0]).astype(np.intp) * stride + (y - first[1])
        lows = ground_filter.lowest_surface(flat, np.concatenate(heights), int(flat.max()) + 1)
        known = np.flatnonzero(lows < np.inf)
        return np.column_stack([np.column_stack(np.divmod(known, stride)) + first + corner + 0.5, lows[known]])


def _rows_by_block(places: Positions, count: int) -> dict[Key, np.ndarray]:
    found: dict[Key, list[np.ndarray]] = {}
    for rows in chunks(count):
        x, y = (np.floor(along / BLOCK).astype(np.int64) for along in places(rows).T[:2])
        order = np.argsort(keys := x * 2**32 + y, kind="stable")
        for run in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
            numbers = (run + rows.start).astype(np.min_scalar_type(count))
            found.setdefault((int(x[run[0]]), int(y[run[0]])), []).append(numbers)
    return {key: np.concatenate(parts) for key, parts in found.items()}


def _parts(rows: np.ndarray | tuple[()]) -> Iterator[Rows]:
    """Of ascending rows. A run of them is a slice, which is quicker to take."""
    for part in (np.asarray(rows[each]) for each in chunks(len(rows))):
        first, last = int(part[0]), int(part[-1])
        yield slice(first, last + 1) if last - first + 1 == len(part) else part


def _near(lows: dict[Key, np.ndarray], key: Key) -> np.ndarray:
    """Those of a block and its margin."""
    around = itertools.product(*(range(each - 1, each + 2) for each in key))
    points = np.concatenate([np.empty((0, 3)), *(lows[other] for other in around if other in lows)])
    x, y = (abs(points[:, axis] - (key[axis] + 0.5) * BLOCK) for axis in range(2))
    return points[np.maximum(x, y) < BLOCK / 2 + REACH]


def _surface(lows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A raster of the terrain, and the corner `[3]` from which it counts."""
    corner = np.floor([along.min() for along in lows.T])
    x, y, heights = (lows - corner).T
    shape = int(x.max()) + 2, int(y.max()) + 2
    cells = x.astype(np.intp) * shape[1] + y.astype(np.intp)
    raster = rasters.least_in_cells(cells, heights.astype(np.float32), shape[0] * shape[1]).reshape(shape)
    return ground_filter.bare_surface(raster), corner


def _above(surface: np.ndarray, places: np.ndarray) -> np.ndarray:
    x, y, z = places.T.astype(np.float32, order="C")
    return z - rasters.at_places(surface, x, y)
