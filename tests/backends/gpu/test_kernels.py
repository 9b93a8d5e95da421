"""The Pallas kernels' indices, tiles and schedule, without a GPU."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl

import sparsejax as sj
from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks
from pallas_kernels.pallas.buffers import Buffer
from sparsejax import _kernels
from sparsejax._core import faults
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends import reference
from sparsejax.backends._backend import Call
from sparsejax.backends.gpu import PALLAS_INTERPRET, _launch, _norms, _schedule
from support.checks import UNIT, check_against_oracle, random_lists
from support.gpu_cases import AWKWARD_LAYERS, AWKWARD_PLANS
from support.lowering import LOWERINGS, lower_for_cuda
from support.oracle import assert_equal, column, random_sites


class CheckedBuffer(Buffer):
    """Holds a NumPy array in place of a reference. The interpreter would clamp an index that this refuses."""

    def __init__(self, array):
        super().__init__(np.array(array))
        self.writes = np.zeros(self.shape, int)

    def select(self, indices, mask):
        mask, *parts = np.broadcast_arrays(mask, *indices)
        for part, size in zip(parts, self.shape, strict=True):
            assert ((part >= 0) & (part < size))[mask].all()
        return mask, tuple(part[mask] for part in parts)

    def load(self, indices, mask, other, *, matrix):
        mask, live = self.select(indices, mask)
        values = np.full(mask.shape, other, self.dtype)
        values[mask] = self.ref[live]
        return jnp.asarray(values)

    def store(self, indices, mask, values, *, matrix):
        mask, live = self.select(indices, mask)
        self.ref[live] = np.asarray(values)[mask]
        np.add.at(self.writes, live, 1)


@pytest.fixture
def written(monkeypatch):
    """Runs the kernels on checked buffers, and lists how often each entry of each result was written."""
    counts, interpreted = [], blocks.call

    def call(program, name, out, grid, *options):
        def launch(*operands):
            if any(isinstance(each, jax.core.Tracer) for each in jax.tree.leaves(operands)):  # a jitted schedule
                return interpreted(program, name, out, grid, *options)(*operands)
            refs = jax.tree.map(CheckedBuffer, operands)
            results = jax.tree.map(lambda each: CheckedBuffer(np.zeros(each.shape, each.dtype)), out)
            for ids in itertools.product(*map(range, grid)):
                with mock.patch.object(pl, "program_id", lambda axis, ids=ids: jnp.int32(ids[axis])), jax.disable_jit():
                    program(*refs, *jax.tree.leaves(results))
            counts.extend(result.writes for result in jax.tree.leaves(results))
            return jax.tree.map(lambda result: jnp.asarray(result.ref), results)

        return launch

    for module, attribute, value in [
        (blocks, "call", call),
        (_launch, "sequential_vmap", lambda function: function),
        (_norms, "_join", _norms._join.__wrapped__),  # under `jit` it would escape the checks
    ]:
        monkeypatch.setattr(module, attribute, value)
    return counts


def run(kernel, *operands, tiles=(), **parameters):
    """Calls the Pallas backend's function outside any trace."""
    results = kernel._shapes(*operands, **parameters)
    call = Call("cuda", False, operands[0].dtype, None, tuple(dict(tiles).items()), results)
    return PALLAS_INTERPRET.kernels()[kernel.definition](call, *operands, **parameters)


@pytest.mark.slow
@pytest.mark.parametrize("name", AWKWARD_PLANS)
def test_every_index_is_in_range_or_masked_and_each_result_is_written_once(name, written):
    ahead, sound = jax.tree.map(jnp.asarray, AWKWARD_PLANS[name]()._edges), faults.NONE
    for edges in (ahead, ahead.transpose()):
        for inputs, outputs, groups, tiles in AWKWARD_LAYERS:
            x = np.ones((edges.source.capacity, inputs), "f")
            operands = x, np.ones((edges.taps, inputs // groups, outputs), "f"), None, Epilogue(sound), edges
            out, _ = run(_kernels.measured_conv, *operands, edges.target.mask(), tiles=tiles, groups=groups)
            run(_kernels.kernel_grad, x, out, None, sound, edges, tiles=tiles, groups=groups)
        best, winners = run(_kernels.max_pool, x, sound, edges, with_winners=True)
        run(_kernels.unpool, x, x.astype(np.int32), sound, edges)
        epilogue = Epilogue(sound, np.ones(3, "f"), np.ones(3, np.int32), activation="relu")
        run(_kernels.integer_conv, x.astype(np.int8), np.ones((edges.taps, 5, 3), np.int8), epilogue, edges, groups=1)
        assert best.shape == winners.shape == (edges.target.capacity, 5)
    assert len(written) == 74 and all((writes == 1).all() for writes in written)


@pytest.mark.slow
@pytest.mark.parametrize("sound", [True, False])
def test_the_same_for_neighbour_lists(rng, written, sound):
    lists = random_lists(rng, outputs=19) if sound else (rng.integers(-9, 40, size) for size in (30, 30, 20))
    plan = jax.jit(lambda *lists: sj.neighbor_plan(*lists, num_inputs=23, kernel_volume=5))(*lists)
    weights, kernel = jnp.ones(plan.capacity), np.ones((5, 3, 19), "f")
    for edges in (plan._edges, plan._edges.transpose()):
        x = np.ones((edges.source.capacity, 3), "f")
        out = run(_kernels.conv, x, kernel, weights, Epilogue(faults.NONE), edges, groups=1)
        run(_kernels.kernel_grad, x, out, weights, faults.NONE, edges, groups=1)
        run(_kernels.edge_dots, x, kernel, out, faults.NONE, edges)
        assert_equal(written.pop()[:, 0], np.arange(plan.capacity) < plan.row_splits[-1])
    assert len(written) == 6 and all((writes == 1).all() for writes in written)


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


def test_linking_all_taps_at_once_as_on_a_gpu(plans):
    plan, call = plans["strided"], Call("cuda", False, np.uint32, None, (), None)
    operands = [array for grid in (plan.in_grid, plan.out_grid) for array in (grid._index.keys, grid._index.box)]
    at_once = jax.jit(lambda *operands: reference.link(call, *operands, window=plan._window))
    assert "while" not in at_once.lower(*operands).as_text()
    jax.tree.map(
        assert_equal, at_once(*operands), (plan._edges.source.slots, plan._edges.target.slots, plan._edges.tap_starts)
    )


@pytest.mark.slow
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("size", "sorts"), [(1, 0), (2, 2), (3, 1)])
def test_the_layers_of_a_plan_share_its_schedules(batched, size, sorts):
    """An odd window has one for both directions, and a single tap needs no order."""

    def loss(x, kernel, plan):
        for _ in range(3):
            x = sj.conv(x, kernel, plan, backend="pallas-interpret")
        return (x**2).sum()

    arguments = (
        np.ones((2, 1), "f"),
        np.ones((size, 1, 1), "f"),
        sj.submanifold_plan(sj.make_grid(column([0, 1])), size),
    )
    gradient = jax.grad(loss)
    if batched:
        gradient, arguments = jax.vmap(gradient), jax.tree.map(lambda leaf: np.stack([leaf] * 2), arguments)
    assert jax.jit(gradient).lower(*arguments).compile().as_text().count(" sort(") == sorts


def test_a_window_that_would_leave_the_schedule_mostly_empty_runs_on_xla():
    def pooled(size, coords, features):
        return sj.max_pool(features, sj.conv_plan(sj.make_grid(coords), size, stride=size))

    shapes = jax.ShapeDtypeStruct((9000, 3), np.int32), jax.ShapeDtypeStruct((9000, 1), np.float32)
    assert "gather_max" in lower_for_cuda(functools.partial(pooled, 4), *shapes)
    assert "gather_max" not in lower_for_cuda(functools.partial(pooled, 16), *shapes)


def test_the_schedule_groups_rows_by_their_taps():
    """128 couples: the first of each has taps 1 and 2, and the second taps 0 and 1."""
    plan = sj.submanifold_plan(sj.make_grid(column([4 * i + j for i in range(128) for j in (0, 1)])), 3)
    schedule = _schedule.schedule(plan._edges, 64, Compiler(90))
    assert schedule.tile_tap_counts.tolist() == [2] * 4
    assert sorted(schedule.tile_taps[:, :2].tolist()) == [[0, 1], [0, 1], [1, 2], [1, 2]]


@pytest.mark.parametrize("kind", ["submanifold", "large", "strided", "inverse"])
def test_a_schedule_holds_each_pair_once(plans, kind):
    edges = jax.device_get(plans[kind]._edges)
    schedule = jax.device_get(_schedule.schedule(edges, 16, Compiler(90)))
    found = [
        (schedule.tile_taps[lane // 16, step], schedule.sources[step, lane], schedule.targets[lane])
        for step, lane in np.argwhere(schedule.sources >= 0)
        if step < schedule.tile_tap_counts[lane // 16]
    ]
    taps = np.repeat(np.arange(edges.taps), np.diff(edges.tap_starts))
    rows = (side.rows[side.slots[: len(taps)]] for side in (edges.source, edges.target))
    assert sorted(found) == sorted(zip(taps, *rows, strict=True))


def test_a_schedule_has_the_padding_last_even_after_rows_with_no_pair():
    sites = sj.make_grid(column([9, 1, 5, 30, 2, 7]), mask=np.array([1, 0, 1, 1, 0, 1], bool))
    plan = sj.conv_plan(sj.make_grid(column([5, 9])), 1, out_grid=sites)
    assert _schedule.schedule(plan._edges, 16, Compiler(90)).targets[:4].tolist() == [2, 0, 5, 3]


def test_an_odd_window_lists_half_of_its_pairs(plans):
    edges = plans["submanifold"]._edges
    assert len(_schedule.pairs(edges)[0]) == 14 * edges.source.capacity


def test_a_layer_of_one_tap_searches_for_no_pairs():
    def gradients(size, coords, x):
        plan = sj.submanifold_plan(sj.make_grid(coords), size)
        return jax.vjp(lambda x, k: sj.conv(x, k, plan), x, np.ones((size, 2, 2), "f"))[1](x)

    for size in (1, 3):
        with sj.default_backend("pallas-interpret"):
            program = jax.jit(gradients, static_argnums=0).lower(size, column([0, 1]), np.ones((2, 2), "f")).compile()
        assert ("sparsejax_search" in program.as_text()) == (size > 1)


@pytest.mark.parametrize("lowering", LOWERINGS)
def test_only_jaxs_own_lowering_leaves_an_array_past_32_bits_to_xla(lowering):
    def lowered(rows):
        def run(coords, codes):
            plan = sj.conv_plan(sj.make_grid(coords), 1, capacity=8)
            return sj.quant.conv_bias_activation(codes, np.ones((1, 128, 8), np.int8), None, plan, **UNIT)

        return lower_for_cuda(
            run, jax.ShapeDtypeStruct((rows, 1), np.int32), jax.ShapeDtypeStruct((rows, 128), np.int8)
        )

    with sj.default_backend(lowering):
        assert "gather_matmul" in lowered(2**24)
        assert ("gather_matmul" in lowered(2**24 + 8)) == (lowering == "triton")


def test_the_schedule_keeps_a_floor_and_a_wall_apart(rng):
    cells = np.argwhere(rng.random((40, 40)) < 0.5)
    floor, wall = np.insert(cells, 2, 0, axis=1), np.insert(cells, 0, 99, axis=1)
    plan = sj.submanifold_plan(sj.make_grid(np.concatenate([floor, wall])), 3)
    counts = np.asarray(_schedule.schedule(plan._edges, 64, Compiler(90)).tile_tap_counts)
    assert np.median(counts) <= 9  # a plane has nine taps, and the two together fifteen
