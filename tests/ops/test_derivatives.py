"""Forward mode and second derivatives, against JAX's own of the same sums written with dense matrices."""

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support import oracle
from support.checks import by_definition, random_lists
from support.oracle import assert_close, channel, column, normal

SITES, MASK = column([4, 0, 1, 5, 2, 9, 7]), np.arange(7) != 5
LISTS = random_lists(np.random.default_rng(0), inputs=4, outputs=3, taps=3, most=5, padding=1)


@pytest.fixture(scope="module")
def networks():
    """A network of every differentiable kernel, its dense twin, and their parameters."""
    rng = np.random.default_rng(0)
    plan = sj.conv_plan(sj.make_grid(SITES, mask=MASK), 3, stride=2, padding=1, capacity=6)
    listed = sj.neighbor_plan(*LISTS, num_inputs=4, kernel_volume=3)
    joined = np.zeros((3, 6, 7), "f")
    for source, target, tap in oracle.edges(plan):
        joined[tap, target, source] = 1
    active = np.asarray(plan.out_grid.mask)[:, None]

    def sparse(p):
        down = jnp.tanh(sj.conv(p["x"], p["kernel"], plan, bias=p["bias"], groups=2))
        pooled = sj.max_pool(jnp.tanh(p["x"]), plan) * sj.avg_pool(p["x"], plan)
        return sj.neighbor_conv((down + pooled)[:4], p["mix"], listed, edge_importance=p["weights"], normalize="output")

    def dense(p):
        down = jnp.einsum("tmn,nc,tc->mc", joined, p["x"], p["kernel"][:, 0]) + p["bias"][None]
        reached = joined.sum(0)
        best = jnp.where(reached[..., None] > 0, jnp.tanh(p["x"])[None], -2).max(1)
        pooled = best * (reached @ p["x"]) / np.maximum(reached.sum(1, keepdims=True), 1)
        rows = jnp.where(active, jnp.tanh(down) + pooled, 0)[:4]
        return by_definition(LISTS, "output", rows, p["mix"], {"edge_importance": p["weights"]})

    shapes = {"x": (7, 2), "kernel": (3, 1, 2), "bias": (2,), "mix": (3, 2, 1)}
    parameters = {name: normal(rng, *shape) for name, shape in shapes.items()}
    return sparse, dense, parameters | {"weights": rng.uniform(0.5, 2, listed.capacity).astype("f")}


def flat(network, parameters):
    """The network as a function of one vector, which keeps the programs small, and that vector."""
    vector, unravel = jax.flatten_util.ravel_pytree(parameters)
    return lambda vector: network(unravel(vector)), vector


def hessian(network, vector):
    return jax.jit(jax.hessian(lambda vector: jnp.sin(network(vector)).sum()))(vector)


@pytest.fixture(scope="module")
def dense_hessian(networks):
    return hessian(*flat(*networks[1:]))


@pytest.mark.slow
def test_hessian(backend, networks, dense_hessian):
    assert np.count_nonzero(dense_hessian) > dense_hessian.size / 3
    assert_close(hessian(*flat(networks[0], networks[2])), dense_hessian)


def test_forward_mode(networks):
    def derivatives(network, vector):
        out, linear = jax.linearize(network, vector)
        return (
            jax.jacfwd(network)(vector),
            linear(vector),
            jax.linear_transpose(linear, vector)(out),
            jax.jacrev(network)(vector),
        )

    with sj.forward_mode():
        results, expected = (jax.jit(derivatives, static_argnums=0)(*flat(each, networks[2])) for each in networks[:2])
    jax.tree.map(assert_close, results, expected)


def test_forward_mode_is_part_of_the_jit_key_and_the_reference_needs_none():
    plan, x = sj.submanifold_plan(sj.make_grid(column([0, 1])), 3), channel([1, 2])
    run = jax.jit(lambda x: sj.conv(x, oracle.taps([1, 10, 100]), plan))
    for context in (sj.forward_mode(), sj.default_backend("reference")):
        with pytest.raises(TypeError, match="custom_vjp"):
            jax.jvp(run, (x,), (x,))
        with context:
            assert jax.jvp(run, (x,), (x,))[1].tolist() == [[210], [21]]


def test_linear_transpose_of_a_convolution_itself():
    plan, kernel = sj.submanifold_plan(sj.make_grid(column([0, 1]), capacity=3), 3), oracle.taps([1, 10, 100])
    x = channel([1, 2, np.nan])
    with sj.forward_mode():
        transposed = jax.linear_transpose(lambda x, bias: sj.conv(x, kernel, plan, bias=bias), x, x[0])
        assert [each.tolist() for each in transposed(x)] == [[[12], [120], [0]], [3]]


def test_a_fault_reaches_every_order_and_spares_the_padding():
    plan = jax.jit(lambda sites: sj.submanifold_plan(sj.make_grid(sites, capacity=3), 3))(column([4, 4]))
    x, kernel = channel([1, 2, 3]), oracle.taps([1, 10, 100])
    for function in (lambda x: sj.conv(x, kernel, plan), lambda x: sj.max_pool(x, plan)):
        with sj.forward_mode():
            change = jax.jvp(function, (x,), (x,))[1]
        second = jax.jit(jax.hessian(lambda x, function=function: (function(x) ** 2).sum()))(x)
        for rows in (change, second[:, :, 0, 0]):
            assert np.isnan(rows[:2]).all() and rows[2] == 0
