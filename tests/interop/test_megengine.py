"""MegEngine's recorded integer convolutions."""

import functools

import jax
import numpy as np
import pytest

import sparsejax as sj
from sparsejax.interop import import_kernel
from sparsejax.quant import batch_conv_bias_activation, conv_bias_activation
from support import oracle
from support.oracle import assert_equal
from support.peer_cases import cases, grid_of, load, padded

PIXELS = 2048  # enough for every recorded image


def every_pixel(samples, shape):
    """A grid whose rows are those of a flattened image."""
    sites = np.argwhere(np.ones((samples, *shape)))
    return grid_of(sites, {"batch_size": samples}, rows=PIXELS)


@pytest.mark.slow
@cases("megengine", "*")
def test_megengine(path):
    spec, case = load(path)
    image = np.moveaxis(case["inp"], 1, -1).astype(np.int8)
    codes, transposed = padded(image.reshape(-1, image.shape[-1]), PIXELS), spec["op"] == "conv_transpose2d"
    geometry = {
        name: spec[name]
        for name in ("kernel_size", "stride", "padding", "dilation", "output_padding")[: 4 + transposed]
    }
    build = functools.partial(sj.conv_transpose_plan if transposed else sj.conv_plan, **geometry)
    bounded = functools.partial(sj.make_grid, spatial_shape=image.shape[1:-1])
    shape = jax.eval_shape(lambda sites: build(bounded(sites)), np.zeros((0, 2), int)).out_grid.spatial_shape
    # The output is dense, also where no input reaches.
    plan = build(every_pixel(len(image), image.shape[1:-1]), out_grid=every_pixel(len(image), shape))
    convert = functools.partial(
        import_kernel, source="megengine", transposed=transposed, flip=spec["conv_mode"] == "convolution"
    )
    batched, weight = spec["op"].startswith("batch"), case["weight"].astype(np.int8)
    kernel = np.stack(list(map(convert, weight))) if batched else convert(weight)
    bias = case["bias"].ravel() if "bias" in case else None
    out = (batch_conv_bias_activation if batched else conv_bias_activation)(
        *(codes, kernel, bias, plan),
        in_scale=spec["inp_scale"],
        kernel_scale=spec["weight_scale"],
        out_scale=None if spec["out_dtype"] == "qint32" else spec["out_scale"],
        activation=spec["nonlinear_mode"],
        groups=spec["groups"],
    )
    pixels = len(image) * np.prod(shape)
    out, padding = np.split(np.asarray(out), [pixels])
    assert not padding.any()
    dense = np.moveaxis(out.reshape(len(image), *shape, -1), -1, 1)
    if not spec["peer_wrong"]:
        return assert_equal(dense, case["out"])
    sums = oracle.integer_conv(codes, kernel, plan, spec["groups"])[:pixels] + (0 if bias is None else bias)
    assert_equal(out, oracle.requantize(sums, spec["inp_scale"] * spec["weight_scale"], spec["out_scale"], "identity"))
    # The defects spare the first sample, and the columns before the output padding.
    assert_equal(dense[0, ..., : case["wrong_out"].shape[-1]], case["wrong_out"][0])
