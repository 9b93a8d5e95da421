"""Random geometries against `jax.lax.conv_general_dilated` on the dense array."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jax import lax

import sparsejax as sj
from support.oracle import assert_close, assert_equal, normal, random_sites

pytestmark = pytest.mark.slow


@st.composite
def geometries(draw):
    ndim = draw(st.integers(1, 4))

    def axes(least, most):
        return np.array([draw(st.integers(least, most)) for _ in range(ndim)])

    wide = ndim <= 2
    return SimpleNamespace(
        shape=axes(2, 9 if wide else 4),
        size=axes(1, 4 if wide else 3),
        stride=axes(1, 3),
        padding=axes(0, 2),
        dilation=axes(1, 3 if wide else 2),
        extra=axes(0, 1),
        groups=draw(st.integers(1, 3)),
        channels=(draw(st.integers(1, 3)), draw(st.integers(1, 3))),
        rng=np.random.default_rng(draw(st.integers(0, 2**16))),
    )


def dense_conv(dense, kernel, strides, pads, input_dilation, dilation, groups):
    letters = "WXYZ"[: len(strides)]
    layout = (f"N{letters}C", f"{letters}IO", f"N{letters}C")
    strides, input_dilation, dilation = (tuple(map(int, each)) for each in (strides, input_dilation, dilation))
    pads = [(int(low), int(high)) for low, high in zip(*pads, strict=True)]
    return lax.conv_general_dilated(dense, kernel, strides, pads, input_dilation, dilation, layout, groups)


def sites_of(grid):
    return tuple(np.column_stack([grid.batch, grid.coords]).T)


def derivatives(function, x, k):
    """The value, the gradients of a non-linear loss, and the gradients of those gradients' norm. It traces once."""

    def loss(x, k):
        value = function(x, k)
        return jnp.sin(value).sum(), value

    def norm(x, k):
        gradients, value = jax.grad(loss, (0, 1), has_aux=True)(x, k)
        return sum(jnp.square(each).sum() for each in gradients), (value, *gradients)

    second, lower = jax.grad(norm, (0, 1), has_aux=True)(x, k)
    return *lower, *second


@pytest.mark.parametrize("kind", ["submanifold", "strided", "transposed", "inverse"])
@pytest.mark.parametrize(("backend", "examples"), [(None, 7), ("xla", 3)])
def test_sparse_equals_dense(kind, backend, examples):
    @settings(max_examples=examples)
    @given(geometries())
    def check(g):
        span, ones, flip = g.dilation * (g.size - 1), np.ones_like(g.size), tuple(range(len(g.size)))
        if kind == "submanifold":
            g.stride, g.padding = ones, g.dilation * ((g.size - 1) // 2)
        coarse = (g.shape + 2 * g.padding - span - 1) // g.stride + 1
        fine = (g.shape - 1) * g.stride - 2 * g.padding + span + 1 + g.extra
        assume(kind == "submanifold" or ((fine if kind == "transposed" else coarse) >= 1).all())
        sites = random_sites(g.rng, max(2 * g.shape.prod() // 3, 1), g.shape, 2)
        grid = sj.make_grid(*sites, batch_size=2, spatial_shape=g.shape)
        window = {"stride": g.stride, "padding": g.padding, "dilation": g.dilation}

        if kind == "submanifold":
            plan, pads = sj.submanifold_plan(grid, g.size, dilation=g.dilation), (g.padding, span - g.padding)
        elif kind == "strided":
            plan, pads = sj.conv_plan(grid, g.size, **window), (g.padding, g.padding)
        elif kind == "transposed":
            plan = sj.conv_transpose_plan(grid, g.size, **window, output_padding=g.extra)
            pads = (span - g.padding, span - g.padding + g.extra)
        else:
            plan = sj.conv_plan(grid, g.size, **window).inverse()
            pads = (span - g.padding, g.shape - 1 - (coarse - 1) * g.stride + g.padding)

        def dense(x, k, groups=g.groups):
            array = jnp.zeros((2, *plan.in_grid.spatial_shape, x.shape[1])).at[sites_of(plan.in_grid)].set(x)
            if plan.transposed:
                return dense_conv(array, jnp.flip(k, flip), ones, pads, g.stride, g.dilation, groups)
            return dense_conv(array, k, g.stride, pads, ones, g.dilation, groups)

        if kind in ("strided", "transposed"):
            reached = jax.jit(dense, static_argnums=2)(np.ones((grid.capacity, 1)), np.ones((*g.size, 1, 1)), 1)
            assert plan.out_grid.spatial_shape == reached.shape[1:-1]
            assert_equal(sites_of(plan.out_grid), np.nonzero(np.asarray(reached)[..., 0]))

        x = normal(g.rng, plan.in_grid.capacity, g.channels[0] * g.groups, dtype=np.float64)
        k = normal(g.rng, *g.size, g.channels[0], g.channels[1] * g.groups, dtype=np.float64) / 3

        @jax.jit
        def both(x, k):
            ours = derivatives(lambda x, k: sj.conv(x, k, plan, groups=g.groups), x, k)
            return ours, derivatives(lambda x, k: dense(x, k)[sites_of(plan.out_grid)], x, k)

        for ours, theirs in zip(*both(x, k), strict=True):
            assert_close(ours, theirs)

    with jax.enable_x64(), sj.default_backend(backend):
        check()
