"""The sites that the layers are timed on. How many neighbours they have decides which tiles are fast."""

import math

import numpy as np

from sparsejax import lidar
from sparsejax._core.site_keys import COORDINATE_LIMIT
from sparsejax.cli._errors import Refusal
from sparsejax.cli._tune.options import MOST_ROWS, SIMULATED_ROWS, Options

_SCENE_VOXEL, _SCENE_DENSITY = 0.25, 20  # metres, and points in a square metre
_SCENE_VOXELS_A_SQUARE_METRE = 10  # at least
_GAP = 64  # cells between copies of a scan


def input_sites(options: Options) -> np.ndarray:
    """Distinct integer `[rows, 3]`, in the scan's order."""
    if options.scan is None:
        rows = options.rows or SIMULATED_ROWS
        side = max(math.sqrt(rows / _SCENE_VOXELS_A_SQUARE_METRE), 2)
        points = lidar.simulate_scene(0, min(side, 150), _SCENE_DENSITY)[0]  # a wider one is slow to make
        return resized(_distinct(np.floor((points - points.min(0)) / _SCENE_VOXEL)), rows)
    assert options.voxel_size is not None
    scan = lidar.read_scan(options.scan, unit=options.unit, columns=options.columns)
    cells = np.floor(scan.local_points[~scan.aside] / options.voxel_size)
    if not len(cells):
        raise Refusal(options.scan, "all its points are set aside")
    if cells.max() >= COORDINATE_LIMIT:
        raise Refusal(options.scan, f"it is {cells.max():.3g} voxels wide, which no grid holds; raise --voxel-size")
    cells = _distinct(cells)
    return resized(cells, options.rows or min(len(cells), MOST_ROWS))


def resized(sites: np.ndarray, rows: int) -> np.ndarray:
    """So many sites, as dense as these: the middle of them, or copies side by side as in a batch."""
    copies, rest = divmod(rows, len(sites))
    distance = abs(sites - np.median(sites, axis=0))[:, :2].max(1)
    parts = [*[sites] * copies, sites[np.sort(np.argsort(distance, kind="stable")[:rest])]]
    step = np.eye(sites.shape[1], dtype=np.int64)[0] * (np.ptp(sites[:, 0]) + _GAP)
    return np.concatenate([part + number * step for number, part in enumerate(parts)])


def coarsened(sites: np.ndarray, level: int) -> np.ndarray:
    return _distinct(sites >> level) if level else sites


def with_axes(sites: np.ndarray, ndim: int) -> np.ndarray:
    """As many sites, seen from above if there are fewer axes, and at one moment if there are four."""
    if ndim >= sites.shape[1]:
        return np.pad(sites, [(0, 0), (0, ndim - sites.shape[1])])
    return resized(_distinct(sites[:, :ndim]), len(sites))


def _distinct(cells: np.ndarray) -> np.ndarray:
    return cells[np.sort(np.unique(cells, axis=0, return_index=True)[1])].astype(np.int64)
