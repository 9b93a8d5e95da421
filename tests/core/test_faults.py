"""Faults raise when concrete, and otherwise are recorded, spread and spoil every result."""

import jax
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import assert_equal, channel, column, taps

LIMIT = 2**30


def grown(coords, **geometry):
    return sj.conv_transpose_plan(sj.make_grid(coords), capacity=16, **geometry).out_grid


FAULTS = {
    "duplicate": (sj.make_grid, column([4, 9, 4]), "row 2 repeats row 0"),
    "far": (sj.make_grid, column([0, LIMIT + 1]), "row 1 has coords beyond"),
    "far below": (sj.make_grid, column([-(2**31), 0]), "row 0 has coords beyond"),
    "border": (lambda c: sj.make_grid(c, spatial_shape=(3,)), column([1, 3]), "row 1 has coords outside"),
    "sample": (lambda b: sj.make_grid(column([0, 1]), b, batch_size=2), np.array([1, 2]), "row 1 of batch"),
    "negative sample": (lambda b: sj.make_grid(column([0, 1]), b), np.array([-1, 0]), "row 0 of batch"),
    "volume": (sj.make_grid, np.array([[0, 0], [LIMIT, LIMIT - 1]]), "2\\^60"),
    "vast volume": (sj.make_grid, np.array([[-LIMIT] * 4, [LIMIT - 1] * 4]), "2\\^60"),
    "volume by samples": (lambda c: sj.make_grid(c, batch_size=2), np.array([[1, 1], [LIMIT, LIMIT]]), "2\\^60"),
    "generated volume": (lambda c: grown(c, kernel_size=2), np.array([[0, 0], [LIMIT - 1, LIMIT - 1]]), "2\\^60"),
    "generated site": (lambda c: grown(c, kernel_size=2), column([LIMIT, 0]), "row 0 of the input"),
    "site that wraps": (lambda c: grown(c, kernel_size=1, stride=8), column([0, 2**29]), "row 1 of the input"),
    "rows": (lambda m: sj.make_grid(column([0, 1, 2]), mask=m, capacity=1), np.arange(3) == 1, "2 rows are needed"),
    "sites": (lambda c: sj.conv_plan(sj.make_grid(c), 3, capacity=5).out_grid, column([0, 9]), "6 rows are needed"),
    "voxels": (lambda p: sj.voxelize(p, p, 1, capacity=1)[0].grid, channel([0, 5, 5]), "2 rows are needed"),
    "far point": (lambda p: sj.voxelize(p, p, 1)[0].grid, channel([0, 1e30]), "row 1 has coords beyond"),
    "cells": (lambda a: sj.from_dense(a, capacity=2).grid, np.ones((1, 3, 1), "f"), "3 rows are needed"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_raises_or_is_recorded(name):
    build, values, message = FAULTS[name]
    error = sj.CapacityError if "needed" in message else sj.GridError
    with pytest.raises(error, match=message):
        build(values)
    grid = jax.jit(build)(values)
    assert not grid.ok and grid.mask.any()
    with pytest.raises(error, match=message):
        sj.check({"anything": [1, grid]})


@pytest.mark.parametrize("name", [None, "xla"])
@pytest.mark.parametrize(
    "corners",
    [[[-LIMIT], [LIMIT]], [[1, -LIMIT], [LIMIT, -1]], [[0, 0, 0, -LIMIT], [2**9, 2**9, 2**9, LIMIT]]],
    ids=["widest", "2^60 cells", "62 bits"],
)
def test_the_limits_themselves_are_no_fault(name, corners):
    corners = np.array(corners)
    beside = corners[1] - np.eye(corners.shape[1], dtype=int)[-1]
    kernel = np.ones((3,) * len(beside) + (1, 1), "f")
    with sj.default_backend(name):
        grid = sj.make_grid(np.vstack([corners, beside]))
        assert_equal(sj.conv(channel([1, 2, 4]), kernel, sj.submanifold_plan(grid, 3)), channel([1, 6, 6]))
    assert grid.lookup(corners).tolist() == [0, 1]


@pytest.fixture(scope="module")
def overflowed():
    """Site 9 is lost, so no edge reaches its row on the way back."""
    return jax.jit(lambda c: sj.conv_plan(sj.make_grid(c, capacity=4), 2, stride=2, capacity=2))(column([0, 4, 9]))


@pytest.mark.parametrize("inverse", [False, True])
def test_a_fault_spoils_results_and_gradients(backend, overflowed, inverse):
    @jax.jit
    def run(plan, features, cotangent):
        out, pullback = jax.vjp(lambda x, k, b: sj.conv(x, k, plan, bias=b), features, taps([1, 10]), np.ones(1, "f"))
        return out, *pullback(cotangent), sj.conv_kernel_grad(features, cotangent, plan)

    plan = overflowed.inverse() if inverse else overflowed
    sources, targets = column(plan.in_grid.mask), column(plan.out_grid.mask)
    out, d_features, *others = run(plan, np.ones(sources.shape, "f"), np.ones(targets.shape, "f"))
    assert_equal(out, np.where(targets, np.nan, 0))
    assert_equal(d_features, np.where(sources, np.nan, 0))
    assert all(np.isnan(each).all() for each in others)


def test_a_recorded_fault_passes_on_without_raising(overflowed):
    faulty, sound = overflowed.out_grid, sj.make_grid(column([0, 2]))
    derived = [
        overflowed.inverse().out_grid,
        sj.submanifold_plan(faulty, 3).out_grid,
        sj.conv_transpose_plan(faulty, 3).out_grid,
        sj.conv_plan(faulty, 3, out_grid=sound).out_grid,
        sj.conv_plan(sound, 3, out_grid=faulty).inverse().out_grid,
        (sj.SparseTensor(channel([1, 2]), sound) + sj.SparseTensor(channel([1, 2]), faulty)).grid,
    ]
    assert sound.ok and overflowed.in_grid.ok
    for grid in derived:
        with pytest.raises(sj.CapacityError, match="3 rows") as error:
            sj.check(grid)
        assert error.value.needed == 3


def test_a_faulty_grid_keeps_a_row_when_every_site_vanishes():
    grid = jax.jit(lambda c: sj.make_grid(c, spatial_shape=(6,)))(column([5, 5]))
    plan = sj.conv_plan(grid, 3, stride=2)
    assert np.isnan(sj.conv(channel([1, 2]), taps([1, 1, 1]), plan).sum())


def test_a_fault_spoils_tensors():
    x = jax.jit(lambda c: sj.sparse_tensor(channel([1, 2]), c, spatial_shape=(4,)))(column([1, 7]))
    assert np.isnan(x.features).all()
    x = x.with_features(channel([1, 2]))
    assert np.isnan(x.to_dense()).all() and np.isnan(x.gather([0])).all()
    with pytest.raises(sj.GridError):
        sj.uncollate(x)


def test_vmap_keeps_each_samples_fault_to_itself():
    def run(coords):
        plan = sj.submanifold_plan(sj.make_grid(coords), 3)
        return plan, sj.conv(channel([1, 2]), taps([1, 1, 1]), plan)

    plans, out = jax.vmap(run)(np.stack([column([0, 1]), column([3, 3])]))
    assert plans.out_grid.ok.tolist() == [True, False]
    assert_equal(out[..., 0], [[3, 3], [np.nan, np.nan]])
    with pytest.raises(sj.GridError, match=r"row 1 repeats row 0.*mapped index \[1\]"):
        sj.check(plans)


def test_concrete_values_decide_even_beside_traced_ones():
    with pytest.raises(sj.GridError, match="batch"):
        jax.jit(lambda c: sj.make_grid(c, np.array([3])))(column([0]))
    with pytest.raises(sj.CapacityError):
        jax.jit(lambda c: sj.make_grid(c, capacity=1))(column([0, 1]))


def test_a_traced_voxel_size_is_checked():
    x, _ = jax.jit(lambda size: sj.voxelize(channel([1]), channel([1]), size, spatial_shape=(4,)))(-1.0)
    assert np.isnan(x.features).all()
    with pytest.raises(sj.GridError, match="voxel_size"):
        sj.check(x)
