"""Which capacities `auto_jit` fits, and to how many rows."""

import json
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from sparsejax._core import rooms
from sparsejax._core.ledger import Request
from sparsejax._fitting.fitted import Fitted
from sparsejax._fitting.report import Outline, Report
from sparsejax._values.grid import grid_source
from support.compiling import compilations
from support.spreading import reached, sites, spread, tensor

pytestmark = pytest.mark.usefixtures("standard_promotion")


def positions(x):
    return jnp.where(x.grid.mask[:, None], x.coords.astype("f"), jnp.nan)


GENERATORS = {
    "conv_plan": lambda x: sj.conv_plan(x.grid, 3, stride=2).out_grid,
    "conv_transpose_plan": lambda x: sj.conv_transpose_plan(x.grid, 2).out_grid,
    "coarsen": lambda x: sj.coarsen(x.grid, 4),
    "refine": lambda x: sj.refine(x.grid, 2, mask=x.features[:, 0] > 2),
    "channel_to_space": lambda x: sj.channel_to_space(x, 2, mask=x.features > 5).grid,
    "space_to_channel": lambda x: sj.space_to_channel(x, 2).grid,
    "voxelize": lambda x: sj.voxelize(positions(x), x.features, 2)[0].grid,
    "group_points": lambda x: sj.group_points(positions(x), x.features, 2, max_points=2)[0],
    "sparse_tensor": lambda x: sj.sparse_tensor(x.features, x.coords // 2, mask=x.grid.mask, duplicates="sum").grid,
    "from_dense": lambda x: sj.from_dense(x.to_dense()).grid,
    "collapse": lambda x: sj.collapse(x, 0).grid,
    "reindex": lambda x: sj.reindex(x, x.coords // 3)[0].grid,
    "prune": lambda x: sj.prune(x, x.features[:, 0] > 2).grid,
    "prune by score": lambda x: sj.prune(x, x.grid.mask, score=x.features[:, 0]).grid,
    "union_add": lambda x: sj.union_add(x, x).grid,
    "point_plan": lambda x: sj.point_plan(positions(x), positions(x), 1, 3),
}


def used(result):
    return int(result.row_splits[-1] if isinstance(result, sj.NeighborPlan) else result.count)


def test_every_none_is_fitted_tightly_and_grows():
    cells = np.random.default_rng(0).permutation(np.indices((12, 12)).reshape(2, -1).T)[:64]
    features = np.tile(np.arange(1, 65, dtype="f")[:, None], 4) + np.arange(4, dtype="f")
    step = sj.auto_jit(lambda x: {name: generate(x) for name, generate in GENERATORS.items()})
    for active in (6, 40):
        x = sj.sparse_tensor(features, cells, mask=np.arange(64) < active, spatial_shape=(12, 12))
        for name, result in step(x).items():
            needed = used(GENERATORS[name](x))  # concrete sites get exactly their rows
            assert used(result) == needed <= result.capacity <= 1.6 * needed and result.ok, name


def test_a_new_operation_needs_only_to_ask_for_its_room():
    def doubled(grid, capacity=None):
        room = rooms.ask("doubled", capacity, grid_source(grid)._replace(bound=2 * grid.capacity))
        rows = room.rows_for(2 * grid.count)
        return jnp.arange(rows) < 2 * grid.count, room.report(2 * grid.count, rows)

    step = sj.auto_jit(lambda grid: doubled(grid)[0])
    masks = [step(sj.make_grid(sites(1, count), capacity=64)) for count in (4, 20)]
    assert [(len(mask), mask.sum()) for mask in masks] == [(10, 8), (60, 40)]


@pytest.mark.parametrize("bordered", [False, True])
def test_headroom_does_not_compound(bordered):
    @sj.auto_jit
    def step(grid):
        grids = [grid]
        for _ in range(14):
            grids.append(sj.conv_plan(grids[-1], 3, padding=1).out_grid)
        return grids[1:]

    for cells in (64, 96):
        for level, grid in enumerate(
            step(sj.make_grid(sites(1, cells), spatial_shape=[cells] if bordered else None)), 1
        ):
            assert grid.count == (cells if bordered else cells + 2 * level)
            assert grid.capacity <= (cells if bordered else 1.6 * grid.count)


def test_a_first_scan_of_one_voxel_says_nothing_of_the_next():
    step = sj.auto_jit(lambda grid: sj.conv_plan(grid, 3, padding=1).out_grid)
    assert step(sj.make_grid(np.zeros((1, 3), int))).count == 27
    grid = step(sj.make_grid(np.indices((7, 7, 7)).reshape(3, -1).T))
    assert grid.count == 729 and grid.capacity <= 1.6 * 729


def test_a_share_of_a_fitted_capacity_grows_and_one_of_the_input_does_not():
    x = tensor(sites(5), capacity=64)
    assert sj.auto_jit(lambda x: spread(sj.prune(x, x.grid.mask).grid, 1.0).count)(x) == 24
    with pytest.raises(sj.CapacityError, match="capacity is 16"):
        sj.auto_jit(lambda x: spread(x.grid, 0.25).count)(x)


def test_a_capacity_that_chooses_rows_is_kept_and_follows_no_fitted_one():
    def best(x, capacity):
        return sj.prune(x, x.grid.mask, score=x.features[:, 0], capacity=capacity)

    def after_fitted(x, capacity):
        return best(sj.prune(x, x.grid.mask), capacity).features[:, 0]

    x = tensor(sites(1), capacity=32)
    assert sj.auto_jit(after_fitted, static_argnums=1)(x, 3).tolist() == [6, 7, 8]
    assert sj.auto_jit(lambda x: spread(best(x, 0.125).grid).count)(x) == reached([4, 5, 6, 7])
    assert sj.auto_jit(after_fitted, static_argnums=1)(x, 1.0).sum() == 36
    for step in (lambda x: after_fitted(x, 0.125), lambda x: best(x, sj.coarsen(x.grid, 2).capacity // 2)):
        with pytest.raises(ValueError, match="its capacity chooses how many rows stay"):
            sj.auto_jit(step)(x)


def test_sites_that_depend_on_a_capacity_settle():
    step = sj.auto_jit(lambda grid: spread(sj.make_grid(sites(5, spread(grid).capacity) + grid.count)))
    grid = step(sj.make_grid(sites(1), capacity=64))
    assert grid.ok and grid.count == 3 * 13


def twice_spread(coords):
    return spread(spread(sj.make_grid(coords)))


def test_capacities_are_a_value_that_a_new_step_starts_from():
    step = sj.auto_jit(twice_spread)
    rows = [step(sites(gap)).capacity for gap in (1, 9)]
    restored = sj.auto_jit(twice_spread, capacities=json.loads(json.dumps(step.capacities)))
    with compilations() as names:
        assert [restored(sites(gap)).capacity for gap in (1, 9)] == [rows[1], rows[1]]
    assert names == ["jit(twice_spread)"] and restored.capacities == step.capacities

    restored.capacities["fits"].clear()  # a copy
    assert restored.capacities == step.capacities
    restored.refit()
    assert restored(sites(1)).capacity == rows[0] < rows[1]
    assert sj.auto_jit(lambda coords: sj.refine(sj.make_grid(coords), 9), capacities=step.capacities)(sites(1)).ok


@pytest.mark.parametrize("value", [3, {"layers.0": 5}, {"scans": [{}], "fits": {}}, {"scans": [], "fits": {"": [1]}}])
def test_other_capacities_are_refused(value):
    with pytest.raises(ValueError, match="capacities must be"):
        sj.auto_jit(twice_spread, capacities=value)


def test_each_shape_and_static_argument_has_its_own_capacities():
    @sj.auto_jit(static_argnames="factor")
    def refined(coords, factor, shift):
        return sj.refine(sj.make_grid(coords + shift), factor)

    with compilations() as names:
        for shift in range(2):
            grids = [refined(sites(1, rows), factor, shift) for rows, factor in [(8, 2), (8, 9), (4, 2)]]
            assert [grid.capacity for grid in grids] == [16, 72, 8]
    assert names.count("jit(refined)") == 3


def test_unlike_scans_in_several_buckets_get_room_for_each_other():
    def rooms_after(*scans):
        fitted = Fitted()
        for rows, needed in scans:
            outline = Outline(
                (Request("a", None, None, False, False, 0, rows, 2**30, 8),), (), frozenset(), (), False, (), ()
            )
            fitted = fitted.grown(str(rows), Report(np.int32([[0] * 5, *[[0, needed, 0, 0, rows]] * 2]), outline))
        return fitted.fits[str(rows)]["a"].rows

    assert rooms_after((4000, 4000), (6000, 6000)) == 9000  # alike
    assert rooms_after((40, 80), (6000, 3000)) == 4500  # too small to tell
    assert 12_000 < rooms_after((4000, 8000), (6000, 3000)) < 24_000  # as sparse as the first, it would need 12,000


@pytest.mark.slow
def test_it_needs_neither_flax_nor_the_layers():
    program = """
import sys
sys.modules.update(dict.fromkeys(["flax", "sparsejax.nn", "sparsejax.linen"]))
import numpy as np, sparsejax as sj
print(sj.auto_jit(lambda coords: sj.conv_plan(sj.make_grid(coords), 3).out_grid.count)(np.array([[0], [9]])))"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "6"
