"""Cuts a scan of any size into square windows of a fixed number of points, so that one program serves them all."""

from typing import NamedTuple

import numpy as np
from scans import UNLABELLED, Scan
from scipy.spatial import KDTree

POINTS = 16384
FEATURES = 6


class Window(NamedTuple):
    """`POINTS` rows, nearest to the centre first."""

    points: np.ndarray  # float32 [POINTS, 3]; in voxels
    features: np.ndarray  # float32 [POINTS, FEATURES]
    mask: np.ndarray  # [POINTS]
    targets: np.ndarray  # [POINTS]; the class's index, or -1

    def halved(self) -> "Window":
        return self._replace(mask=np.arange(POINTS) < max(self.mask.sum() // 2, 1))


class Cutter:
    def __init__(self, scan: Scan, classes: np.ndarray, voxel_size: float) -> None:
        # Survey coordinates lose half a metre in float32, so they stay float64 until a window's centre is subtracted.
        self.points = scan.points / voxel_size
        self.tree = KDTree(self.points[:, :2])
        self.labelled = np.flatnonzero(scan.labels != UNLABELLED)
        self.targets = np.where(np.isin(scan.labels, classes), np.searchsorted(classes, scan.labels), -1)
        intensity = (scan.intensity - scan.intensity.mean()) / (scan.intensity.std() + 1e-9)
        self.attributes = np.column_stack([intensity.clip(-4, 4), scan.returns > 1, scan.return_number < scan.returns])

    def around(self, centre: int, rng: np.random.Generator | None = None) -> tuple[np.ndarray, Window]:
        """The points nearest to point `centre`, and their window. With `rng` it is turned, mirrored and scaled."""
        nearest = np.atleast_1d(self.tree.query(self.points[centre, :2], min(POINTS, len(self.points)), p=np.inf)[1])
        rows = np.concatenate([[centre], nearest[nearest != centre]])[:POINTS]
        points = self.points[rows] - [*self.points[centre, :2], np.percentile(self.points[rows, 2], 2)]
        attributes = self.attributes[rows]
        if rng is not None:
            angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1])
            turn = [[np.cos(angle), np.sin(angle), 0], [-mirror * np.sin(angle), mirror * np.cos(angle), 0], [0, 0, 1]]
            points = points @ turn * rng.uniform(0.9, 1.1) + rng.uniform(-1, 1, 3)
            attributes = attributes + np.array([rng.normal(0, 0.3), 0, 0])
        height = points[:, 2]
        features = np.column_stack([np.ones(len(rows)), np.tanh(height / 20), 2 * (height % 1) - 1, attributes])
        parts = (points.astype(np.float32), features.astype(np.float32), rows >= 0, self.targets[rows].astype(np.int32))
        return rows, Window(*(np.pad(part, [(0, POINTS - len(rows))] + [(0, 0)] * (part.ndim - 1)) for part in parts))
