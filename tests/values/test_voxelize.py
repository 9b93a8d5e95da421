"""Voxelisation."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import assert_close, assert_equal, channel, column, normal, site_rows


@pytest.mark.parametrize("reduce", ["mean", "sum", "max"])
@pytest.mark.parametrize("traced", [False, True])
def test_voxelize(rng, reduce, traced):
    points, features, batch = 2 * normal(rng, 200, 2), normal(rng, 200, 3), rng.integers(0, 2, 200)
    mask = rng.random(200) < 0.9
    points[:2], features[~mask] = [[np.nan, 0], [0, np.inf]], np.nan
    size, origin = np.float32([0.7, 1.1]), np.float32([-3, -2])

    def run(points, features):
        options = {"batch": batch, "batch_size": 2, "mask": mask, "spatial_shape": (8, 5), "reduce": reduce}
        x, rows = sj.voxelize(points, features, size, origin=origin, **options)
        return x.features.sum(), (x, rows)

    gradient = jax.grad(run, 1, has_aux=True)
    d_features, (x, rows) = (jax.jit(gradient) if traced else gradient)(points, features)

    members = collections.defaultdict(list)
    for i, cell in enumerate(np.floor((points - origin) / size)):
        if mask[i] and 0 <= cell[0] < 8 and 0 <= cell[1] < 5:
            members[(batch[i], *cell)].append(i)
    assert list(site_rows(x.grid)) == sorted(members)
    assert x.grid.capacity == (200 if traced else len(members))
    expected, expected_rows, d_expected = np.zeros(x.features.shape), np.full(200, -1), np.zeros((200, 3))
    for row, site in enumerate(sorted(members)):
        ours = members[site]
        expected[row], expected_rows[ours] = getattr(np, reduce)(features[ours], axis=0), row
        d_expected[ours] = {"sum": 1, "mean": 1 / len(ours), "max": features[ours] == expected[row]}[reduce]
    assert_close(x.features, expected)
    assert_equal(rows, expected_rows)
    assert_close(d_features, d_expected)


def test_group_points(rng):
    points, features, batch = rng.uniform(-1, 3, (40, 2)).astype("f"), normal(rng, 40, 2), rng.integers(0, 2, 40)
    mask, cotangent = rng.random(40) < 0.9, normal(rng, 10, 3, 2)
    features[~mask] = np.nan

    @jax.jit
    def run(points, features):
        def grouped(features):
            options = {"batch": batch, "batch_size": 2, "mask": mask, "spatial_shape": (2, 2), "capacity": 10}
            grid, groups, counts = sj.group_points(points, features, 1.5, max_points=3, **options)
            return groups, (grid, counts)

        groups, pullback, rest = jax.vjp(grouped, features, has_aux=True)
        return groups, pullback(cotangent)[0], *rest

    groups, gradient, grid, counts = run(points, features)
    members = collections.defaultdict(list)
    for i in np.flatnonzero(mask & (points >= 0).all(1)):
        members[(batch[i], *(points[i] // 1.5))].append(i)
    assert list(site_rows(grid)) == sorted(members)
    assert min(map(len, members.values())) < 3 < max(map(len, members.values()))
    expected, expected_counts, d_expected = np.zeros((10, 3, 2)), np.zeros(10), np.zeros((40, 2))
    for row, site in enumerate(sorted(members)):
        for lane, i in enumerate(members[site][:3]):
            expected[row, lane], expected_counts[row], d_expected[i] = features[i], lane + 1, cotangent[row, lane]
    jax.tree.map(assert_equal, (groups, counts, gradient), (expected, expected_counts, d_expected))


def test_voxel_borders_use_true_division():
    points = column(np.arange(5000) * 0.3, np.float32)
    for size in (0.3, np.float32(0.3)):
        x, rows = jax.jit(lambda points, size=size: sj.voxelize(points, points, size))(points)
        assert_equal(np.asarray(x.grid.coords)[rows], np.floor(points / np.float32(0.3)))


def test_survey_coordinates_keep_their_precision():
    x, _ = sj.voxelize(column([6_280_000.1, 6_280_000.3]), channel([1, 2]), 0.25)
    assert x.grid.coords[:, 0].tolist() == [25_120_000, 25_120_001]


def test_voxelize_edge_cases():
    x, rows = sj.voxelize(np.zeros((0, 3)), np.zeros((0, 2), "f"), 1, capacity=2)
    assert_equal(x.features, np.zeros((2, 2)))
    assert rows.shape == (0,)
    points = channel([0, 0, 0])
    tied = jax.grad(lambda f: sj.voxelize(points, f, 1, reduce="max")[0].features.sum())(channel([-5, -2, -2]))
    assert_equal(tied, channel([0, 1, 0]))
    assert np.isnan(sj.voxelize(points, channel([1, np.nan, 2]), 1, reduce="max")[0].features).all()
    assert sj.voxelize(points, column([3, 9, 4], np.int32), 1, reduce="max")[0].features.tolist() == [[9]]
    assert_equal(sj.voxelize(points, channel([1, 256, 1], jnp.bfloat16), 1, reduce="sum")[0].features, [[258]])
    x, rows = jax.vmap(lambda p: sj.voxelize(p, p, 1))(np.stack([channel([0.25, 0.75]), channel([1, 0])]))
    assert (rows.tolist(), x.features[..., 0].tolist()) == ([[0, 0], [1, 0]], [[0.5, 0], [0, 1]])
