"""What a convolution holds on to, beside its arguments and results."""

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
