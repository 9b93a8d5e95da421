"""The integer convolutions, against NumPy and worked examples."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sparsejax as sj
from sparsejax.quant import batch_conv_bias_activation, conv_bias_activation
from support import oracle
from support.checks import UNIT, check_integers
from support.oracle import assert_equal, column, taps


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "inputs", "outputs", "groups", "activation", "batched"),
    [
        ("submanifold", 3, 5, 1, "h_swish", False),
        ("strided", 70, 83, 1, "identity", True),
        ("transposed", 6, 51, 3, "relu", True),
        ("inverse", 19, 19, 19, None, False),
        ("small", 2, 6, 2, None, True),
    ],
)
def test_each_backend(backend, plans, kind, inputs, outputs, groups, activation, batched):
    @settings(max_examples=4)
    @given(st.integers(0, 9999), st.sampled_from([None, None, -128, 127]))
    def holds(seed, fill):
        check_integers(np.random.default_rng(seed), plans[kind], inputs, outputs, groups, activation, batched, fill)

    holds()


@functools.cache
def line_plan(rows, kernel_size):
    with sj.default_backend(None):
        return sj.submanifold_plan(sj.make_grid(column(range(rows))), kernel_size)


def test_sums_beyond_2_to_the_24(backend, rng):
    plan = line_plan(4, 3)
    for fill in (-128, 127):
        assert check_integers(rng, plan, 1101, 2, fill=fill).min() > 2**25


def test_rounding_and_saturation(backend):
    def run(codes, weight, **scales):
        plan = line_plan(len(codes), 1)
        return conv_bias_activation(column(codes, np.int8), taps([weight], np.int8), None, plan, **UNIT | scales)[:, 0]

    assert_equal(run([1, 5, -1, -5], 1, in_scale=0.5, out_scale=1), [1, 3, -1, -3])
    assert_equal(run([1, 0, -1, 0], 1, in_scale=np.nextafter(np.float32(0.5), np.float32(0)), out_scale=1), [0] * 4)
    assert_equal(run([1, 0, -1, 0], 1, in_scale=1e30, out_scale=1e-30), [127, 0, -128, 0])
    assert_equal(run([127, -128, 0, 0], 127, in_scale=0.5, out_scale=1), [127, -128, 0, 0])
    assert_equal(run([127, -128, 0, 0], 127, in_scale=0.5), [16129, -16256, 0, 0])


@pytest.mark.parametrize("activation", ["relu", "h_swish"])
def test_any_scales_give_the_same_codes_everywhere(backend, rng, activation):
    plan = line_plan(256, 1)
    codes, kernel = column(range(-128, 128), np.int8), rng.integers(-128, 128, (1, 1, 128), np.int8)
    scales = np.float32(0.01), (rng.integers(1, 9, 128) / 70).astype("f"), np.float32(0.1 / 7)

    def run(in_scale, kernel_scale, out_scale):
        named = {"in_scale": in_scale, "kernel_scale": kernel_scale, "out_scale": out_scale}
        return conv_bias_activation(codes, kernel, None, plan, **named, activation=activation)

    with sj.default_backend("reference"):
        expected = run(*scales)
    assert_equal(run(*scales), expected)
    assert_equal(jax.jit(run)(*scales), expected)
    exact = oracle.requantize(oracle.integer_conv(codes, kernel, plan), scales[0] * scales[1], scales[2], activation)
    assert abs(np.asarray(expected) - exact).max() <= 1


def test_traced_scales_use_true_division():
    """Each factor is exactly one half. Times the rounded 1 / 41, 1 / 47 or 1 / 55 it is less, and a tie goes down."""
    plan = line_plan(4, 1)
    codes, kernel = column([1, 5, -1, -5], np.int8), np.ones((1, 1, 8), np.int8)

    def run(kernel_scale, out_scale):
        scales = {"in_scale": 1, "kernel_scale": kernel_scale, "out_scale": out_scale}
        return conv_bias_activation(codes, kernel, None, plan, **scales)

    traced, expected = jax.jit(run), np.tile(column([1, 3, -1, -3]), 8)
    for scale in np.float32([41, 47, 55]):
        assert scale / 2 * (1 / scale) < 0.5
        assert_equal(traced(np.full(8, scale / 2), scale), expected)
    assert_equal(jax.jit(functools.partial(run, out_scale=41))(np.full(8, 20.5, "f")), expected)


def test_empty_grids_vmap_and_a_traced_bias():
    bias, kernel = np.array([7], np.int32), taps([1, 10, 100], np.int8)
    nothing, two = sj.make_grid(np.zeros((0, 1), int)), sj.make_grid(column([0, 1]), capacity=3)
    for run, weights in [(conv_bias_activation, kernel), (batch_conv_bias_activation, kernel[None])]:
        assert_equal(
            run(np.zeros((0, 1), np.int8), weights, bias, sj.conv_plan(nothing, 3, out_grid=two), **UNIT),
            [[7], [7], [0]],
        )

    def run(sites, bias):
        return conv_bias_activation(
            column([1, 2], np.int8), kernel, bias, sj.submanifold_plan(sj.make_grid(sites), 3), **UNIT
        )

    out = jax.vmap(run)(np.array([[[0], [1]], [[5], [4]]]), np.array([[0], [2**31 - 20]], np.int32))
    assert_equal(out[..., 0], [[210, 21], [2**31 - 8, 2**31 - 1]])


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("codes", np.ones((1, 1), np.uint8)),
        ("codes", np.ones((2, 1), np.int8)),
        ("kernel", np.ones((1, 1, 1), "f")),
        ("kernel", np.ones((1, 2, 1), np.int8)),
        ("bias", np.ones(1, "f")),
        ("bias", np.array([2**31 - 9], np.int32)),
        ("in_scale", 0),
        ("in_scale", [1.0]),
        ("kernel_scale", [-1.0]),
        ("kernel_scale", np.nan),
        ("out_scale", np.inf),
        ("out_scale", 1e-60),
        ("activation", "sigmoid"),
        ("activation", "relu"),
        ("groups", 2),
    ],
)
def test_bad_arguments_are_named(name, value):
    plan = sj.submanifold_plan(sj.make_grid([[0]]), 1)
    arguments = {"codes": column([1], np.int8), "kernel": taps([1], np.int8), "bias": None, "plan": plan} | UNIT
    with pytest.raises((TypeError, ValueError), match=f"^{name}"):
        conv_bias_activation(**arguments | {name: value})


def test_the_widest_layer():
    plan = sj.submanifold_plan(sj.make_grid([[0]]), 1)

    def run(width):
        return conv_bias_activation(
            np.full((1, width), -128, np.int8), np.full((1, width, 1), -128, np.int8), None, plan, **UNIT
        )

    assert_equal(run(2**17 - 1), [[2**31 - 2**14]])
    with pytest.raises(ValueError, match=r"^kernel .* overflow int32"):
        run(2**17)


@pytest.mark.parametrize("bad", [0, -1, np.nan])
def test_auto_jit_raises_a_traced_scale_that_is_not_positive(bad):
    plan, ones = sj.submanifold_plan(sj.make_grid([[0]]), 1), np.ones((1, 1, 1), np.int8)

    @sj.auto_jit
    def codes(scale):
        return conv_bias_activation(ones[0], ones, None, plan, in_scale=1, kernel_scale=6, out_scale=scale)

    assert codes(np.float32(2)).tolist() == [[3]]
    with pytest.raises(ValueError, match="out_scale must be positive"):
        codes(np.float32(bad))
