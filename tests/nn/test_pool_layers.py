"""The layers that pool and upsample."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import linen, nn
from support.operations import MASK, OPERATIONS, SITES, passes
from support.oracle import assert_equal, channel, column, normal, random_sites
from support.tensors import contents, line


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


def test_jit_tells_rows_from_an_equal_share():
    x, run = sj.sparse_tensor(np.ones((2, 1), "f"), [[0], [1]]), nnx.jit(lambda pool, x: pool(x))
    assert [run(nn.MaxPool(2, capacity=capacity), x).grid.capacity for capacity in (2, 2.0)] == [2, 4]


def test_upsampling_by_uneven_factors_with_a_mask_for_each_child(rng):
    coords, batch = random_sites(rng, 9, (3, 4), 2)
    x, mask = sj.sparse_tensor(normal(rng, 9, 12), coords - 2, batch, batch_size=2), rng.random((9, 6)) < 0.5
    copies = jax.jit(lambda x, mask: nn.UpsamplingNearest((2, 3), capacity=40)(x, mask=mask))(x, mask)
    assert contents(copies) == {
        (batch[row], 2 * (coords[row, 0] - 2) + i, 3 * (coords[row, 1] - 2) + j): x.features[row].tolist()
        for row, i, j in itertools.product(range(9), range(2), range(3))
        if mask[row, i + 2 * j]
    }


def test_upsampling_onto_given_sites_with_a_mask_for_each_child():
    x, target = line([0, -1], [1, 2]), sj.make_grid(column([1, 7, -2, 0, -1]))
    run = jax.jit(lambda x, target, mask: linen.UpsamplingNearest(2).apply({}, x, mask=mask, out_grid=target).features)
    assert_equal(run(x, target, np.array([[False, True], [True, False]])), channel([1, 0, 2, 0, 0]))
    faulty = jax.jit(sj.make_grid)(column([0, 0]))
    assert np.isnan(run(sj.SparseTensor(x.features, faulty), target, np.zeros((2, 2), bool))).all()


LAYERS = {
    "max_pool": lambda x: nn.MaxPool(3, stride=2, capacity=16)(x),
    "avg_pool": lambda x: nn.AvgPool(3, stride=2, capacity=16)(x),
    "sum_pool refine": lambda x: nn.UpsamplingNearest(2, capacity=16)(x, mask=np.arange(x.grid.capacity) != 1),
    "coarsen": lambda x: nn.AvgPool(2)(x, out_grid=sj.coarsen(x.grid, 2, capacity=16)),
    "global_pool:mean": nn.GlobalPool("mean"),
    "global_pool:max": nn.GlobalPool("max"),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_the_contract_of_its_functions(rng, name):
    """With NaN in the padding, with no active row, with a fault, and with no rows at all."""

    def results(operation, *inputs):
        out, grid, gradient = passes(operation, *inputs)
        return out, gradient, None if grid is None else (grid.coords, grid.mask, grid.ok)

    features = np.where(MASK[:, None], normal(rng, 8, 2), np.nan)
    for inputs in [
        (features, SITES, MASK),
        (features, SITES, np.zeros(8, bool)),
        (features, np.minimum(SITES, 4), MASK),
        (features[:0], SITES[:0], MASK[:0]),
    ]:
        jax.tree.map(assert_equal, results(LAYERS[name], *inputs), results(OPERATIONS[name], *inputs))
