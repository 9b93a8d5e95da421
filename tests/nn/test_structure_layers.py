"""The layers that change the sites, and fitting and profiling them."""

import itertools

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from support.oracle import assert_equal, channel, column
from support.tensors import contents, line


@pytest.mark.parametrize(
    ("score", "sites"),
    [
        ([1, 3, 2, 9, 0], [3, 4]),
        ([1.0, 1, 1, 1, 1], [4, 5]),
        ([np.nan, -np.inf, -np.nan, 9, -np.inf], [1, 4]),
        ([0.0, -0.0, 0.0, 9, 0.0], [4, 5]),
        ([np.nan] * 5, [4, 5]),
    ],
)
def test_prune_by_score(score, sites):
    keep = np.array([True, True, True, False, True])
    out = jax.jit(nn.Prune(capacity=2))(line([5, 4, 3, 2, 1]), keep, np.array(score))
    assert out.grid.ok
    assert_equal(out.features, channel(sites))


def test_fit_capacities_covers_every_generating_layer():
    class Model(nn.SparseModule):
        def __init__(self):
            self.pool, self.up, self.join = nn.MaxPool(2), nn.UpsamplingNearest(2), nn.UnionAdd()
            self.keep, self.best = nn.Prune(), nn.Prune(capacity=2)

        def __call__(self, x):
            x = self.join(self.up(self.pool(x)), line([20]))
            x = self.keep(x, x.features[:, 0] > 1)
            return self.best(x, x.grid.mask, x.features[:, 0])

    model = nn.fit_capacities(Model(), [line([0, 1, 4, 8])], headroom=2)
    assert nn.get_capacities(model) == {"pool": 6, "up": 12, "join": 14, "keep": 10, "best": 2}
    assert contents(jax.jit(model)(line([0, 1, 4, 8]))) == {(0, 8): [8], (0, 20): [20]}


def test_profile():
    rngs = nnx.Rngs(0)
    model = nn.Sequential(
        nn.SubMConv1d(1, 2, rngs=rngs),
        nn.SyncBatchNorm(2, axis_name="devices", rngs=rngs),
        nnx.relu,
        nn.Sequential(nn.MaxPool(2, capacity=7, indice_key="a"), nnx.Linear(2, 2, rngs=rngs)),
        nn.SparseInverseConv1d(2, 2, 2, indice_key="a", rngs=rngs),
        nn.GlobalPool(),
    )
    with jax.numpy_rank_promotion("allow"):
        records = nn.profile(model, line([0, 1, 2, 9], capacity=6))
    assert [(r.name, r.rows_in, r.rows_out, r.capacity, r.pairs) for r in records] == [
        ("layers.0", 4, 4, 6, 8),
        ("layers.1", 4, 4, 6, 0),
        ("layers.3.layers.0", 4, 3, 7, 4),
        ("layers.3.layers.1", 3, 3, 7, 0),
        ("layers.4", 3, 4, 6, 4),
        ("layers.5", 4, 1, 1, 0),
    ]
    assert all(r.kernel_time > 0 and (r.plan_time > 0) == (r.pairs > 0) for r in records)
    header, first, *_, total = (row.split() for row in str(records).splitlines())
    assert header == ["name", "rows_in", "rows_out", "capacity", "pairs", "plan_time", "kernel_time"]
    assert (first[:5], total[:2]) == (["layers.0", "4", "4", "6", "8"], ["total", "16"])
    assert not model.layers[1].mean[...].any() and model.layers[1].axis_name == "devices"
    assert type(model.layers[0]) is nn.SubMConv1d


def test_every_layer_has_a_named_scope():
    rngs, x = nnx.Rngs(0), line([0, 1])
    layers = [nn.MaxPool(2), nn.AvgPool(2), nn.UpsamplingNearest(2, capacity=4), nn.GlobalPool()]
    layers += [nn.GroupNorm(1, 1, rngs=rngs), nn.SubMConv1d(1, 1, rngs=rngs)]
    calls = [*zip(layers, itertools.repeat((x,))), (nn.Prune(), (x, x.grid.mask)), (nn.UnionAdd(), (x, x))]
    for layer, arguments in calls:
        traced = jax.make_jaxpr(layer)(*arguments)
        assert {str(step.source_info.name_stack) for step in traced.eqns} == {type(layer).__name__}


class BestTwo(nn.Prune):
    def __call__(self, x):
        return super().__call__(x, x.grid.mask, x.features[:, 0], top=2)


def test_top_bounds_a_fitted_capacity():
    x = sj.sparse_tensor(channel([1, 5, 3, 4, 2]), column([0, 1, 2, 0, 1]), [0, 0, 0, 1, 1], batch_size=2)
    assert nn.fit_capacities(nn.Sequential(BestTwo()), [x], headroom=1).layers[0].capacity == 4
