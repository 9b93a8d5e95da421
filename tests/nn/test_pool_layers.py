"""The layers that pool and upsample."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from support.oracle import assert_equal, channel, column


def test_half_precision_pools_sum_in_float32():
    x = sj.sparse_tensor(channel([60000, 60000], np.float16), column([0, 1]))
    assert_equal(nn.AvgPool(2)(x).features, [[60000]])
    assert_equal(sj.global_pool(x), [[60000]])


def test_upsampling_with_a_mask_and_a_given_grid():
    x, up = sj.sparse_tensor(channel([1, 2]), column([0, -1])), nn.UpsamplingNearest(2)
    assert (up(x).grid.coords.tolist(), up(x).features.tolist()) == ([[-2], [-1], [0], [1]], [[2], [2], [1], [1]])
    target = sj.make_grid(column([1, 7, -2]))
    assert_equal(up(x, out_grid=target).features, channel([1, 0, 2]))
    assert_equal(up(x, out_grid=target, mask=[True, False]).features, channel([1, 0, 0]))


def test_a_classifier_goes_on_after_its_global_pool():
    head = nnx.Linear(1, 2, kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model = nn.Sequential(nn.MaxPool(2), nn.GlobalPool("sum"), head, jnp.square)
    assert_equal(model(sj.sparse_tensor(channel([1, 2, 3]), column([0, 1, 2]))), [[25, 25]])


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [("mean", [2, 0, -5]), ("sum", [4, 0, -5]), ("max", [3, 0, -5]), ("min", [1, 0, -5]), ("first", [1, 0, -5])],
)
def test_global_pool(reduce, expected):
    x = sj.sparse_tensor(channel([1, -5, 3]), column([1, 0, 0]), [0, 2, 0], batch_size=3)
    assert_equal(nn.GlobalPool(reduce)(x), channel(expected))


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("kernel_size", lambda x: nn.MaxPool(0)),
        ("kernel_size", lambda x: nn.MaxPool((2, 2))(x)),
        ("stride", lambda x: nn.AvgPool(2, stride=1.5)),
        ("scale_factor", lambda x: nn.UpsamplingNearest(0)),
        ("mask", lambda x: nn.UpsamplingNearest(2)(x, mask=[True, False])),
        ("reduce", lambda x: nn.GlobalPool("median")),
        ("num_groups", lambda x: nn.GroupNorm(6, 4, rngs=nnx.Rngs(0))),
        ("num_features", lambda x: nn.GroupNorm(6, 3, rngs=nnx.Rngs(0))(x)),
        ("axis_name", lambda x: nn.SyncBatchNorm(1, axis_name=None, rngs=nnx.Rngs(0))),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(sj.sparse_tensor(channel([1]), [[0]]))
