"""Random changes that give the training files the variety of real scans. No change alters a point's class.

Positions are in voxels, from the middle of the scene or the crop.
"""

import numpy as np

from sparsejax.cli._segment.clouds import Columns
from sparsejax.cli._segment.features import BANDS

_THINNED, _HILLY = 0.5, 0.5  # shares of the scenes
_STEEPEST = np.tan(np.radians(40))
_SPARSEST = 0.035  # points over a voxel's base
_STRAY_DEPTHS = (2, 50)
_STRAY_SHARE = 0.01  # at most
_WIDEST_REPEAT = 48  # from the middle; the network sees no farther

Rng = np.random.Generator


def kept_share(density: float, rng: Rng) -> float:
    """That of the points which a sparser scan would have. `density` is the points over a voxel's base."""
    return _log_uniform(min(_SPARSEST / density, 0.5), 1, rng) if rng.random() < _THINNED else 1.0


def relief(positions: np.ndarray, rng: Rng) -> np.ndarray:
    """`[n]`, heights to add: any of a slope, a ridge or valley, hills, and cliffs."""

    def across() -> np.ndarray:
        """The signed distance from a line near the middle."""
        angle = rng.uniform(0, 2 * np.pi)
        return x * np.float32(np.cos(angle)) + y * np.float32(np.sin(angle)) + rng.uniform(-30, 30)

    (x, y), heights = positions[:, :2].T.astype(np.float32), np.zeros(len(positions))
    if rng.random() > _HILLY:
        return heights
    if rng.random() < 0.7:
        heights += rng.uniform(0, _STEEPEST) * across()
    if rng.random() < 0.35:
        heights += rng.uniform(-0.7, 0.4) * np.hypot(across(), rng.uniform(0, 10))
    if rng.random() < 0.35:
        for wave in rng.uniform(8, 40, 2).tolist():
            heights += rng.uniform(0, 0.4) * wave * np.sin(across() / wave)
    if rng.random() < 0.35:
        for _ in range(rng.integers(1, 4)):
            edge = across() + rng.uniform(0, 15) * np.sin(across() / rng.uniform(10, 30))
            heights += _log_uniform(3, 30, rng) * np.clip(edge / _log_uniform(1, 12, rng), 0, 1)
    return heights


def strays(count: int, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """Rows of which to add a copy, and how far to lift it. Most false echoes lie below the ground."""
    added = int(_log_uniform(1, max(_STRAY_SHARE * count, 2), rng)) if rng.random() < 0.25 else 0
    return rng.integers(count, size=added), rng.uniform(*_STRAY_DEPTHS, added) * rng.choice([-1, -1, -1, 2], added)


def repeated_patch(positions: np.ndarray, reach: float, rng: Rng) -> tuple[np.ndarray, np.ndarray]:
    """The rows and positions of a patch in the middle, mirrored again and again up to `reach`.

    A part of a roof becomes a roof with no edge in sight, which only its height tells from a field.
    """
    half = rng.uniform(4, 12)
    rows = np.flatnonzero(np.maximum(abs(positions[:, 0]), abs(positions[:, 1])) <= half)
    steps = np.arange(-(most := round(min(reach, _WIDEST_REPEAT) / (2 * half))), most + 1)
    places = np.stack(np.meshgrid(steps, steps, [0]), -1).reshape(-1, 1, 3)
    return np.tile(rows, len(places)), (positions[rows] * (1 - 2 * (places % 2)) + 2 * half * places).reshape(-1, 3)


def turned(positions: np.ndarray, rng: Rng) -> np.ndarray:
    """Also mirrored and scaled."""
    angle, mirror, scale = rng.uniform(0, 2 * np.pi), rng.choice([-1, 1]), rng.uniform(0.85, 1.15)
    cos, sin, (x, y, z) = np.cos(angle), np.sin(angle), positions.T
    return np.column_stack([cos * x - sin * y, mirror * (sin * x + cos * y), z]) * scale


def from_another_sensor(columns: Columns, rng: Rng) -> Columns:
    """One that is brighter or darker, and may record no intensity, returns or colour."""
    changed, is_bare = dict(columns), rng.random() < 0.15
    changed["intensity"] = columns["intensity"] * rng.uniform(0.8, 1.2) + rng.normal(0, 0.3)
    if is_bare or rng.random() < 0.1:
        changed["intensity"] = np.zeros_like(columns["intensity"])
    if is_bare or rng.random() < 0.1:
        changed["echoes"] = np.zeros_like(columns["echoes"])
    if rng.random() < 0.06:  # where all return numbers are 0, each pulse seems to have a later return
        changed["echoes"] = changed["echoes"] | [False, True]
    for name in [name for name in BANDS if name in columns]:
        gain = rng.uniform(0.75, 1.25) * rng.uniform(0.93, 1.07, BANDS[name])
        changed[name] = columns[name] * (0 if is_bare or rng.random() < 0.15 else gain.astype(np.float32))
    return changed


def _log_uniform(low: float, high: float, rng: Rng) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))
