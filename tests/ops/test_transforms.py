"""Grids, plans and convolutions under each JAX transformation."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support import oracle
from support.batches import ROWS, batch_with_gradients, loss, mapped
from support.oracle import assert_close, assert_equal, channel, column, normal, random_sites


@pytest.fixture
def batch(rng):
    return batch_with_gradients(rng)


def nested(kernel, *samples):
    return jax.vmap(mapped, (None, 0, 0, 0))(kernel, *(each.reshape(2, 2, *each.shape[1:]) for each in samples)).sum()


def scanned(kernel, *samples):
    return jax.lax.scan(lambda total, sample: (total + jax.checkpoint(loss)(kernel, *sample), None), 0.0, samples)[0]


def sharded(kernel, *samples):
    mesh, split = jax.sharding.Mesh(jax.devices("cpu"), ("devices",)), jax.P("devices")

    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), split, split, split), out_specs=jax.P())
    def total(*arguments):
        return jax.lax.psum(mapped(*arguments), "devices")

    return total(kernel, *samples)


@pytest.mark.parametrize("total", [mapped, nested, scanned, sharded])
def test_gradients_through_plan_building(backend, batch, total):
    arguments, expected = batch
    with sj.default_backend(None if backend in ("pallas", "triton") and total is sharded else backend):
        gradients = jax.jit(jax.grad(total, (0, 1)))(*arguments)
    for gradient, wanted in zip(gradients, expected, strict=True):
        assert_close(gradient, wanted)


@pytest.mark.parametrize("mode", [jax.enable_x64, jax.checking_leaks, lambda: jax.numpy_dtype_promotion("strict")])
def test_without_jit_and_in_other_modes(batch, mode):
    arguments, expected = batch
    with mode():
        assert_close(jax.grad(mapped)(*arguments), expected[0])


def test_with_jit_disabled():
    with jax.disable_jit():
        plan = sj.submanifold_plan(sj.make_grid(column([0, 1])), 3)
        assert_equal(sj.conv(channel([1, 2]), np.ones((3, 1, 1), "f"), plan), channel([3, 3]))


def test_shard_map_over_a_closed_over_plan_and_an_explicit_mesh(rng):
    mesh = jax.make_mesh((2,), ("devices",), devices=jax.devices("cpu"))
    coords, kernel, features = random_sites(rng, ROWS, (8, 8))[0], normal(rng, 3, 3, 2, 2), normal(rng, 2 * ROWS, 2)

    @jax.shard_map(mesh=mesh, in_specs=jax.P("devices"), out_specs=jax.P("devices"))
    def run(features):
        return sj.conv(features, kernel, sj.submanifold_plan(sj.make_grid(coords), 3))

    plan = sj.submanifold_plan(sj.make_grid(coords), 3)
    expected = [oracle.conv(half, kernel, np.zeros(2), half, plan)[0] for half in np.split(features, 2)]
    with jax.set_mesh(mesh):
        for function in (run, jax.jit(run)):
            assert_close(function(jax.device_put(features, jax.P("devices"))), np.concatenate(expected))


def test_vmap_over_kernels_inside_vmap_over_features(backend, rng):
    plan = sj.submanifold_plan(sj.make_grid(random_sites(rng, ROWS, (8, 8))[0]), 2)
    kernels, features = normal(rng, 2, 2, 2, 2, 3), normal(rng, ROWS, 2, 2)
    over_kernels = jax.vmap(sj.conv, (None, 4, None))
    out = jax.vmap(over_kernels, (1, None, None))(features, kernels, plan)
    for i, j in np.ndindex(2, 3):
        assert_close(out[i, j], oracle.conv(features[:, i], kernels[..., j], np.zeros(2), features[:, 0], plan)[0])


def test_vmap_does_not_copy_a_shared_kernel(backend, batch):
    (_, *samples), _ = batch
    text = jax.jit(mapped).lower(np.ones((2, 2, 2, 7), "f"), *samples).as_text()
    assert "4x2x7x" in text
    assert "4x4x2x7x" not in text and "4x2x2x2x7x" not in text


def test_new_scans_do_not_retrace(rng):
    traces = []

    @jax.jit
    def run(plan):
        traces.append(None)
        return plan.out_grid.count

    for offset in (0, -10_000):
        run(sj.conv_plan(sj.make_grid(random_sites(rng, ROWS, (8, 8))[0] + offset), 3, stride=2, capacity=64))
    assert len(traces) == 1


def test_closed_over_coordinates_are_counted_and_checked():
    for coords in (column([0, 7]), jnp.asarray(column([0, 7]))):
        out = jax.jit(lambda coords=coords: sj.conv_plan(sj.make_grid(coords), 3).out_grid)()
        assert out.coords[:, 0].tolist() == [-2, -1, 0, 5, 6, 7]
    with pytest.raises(sj.GridError):
        jax.jit(lambda: sj.make_grid(column([1, 1])))()


def test_traced_capacity_defaults_to_the_bound_or_asks():
    grid = sj.make_grid(column([0, 1, 7]))
    assert jax.jit(lambda grid: sj.conv_plan(grid, 2, stride=2))(grid).out_grid.capacity == 3
    with pytest.raises(ValueError, match=r"Pass capacity=, or use auto_jit\."):
        jax.jit(lambda grid: sj.conv_plan(grid, 3, stride=2))(grid)


def test_everything_can_be_donated():
    def tensor():
        x = sj.sparse_tensor(channel([1, 2, 3]), column([0, 1, 7]))
        same, down = sj.submanifold_plan(x.grid, 3), sj.conv_plan(x.grid, 2, stride=2)
        return x.with_plans({"a": same, "b": same, "down": down, "up": down.inverse()})

    def onto_itself():
        grid = tensor().grid
        return sj.conv_plan(grid, 3, out_grid=grid)

    empty = sj.submanifold_plan(sj.make_grid(np.zeros((0, 2), int)), 3)
    for value in (tensor(), tensor().grid, tensor().plans["up"], onto_itself(), jax.jit(tensor)(), empty):
        leaves = jax.tree.leaves(value)
        assert len({id(leaf) for leaf in leaves}) == len(leaves)
        before = [np.array(leaf) for leaf in leaves]
        after = jax.tree.leaves(jax.jit(lambda value: value, donate_argnums=0)(value))
        for old, new in zip(before, after, strict=True):
            assert_equal(new, old)
