"""Pools, resampling and per-sample reductions, against the NumPy oracle and worked examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from support.checks import check_pools
from support.oracle import assert_close, assert_equal, channel, column, normal, random_sites


def test_every_pool(backend, rng, plans):
    check_pools(rng, plans["strided"], 19)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "dtype"), [("uneven", jnp.bfloat16), ("inverse", jnp.float16)])
def test_other_plans_and_dtypes(backend, rng, plans, kind, dtype):
    check_pools(rng, plans[kind], 3, dtype, ["max", "mean"])


def test_the_maximum_of_special_values(backend):
    grid = sj.make_grid(column(range(8)))
    plan = sj.conv_plan(grid, 2, stride=2, out_grid=sj.make_grid(column(range(5))))
    features = channel([-np.inf, -np.inf, 1, np.nan, np.nan, 1, -2, -3])
    assert_equal(sj.max_pool(features, plan), channel([-np.inf, np.nan, np.nan, -2, 0]))


def test_half_precision_pools_sum_in_float32():
    x = sj.sparse_tensor(channel([60000, 60000], np.float16), column([0, 1]))
    assert_equal(nn.AvgPool(2)(x).features, [[60000]])
    assert_equal(sj.global_pool(x), [[60000]])


def test_coarsen_and_refine():
    assert_equal(sj.coarsen(sj.make_grid(column([4, -3, -1, 5])), 2).coords, column([-2, -1, 2]))
    coarse = sj.coarsen(sj.make_grid([[4, 0], [0, 2]], spatial_shape=(5, 3)), (2, 3))
    assert (coarse.coords.tolist(), coarse.spatial_shape) == ([[0, 0], [2, 0]], (3, 1))
    fine = sj.refine(coarse, (1, 2), mask=[False, True])
    assert (fine.coords.tolist(), fine.spatial_shape) == ([[2, 0], [2, 1]], (3, 2))
    assert jax.jit(lambda grid: sj.coarsen(grid, 9))(coarse).capacity == 2
    with pytest.raises(ValueError, match="capacity="):
        jax.jit(lambda mask: sj.refine(coarse, 2, mask=mask))(np.ones(2, bool))


def test_upsampling_with_a_mask_and_a_given_grid():
    x, up = sj.sparse_tensor(channel([1, 2]), column([0, -1])), nn.UpsamplingNearest(2)
    assert (up(x).grid.coords.tolist(), up(x).features.tolist()) == ([[-2], [-1], [0], [1]], [[2], [2], [1], [1]])
    target = sj.make_grid(column([1, 7, -2]))
    assert_equal(up(x, out_grid=target).features, channel([1, 0, 2]))
    assert_equal(up(x, out_grid=target, mask=[True, False]).features, channel([1, 0, 0]))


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
    assert_close(nn.GlobalPool(reduce)(x), expected)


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
    assert_close(nn.GroupNorm(6, groups, rngs=nnx.Rngs(0))(x).features, expected)


def test_one_samples_nan_stays_in_it():
    x = sj.sparse_tensor(channel([np.nan, 1, 3]), column([0, 0, 1]), [0, 1, 1], batch_size=2)
    assert_equal(sj.global_pool(x), [[np.nan], [2]])
    assert_equal(sj.group_norm(x, 1, epsilon=0).features, channel([np.nan, -1, 1]))


def test_a_classifier_goes_on_after_its_global_pool():
    head = nnx.Linear(1, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model = nn.Sequential(nn.MaxPool(2), nn.GlobalPool("sum"), head, jnp.square)
    assert_equal(model(sj.sparse_tensor(channel([1, 2, 3]), column([0, 1, 2]))), [[25, 25]])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("kernel_size", lambda x: nn.MaxPool(0)),
        ("kernel_size", lambda x: nn.MaxPool((2, 2))(x)),
        ("stride", lambda x: nn.AvgPool(2, stride=1.5)),
        ("scale_factor", lambda x: nn.UpsamplingNearest(0)),
        ("mask", lambda x: nn.UpsamplingNearest(2)(x, mask=[True, False])),
        ("factor", lambda x: sj.coarsen(x.grid, -1)),
        ("reduce", lambda x: nn.GlobalPool("median")),
        ("features", lambda x: sj.max_pool(np.ones((2, 1), "f"), sj.conv_plan(x.grid, 2))),
        ("num_groups", lambda x: nn.GroupNorm(6, 4, rngs=nnx.Rngs(0))),
        ("num_features", lambda x: nn.GroupNorm(6, 3, rngs=nnx.Rngs(0))(x)),
        ("axis_name", lambda x: nn.SyncBatchNorm(1, axis_name=None, rngs=nnx.Rngs(0))),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(sj.sparse_tensor(channel([1]), [[0]]))
