"""What a plan or a convolution holds on to, beside its arguments and results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import assert_equal


@pytest.mark.parametrize("name", ["native", "xla"])
def test_scratch_memory_is_bounded_by_the_features(name):
    rows, channels = 100_000, 16
    plan = jax.eval_shape(lambda c: sj.submanifold_plan(sj.make_grid(c), 3), jax.ShapeDtypeStruct((rows, 3), np.int32))
    x, k = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(rows, channels), (3, 3, 3, channels, channels)])

    def both_passes(x, k, g, plan):
        out, pullback = jax.vjp(lambda x, k: sj.conv(x, k, plan, backend=name), x, k)
        return out, pullback(g)

    with jax.default_device(jax.devices("cpu")[0]):
        scratch = jax.jit(both_passes).lower(x, k, x, plan).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 3 * (2 * rows * channels * 4)


def test_the_backward_pass_saves_only_its_arguments(plans):
    plan, x, k = plans["submanifold"], jnp.ones((181, 7)), jnp.ones((3, 3, 3, 7, 5))
    _, pullback = jax.vjp(lambda x, k: sj.conv(x, k, plan), x, k)
    saved = [leaf.size for leaf in jax.tree.leaves(pullback) if leaf.dtype == np.float32]
    assert_equal(sorted(saved), sorted([x.size, k.size]))


def bytes_used(function, *shapes):
    with jax.default_device(jax.devices("cpu")[0]):
        memory = jax.jit(function).lower(*shapes).compile().memory_analysis()
    return memory.temp_size_in_bytes + memory.output_size_in_bytes


@pytest.mark.parametrize("name", ["native", "xla"])
def test_a_wide_pool_costs_what_its_pairs_do(name):
    def pooled(coords, features):
        plan = sj.conv_plan(sj.make_grid(coords, backend=name), 16, stride=16, backend=name)
        return sj.max_pool(features, plan, backend=name), plan

    shapes = jax.ShapeDtypeStruct((94_000, 3), np.int32), jax.ShapeDtypeStruct((94_000, 16), np.float32)
    assert bytes_used(pooled, *shapes) < 50e6


@pytest.mark.parametrize("name", ["native", "xla"])
def test_generating_sites_lists_no_candidates(name):
    def refined(coords):
        return sj.refine(sj.make_grid(coords, backend=name), 16, capacity=10_000, backend=name)

    assert bytes_used(refined, jax.ShapeDtypeStruct((10_000, 3), np.int32)) < 10e6  # the candidates take 328 MB
