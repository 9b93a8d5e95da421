"""Convolution over neighbour lists, against its definition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.checks import by_definition, check_lists, random_lists
from support.oracle import assert_close, assert_equal, channel, normal


@pytest.mark.parametrize("normalize", [None, "output", "input", "given"])
def test_each_normalisation(rng, normalize):
    check_lists(rng, normalize, 3, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "outputs", "dtype"), [(1, 1, "float32"), (37, 70, "float32"), (5, 19, "bfloat16")])
def test_each_backend(backend, rng, inputs, outputs, dtype):
    check_lists(rng, "output", inputs, outputs, jnp.dtype(dtype))


@pytest.fixture(scope="module")
def crowded_plan():
    return sj.neighbor_plan(np.arange(5000) % 2, np.zeros(5000, int), [0, 1, 5000], num_inputs=2, kernel_volume=1)


def test_an_output_with_thousands_of_edges_on_one_tap(backend, crowded_plan):
    @jax.jit
    def run(features, plan):
        out, pullback = jax.vjp(lambda x: sj.neighbor_conv(x, np.ones((1, 1, 1), "f"), plan), features)
        return out, *pullback(channel([3, 1]))

    out, gradient = run(channel([1, 2]), crowded_plan)
    assert_equal(out, channel([1, 7499]))
    assert_equal(gradient, channel([2502, 2500]))


def curvature(convolve, arrays):
    gradient = jax.grad(lambda arrays: jnp.sin(convolve(*arrays)).sum())
    return jax.jit(jax.grad(lambda arrays: sum((g * g).sum() for g in jax.tree.leaves(gradient(arrays)))))(arrays)


@pytest.fixture(scope="module")
def curved():
    """A plan, the arguments of a convolution on it, and their curvature by definition."""
    rng = np.random.default_rng(0)
    lists = random_lists(rng)
    plan = sj.neighbor_plan(*lists, num_inputs=23, kernel_volume=5)
    arrays = normal(rng, 23, 2), normal(rng, 5, 2, 3), {"edge_importance": normal(rng, plan.capacity)}
    return plan, arrays, curvature(functools.partial(by_definition, lists, None), arrays)


@pytest.mark.slow
def test_second_derivatives(backend, curved):
    plan, arrays, expected = curved
    jax.tree.map(assert_close, curvature(lambda x, k, given: sj.neighbor_conv(x, k, plan, **given), arrays), expected)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("kernel_index", lambda plan: sj.neighbor_plan([0], [0, 0], [0, 1], num_inputs=1, kernel_volume=1)),
        ("index", lambda plan: sj.neighbor_plan([0.5], [0], [0, 1], num_inputs=1, kernel_volume=1)),
        ("kernel", lambda plan: sj.neighbor_conv(channel([1]), np.ones((2, 1, 1), "f"), plan)),
        ("normalize", lambda plan: sj.neighbor_conv(channel([1]), np.ones((1, 1, 1), "f"), plan, normalize=True)),
        ("in_importance", lambda plan: sj.neighbor_kernel_grad(channel([1]), channel([1]), plan, in_importance=[1, 2])),
        ("out_positions", lambda plan: sj.point_plan(np.zeros((1, 3)), np.zeros((1, 2)), 1, 3)),
        ("voxel_size", lambda plan: sj.point_plan(np.zeros((1, 3)), np.zeros((1, 3)), -1, 3)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(sj.neighbor_plan([0], [0], [0, 1], num_inputs=1, kernel_volume=1))
