"""Rows that move to other sites, and merge there."""

import jax
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import (
    REDUCTIONS,
    assert_close,
    assert_equal,
    channel,
    column,
    merge,
    normal,
    random_sites,
    site_rows,
)
from support.tensors import contents, line


def test_reindex_with_every_reduce(rng):
    mask, features = rng.random(40) < 0.8, rng.integers(-3, 4, (40, 2)).astype("f")  # with ties
    coords, batch, cotangent = rng.integers(-2, 1, (40, 2)), rng.integers(0, 2, 40), normal(rng, 20, 2)
    features[~mask], coords[~mask], batch[~mask] = np.nan, 2**31 - 1, -5

    @jax.jit
    def run(features, coords, batch, mask):
        grid = sj.make_grid(column(range(40)), mask=mask)

        def passes(reduce):
            def moved(features):
                y, rows = sj.reindex(
                    sj.SparseTensor(features, grid), coords, batch, reduce=reduce, batch_size=2, capacity=20
                )
                return y.features, (y.grid, rows)

            out, pullback, rest = jax.vjp(moved, features, has_aux=True)
            return out, pullback(cotangent)[0], *rest

        return {reduce: passes(reduce) for reduce in REDUCTIONS}

    for reduce, (out, gradient, grid, rows) in run(features, coords, batch, mask).items():
        sites, expected_rows, expected, d_expected = merge(features, coords, batch, mask, cotangent, reduce)
        assert grid.ok and list(site_rows(grid)) == sites
        assert_equal(rows, expected_rows)
        assert_close(out, expected)
        assert_close(gradient, d_expected)


def test_what_reindex_keeps_by_default():
    x = line([5, 4, 4, 1], [1, 2, 4, 8], batch=[1, 1, 0, 1], batch_size=3, spatial_shape=(6,), capacity=5)
    y, rows = sj.reindex(x.with_plans({"a": sj.submanifold_plan(x.grid, 1)}), x.coords // 2 - 1)
    assert contents(y) == {(0, 1): [4], (1, -1): [8], (1, 1): [3]} and rows.tolist() == [2, 2, 0, 1, -1]
    assert (y.grid.capacity, y.grid.batch_size, y.grid.spatial_shape, y.plans) == (3, 3, None, {})
    assert jax.eval_shape(lambda x: sj.reindex(x, x.coords)[0], x).grid.capacity == 5


def test_collapse(rng):
    coords, batch = random_sites(rng, 30, (2, 3, 4), 2)
    x = sj.sparse_tensor(normal(rng, 30, 2), coords, batch, batch_size=2, spatial_shape=(2, 3, 4), capacity=32)
    results = jax.jit(lambda x: [sj.collapse(x, axis) for axis in (0, -2)])(x)
    for y, kept, shape in zip(results, ([1, 2], [0, 2]), ((3, 4), (2, 4)), strict=True):
        sites, _, expected, _ = merge(x.features[:30], coords[:, kept], batch, [True] * 30, np.zeros((32, 2)), "sum")
        assert list(site_rows(y.grid)) == sites and y.grid.spatial_shape == shape
        assert_close(y.features, expected)


def test_a_fault_survives_a_birds_eye_view():
    @jax.jit
    def view(points):
        x, _ = sj.voxelize(points, points, 1, capacity=2)
        return sj.collapse(x, 1), sj.reindex(x, x.coords[:, :1])[0]

    for y in view(np.float32([[0, 0], [0, 1], [0, 2]])):
        assert np.isnan(y.features[0]).all()
        with pytest.raises(sj.CapacityError, match="3 rows are needed"):
            sj.check(y)


def test_a_new_site_out_of_range_is_a_fault():
    x = line([0, 1])
    with pytest.raises(sj.GridError, match=r"row 1 .*\[4\] is not within \(4,\)"):
        sj.reindex(x, [[0], [4]], spatial_shape=(4,))
    with pytest.raises(sj.GridError, match="row 0 has coords beyond"):
        sj.reindex(x, np.array([[2**32], [0]]))
    y, _ = jax.jit(lambda batch: sj.reindex(x, x.coords, batch))(np.array([0, 1]))
    with pytest.raises(sj.GridError, match="row 1 of batch"):
        sj.check(y)


def test_merged_duplicates():
    def merged(coords, **options):
        return sj.sparse_tensor(channel([1, 2, 4, np.nan]), coords, mask=np.arange(4) < 3, **options)

    sites = column([7, 2, 7, 2])
    x = merged(sites, duplicates="mean")
    assert (x.coords.tolist(), x.features.tolist()) == ([[2], [7]], [[2], [2.5]])
    assert jax.eval_shape(lambda sites: merged(sites, duplicates="sum"), sites).grid.capacity == 4
    assert jax.eval_shape(lambda sites: merged(sites, duplicates="sum", capacity=0.5), sites).grid.capacity == 2
    with pytest.raises(sj.GridError, match=r"row 2 repeats row 0.*voxelize"):
        merged(sites)
    with pytest.raises(sj.GridError, match=r"\[7\] is not within"):
        merged(sites, duplicates="sum", spatial_shape=(7,))
    with pytest.raises(sj.CapacityError, match="2 rows are needed"):
        merged(sites, duplicates="sum", capacity=1)


def test_the_least_of_integers_and_of_nan():
    def least(*parts):
        return [sj.voxelize(np.zeros((3, 1), "f"), part, 1, reduce="min")[0].features[0, 0] for part in parts]

    parts = column([0, -128, 127], np.int8), column([255, 0, 1], np.uint8), channel([1, np.nan, 0])
    assert_equal(jax.jit(least)(*parts), [-128, 0, np.nan])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("x", lambda x: sj.reindex(x.grid, x.coords)),
        ("coords", lambda x: sj.reindex(x, [[0], [1]])),
        ("coords", lambda x: sj.reindex(x, [[0.5]])),
        ("coords", lambda x: sj.reindex(x, [[0] * 5])),
        ("batch", lambda x: sj.reindex(x, x.coords, [0, 0])),
        ("spatial_shape", lambda x: sj.reindex(x, x.coords, spatial_shape=(2, 2, 2))),
        ("reduce", lambda x: sj.reindex(x, x.coords, reduce="last")),
        ("features of x", lambda x: sj.reindex(x.with_features([[1]]), x.coords)),
        ("duplicates", lambda x: sj.sparse_tensor(x.features, x.coords, duplicates=True)),
        ("max_points", lambda x: sj.group_points(x.features, x.features, 1, max_points=0)),
        ("max_points", lambda x: sj.group_points(x.features, np.ones((1, 17)), 1, max_points=2**30)),
        ("axis", lambda x: sj.collapse(x, 2)),
        ("axis", lambda x: sj.collapse(x, -3)),
        ("reduce", lambda x: sj.collapse(x, 0, reduce=None)),
        ("global_pool", lambda x: sj.collapse(line([0]), 0)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(sj.sparse_tensor(channel([1]), [[0, 0]]))
