"""Pruning, unions and interpolation; and fitting and profiling the layers that use them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from support import oracle
from support.oracle import assert_close, assert_equal, channel, column, normal, random_sites


def line(sites, values=None, **options):
    return sj.sparse_tensor(channel(sites if values is None else values), column(sites), **options)


def contents(x):
    features = np.asarray(x.features)
    return {site: features[row].tolist() for site, row in oracle.site_rows(x.grid).items()}


def test_prune_sorts_and_drops_plans():
    x = line([5, 1, 9, 3], capacity=5)
    x = x.with_plans({"a": sj.submanifold_plan(x.grid, 3)})
    keep = np.array([True, True, False, True, True])
    assert_equal(sj.prune(x, keep).features, channel([1, 3, 5]))
    traced = jax.jit(sj.prune)(x, keep)
    assert_equal(traced.features, channel([1, 3, 5, 0, 0]))
    assert_equal(traced.grid.lookup(column([5, 9])), [2, -1])
    assert not traced.plans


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


def test_union_add(rng):
    a, b = (
        sj.sparse_tensor(normal(rng, 30, 2), *random_sites(rng, 30, shape, 2), batch_size=2, spatial_shape=shape)
        for shape in [(4, 9), (7, 5)]
    )
    out, first, second = jax.jit(sj.union_add)(a, b), contents(a), contents(b)
    assert (out.grid.capacity, out.grid.spatial_shape) == (60, (7, 9))
    assert list(contents(out)) == sorted(first | second)
    assert_close(list(contents(out).values()), [np.add(first.get(s, 0), second.get(s, 0)) for s in contents(out)], 1e-6)
    assert sj.union_add(line([-4]), line([1], spatial_shape=(2,))).grid.spatial_shape is None


def test_adding_tensors_with_different_sites():
    out = sj.union_add(line([0, 1], [1, 2]), line([1, 2], [10, 20]))
    assert contents(out) == {(0, 0): [1], (0, 1): [12], (0, 2): [20]}


def test_interpolate_values_and_gradients(rng):
    coords, batch = random_sites(rng, 40, (4, 4, 3), 2)
    x = sj.sparse_tensor(normal(rng, 40, 2), coords - 2, batch, batch_size=2)
    size, origin = np.float32([0.5, 1, 2]), np.float32([3, 0, -1])
    points, owners = (rng.uniform(-3, 3, (50, 3)) * size + origin).astype("f"), rng.integers(0, 2, 50)

    def by_tents(features, points):
        distances = abs(((points - origin[None]) / size[None] - 0.5)[:, None] - (coords - 2).astype("f")[None])
        return (jnp.maximum(1 - distances, 0).prod(2) * (owners[:, None] == batch).astype("f")) @ features

    def ours(features, points):
        return sj.interpolate(x.with_features(features), points, size, origin=origin, batch=owners)

    cotangent = normal(rng, 50, 2)
    results = [
        (out, *pullback(cotangent)) for out, pullback in (jax.vjp(f, x.features, points) for f in (ours, by_tents))
    ]
    for result, wanted in zip(*results, strict=True):
        assert_close(result, wanted)


def test_interpolate_at_survey_coordinates_and_bad_points():
    points = 6_277_600 + column([0.125, 0.3125, np.nan, 1e30])
    assert_equal(sj.interpolate(line([0, 1], [4, 8]), points, 0.25, origin=6_277_600), channel([4, 7, 0, 0]))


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


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("keep", lambda x: sj.prune(x, [1])),
        ("score", lambda x: sj.prune(x, [True], score=[1, 2])),
        ("batch_size", lambda x: sj.union_add(x, line([0], batch_size=2))),
        ("channels", lambda x: sj.union_add(x, sj.concat([x, x]))),
        ("points", lambda x: sj.interpolate(x, np.zeros((1, 2)), 1)),
        ("voxel_size", lambda x: sj.interpolate(x, np.zeros((1, 1)), 0)),
        ("batch", lambda x: sj.interpolate(x, np.zeros((1, 1)), 1, batch=[1])),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(line([0]))
