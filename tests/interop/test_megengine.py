"""MegEngine's recorded integer convolutions."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from sparsejax.interop import import_kernel
from sparsejax.quant import batch_conv_bias_activation, conv_bias_activation
from support import oracle
from support.oracle import assert_equal
from support.peer_cases import cases, load

pytestmark = pytest.mark.usefixtures("strict")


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
