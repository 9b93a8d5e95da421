"""The bare terrain under a cloud."""

import numpy as np

from sparsejax import data

CELL = 2  # voxels; the side of a cell of the raster
REACH = 256  # voxels; points that are farther apart than this have little say in each other's terrain


def lowest_rows(positions: np.ndarray) -> np.ndarray:
    """The lowest of `positions [n, 3]` in each cell."""
    _, rows, cells = data.grid_sample(positions[:, :2], CELL)
    lowest = np.full(len(rows), np.inf)
    np.minimum.at(lowest, cells, positions[:, 2])
    found = np.flatnonzero(positions[:, 2] == lowest[cells])
    rows[cells[found]] = found
    return rows
