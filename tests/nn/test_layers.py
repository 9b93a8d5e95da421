"""The Flax layers."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import sparsejax as sj
from sparsejax import nn
from support import oracle
from support.compiling import compilations
from support.oracle import assert_close, assert_equal, channel, column, normal, random_sites


def cloud(rng, ndim=2, rows=20, channels=2, **options):
    coords, _ = random_sites(rng, rows, (40 if ndim == 1 else 8,) * ndim)
    return sj.sparse_tensor(normal(rng, rows, channels), coords, **options)


def assert_convolves(layer, x, out, plan):
    assert oracle.site_rows(out.grid) == oracle.site_rows(plan.out_grid)
    expected = oracle.conv(x.features, layer.kernel[...], layer.bias[...], out.features, plan, layer.groups)
    assert_close(out.features, expected[0])


@pytest.mark.parametrize("ndim", [1, 2, 3, 4])
def test_the_sixteen_convolutions(rng, ndim):
    x, rngs = cloud(rng, ndim), nnx.Rngs(0)
    same = getattr(nn, f"SubMConv{ndim}d")(2, 4, 2, dilation=2, padding=9, groups=2, rngs=rngs)
    assert same(x).grid is x.grid
    assert_convolves(same, x, same(x), sj.submanifold_plan(x.grid, 2, dilation=2))
    down = getattr(nn, f"SparseConv{ndim}d")(2, 3, 2, stride=2, padding=1, indice_key="a", rngs=rngs)
    plan, coarse = sj.conv_plan(x.grid, 2, stride=2, padding=1), down(x)
    assert_convolves(down, x, coarse, plan)
    up = getattr(nn, f"SparseInverseConv{ndim}d")(3, 2, 2, indice_key="a", rngs=rngs)
    assert up(coarse).grid is x.grid
    assert_convolves(up, coarse, up(coarse), plan.inverse())
    grow = getattr(nn, f"SparseConvTranspose{ndim}d")(2, 3, 2, stride=2, rngs=rngs)
    assert_convolves(grow, x, grow(x), sj.conv_transpose_plan(x.grid, 2, stride=2))


def test_given_plans_and_output_grids(rng):
    x, rngs = cloud(rng, spatial_shape=(8, 8)), nnx.Rngs(0)
    plan = sj.conv_plan(x.grid, 3, stride=2, capacity=30)
    down = nn.SparseConv2d(2, 2, stride=2, indice_key="a", rngs=rngs)
    coarse = jax.jit(lambda x, plan: down(x, plan=plan))(x, plan)
    assert_convolves(down, x, coarse, plan)
    assert set(coarse.plans) == {"a"} and coarse.grid.ok
    up = nn.SparseInverseConv2d(2, 2, 3, indice_key="unused", rngs=rngs)
    assert_convolves(up, coarse, up(coarse, plan=plan.inverse()), plan.inverse())
    grow = nn.SparseConvTranspose2d(2, 2, stride=2, output_padding=1, rngs=rngs)
    assert grow(coarse).grid.spatial_shape == (8, 8)
    assert_convolves(grow, coarse, grow(coarse, out_grid=x.grid), plan.inverse())

    other = cloud(rng, spatial_shape=(8, 8))
    with pytest.raises(sj.GridError, match="input of plan"):
        down(other, plan=plan)
    spoiled = jax.jit(lambda x, plan: down(x, plan=plan))(other, plan)
    assert np.isnan(spoiled.features[0]).all() and not spoiled.plans["a"].inverse().out_grid.ok


def test_a_key_builds_its_plan_once(rng):
    model = nn.Sequential(*(nn.SubMConv2d(2, 2, indice_key="a", rngs=nnx.Rngs(i)) for i in range(3)))
    assert str(jax.make_jaxpr(model)(cloud(rng))).count("name=_link") == 1


def test_parameters():
    layer = nn.SparseConv3d(32, 64, (3, 1, 2), groups=2, rngs=nnx.Rngs(0))
    bound = 1 / math.sqrt(3 * 2 * 16)
    state = nnx.to_pure_dict(nnx.state(layer))
    assert jax.tree.map(np.shape, state) == {"kernel": (3, 1, 2, 16, 64), "bias": (64,)}
    for values in state.values():
        assert 0.9 * bound < abs(values).max() <= bound
    assert state["kernel"].std() == pytest.approx(bound / math.sqrt(3), rel=0.05)
    assert set(nnx.state(nn.SubMConv1d(1, 1, use_bias=False, rngs=nnx.Rngs(0)))) == {"kernel"}
    assert set(nnx.state(nn.BatchNorm(1, rngs=nnx.Rngs(0)), nnx.BatchStat)) == {"mean", "var"}


def test_dtypes(rng):
    x = cloud(rng)
    mixed = nn.SubMConv2d(2, 2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert (mixed(x).features.dtype, mixed.kernel.dtype) == (jnp.bfloat16, jnp.float32)
    half = nn.SubMConv2d(2, 2, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    assert (half(x).features.dtype, half.kernel.dtype) == (jnp.float32, jnp.bfloat16)


def test_batch_norm_modes(rng):
    values = (1000 + rng.standard_normal((5000, 2))).astype(np.float32)
    x = sj.sparse_tensor(values, column(range(5000)), capacity=5003)
    x, values = x.with_features(x.features.at[5000:].set(np.nan)), values.astype(np.float64)
    norm = nn.BatchNorm(2, momentum=0.75, rngs=nnx.Rngs(0))
    norm.scale[...], norm.bias[...] = jnp.array([2.0, 3.0]), jnp.array([5.0, 7.0])

    def expected(mean, var):
        return np.vstack([(values - mean) / np.sqrt(var + 1e-5) * [2, 3] + [5, 7], np.zeros((3, 2))])

    assert_close(norm(x).features, expected(values.mean(0), values.var(0)))
    running = 0.25 * values.mean(0), 0.75 + 0.25 * values.var(0, ddof=1)
    assert_close(nnx.view(norm, use_running_average=True)(x).features, expected(*running))
    norm.eval()
    assert_close(norm(x).features, expected(*running))
    norm.train()
    norm(x.with_features(x.features.at[0, 0].set(np.inf)))
    assert_close(norm.mean[...], running[0])
    assert_close(norm.var[...], running[1])

    bare = nn.BatchNorm(2, use_scale=False, use_bias=False, track_running_stats=False, rngs=nnx.Rngs(0))
    bare.eval()
    assert not nnx.state(bare)
    assert_close(bare(x).features[:5000], (values - values.mean(0)) / np.sqrt(values.var(0) + 1e-5))


def test_a_fault_spoils_a_batch_norm_but_not_its_statistics():
    grid = jax.jit(lambda coords: sj.make_grid(coords, spatial_shape=(4,)))(column([1, 7]))
    x = sj.SparseTensor(channel([1, 2]), grid)
    for frozen in (False, True):
        norm = nn.BatchNorm(1, use_running_average=frozen, rngs=nnx.Rngs(0))
        gradients = nnx.grad(lambda norm, f: norm(x.with_features(f)).features.sum(), argnums=(0, 1))(norm, x.features)
        assert all(np.isnan(leaf).all() for leaf in [norm(x).features, *jax.tree.leaves(gradients)])
        assert (norm.mean[...].tolist(), norm.var[...].tolist()) == ([0], [1])


def test_batch_norm_pools_over_an_axis_by_active_rows():
    features, mask = np.float32([[1, 3, 8], [5, 0, 0], [2, 4, 0]])[..., None], np.float32([[3], [1], [2]]) > range(3)
    start = jnp.zeros(1), jnp.ones(1)

    def run(features, mask, groups):
        x = sj.sparse_tensor(features, column(range(3)), mask=mask)
        return sj.batch_norm(x, running=start, momentum=0.0, axis_name="i", axis_index_groups=groups)[1]

    mean, var = jax.vmap(run, (0, 0, None), None, axis_name="i")(features, mask, None)
    assert_close([mean[0], var[0]], [23 / 6, np.var([1, 3, 8, 5, 2, 4], ddof=1)])
    mean, _ = jax.vmap(lambda f, m: run(f, m, [[0, 1], [2]]), axis_name="i")(features, mask)
    assert_close(mean[:, 0], [17 / 4, 17 / 4, 3])


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_group_norm(rng, groups):
    x = cloud(rng, channels=4)
    grouped = np.asarray(x.features, np.float64).reshape(20, groups, -1)
    unit = (grouped - grouped.mean((0, 2), keepdims=True)) / np.sqrt(grouped.var((0, 2), keepdims=True) + 1e-5)
    assert_close(nn.GroupNorm(4, groups, rngs=nnx.Rngs(0))(x).features, unit.reshape(20, 4))


def test_sequential_keeps_padding_from_plain_layers():
    linear = nnx.Linear(1, 1, kernel_init=nnx.initializers.ones, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    model = nn.Sequential(linear, jnp.square, nn.Sequential(nnx.Dropout(0.0)))
    x = sj.sparse_tensor(channel([2]), [[0]], capacity=2).with_features(channel([2, np.nan]))
    assert_equal(model(x).features, channel([9, 0]))
    gradients = nnx.grad(lambda model: model(x).features.sum())(model)["layers"][0]
    assert (gradients["kernel"][...].tolist(), gradients["bias"][...].tolist()) == ([[12]], [6])


class UnitRows(nnx.Module):
    def __init__(self):
        self.linear = nnx.Linear(2, 2, kernel_init=lambda *_: jnp.eye(2), rngs=nnx.Rngs(0))

    def __call__(self, rows):
        rows = self.linear(rows)
        return rows / jnp.linalg.norm(rows, axis=1, keepdims=True)


@pytest.mark.parametrize("active", [True, False])
def test_padding_reaches_no_gradient_of_a_plain_module(active):
    grid = sj.make_grid([[0], [1]], mask=np.array([False, active]))
    model, features = nn.Sequential(UnitRows()), np.float32([[np.nan, 0], [3, 4]])
    slopes = jax.jit(jax.grad(lambda model, rows: model(sj.SparseTensor(rows, grid)).features[:, 0].sum(), (0, 1)))
    d_model, d_features = slopes(model, features)
    slope = np.float32([16, -12]) / 125 * active  # of a / hypot(a, b) at (3, 4)
    assert_close(d_model.layers[0].linear.bias[...], slope)
    assert_close(d_model.layers[0].linear.kernel[...], np.outer([3, 4], slope))
    assert_close(d_features, np.stack([0 * slope, slope]))


def test_fit_capacities():
    rngs = nnx.Rngs(0)
    model = nn.Sequential(
        nn.SparseConv1d(1, 1, capacity=1, rngs=rngs),
        nn.BatchNorm(1, axis_name="devices", rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
        nn.SparseConvTranspose1d(1, 1, 2, stride=2, rngs=rngs),
    )

    def state():
        leaves = jax.tree.leaves(nnx.state(model))
        return [np.asarray(jax.random.key_data(x) if "key" in str(x.dtype) else x).tolist() for x in leaves]

    before = state()
    far, near = (sj.sparse_tensor(channel([1, 2]), column(sites)) for sites in ([0, 9], [0, 1]))
    assert nn.fit_capacities(model, iter([far, (near,)]), headroom=1.5) is model
    assert nn.get_capacities(model) == {"layers.0": 9, "layers.3": 18}
    assert state() == before and model.layers[1].axis_name == "devices"
    model.eval()
    out = nnx.jit(lambda model, x: model(x))(model, far)
    assert (out.grid.count, out.grid.capacity) == (12, 18)
    nn.set_capacities(model, {"layers.0": 5, "layers.3": 18})
    assert not nnx.jit(lambda model, x: model(x))(model, far).grid.ok


def test_linen(rng):
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x):
            x = nnx.bridge.to_linen(nn.SparseConv2d, 2, 3, 2, stride=2, indice_key="a", name="down")(x)
            x = nnx.bridge.to_linen(nn.BatchNorm, 3, momentum=0.0, name="norm")(x)
            return nnx.bridge.to_linen(nn.SparseInverseConv2d, 3, 2, 2, indice_key="a", name="up")(x)

    x = cloud(rng)
    variables = Net().init(jax.random.key(0), x)
    out, updates = jax.jit(lambda variables, x: Net().apply(variables, x, mutable=["batch_stats"]))(variables, x)
    plan, down, up = sj.conv_plan(x.grid, 2, stride=2), variables["params"]["down"], variables["params"]["up"]
    mid = oracle.conv(x.features, down["kernel"], down["bias"], np.zeros((plan.out_grid.capacity, 3)), plan)[0]
    assert_close(updates["batch_stats"]["norm"]["mean"], mid.mean(0))
    unit = (mid - mid.mean(0)) / np.sqrt(mid.var(0) + 1e-5)
    assert_close(out.features, oracle.conv(unit, up["kernel"], up["bias"], x.features, plan.inverse())[0])
    assert "float32[2,2,2,3]" in Net().tabulate(
        jax.random.key(0), x, console_kwargs={"width": 400, "no_color": True, "force_terminal": False}
    )


def test_sequential_hands_each_option_to_the_layers_that_take_it():
    x, rngs = sj.sparse_tensor(np.float32([[1], [3]]), [[0], [1]]), nnx.Rngs(0)
    norm, dropout = nn.BatchNorm(1, epsilon=0, rngs=rngs), nnx.Dropout(0.999, rngs=rngs)
    inner = nn.Sequential(norm, nnx.relu, jnp.abs, jnp.negative, jnp.negative)
    model = nn.Sequential(inner, dropout, nn.Sequential(lambda rows, gain=1: gain * rows))
    assert model(x, use_running_average=True, deterministic=True, gain=2).features.tolist() == [[2], [6]]
    with pytest.raises(TypeError, match="takes the argument 'train'"):
        model(x, train=True)


@pytest.mark.parametrize("norm", [nn.BatchNorm, lambda size, **options: nn.GroupNorm(size, 1, **options)])
def test_norms_take_dtypes_and_initialisers(norm):
    x, rngs = sj.sparse_tensor(np.float32([[1001], [1003]]), [[0], [1]]), nnx.Rngs(0)
    norm(1, rngs=rngs)
    assert rngs.default.count[...] == 0
    starts = {"scale_init": nnx.initializers.constant(3), "bias_init": nnx.initializers.ones}
    layer = norm(1, epsilon=0, dtype=jnp.bfloat16, param_dtype=jnp.float16, rngs=rngs, **starts)
    assert (layer.scale.dtype, layer.bias.dtype, layer(x).dtype) == (jnp.float16, jnp.float16, jnp.bfloat16)
    assert layer(x).features.tolist() == [[-2], [4]]  # bfloat16 cannot tell 1001 from 1002
    assert norm(1, dtype=jnp.float32, rngs=rngs)(x.astype(jnp.float16)).dtype == jnp.float32


def test_a_tensor_with_plans_is_a_scan_carry():
    layer = nn.SubMConv1d(1, 1, use_bias=False, indice_key="a", kernel_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    x = sj.sparse_tensor(channel([1, 2]), column([0, 1]))
    x = x.with_plans({"a": sj.submanifold_plan(x.grid, 3)})
    out, _ = jax.lax.scan(lambda x, _: (x + layer(x), None), x, length=2)
    assert_equal(out.features, channel([13, 14]))
    assert out.grid.ok


def test_int_keys_stand_beside_strings():
    x = sj.sparse_tensor(np.float32([[1, 4], [9, 16]]), column([3, 3]), [1, 0], batch_size=2, capacity=3)
    rngs = nnx.Rngs(0)
    model = nn.Sequential(
        nn.SubMConv1d(2, 2, indice_key="0", rngs=rngs),
        nn.MaxPool(2, indice_key=0),
        nn.SparseInverseConv1d(2, 2, 2, indice_key=np.int64(0), rngs=rngs),
    )
    out = nnx.jit(lambda model, x: model(x) + 1)(model, x)
    assert {key: plan.submanifold for key, plan in out.plans.items()} == {"0": True, 0: False}
    assert_equal(out.coords, x.coords)


def test_an_eager_loop_over_buckets_stops_compiling():
    rngs = nnx.Rngs(0)
    model = nn.Sequential(nn.SparseConv1d(1, 2, 3, stride=2, rngs=rngs), nn.BatchNorm(2, rngs=rngs), nnx.relu)

    def run(rows):
        return int(model(sj.sparse_tensor(np.ones((rows, 1), "f"), column(range(rows)))).grid.count)

    with sj.bucketed():
        run(100), run(101)
        with compilations() as later:
            assert [run(rows) for rows in (104, 110, 120)] == [53, 56, 61]
    assert not later
