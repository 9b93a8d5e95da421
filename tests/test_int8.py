"""The integer convolutions, against NumPy and MegEngine."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_equal, column, taps
from peer_cases import cases, load
from test_backends import plans  # noqa: F401

import sparsejax as sj
from sparsejax.interop import import_kernel
from sparsejax.quant import batch_conv_bias_activation, conv_bias_activation

pytestmark = pytest.mark.usefixtures("strict")
UNIT = {"in_scale": 1, "kernel_scale": 1, "out_scale": None}


def check_integers(rng, plan, inputs, outputs, groups=1, activation=None, batched=False, fill=None):
    samples = (plan.in_grid.batch_size,) * batched
    shapes = (plan.in_grid.capacity, inputs), (*samples, *plan.kernel_size, inputs // groups, outputs)
    codes, kernel = (
        rng.integers(-128, 128, shape, np.int8) if fill is None else np.full(shape, fill, np.int8) for shape in shapes
    )
    bias = rng.integers(-9999, 9999, outputs, np.int32)
    expected, scales = oracle.integer_conv(codes, kernel, plan, groups) + bias, UNIT
    if activation:  # with powers of two, float32 is exact
        steps = 2.0 ** rng.integers(-3, 1, outputs)
        scales = {"in_scale": 2**-11, "kernel_scale": steps, "out_scale": 2**-4, "activation": activation}
        expected = oracle.requantize(expected, 2**-11 * steps, 2**-4, activation)
    out = (batch_conv_bias_activation if batched else conv_bias_activation)(
        codes, kernel, bias, plan, groups=groups, **scales
    )
    assert out.dtype == (np.int8 if activation else np.int32)
    assert_equal(out, expected * np.asarray(plan.out_grid.mask)[:, None])
    return out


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
def test_each_backend(backend, plans, kind, inputs, outputs, groups, activation, batched):  # noqa: F811
    @settings(max_examples=4)
    @given(st.integers(0, 9999), st.sampled_from([None, None, -128, 127]))
    def holds(seed, fill):
        check_integers(np.random.default_rng(seed), plans[kind], inputs, outputs, groups, activation, batched, fill)

    holds()


def test_sums_beyond_2_to_the_24(backend, rng):
    plan = sj.submanifold_plan(sj.make_grid(column(range(4))), 3)
    for fill in (-128, 127):
        assert check_integers(rng, plan, 1101, 2, fill=fill).min() > 2**25


def test_rounding_and_saturation(backend):
    def run(codes, weight, **scales):
        plan = sj.submanifold_plan(sj.make_grid(column(range(len(codes)))), 1)
        return conv_bias_activation(column(codes, np.int8), taps([weight], np.int8), None, plan, **UNIT | scales)[:, 0]

    assert_equal(run([1, 5, -1, -5], 1, in_scale=0.5, out_scale=1), [1, 3, -1, -3])
    assert_equal(run([1, 0, -1, 0], 1, in_scale=np.nextafter(np.float32(0.5), np.float32(0)), out_scale=1), [0] * 4)
    assert_equal(run([1, 0, -1, 0], 1, in_scale=1e30, out_scale=1e-30), [127, 0, -128, 0])
    assert_equal(run([127, -128, 0, 0], 127, in_scale=0.5, out_scale=1), [127, -128, 0, 0])
    assert_equal(run([127, -128, 0, 0], 127, in_scale=0.5), [16129, -16256, 0, 0])


@pytest.mark.parametrize("activation", ["relu", "h_swish"])
def test_any_scales_give_the_same_codes_everywhere(backend, rng, activation):
    plan = sj.submanifold_plan(sj.make_grid(column(range(256))), 1)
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


@pytest.mark.slow
@cases("megengine", "*")
def test_megengine(path):
    spec, case = load(path)
    image = np.moveaxis(case["inp"], 1, -1).astype(np.int8)
    x, transposed = sj.from_dense(image, mask=np.ones(image.shape[:-1], bool)), spec["op"] == "conv_transpose2d"
    geometry = {
        name: spec[name]
        for name in ("kernel_size", "stride", "padding", "dilation", "output_padding")[: 4 + transposed]
    }
    build = functools.partial(sj.conv_transpose_plan if transposed else sj.conv_plan, x.grid, **geometry)
    # The output is dense, also where no input reaches.
    shape = (len(image), *build().out_grid.spatial_shape)
    plan = build(out_grid=sj.from_dense(np.ones((*shape, 1), np.int8)).grid)
    convert = functools.partial(
        import_kernel, source="megengine", transposed=transposed, flip=spec["conv_mode"] == "convolution"
    )
    batched, weight = spec["op"].startswith("batch"), case["weight"].astype(np.int8)
    kernel = jnp.stack(list(map(convert, weight))) if batched else convert(weight)
    bias = case["bias"].ravel() if "bias" in case else None
    out = (batch_conv_bias_activation if batched else conv_bias_activation)(
        *(x.features, kernel, bias, plan),
        in_scale=spec["inp_scale"],
        kernel_scale=spec["weight_scale"],
        out_scale=None if spec["out_dtype"] == "qint32" else spec["out_scale"],
        activation=spec["nonlinear_mode"],
        groups=spec["groups"],
    )
    dense = np.moveaxis(sj.SparseTensor(out, plan.out_grid).to_dense(), -1, 1)
    if not spec["peer_wrong"]:
        return assert_equal(dense, case["out"])
    sums = oracle.integer_conv(x.features, kernel, plan, spec["groups"]) + (0 if bias is None else bias)
    assert_equal(out, oracle.requantize(sums, spec["inp_scale"] * spec["weight_scale"], spec["out_scale"], "identity"))
    # The defects spare the first sample, and the columns before the output padding.
    assert_equal(dense[0, ..., : case["wrong_out"].shape[-1]], case["wrong_out"][0])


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
