"""Numbers that come in are used exactly or refused by name, alike with and without `jit`."""

import jax
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import assert_close, assert_equal, channel, column

EAGER_AND_JITTED = pytest.mark.parametrize("wrap", [lambda function: function, jax.jit], ids=["eager", "jit"])
SURVEYED = column([627755012, 627755037]).astype(np.int32)  # centimetres; float32 has steps of 64 here
ONES = np.ones((2, 1), "f")


@EAGER_AND_JITTED
@pytest.mark.parametrize(
    ("size", "origin", "expected"),
    [(25, 0, [25110200, 25110201]), (12.5, 627755000, [0, 2]), (0.1, 627755011.95, [0, 250])],
)
def test_integer_points(wrap, size, origin, expected):
    grid = wrap(lambda points: sj.voxelize(points, ONES, size, origin=origin)[0].grid)(SURVEYED)
    assert grid.coords[:, 0].tolist() == expected


def test_integer_points_under_other_transformations():
    def total(features, points, size):
        x, _ = sj.voxelize(points, features, size)
        return sj.interpolate(x, points + 2, size).sum(), x.grid.coords

    run = jax.jit(jax.vmap(jax.grad(total, has_aux=True), (None, 0, None)))
    slopes, coords = run(ONES, np.stack([SURVEYED, SURVEYED + 25]), np.int32(25))
    assert coords[..., 0].tolist() == [[25110200, 25110201], [25110201, 25110202]]
    assert_close(slopes[..., 0], [[0.94, 1]] * 2)  # each query is 1.5 of 25 past its voxel's centre


def test_float64_points_beside_a_traced_origin():
    points = column([6280000.2, 6280000.3], np.float64)
    run = jax.jit(lambda origin: sj.voxelize(points, ONES, 0.25, origin=origin)[0].grid.coords)
    assert run(6280000.0).tolist() == [[0], [1]]


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_integer_positions_of_a_point_plan(backend):
    run = jax.jit(jax.vmap(lambda points: sj.point_plan(points, points, 25, 3, capacity=4, backend=backend)))
    assert run(SURVEYED[None]).kernel_index.tolist() == [[1, 2, 0, 1]]


@pytest.mark.parametrize(
    ("score", "expected"),
    [
        (np.arange(6) * 10**9, [4, 5]),
        (np.arange(6, dtype=np.uint64) * 2**61, [4, 5]),
        (1 + np.array([0, 3, np.nan, 1, 2, 2]) * 1e-12, [1, 4]),
        (np.array([np.nan, -np.inf, np.nan, np.nan, 1e300, np.nan]), [1, 4]),
    ],
)
def test_wide_scores(score, expected):
    x = sj.sparse_tensor(channel(range(6)), column(range(6)))
    assert_equal(sj.prune(x, np.ones(6, bool), score=score, capacity=2).features, channel(expected))


TAKING_FEATURES = {
    "sparse_tensor": ("features", lambda x, values: sj.sparse_tensor(values, x.grid.coords)),
    "SparseTensor": ("features", lambda x, values: sj.SparseTensor(values, x.grid)),
    "with_features": ("features", lambda x, values: x.with_features(values)),
    "collate": (r"features of samples\[0\]", lambda x, values: sj.collate([(values, x.grid.coords)])),
    "from_dense": ("array", lambda x, values: sj.from_dense(values[None])),
    "voxelize": ("features", lambda x, values: sj.voxelize(x.features, values, 1, reduce="max")[0]),
}


@pytest.mark.parametrize(("name", "function"), TAKING_FEATURES.values(), ids=TAKING_FEATURES)
def test_features_fit_or_are_refused(name, function):
    x = sj.sparse_tensor(channel([0, 1]), column([0, 1]))
    assert function(x, column([-(2**31), 2**31 - 1], np.int64)).features.tolist() == [[-(2**31)], [2**31 - 1]]
    for values in (
        column([1, 2**32 + 1], np.int64),
        column([1, 2**32], np.uint64),
        column([np.nan, -1e39], np.float64),
    ):
        with pytest.raises(ValueError, match=f"{name} holds .*does not fit in .*32"):
            function(x, values)


def test_other_numbers_that_do_not_fit():
    plan = sj.neighbor_plan([0], [0], [0, 1], num_inputs=1, kernel_volume=1)
    with pytest.raises(ValueError, match="edge_importance holds 4294967297"):
        sj.neighbor_conv(ONES[:1], ONES[None, :1], plan, edge_importance=[2**32 + 1])
    with pytest.raises(ValueError, match=r"kernel holds 1e\+39"):
        sj.neighbor_conv(ONES[:1], [[[1e39]]], plan)
    with pytest.raises(ValueError, match=r"points holds 9007199254740993.*2\^53"):
        sj.voxelize([[2**53 + 1]], ONES[:1], 1, origin=2**53)


PLACING = {
    "voxelize": lambda points, size: sj.voxelize(points, points, size)[0].features,
    "group_points": lambda points, size: sj.group_points(points, points, size, max_points=1)[1],
    "interpolate": lambda points, size: sj.interpolate(sj.voxelize(FAR.astype("d"), FAR, size)[0], points, size),
    "point_plan": lambda points, size: sj.neighbor_conv(points, np.ones((1, 1, 1), "f"), nearby(points, size)),
}
FAR = np.float32([[6_280_000], [6_280_000.5]])  # neighbours in float32


def nearby(points, size):
    return sj.point_plan(points, points, size, 1, capacity=4)


@pytest.mark.parametrize("name", PLACING)
def test_traced_float32_points_that_are_coarser_than_the_voxels_are_a_fault(name):
    placed = jax.jit(PLACING[name], static_argnums=1)
    assert np.isfinite(placed(FAR, 0.5)).all() and np.isnan(placed(FAR, 0.49)).any()
    assert np.isfinite(PLACING[name](FAR, 0.49)).all()  # no `jit` has narrowed these


def test_a_coarse_point_that_is_left_out_is_no_fault():
    points = np.float32([[1], [1e8]])
    x = jax.jit(lambda points: sj.voxelize(points, points, 1, spatial_shape=[4])[0])(points)
    assert x.grid.ok and jax.jit(sj.interpolate)(x, points + 0.5, 1).tolist() == [[1], [0]]
    with pytest.raises(sj.GridError, match=r"point 1 is so far from 0.*subtract an origin"):
        sj.check(jax.jit(lambda points: sj.voxelize(points, points, 1)[0])(points))


def test_a_maps_origin_keeps_its_digits_or_is_a_fault():
    origin, features = 6_280_000.2, np.ones((2, 1), np.float32)
    points = np.float32([[6_280_001], [6_280_002]])
    assert sj.voxelize(points, features, 1, origin=origin)[0].coords[:, 0].tolist() == [0, 1]
    assert jax.jit(lambda points: sj.voxelize(points, features, 1, origin=origin)[0].coords)(points).tolist() == [
        [0],
        [1],
    ]
    exact = origin + np.array([[0.05], [0.15]])
    with pytest.raises(sj.GridError, match="traced origin"):
        sj.check(jax.jit(lambda origin: sj.voxelize(exact, features, 0.1, origin=origin))(origin))
