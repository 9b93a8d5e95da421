"""A batch whose mapped axis is sharded, under plain `jit(vmap(...))`."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import sparsejax as sj
from support.batches import batch_with_gradients, down_plan, mapped
from support.operations import MASK, OPERATIONS, SITES, apply
from support.oracle import assert_close, assert_equal, column

MESHES = pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])


def mesh_of(kind):
    return jax.make_mesh((2,), ("data",), (kind,), devices=jax.devices("cpu"))


def exchanges(compiled):
    return set(re.findall(r" (all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\(", compiled.as_text()))


@MESHES
@pytest.mark.parametrize("name", ["native", "xla", "pallas-interpret"])
def test_each_device_runs_its_own_samples(rng, kind, name):
    (kernel, *samples), expected = batch_with_gradients(rng)
    mesh = mesh_of(kind)
    samples = jax.device_put(samples, NamedSharding(mesh, jax.P("data")))
    with jax.set_mesh(mesh), sj.default_backend(name):
        compiled = jax.jit(jax.grad(mapped, (0, 1))).lower(kernel, *samples).compile()
        gradients = compiled(kernel, *samples)
    jax.tree.map(assert_close, gradients, expected)
    assert gradients[1].sharding.is_equivalent_to(samples[0].sharding, 3)
    assert exchanges(compiled) == {"all-reduce"}  # of the shared kernel's gradient


@pytest.mark.slow
@MESHES
def test_groups_bias_pools_lists_and_faults(rng, kind):
    (_, features, coords, mask), _ = batch_with_gradients(rng)
    coords[3, 1] = coords[3, 0]

    def network(features, coords, mask):
        plan = down_plan(coords, mask)
        out = sj.conv(features, jnp.ones((2, 2, 1, 2)), plan, bias=jnp.ones(2), groups=2)
        out += sj.max_pool(features, plan) + sj.avg_pool(features, plan)
        points = coords.astype(jnp.float32)
        listed = sj.point_plan(points, points, 1, 2, capacity=300)
        out = sj.neighbor_conv(out, jnp.ones((4, 2, 2)), listed, in_importance=features[:, 0], normalize="output")
        return out.sum(), plan.out_grid

    run = jax.jit(jax.vmap(jax.grad(network, has_aux=True)))
    with jax.set_mesh(mesh_of(kind)):
        samples = jax.device_put((features, coords, mask), jax.P("data"))
        compiled = run.lower(*samples).compile()
        gradient, grid = compiled(*samples)
    np.testing.assert_allclose(gradient, run(features, coords, mask)[0], rtol=1e-5, atol=1e-5, equal_nan=True)
    assert_equal(np.isnan(gradient).any((1, 2)), [False, False, False, True])
    assert gradient.sharding.is_equivalent_to(samples[0].sharding, 3) and not exchanges(compiled)
    with pytest.raises(sj.GridError, match=r"duplicate.*mapped index \[3\]"):
        sj.check(grid)


@pytest.mark.parametrize("name", OPERATIONS)
def test_the_other_operations_trace_on_an_explicit_mesh(name):
    """Whether the samples differ in their features, their sites or both."""
    gradient = jax.grad(lambda *sample: (apply(OPERATIONS[name], *sample)[0] ** 2).sum())
    sample = np.ones((len(SITES), 2), "f"), SITES, MASK
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        shared, stacked = (
            jax.device_put(sample, jax.P()),
            jax.device_put([np.stack([each] * 2) for each in sample], jax.P("data")),
        )
        for axes in [(0, 0, 0), (0, None, None), (None, 0, 0)]:
            arguments = [(shared if axis is None else stacked)[index] for index, axis in enumerate(axes)]
            assert jax.eval_shape(jax.vmap(gradient, axes), *arguments).sharding.spec[0] == "data"


def test_a_convolution_finds_an_explicit_mesh_that_was_not_set(rng):
    (kernel, *samples), expected = batch_with_gradients(rng)
    samples = jax.device_put(samples, NamedSharding(mesh_of(AxisType.Explicit), jax.P("data")))
    assert_close(jax.jit(jax.grad(mapped, 1))(kernel, *samples), expected[1])


def test_rows_sharded_within_one_grid_are_refused():
    plan, mesh = sj.submanifold_plan(sj.make_grid(column(range(4))), 3), mesh_of(AxisType.Explicit)
    features, coords = jax.device_put((np.ones((4, 1), "f"), column(range(4))), NamedSharding(mesh, jax.P("data")))
    for name, function, argument in [
        ("features", lambda x: sj.conv(x, np.ones((3, 1, 1), "f"), plan), features),
        ("features", lambda x: sj.max_pool(x, plan), features),
        ("coords", sj.make_grid, coords),
        ("points", lambda x: sj.voxelize(x, x, 1), features),
    ]:
        with pytest.raises(ValueError, match=f"rows of {name} are sharded over 'data'.*shard_map"):
            jax.jit(function)(argument)


@pytest.mark.slow
def test_meshes_of_two_axes():
    program = """
import jax, numpy as np, sparsejax as sj
jax.config.update("jax_num_cpu_devices", 6)
plan, kernel = sj.submanifold_plan(sj.make_grid([[0], [1]]), 3), np.float32([1, 10, 100]).reshape(3, 1, 1)
features = np.arange(72, dtype="f").reshape(6, 6, 2, 1)
mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 3)), ("a", "b"))
for spec in (jax.P("a"), jax.P("b"), jax.P("b", "a"), jax.P(None, ("a", "b"))):
    sharding = jax.NamedSharding(mesh, spec)
    mapped = jax.vmap(jax.vmap(lambda x: sj.conv(x, kernel, plan)))
    run = jax.jit(mapped, in_shardings=sharding).lower(features).compile()
    assert (np.asarray(run(features)) == np.float32([[10, 100], [1, 10]]) @ features).all(), spec
    assert run(features).sharding.is_equivalent_to(sharding, 4), spec
    assert not any(name in run.as_text() for name in ("all-gather", "all-to-all", "collective-permute")), spec
"""
    subprocess.run([sys.executable, "-c", program], check=True)
