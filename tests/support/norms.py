"""The norms by their textbook formula, in plain JAX, which differentiates it."""

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from sparsejax._ops.conv import product_settings, run_measured_conv
from support import oracle
from support.oracle import assert_close, assert_equal, normal, random_sites

FUNCTIONS = {None: lambda rows: rows, "relu": jax.nn.relu, "h_swish": jax.nn.hard_swish, jnp.tanh: jnp.tanh}


def padded_grid(rng, rows=90):
    coords, batch = random_sites(rng, rows, (rows // 3, 9), 3)
    return sj.make_grid(coords, batch, batch_size=4, mask=rng.random(rows) < 0.8)  # the last sample is empty


def textbook_norm(grid, groups, features, scale, bias, residual=None, activation=None):
    """A batch norm if `groups` is `None`. The grid must be concrete."""
    mask, batch = np.asarray(grid.mask), np.asarray(grid.batch)
    out = jnp.zeros(features.shape)
    for rows in [mask] if groups is None else [mask & (batch == sample) for sample in np.unique(batch[mask])]:
        own = features[rows].astype(np.float32).reshape(rows.sum(), groups or features.shape[1], -1)
        centred = own - own.mean((0, 2), keepdims=True)
        standard = centred / jnp.sqrt(jnp.square(centred).mean((0, 2), keepdims=True) + 1e-5)
        value = standard.reshape(rows.sum(), -1) * scale[None] + bias[None]
        value += 0 if residual is None else residual[rows].astype(np.float32)
        out = out.at[rows].set(FUNCTIONS[activation](value))
    return out.astype(features.dtype)


def our_norm(grid, groups, features, scale, bias, residual=None, activation=None):
    x, options = sj.SparseTensor(features, grid), {"residual": residual, "activation": activation}
    if groups is None:
        return sj.batch_norm(x, scale=scale, bias=bias, **options)[0].features
    return sj.group_norm(x, groups, scale=scale, bias=bias, **options).features


def norm_operands(rng, grid, channels, with_residual, dtype=np.float32):
    """The padding holds NaN."""
    features, residual = (
        np.where(np.asarray(grid.mask)[:, None], normal(rng, grid.capacity, channels), np.nan).astype(dtype)
        for _ in range(2)
    )
    return features, *normal(rng, 2, channels), *[residual] * with_residual


def check_norm(rng, grid, channels, groups, with_residual, activation, dtype=np.float32):
    operands = norm_operands(rng, grid, channels, with_residual, dtype)
    cotangent = normal(rng, grid.capacity, channels, dtype=dtype)

    def both_passes(norm, operands, cotangent):
        out, pullback = jax.vjp(lambda *arrays: norm(grid, groups, *arrays, activation=activation), *operands)
        return out, *pullback(cotangent)

    run = jax.jit(lambda *arrays: [both_passes(norm, *arrays) for norm in (our_norm, textbook_norm)])
    for result, expected in zip(*run(operands, cotangent), strict=True):
        assert result.dtype == expected.dtype
        assert_close(result, expected)


def check_measured_conv(rng, plan, inputs, outputs, groups=1, dtype=np.float32, mean=0):
    """The moments are those of the rows as they are stored, however far from 0 they lie."""
    features = np.where(np.asarray(plan.in_grid.mask)[:, None], normal(rng, plan.in_grid.capacity, inputs), np.nan)
    features, kernel = features.astype(dtype), normal(rng, *plan.kernel_size, inputs // groups, outputs, dtype=dtype)
    bias = mean + normal(rng, outputs)
    rows, moments = run_measured_conv(features, kernel, bias, plan, groups, product_settings(None, None), None)
    assert_close(rows, oracle.conv(features, kernel, bias, np.zeros(rows.shape), plan, groups)[0])
    active = np.asarray(rows, np.float64)[np.asarray(plan.out_grid.mask)]
    assert_close(moments.drift, active.mean(0) - np.asarray(moments.centre, np.float64))
    assert_close(moments.var[0], active.var(0))
    assert_equal(moments.size[0], np.full(outputs, len(active)))
