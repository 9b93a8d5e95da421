"""The terrain under simulated scans: their ground must lie on it, and their roofs and crowns above it."""

import jax
import numpy as np
import pytest

from sparsejax.cli._segment import terrain, traced_terrain
from sparsejax.cli._segment.terrain import Terrain
from sparsejax.lidar import simulate_scene
from support.landscapes import BUILDING, GROUND, NOISE, forest, lifted, warehouse, with_low_noise

SUBURB, VILLAGE = simulate_scene(3, 80, 12), simulate_scene(4, 200, 0.5)
SCENES = {
    "a slope of 20 degrees": lambda rng: lifted(SUBURB, lambda x, y: 0.364 * x),
    "a diagonal slope of 35 degrees": lambda rng: lifted(SUBURB, lambda x, y: 0.5 * (x - y)),
    "a ridge": lambda rng: lifted(SUBURB, lambda x, y: -0.5 * abs(x - 0.3 * y - 30)),
    "a cliff": lambda rng: lifted(warehouse(rng, 10, around=50), lambda x, y: 12 * (x > 25)),
    "a sparse hill": lambda rng: lifted(VILLAGE, lambda x, y: 25 * np.exp(-(np.hypot(x - 90, y - 90) ** 2) / 4000)),
    "one low point": lambda rng: with_low_noise(SUBURB, 1, rng),
    "a hundredth of low points": lambda rng: with_low_noise(SUBURB, 770, rng),
    "low points in a sparse scan": lambda rng: with_low_noise(VILLAGE, 50, rng),
    "a warehouse": warehouse,
    "a wide, low and turned roof": lambda rng: warehouse(rng, 130, 3, density=0.5, angle=0.6, around=40),
    "a roof at a diagonal edge": lambda rng: beyond_diagonal(*warehouse(rng, 20, angle=np.pi / 4)),
    "a dense forest": lambda rng: forest(rng, 15, 0.03),
    "a sparse forest": lambda rng: forest(rng, 1, 0.15),
}


def beyond_diagonal(points, codes):
    kept = points[:, 0] + points[:, 1] > 65
    return points[kept], codes[kept]


def heights_of(points, voxel_size=0.5):
    """In metres."""
    positions = (points - points.min(0)) / voxel_size
    found = Terrain(positions.__getitem__, len(points), voxel_size)
    return found.heights(positions[:0], positions[:0])[0] * voxel_size


@pytest.mark.parametrize("name", SCENES)
def test_the_ground_lies_on_it(rng, name):
    points, codes = SCENES[name](rng)
    heights = heights_of(points)
    assert (abs(heights[codes == GROUND]) < 1).mean() > 0.97
    # On a steep slope, the ground behind a low house rises past its roof, and hides a part of it from level squares.
    share = 0.85 if name in ("a diagonal slope of 35 degrees", "a ridge") else 0.95
    assert (heights[~np.isin(codes, [GROUND, NOISE])] > 1).mean() > share


@pytest.mark.parametrize("voxel_size", [0.05, 0.5, 1.0])
def test_a_roof_across_blocks_has_its_height(rng, monkeypatch, voxel_size):
    monkeypatch.setattr("sparsejax.lidar._scan.CHUNK", 7000)
    points, codes = warehouse(rng)
    corner = np.full((1, 3), 50.0 - terrain.BLOCK * max(1, 2 * voxel_size)) * [1, 1, 0]  # four blocks meet on the roof
    errors = heights_of(np.concatenate([corner, points]), voxel_size)[1:] - 8 * (codes == BUILDING)
    assert abs(errors).max() < 0.3


@pytest.mark.parametrize("points", [[[0, 0, 0]], [[0, 0, 0], [1e7, 3e6, 50]], [[x, 0, 5] for x in range(900)]])
def test_lone_points_and_lines_are_their_own_terrain(points):
    np.testing.assert_allclose(heights_of(np.float64(points)), 0, atol=1e-4)


@pytest.mark.usefixtures("standard_promotion")
def test_the_traced_terrain_is_the_same_in_several_blocks(rng, monkeypatch):
    for module in (terrain, traced_terrain):
        monkeypatch.setattr(module, "BLOCK", 64)
        monkeypatch.setattr(module, "REACH", 32)
    points = with_low_noise(lifted(warehouse(rng, 40, around=45), lambda x, y: 0.1 * y), 20, rng)[0]
    points = np.round((points - points.min(0)) * 256) / 256  # exact in float32
    padded, mask = (
        np.float32(np.concatenate([2 * points, np.full((9, 3), -7)])),
        np.arange(len(points) + 9) < len(points),
    )
    found = jax.jit(traced_terrain.heights_above_terrain, static_argnums=2)(padded, mask, 0.5)
    np.testing.assert_allclose(found[mask] / 2, heights_of(points), atol=1e-3)
