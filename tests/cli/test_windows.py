"""The windows of training and of prediction."""

from pathlib import Path

import numpy as np
import pytest

from sparsejax.cli._segment.clouds import Cloud
from sparsejax.cli._segment.crops import Crops
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.tiling import MARGIN, tiles
from sparsejax.cli._segment.voxels import joined, voxelise
from sparsejax.lidar import simulate_scene
from sparsejax.lidar._scan import make_scan


def crops_of(points, targets, width):
    design = Design((2, 6), 0.5, (4,))
    cloud = Cloud(make_scan(Path("a"), "npz", points), np.ones(len(points), bool), design)
    return Crops([(cloud, np.int32(targets))], design, width, seed=0)


def windows_of(batch, name):
    return [batch[name][batch["mask"] & (batch["batch"] == number)] for number in range(batch["batch"].max() + 1)]


@pytest.mark.parametrize("density", [10, 300])
def test_a_crop_is_as_wide_at_any_density(density):
    points = simulate_scene(0, 30, density)[0] * [1, 1, 0]
    targets = np.where(abs(points[:, :2] - 15).max(1) < 3, 0, -1)  # centres lie in the middle
    sides = [np.ptp(coords[:, :2], axis=0) for coords in windows_of(crops_of(points, targets, 40).batch(0), "coords")]
    # A square of 40 voxels is scaled by 0.85 to 1.15, and turned.
    assert 0.85 * 40 < np.median(sides) < 1.15 * 40 * 2**0.5


def test_a_lone_label_is_in_every_crop():
    points = simulate_scene(0, 20, 100)[0]
    crops = crops_of(points, np.where(np.arange(len(points)) == 777, 1, -1), 16)
    for step in range(3):
        assert all((targets == 1).any() for targets in windows_of(crops.batch(step), "targets"))


def test_a_batch_does_not_depend_on_those_before_it():
    points, codes = simulate_scene(0, 30, 4)
    first, second = (crops_of(points, codes == 2, 40) for _ in range(2))
    for step in range(0, 200, 20):
        first.batch(step)
    np.testing.assert_equal(first.batch(150), second.batch(150))


@pytest.mark.parametrize("extent", [(400, 400, 20), (30, 30, 3000), (10**6, 50, 50)])
def test_each_wanted_row_is_in_one_core_with_its_surroundings(rng, extent):
    cells, wanted = rng.integers(extent, size=(3000, 3)), rng.random(3000) < 0.8
    found = list(tiles(cells.T, wanted, 500, narrowest=MARGIN))
    assert sorted(np.concatenate([tile.rows[tile.core] for tile in found])) == np.flatnonzero(wanted).tolist()
    for tile in found:
        core = cells[tile.rows[tile.core]]
        near = ((cells >= core.min(0) - MARGIN) & (cells <= core.max(0) + MARGIN)).all(1)
        assert len(tile.rows) <= 500 and sorted(tile.rows) == np.flatnonzero(near).tolist()


def test_voxels_are_the_same_in_parts(rng):
    positions, features = rng.uniform(-3, 3, (900, 3)), rng.random((900, 2), np.float32)
    coords, chosen, inverse, counts = np.unique(np.floor(positions), True, True, True, axis=0)
    means = [features[inverse == voxel].mean(0) for voxel in range(len(coords))]
    parts = [voxelise(positions[rows], features[rows]) for rows in np.split(np.arange(900), [1, 500])]
    for got, want in zip(joined(parts), (coords, means, counts, chosen, inverse), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-6)
