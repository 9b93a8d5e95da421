"""A scan as the network takes it: positions in voxels, and the columns from which its features come."""

from typing import NamedTuple

import numpy as np

from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.features import BANDS, INTENSITY_LIMIT
from sparsejax.lidar._scan import Rows, Scan

_WIDEST = 2**28  # voxels
_BRIGHTEST = np.float32(2**16 - 1)

Columns = dict[str, np.ndarray]


class Points(NamedTuple):
    positions: np.ndarray  # float64 [n, 3], in voxels
    columns: Columns  # as `point_features` takes them


class Cloud:
    """The points of a scan that are `seen`, numbered from 0, on a lattice that starts at their corner.

    Attributes:
        corner: float64 `[3]`, where the lattice starts, in voxels from the origin of the file's coordinates.
        size: float64 `[3]`, the sides of the box around the points, in voxels.
    """

    def __init__(self, scan: Scan, seen: np.ndarray, design: Design) -> None:
        self.name = scan.path.name
        rows = slice(None) if seen.all() else seen
        self._stored, self._intensity, self._echoes = scan.stored[rows], scan.intensity[rows], scan.echoes[rows]
        bands = {name: getattr(scan, name) for name in design.inputs if name in BANDS}
        self._bands = {name: None if band is None else band[rows] for name, band in bands.items()}
        self._step = scan.step_in_metres / design.voxel_size
        ends = np.array([[float(end(axis)) for axis in self._stored.T] for end in (np.min, np.max)])
        self._first = np.where(self._step > 0, *ends)
        self.corner = (self._first + scan.offset / scan.scale) * self._step
        self.size = abs((ends[1] - ends[0]) * self._step)
        if (widest := self.size.max()) > _WIDEST:
            raise Refusal(scan.path, f"it is {widest:.2g} voxels wide, and the limit is 2^28; are its points damaged?")
        # Scanners differ in their range of intensities.
        self._mean, self._deviation = self._intensity.mean(dtype=float), self._intensity.std(dtype=float) + 1e-9

    def __len__(self) -> int:
        return len(self._stored)

    def positions(self, rows: Rows) -> np.ndarray:
        """float64 `[n, 3]`, in voxels."""
        return (self._stored[rows] - self._first) * self._step

    def points(self, rows: Rows) -> Points:
        """With all columns but the terrain's."""
        intensity = ((self._intensity[rows] - self._mean) / self._deviation).clip(-INTENSITY_LIMIT, INTENSITY_LIMIT)
        columns = {"intensity": intensity.astype(np.float32), "echoes": self._echoes[rows]}
        for name, band in self._bands.items():
            shape = len(intensity), BANDS[name]
            columns[name] = np.zeros(shape, np.float32) if band is None else band[rows].reshape(shape) / _BRIGHTEST
        return Points(self.positions(rows), columns)
