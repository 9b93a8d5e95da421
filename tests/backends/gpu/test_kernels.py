"""The Pallas kernels' indices, tiles and schedule, without a GPU."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

import sparsejax as sj
from sparsejax._ops import neighbor_conv
from sparsejax._values import plan as _plan
from sparsejax.backends import _gpu, _portable_link
from sparsejax.backends._options import Options
from support.checks import check_against_oracle, random_lists
from support.gpu_cases import AWKWARD_LAYERS, AWKWARD_PLANS
from support.oracle import assert_equal, column, random_sites


class CheckedRef:
    """Stands in for a kernel's buffer. The interpreter would clamp an index that this refuses."""

    def __init__(self, array):
        self.array, self.shape, self.dtype = np.array(array), array.shape, array.dtype
        self.writes = np.zeros(self.shape, int)
        self.at = type("At", (), {"__getitem__": lambda _, index: (self, index)})()

    def select(self, index, mask=True):
        parts = index if isinstance(index, tuple) else (index,)
        parts = [int(part.start) + np.arange(part.size) if isinstance(part, pl.Slice) else part for part in parts]
        mask, *parts = np.broadcast_arrays(mask, *parts)
        for part, size in zip(parts, self.shape, strict=True):
            assert ((part >= 0) & (part < size))[mask].all()
        return mask, tuple(part[mask] for part in parts)

    def __getitem__(self, index):
        return load((self, index))


def load(view, mask=True, other=0):
    ref, index = view
    mask, live = ref.select(index, mask)
    values = np.full(mask.shape, other, ref.dtype)
    values[mask] = ref.array[live]
    return jnp.asarray(values)


def store(view, values, mask):
    ref, index = view
    mask, live = ref.select(index, mask)
    ref.array[live] = np.asarray(values)[mask]
    np.add.at(ref.writes, live, 1)


@pytest.fixture
def written(monkeypatch):
    """Runs the kernels on checked buffers, and lists how often each entry of each result was written."""
    counts = []

    def pallas_call(program, out, grid, **_):
        def call(*operands):
            refs = jax.tree.map(CheckedRef, operands)
            results = jax.tree.map(lambda each: CheckedRef(np.zeros(each.shape, each.dtype)), out)
            for ids in itertools.product(*map(range, grid)):
                monkeypatch.setattr(pl, "program_id", lambda axis, ids=ids: jnp.int32(ids[axis]))
                with jax.disable_jit():
                    program(*refs, *jax.tree.leaves(results))
            counts.extend(result.writes for result in jax.tree.leaves(results))
            return jax.tree.map(lambda result: jnp.asarray(result.array), results)

        return call

    for module, attribute, value in [
        (pl, "pallas_call", pallas_call),
        (pltriton, "load", load),
        (pltriton, "store", store),
    ]:
        monkeypatch.setattr(module, attribute, value)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD_PLANS)
def test_every_index_is_in_range_or_masked_and_each_result_is_written_once(name, written):
    plan = AWKWARD_PLANS[name]()
    schedule = jax.jit(_gpu.schedule)
    for edges in map(_plan.plan_edges, (plan, plan.inverse())):
        edges = jax.tree.map(jnp.asarray, edges._replace(target=edges.target._replace(schedule=schedule(edges))))
        for inputs, outputs, groups, tiles in AWKWARD_LAYERS:
            options = Options("pallas", tuple(tiles.items()), groups)
            x, kernel = np.ones((len(edges.source.rows), inputs), "f"), np.ones((2, inputs // groups, outputs), "f")
            _gpu.kernel_grad(x, _gpu.conv(x, kernel, np.ones(outputs, "f"), edges, options), edges, options)
        options, gain = Options("pallas", ()), jnp.ones(())
        best, winners = _gpu.max_pool(x, gain, edges, options, with_winners=True)
        _gpu.unpool(x, x.astype(np.int32), gain, edges, options)
        vectors = np.ones(3, np.int32), np.ones((2, 3), "f")
        _gpu.integer_conv(x.astype(np.int8), np.ones((2, 5, 3), np.int8), *vectors, edges, options, "relu")
        assert best.shape == winners.shape == (len(edges.target.rows), 5)
    assert len(written) == 20 and all((writes == 1).all() for writes in written)


@pytest.mark.slow
@pytest.mark.parametrize("sound", [True, False])
def test_the_same_for_neighbour_lists(rng, written, sound):
    lists = random_lists(rng, outputs=19) if sound else (rng.integers(-9, 40, size) for size in (30, 30, 20))
    plan = jax.jit(lambda *lists: sj.neighbor_plan(*lists, num_inputs=23, kernel_volume=5))(*lists)
    route, options = jax.jit(neighbor_conv._route)(plan), Options("pallas", ())
    for way in (route.ahead, route.back):
        edges = way.weighted(jnp.ones(plan.capacity))
        x, kernel = np.ones((len(edges.source.rows), 3), "f"), np.ones((5, 3, 19), "f")
        out = _gpu.conv(x, kernel, np.ones(19, "f"), edges, options)
        _gpu.kernel_grad(x, out, edges, options)
        _gpu.edge_dots(x, kernel, out, way.edges, options)
        assert_equal(written.pop()[:, 0], np.arange(plan.capacity) < plan.row_splits[-1])
    assert len(written) == 4 and all((writes == 1).all() for writes in written)


@pytest.mark.slow
@pytest.mark.parametrize("tiles", [{"rows": 16, "inputs": 16, "outputs": 16, "splits": 3}, {"rows": 256, "splits": 1}])
def test_other_tiles(rng, tiles):
    plan = sj.submanifold_plan(sj.make_grid(random_sites(rng, 300, (25, 25))[0], capacity=305), 3)
    with sj.default_backend("pallas-interpret"), sj.gpu_tiles(**tiles):
        check_against_oracle(rng, plan, 20, 18)


def test_tiles_reach_the_kernel():
    plan = sj.submanifold_plan(sj.make_grid(column([0, 1])), 3)
    run = jax.jit(lambda x: sj.conv(x, np.ones((3, 1, 1), "f"), plan, backend="pallas-interpret"))
    assert "128x32xf32" not in run.lower(np.ones((2, 1), "f")).as_text()
    with sj.gpu_tiles(rows=128), sj.gpu_tiles(outputs=32):
        assert "128x32xf32" in run.lower(np.ones((2, 1), "f")).as_text()


@pytest.mark.slow
def test_a_plan_built_as_on_a_gpu(rng, monkeypatch):
    """It links all taps at once and holds its schedules, so that no layer sorts."""
    monkeypatch.setattr(_plan, "_holds_schedules", lambda: True)
    grid = sj.make_grid(random_sites(rng, 93, (13, 13))[0], capacity=97)
    plan = sj.conv_plan(grid, 3, stride=2, capacity=71)
    operands = [array for each in (grid, plan.out_grid) for array in (each._index.keys, each._index.box)]
    at_once = jax.jit(lambda *operands: _portable_link.link(*operands, window=plan._window, at_once=True))
    jax.tree.map(assert_equal, list(at_once(*operands)), list(plan._pairs[:3]))
    with sj.default_backend("pallas-interpret"):
        check_against_oracle(rng, plan.inverse(), 2, 3)
        text = jax.jit(sj.conv).lower(np.ones((97, 1), "f"), np.ones((3, 3, 1, 1), "f"), plan).as_text()
    assert "stablehlo.sort" not in text


def test_the_schedule_groups_rows_by_their_taps():
    """128 couples: the first of each has taps 1 and 2, and the second taps 0 and 1."""
    plan = sj.submanifold_plan(sj.make_grid(column([4 * i + j for i in range(128) for j in (0, 1)])), 3)
    schedule = jax.jit(_gpu.schedule)(_plan.plan_edges(plan))
    assert schedule.tile_tap_counts.tolist() == [2] * 4
    assert sorted(schedule.tile_taps[:, :2].tolist()) == [[0, 1], [0, 1], [1, 2], [1, 2]]
