"""Worked examples of failures that users have met in other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import assert_close, assert_equal, channel, column, normal, taps


def subm(sites, features, kernel, **options):
    return sj.conv(features, kernel, sj.submanifold_plan(sj.make_grid(sites, **options), kernel.shape[:-2]))


def strided(sites, features, kernel, spatial_shape=None, **geometry):
    plan = sj.conv_plan(sj.make_grid(column(sites), spatial_shape=spatial_shape), len(kernel), **geometry)
    return plan.out_grid.coords[:, 0].tolist(), sj.conv(channel(features), taps(kernel), plan)[:, 0].tolist()


def test_duplicate_sites():
    sites = np.array([[2, 5], [0, 1], [2, 5]])
    with pytest.raises(sj.GridError, match="row 2 repeats row 0"):
        sj.make_grid(sites)
    grid = jax.jit(sj.make_grid)(sites)
    assert np.isnan(sj.conv(channel([1, 2, 3]), np.ones((3, 3, 1, 1), "f"), sj.submanifold_plan(grid, 3))).all()
    with pytest.raises(sj.GridError, match="row 2"):
        sj.check(grid)
    assert sj.make_grid(sites, mask=np.array([True, True, False])).ok
    assert sj.make_grid(sites, np.array([0, 0, 1]), batch_size=2).ok


@pytest.mark.parametrize("capacity", [None, 8])
def test_empty_input(backend, capacity):
    def run(features, kernel, bias):
        x = sj.sparse_tensor(features, np.zeros((0, 3), int), capacity=capacity)
        return sj.conv(x.features, kernel, sj.submanifold_plan(x.grid, 3), bias=bias)

    arguments = np.ones((0, 4), "f"), np.ones((3, 3, 3, 4, 6), "f"), np.ones(6, "f")
    out, gradients = jax.jit(lambda *a: (run(*a), jax.grad(lambda *a: run(*a).sum(), (0, 1, 2))(*a)))(*arguments)
    assert_equal(out, np.zeros((capacity or 0, 6)))
    for gradient, argument in zip(gradients, arguments, strict=True):
        assert_equal(gradient, 0 * argument)


def test_empty_samples_keep_their_place():
    expected = np.zeros((3, 4, 1))
    expected[0, 1, 0] = 5
    x = sj.sparse_tensor(channel([5]), [[1]], batch_size=3, spatial_shape=(4,))
    assert_equal(x.to_dense(), expected)
    assert_equal(sj.global_pool(x), [[5], [0], [0]])


def test_points_vanish_only_past_a_border():
    bounded = sj.conv_plan(sj.make_grid([[5]], spatial_shape=(6,)), 3, stride=2).out_grid
    assert (bounded.spatial_shape, bounded.count, bounded.ok) == ((2,), 0, True)
    assert sj.conv_plan(sj.make_grid([[5]]), 3, stride=2).out_grid.coords.tolist() == [[2]]


def test_negative_coordinates():
    assert strided([-3, -1, 0], [1, 2, 3], [1, 10], stride=2) == ([-2, -1, 0], [10, 20, 3])


def test_on_or_past_the_border():
    for site in ([0, 4], [-1, 0]):
        with pytest.raises(sj.GridError, match=r"row 0.*spatial_shape"):
            sj.make_grid([site], spatial_shape=(4, 4))
    out = subm([[0, 3], [1, 0]], channel([1, 2]), np.ones((3, 3, 1, 1), "f"), spatial_shape=(4, 4))
    assert_equal(out, channel([1, 2]))


@pytest.mark.parametrize("name", [None, "xla"])
@pytest.mark.parametrize("far", [[1024, 0, 0], [1024, 2047, 2047]])
def test_volume_past_32_bits(name, far):
    with sj.default_backend(name):
        grid = sj.make_grid([[0, 0, 0], far], spatial_shape=(2048,) * 3)
        out = sj.conv(channel([1, 2]), np.ones((3, 3, 3, 1, 1), "f"), sj.submanifold_plan(grid, 3))
        fine = sj.conv_transpose_plan(grid, 2, stride=2).out_grid
    assert_equal(out, channel([1, 2]))
    assert (fine.count, fine.coords[-1].tolist()) == (16, [2 * c + 1 for c in far])


@pytest.mark.huge
def test_rows_times_channels_past_32_bits():
    rows = 2**24 + 1
    features = jax.jit(
        lambda: jnp.broadcast_to((jnp.arange(rows) == rows - 1)[:, None], (rows, 128)).astype("bfloat16")
    )()
    out = np.asarray(subm(column(np.arange(rows)), features, jnp.ones((3, 128, 1), jnp.bfloat16)), np.float32)
    assert out[-2:, 0].tolist() == [128, 128]
    assert not out[:-2].any()


def test_coordinate_dtypes():
    with pytest.raises(TypeError, match="coords"):
        sj.make_grid(np.array([[0.5]], np.float32))
    assert sj.make_grid(np.array([[7]], np.int64)).coords.tolist() == [[7]]
    for dtype in (np.int64, np.uint64):
        with pytest.raises(sj.GridError, match="row 0"):
            sj.make_grid(np.array([[2**32 + 1]], dtype))


def test_row_order():
    assert_equal(subm(column([7, 2, 3]), channel([1, 2, 3]), taps([1, 10, 100])), channel([10, 320, 32]))
    assert strided([7, 2, 3], [1, 2, 3], [1, 10], stride=2) == ([1, 3], [32, 10])


def distinct_results(run, *arguments):
    return len({b"".join(np.asarray(each).tobytes() for each in jax.tree.leaves(run(*arguments))) for _ in range(20)})


CUBE = np.argwhere(np.ones((16, 16, 16)))


@jax.jit
def halving_plan(coords):
    return sj.conv_plan(sj.make_grid(coords), 3, stride=2, padding=1, capacity=729)


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "xla"])
def test_plans_never_change(name):
    with sj.default_backend(name):
        assert distinct_results(halving_plan, CUBE) == 1


@pytest.mark.slow
def test_results_never_change(backend, rng):
    @jax.jit
    def run(plan, features, kernel):
        out, pullback = jax.vjp(lambda x, k: sj.conv(x, k, plan), features, kernel)
        return out, *pullback(out)

    with sj.default_backend(None):
        plan = halving_plan(CUBE)
    assert distinct_results(run, plan, normal(rng, 4096, 32), normal(rng, 3, 3, 3, 32, 32)) == 1


@pytest.mark.parametrize("combine", [lambda a, b: a + b, lambda a, b: sj.concat([a, b])])
def test_combining_tensors_with_different_sites(combine):
    a, b = sj.sparse_tensor(channel([1, 2]), column([0, 1])), sj.sparse_tensor(channel([10, 20]), column([1, 2]))
    with pytest.raises(sj.GridError, match="row 0"):
        combine(a, b)
    assert np.isnan(jax.jit(combine)(a, b).features).all()


def test_even_kernels():
    assert_equal(subm(column([0, 1]), channel([1, 2]), taps([1, 10])), channel([21, 2]))
    assert strided([0, 1], [1, 2], [1, 10]) == ([-1, 0, 1], [10, 21, 2])
    plan = sj.conv_plan(sj.make_grid(column([3, 4])), 4, stride=4)
    assert plan.out_grid.coords.tolist() == [[0], [1]]
    assert_equal(sj.conv(channel([1, 2]), taps([1, 10, 100, 1000]), plan.inverse()), channel([1000, 2]))


def test_one_tap_keeps_its_geometry():
    case = [0, 1, 2], [1, 2, 3], [2]
    assert strided(*case, stride=2) == ([0, 1], [2, 6])
    assert strided(*case, padding=1) == ([1, 2, 3], [2, 4, 6])
    assert strided(*case, out_grid=sj.make_grid(column([2, 9, 0]))) == ([2, 9, 0], [6, 0, 2])


def test_groups_and_depthwise():
    def run(kernel, groups):
        plan = sj.submanifold_plan(sj.make_grid([[0]]), 1)
        return sj.conv(np.float32([[1, 2, 3, 4]]), np.float32(kernel), plan, groups=groups).tolist()

    assert run([[[1, 10], [100, 1000]]], 2) == [[201, 4030]]
    assert run([[[1, 2, 3, 4]]], 4) == [[1, 4, 9, 16]]
    with pytest.raises(ValueError, match="groups"):
        run([[[1, 2, 3]]], 3)


@pytest.fixture(scope="module")
def two_neighbours():
    return sj.submanifold_plan(sj.make_grid(column([0, 1])), 3)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_odd_channel_counts(backend, two_neighbours, dtype):
    for inputs, outputs in [(1, 1), (5, 7), (19, 3), (129, 257)]:
        out = sj.conv(np.ones((2, inputs), dtype), np.ones((3, inputs, outputs), dtype), two_neighbours)
        assert_equal(out, np.full((2, outputs), 2 * inputs))


@pytest.fixture(scope="module")
def three_into_one():
    return sj.conv_plan(sj.make_grid(column([0, 1, 2]), spatial_shape=(3,)), 3)


def test_half_precision_sums_in_float32(backend, three_into_one):
    for values, dtype, total in [([60000, 60000, -60000], jnp.float16, 60000), ([1, 256, 1], jnp.bfloat16, 258)]:
        assert_equal(sj.conv(channel(values, dtype), taps([1, 1, 1], dtype), three_into_one), [[total]])


def test_batch_norm_with_an_empty_device():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("devices",))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices"))
    def run(features, mask):
        x = sj.sparse_tensor(features, column(range(4)), mask=mask)
        return sj.batch_norm(x, axis_name="devices")[0].features

    features, mask = channel([1, 3] + [np.nan] * 6), np.arange(8) < 2
    assert_close(jax.jit(run)(features, mask), channel([-1, 1] + [0] * 6))
    assert np.isfinite(jax.jit(jax.grad(lambda f: jnp.exp(run(f, mask)).sum()))(features)).all()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_voxelisation_rounding(wrap):
    def voxelize(points, size, **options):
        x, rows = wrap(lambda p: sj.voxelize(p, jnp.ones((len(p), 1)), size, **options))(points)
        return x.grid.coords[: int(x.grid.count), 0].tolist(), rows.tolist()

    assert voxelize(channel([-0.25, 0.25]), 1) == ([-1, 0], [0, 1])
    assert voxelize(channel([100], np.float16), 0.03) == ([3333], [0])
    assert voxelize(channel([4.0]), 1, spatial_shape=(4,)) == ([], [-1])


@pytest.mark.parametrize("name", ["xla", None])
def test_export_does_not_freeze_the_sites(name):
    @jax.jit
    def run(sites, features):
        return sj.conv(features, taps([1, 10, 100]), sj.submanifold_plan(sj.make_grid(sites), 3), backend=name)

    stored = jax.export.export(run)(column([0, 1], np.int32), channel([1, 2])).serialize()
    assert_equal(jax.export.deserialize(stored).call(column([5, 4], np.int32), channel([1, 2])), channel([12, 120]))
