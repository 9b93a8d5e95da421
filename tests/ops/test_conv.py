"""Convolution on every backend, against the NumPy oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support import oracle
from support.checks import check_against_oracle, check_second_derivatives
from support.oracle import assert_close, normal, random_sites
from support.plans import PLANS


@pytest.mark.parametrize("kind", PLANS)
def test_each_kind_of_plan(backend, rng, plans, kind):
    check_against_oracle(rng, plans[kind], 3, 5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inputs", "outputs", "groups"), [(1, 1, 1), (48, 83, 1), (6, 51, 3), (19, 19, 19), (3, 6, 3), (6, 3, 3)]
)
def test_channels_and_groups(backend, rng, plans, inputs, outputs, groups):
    check_against_oracle(rng, plans["small"], inputs, outputs, groups)


@pytest.mark.parametrize(("dtype", "groups"), [(jnp.bfloat16, 1), (jnp.float16, 1), (jnp.bfloat16, 18)])
def test_half_precision_rounds_once(backend, rng, plans, dtype, groups):
    check_against_oracle(rng, plans["small"], 18, 18, groups, dtype)


def test_float64(backend, rng, plans):
    with jax.enable_x64(), sj.default_backend(None if backend in ("pallas", "triton") else backend):
        check_against_oracle(rng, plans["strided"], 3, 9, dtype=np.float64)


@pytest.fixture(scope="module")
def large_plan():
    grid = sj.make_grid(random_sites(np.random.default_rng(1), 9000, (150, 150))[0], capacity=9100)
    return sj.submanifold_plan(grid, (2, 3))


@pytest.mark.slow
def test_many_tiles_and_blocks(backend, rng, large_plan):
    check_against_oracle(rng, large_plan, 4, 4)


@pytest.mark.slow
def test_a_large_plan_built_without_the_native_kernels(large_plan):
    given = large_plan.in_grid
    with sj.default_backend("xla"):
        portable = sj.submanifold_plan(sj.make_grid(given.coords, mask=given.mask), (2, 3))
    check_against_oracle(np.random.default_rng(0), portable, 4, 4)


@pytest.mark.slow
def test_second_derivatives(backend, rng, plans):
    check_second_derivatives(rng, plans["small"])


def test_dtypes_promote(plans):
    def dtype(features, kernel):
        x, k = jnp.ones((181, 1), features), jnp.ones((1, 2, 2, 1, 1), kernel)
        return jax.eval_shape(lambda: sj.conv(x, k, plans["small"], bias=np.ones(1, np.float32))).dtype

    assert dtype(jnp.bfloat16, jnp.bfloat16) == jnp.bfloat16
    assert dtype(jnp.bfloat16, jnp.float32) == dtype(jnp.float16, jnp.bfloat16) == jnp.float32


def test_reference_has_forward_mode(rng, plans):
    plan, x, k = plans["small"], normal(rng, 181, 2), normal(rng, 1, 2, 2, 2, 3)
    _, tangent = jax.jvp(lambda x: sj.conv(x, k, plan, backend="reference"), (0 * x,), (x,))
    assert_close(tangent, oracle.conv(x, k, np.zeros(3), np.zeros((181, 3)), plan)[0])
