"""Fitting shares, and fitting through transformations."""

import json

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from support.compiling import compilations


def spaced(count, step=10, capacity=None):
    """Far apart, each site gives 3 and then 5 through two windows of 3."""
    return sj.sparse_tensor(np.ones((count, 1), "f"), step * np.arange(count)[:, None], capacity=capacity)


def spreading(**norm):
    rngs = nnx.Rngs(0)
    return nn.Sequential(nn.SparseConv1d(1, 1, rngs=rngs), nn.BatchNorm(1, rngs=rngs, **norm), nn.MaxPool(3, stride=1))


def call(model, x):
    return model(x)


class Inside(nn.SparseModule):
    def __init__(self, transformed):
        self.inner, self.transformed = spreading(), transformed

    def __call__(self, x):
        return self.transformed(self.inner, x)


@pytest.mark.parametrize(
    ("transformed", "stacks"),
    [
        (nnx.jit(call), False),
        (nnx.remat(call), False),
        (nnx.vmap(call, in_axes=(None, 0)), True),
        (nnx.scan(call, in_axes=(None, 0), out_axes=0), True),
        (call, True),
    ],
    ids=["jit", "remat", "vmap", "scan", "mapped by the caller"],
)
def test_layers_inside_a_transformation(transformed, stacks):
    small, large = spaced(5, capacity=40), spaced(40)
    model = nn.fit_capacities(Inside(transformed), [sj.stack([small, large])] if stacks else [small, large], headroom=1)
    assert nn.get_capacities(model) == {"inner.layers.0": 120, "inner.layers.2": 200}


def test_a_cached_trace_hides_no_layer():
    model = nn.set_capacities(Inside(nnx.jit(call)), {"inner.layers.0": 7, "inner.layers.2": 7})
    model(spaced(1))
    assert list(nn.get_capacities(nn.fit_capacities(model, [spaced(1)], headroom=1)).values()) == [3, 5]


def test_other_arguments_are_unstacked_with_the_tensor():
    keep = np.arange(40)[None] < np.array([[3], [9]])
    assert nn.fit_capacities(nn.Prune(), [(sj.stack([spaced(40)] * 2), keep)], headroom=1).capacity == 9


def test_shares_count_active_rows_and_serve_every_bucket():
    model = nn.fit_capacities(spreading(), [spaced(5, capacity=40), spaced(40, 1)], headroom=1.2, relative=True)
    saved = json.loads(json.dumps(nn.get_capacities(model)))
    assert saved == {"layers.0": 3.0, "layers.2": 2.0}  # a window of 3 cannot pass 3.0, and 5 / 3 * 1.2 is 2
    restored = nn.set_capacities(spreading(), saved)
    for rows in (64, 96):
        grid = nnx.jit(call)(restored, spaced(rows)).grid
        assert (grid.ok, grid.count, grid.capacity) == (True, 5 * rows, 6 * rows)


def test_shares_of_each_kind_of_layer():
    x, points = spaced(4, capacity=8), np.float32([[0], [0.5], [9], [np.nan]])
    cases = [
        (nn.Prune(), (x, np.arange(8) < 1), 0.25),
        (nn.UnionAdd(), (x, x), 0.5),
        (nn.UpsamplingNearest(2), (x,), 2.0),
        (nn.MaxPool(3, stride=1), (spaced(0, capacity=8),), 1.0),
        (nn.PointConv(1, 1, (3,), rngs=nnx.Rngs(0)), (points, points, points, 1), 1.667),
    ]
    for layer, arguments, share in cases:
        assert nn.fit_capacities(layer, [arguments], headroom=1, relative=True).capacity == share


def test_a_traced_point_layer():
    class Model(nnx.Module):
        def __init__(self):
            self.layer = nn.PointConv(1, 1, (3,), rngs=nnx.Rngs(0))

        def __call__(self, points):
            return jax.jit(lambda points: self.layer(points, points, points, 1))(points)

    assert nn.fit_capacities(Model(), [np.zeros((10, 1), "f")], headroom=1).layer.capacity == 100


def line(sites, capacity=None):
    return sj.sparse_tensor(np.ones((len(sites), 1), "f"), np.reshape(sites, (-1, 1)), capacity=capacity)


def test_samples_of_one_shape_share_their_programs():
    samples = [line(range(sites), 50) for sites in (3, 20, 32, 45, 40, 5)]
    with compilations() as names:
        assert nn.fit_capacities(nn.UpsamplingNearest(2), samples, headroom=1).capacity == 90
    assert names.count("jit(count_sites)") == 2  # with the input's rows, and then with more


def test_no_capacity_is_fitted_to_0():
    nothing = sj.sparse_tensor(np.ones((1, 1), "f"), [[0]], mask=np.zeros(1, bool))
    assert nn.fit_capacities(nn.MaxPool(2), [nothing]).capacity == 1


def test_a_subclass_that_reads_its_own_capacity_is_fitted():
    class Spread(nn.MaxPool):
        def __call__(self, x):
            plan = sj.conv_plan(x.grid, 3, padding=1, capacity=self.capacity)
            return sj.SparseTensor(sj.max_pool(x.features, plan), plan.out_grid)

    class Best(nn.Prune):
        def __call__(self, x):
            return super().__call__(x, x.grid.mask, x.features[:, 0])

    class Plain(nn.UpsamplingNearest):
        pass

    model = nn.Sequential(Spread(3), Best(capacity=2), Plain(2))
    nn.fit_capacities(model, [line([0, 9]), line([0, 1])], headroom=1.5)
    assert nn.get_capacities(model) == {"layers.0": 9, "layers.1": 2, "layers.2": 6}


def test_a_layer_that_is_given_its_sites_is_not_fitted():
    class Model(nn.SparseModule):
        def __init__(self):
            self.conv = nn.SparseConv1d(1, 1, capacity=9, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.conv(x, out_grid=x.grid)

    assert nn.fit_capacities(Model(), [line([0])]).conv.capacity == 9


def test_settings_among_the_arguments_stay_static():
    class Model(nnx.Module):
        def __init__(self):
            self.pool = nn.MaxPool(3, stride=1)

        def __call__(self, x, times, mode):
            for _ in range(times if mode == "on" else 0):
                x = self.pool(x)
            return x

    assert nn.fit_capacities(Model(), [(spaced(2), 2, "on")], headroom=1).pool.capacity == 10


def test_a_choice_of_rows_never_follows_from_a_fitted_capacity():
    class Best(nn.Prune):
        def __call__(self, x):
            return super().__call__(x, x.grid.mask, x.features[:, 0])

    x = line([0, 1, 2, 3], 16)
    with pytest.raises(ValueError, match=r"layers\.1.*follows from a capacity that is being fitted"):
        nn.fit_capacities(nn.Sequential(nn.MaxPool(2), Best(capacity=0.5)), [x])
    model = nn.fit_capacities(nn.Sequential(Best(capacity=0.125), nn.UpsamplingNearest(2)), [x], headroom=1)
    assert list(nn.get_capacities(model).values()) == [0.125, 4]
