"""The windows of training and of prediction."""

from pathlib import Path

import numpy as np
import pytest

from sparsejax.cli._segment.crops import WINDOWS, Crops
from sparsejax.cli._segment.files.scan import make_scan
from sparsejax.cli._segment.scene import simulate_scene
from sparsejax.cli._segment.tiling import MARGIN, tiles
from sparsejax.cli._segment.voxels import Cloud


def crops_of(points, targets, width):
    cloud = Cloud(make_scan(Path("a"), "npz", points), np.ones(len(points), bool), 0.5)
    return Crops([(cloud, targets)], width, seed=0)


@pytest.mark.parametrize("density", [10, 300])
def test_a_crop_is_as_wide_at_any_density(density):
    points = simulate_scene(0, 30, density)[0] * [1, 1, 0]
    targets = np.where(abs(points[:, :2] - 15).max(1) < 3, 0, -1)  # centres lie in the middle
    batch = crops_of(points, targets, 40).batch(0)
    # A square of 40 voxels is scaled by 0.85 to 1.15, and at 10 points a m² a tenth of its voxels are empty.
    assert 0.6 * 40**2 < batch["mask"].sum() / WINDOWS < 1.45 * 40**2


def test_a_lone_label_is_in_every_crop():
    points = simulate_scene(0, 20, 100)[0]
    crops = crops_of(points, np.where(np.arange(len(points)) == 777, 1, -1), 16)
    for step in range(3):
        assert (crops.batch(step)["targets"] == 1).sum() == WINDOWS


@pytest.mark.parametrize("extent", [(400, 400, 20), (30, 30, 3000), (10**6, 50, 50)])
def test_each_wanted_row_is_in_one_core_with_its_surroundings(rng, extent):
    cells, wanted = rng.integers(extent, size=(3000, 3)), rng.random(3000) < 0.8
    found = list(tiles(cells.T, wanted, 500, narrowest=MARGIN))
    assert sorted(np.concatenate([tile.rows[tile.core] for tile in found])) == np.flatnonzero(wanted).tolist()
    for tile in found:
        core = cells[tile.rows[tile.core]]
        near = ((cells >= core.min(0) - MARGIN) & (cells <= core.max(0) + MARGIN)).all(1)
        assert len(tile.rows) <= 500 and sorted(tile.rows) == np.flatnonzero(near).tolist()
