"""Pools, resampling and per-sample reductions, against the NumPy oracle and worked examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.checks import check_pools
from support.oracle import assert_close, assert_equal, channel, column, normal, random_sites


def test_every_pool(backend, rng, plans):
    check_pools(rng, plans["strided"], 19)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("uneven", jnp.bfloat16), ("inverse", jnp.float16)])
def test_other_plans_and_dtypes(backend, rng, plans, kind, dtype):
    check_pools(rng, plans[kind], 3, dtype, ["max", "mean"])


@pytest.fixture(scope="module")
def in_twos():
    """Eight sites into five, of which the last has no edge."""
    return sj.conv_plan(sj.make_grid(column(range(8))), 2, stride=2, out_grid=sj.make_grid(column(range(5))))


def test_the_maximum_of_special_values(backend, in_twos):
    features = channel([-np.inf, -np.inf, 1, np.nan, np.nan, 1, -2, -3])
    assert_equal(sj.max_pool(features, in_twos), channel([-np.inf, np.nan, np.nan, -2, 0]))


def test_coarsen_and_refine():
    assert_equal(sj.coarsen(sj.make_grid(column([4, -3, -1, 5])), 2).coords, column([-2, -1, 2]))
    coarse = sj.coarsen(sj.make_grid([[4, 0], [0, 2]], spatial_shape=(5, 3)), (2, 3))
    assert (coarse.coords.tolist(), coarse.spatial_shape) == ([[0, 0], [2, 0]], (3, 1))
    fine = sj.refine(coarse, (1, 2), mask=[False, True])
    assert (fine.coords.tolist(), fine.spatial_shape) == ([[2, 0], [2, 1]], (3, 2))
    assert jax.jit(lambda grid: sj.coarsen(grid, 9))(coarse).capacity == 2
    with pytest.raises(ValueError, match="capacity="):
        jax.jit(lambda mask: sj.refine(coarse, 2, mask=mask))(np.ones(2, bool))


def samples(rng, offset=0):
    """Shuffled samples of unequal sizes, of which the second is empty."""
    coords, batch = random_sites(rng, 3000, (60, 60), 4)
    mask = (batch != 1) & ((batch != 2) | (rng.random(3000) < 0.02))
    features = np.where(mask[:, None], normal(rng, 3000, 6) + offset, np.nan).astype("f")
    x = sj.SparseTensor(features, sj.make_grid(coords, batch, batch_size=4, mask=mask))
    return x, [mask & (batch == sample) for sample in range(4)]


@pytest.mark.parametrize("reduce", ["mean", "sum", "max"])
def test_global_pool(rng, reduce):
    x, members = samples(rng, -9)
    features = np.asarray(x.features, np.float64)
    expected = [getattr(np, reduce)(features[rows], 0) if rows.any() else np.zeros(6) for rows in members]
    assert_close(sj.global_pool(x, reduce), expected)


def test_a_global_maximum_sends_its_gradient_to_one_row():
    grid = sj.make_grid(column([0, 1, 2]))
    gradient = jax.grad(lambda features: sj.global_pool(sj.SparseTensor(features, grid), "max").sum())
    assert_equal(gradient(channel([1, 3, 3])), channel([0, 1, 0]))


@pytest.mark.parametrize("groups", [1, 3, 6])
def test_group_norm_with_a_mean_a_thousand_times_the_deviation(rng, groups):
    x, members = samples(rng, 1000)
    features, expected = np.asarray(x.features, np.float64), np.zeros((3000, 6))
    for rows in filter(np.any, members):
        grouped = features[rows].reshape(-1, groups, 6 // groups)
        unit = (grouped - grouped.mean((0, 2), keepdims=True)) / np.sqrt(grouped.var((0, 2), keepdims=True) + 1e-5)
        expected[rows] = unit.reshape(-1, 6)
    assert_close(sj.group_norm(x, groups).features, expected)


def test_one_samples_nan_stays_in_it():
    x = sj.sparse_tensor(channel([np.nan, 1, 3]), column([0, 0, 1]), [0, 1, 1], batch_size=2)
    assert_equal(sj.global_pool(x), [[np.nan], [2]])
    assert_equal(sj.group_norm(x, 1, epsilon=0).features, channel([np.nan, -1, 1]))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("factor", lambda x: sj.coarsen(x.grid, -1)),
        ("features", lambda x: sj.max_pool(np.ones((2, 1), "f"), sj.conv_plan(x.grid, 2))),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(sj.sparse_tensor(channel([1]), [[0]]))
