"""Several devices give what one device gives with all their rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from support.oracle import assert_close, channel, column, normal, random_sites


def on_two_devices(function, in_specs, out_specs):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("devices",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


class Net(nn.SparseModule):
    """Has every kind of layer."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.stem = nn.Sequential(nn.SubMConv2d(2, 4, rngs=rngs), nn.BatchNorm(4, momentum=0.5, rngs=rngs), jnp.tanh)
        self.detour = nn.Sequential(
            nn.MaxPool(2),
            nn.GroupNorm(4, 2, rngs=rngs),
            nn.AvgPool(2, stride=1, capacity=99),
            nn.UpsamplingNearest(2, capacity=400),
        )
        self.join, self.prune, self.norm = nn.UnionAdd(), nn.Prune(), nn.BatchNorm(4, momentum=0.5, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        x = self.join(x, self.detour(x))
        x = self.norm(self.prune(x, x.grid.coords[:, 0] % 3 > 0))
        samples = np.arange(x.grid.batch_size)
        probes = sj.interpolate(x, np.full((len(samples), 2), 2.2, "f"), 1, batch=samples)
        return jnp.sin(sj.global_pool(x, "max") + probes).sum()


@pytest.mark.slow
def test_unequal_and_empty_devices(rng):
    features, coords = normal(rng, 40, 2), np.concatenate([random_sites(rng, 20, (6, 6))[0] for _ in range(2)])

    def step(model, total):
        graph, params, statistics = nnx.split(model, nnx.Param, ...)

        def loss(params, features, coords, mask):
            model, samples = nnx.merge(graph, params, statistics, copy=True), len(mask) // 20
            x = sj.sparse_tensor(features, coords, np.arange(len(mask)) // 20, batch_size=samples, mask=mask)
            return total(model(x)), nnx.state(model, nnx.BatchStat)

        return params, jax.value_and_grad(loss, has_aux=True)

    params, alone = step(Net(), lambda loss: loss)
    _, shared = step(nn.convert_sync_batchnorm(Net(), "devices"), lambda loss: jax.lax.psum(loss, "devices"))
    alone, shared = jax.jit(alone), on_two_devices(shared, (jax.P(), *[jax.P("devices")] * 3), jax.P())
    for counts in [(20, 7), (0, 13)]:
        mask = (np.arange(20) < column(counts)).ravel()
        arguments = params, np.where(mask[:, None], features, np.nan), coords, mask
        jax.tree.map(assert_close, shared(*arguments), alone(*arguments))


def test_sync_batch_norm_with_an_empty_or_a_faulty_device():
    graph, state = nnx.split(nn.SyncBatchNorm(1, axis_name="devices", momentum=0.0, rngs=nnx.Rngs(0)))

    def run(features, sites, mask):
        norm = nnx.merge(graph, state, copy=True)
        out = norm(sj.sparse_tensor(features, sites, mask=mask))
        return out.features, jnp.concatenate([norm.mean[...], norm.var[...]]), jax.tree.map(lambda a: a[None], out.grid)

    run = on_two_devices(run, jax.P("devices"), (jax.P("devices"), jax.P(), jax.P("devices")))
    features, sites = channel([1, 3, 5, 7]), column([0, 1, 0, 0])
    out, statistics, _ = run(features, sites, np.arange(4) < 2)
    assert_close(out, channel([-1, 1, 0, 0]))
    assert_close(statistics, [2, 2])
    assert np.isfinite(jax.grad(lambda x: run(x, sites, np.arange(4) < 2)[0][0, 0])(features)).all()

    out, statistics, grids = run(features, sites, np.ones(4, bool))
    assert np.isnan(out).all() and statistics.tolist() == [0, 1]
    with pytest.raises(sj.GridError, match=r"mapped index \[1\]"):
        sj.check(grids)


def test_point_layers_and_int8_under_shard_map(rng):
    layer = nn.PointConvTranspose(2, 3, normalize=True, capacity=99, rngs=nnx.Rngs(0))

    def run(features, points, importance):
        gradients = jax.grad(lambda x, w: jnp.sin(layer(x, points, points, 1, importance=w)).sum(), (0, 1))
        plan = sj.submanifold_plan(sj.voxelize(points, features, 1)[0].grid, 3)
        scales = {"in_scale": 1, "kernel_scale": 1, "out_scale": 2}
        codes = sj.quant.conv_bias_activation(
            (9 * features).astype("i1"), np.ones((3, 3, 3, 2, 1), "i1"), None, plan, **scales
        )
        return *gradients(features, importance), codes

    inputs = normal(rng, 2, 9, 2), normal(rng, 2, 9, 3), normal(rng, 2, 9)
    together = on_two_devices(run, jax.P("devices"), jax.P("devices"))(*(np.concatenate(each) for each in inputs))
    for ours, wanted in zip(together, jax.jit(jax.vmap(run))(*inputs), strict=True):
        assert_close(ours, np.concatenate(wanted), 1e-5)


def test_conversion_keeps_the_state_and_the_model():
    model = nn.Sequential(nn.Sequential(nn.BatchNorm(2, momentum=0.5, rngs=nnx.Rngs(0))))
    norm, before = model.layers[0].layers[0], nnx.to_pure_dict(nnx.state(model))
    assert nn.convert_sync_batchnorm(model, "i", axis_index_groups=[[0], [1]]) is model
    assert type(norm) is nn.SyncBatchNorm and model.layers[0].layers[0] is norm
    assert (norm.axis_name, norm.axis_index_groups, norm.momentum) == ("i", ((0,), (1,)), 0.5)
    jax.tree.map(np.testing.assert_array_equal, nnx.to_pure_dict(nnx.state(model)), before)
