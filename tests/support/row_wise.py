"""The linear layer, the layer norm and their gradients, in NumPy's float64."""

import math

import jax
import numpy as np

import sparsejax as sj
from support.norms import padded_grid
from support.oracle import assert_close, normal

ACTIVATIONS = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "h_swish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "exact_gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "tanh_gelu": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def slope(activation, values):
    return (ACTIVATIONS[activation](values + 1e-6) - ACTIVATIONS[activation](values - 1e-6)) / 2e-6


def linear(rows, kernel, bias, residual, cotangent, activation, stored):
    """The result, and the gradients of the first four arguments. `stored` rounds what one kernel hands to the next."""
    values = rows @ kernel + bias + residual
    slopes = stored(cotangent * slope(activation, stored(values)))
    return ACTIVATIONS[activation](values), slopes @ kernel.T, rows.T @ slopes, slopes.sum(0), slopes


def layer_norm(rows, scale, bias, residual, cotangent, activation, stored):
    """The same, from each row's whole Jacobian."""
    size, spread = rows.shape[1], np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    standard = (rows - rows.mean(1, keepdims=True)) / spread
    values = standard * scale + bias + residual
    slopes = stored(cotangent * slope(activation, stored(values)))
    jacobians = (np.eye(size) - (1 + standard[:, :, None] * standard[:, None]) / size) / spread[:, None]
    for_rows = np.einsum("ni,nij->nj", slopes * scale, jacobians)
    return ACTIVATIONS[activation](values), for_rows, (slopes * standard).sum(0), slopes.sum(0), slopes


def check_linear(rng, inputs, outputs, activation=None, dtype=np.float32, rows=90):
    def ours(x, kernel, **ending):
        return sj.linear(x, kernel, **ending)

    _check(rng, ours, linear, normal(rng, inputs, outputs) / inputs**0.5, activation, dtype, rows)


def check_layer_norm(rng, channels, activation=None, dtype=np.float32, rows=90):
    def ours(x, scale, **ending):
        return sj.layer_norm(x, scale=scale, **ending)

    _check(rng, ours, layer_norm, normal(rng, channels), activation, dtype, rows)


def _check(rng, ours, oracle, weights, activation, dtype, rows):
    """With NaN in all the padding."""
    with sj.default_backend("xla"):
        grid = padded_grid(rng, rows)
    mask, inputs, outputs = np.asarray(grid.mask), weights.shape[0], weights.shape[-1]
    features, residual, cotangent = (
        np.where(mask[:, None], normal(rng, rows, size), np.nan).astype(dtype) for size in (inputs, outputs, outputs)
    )
    weights, bias = weights.astype(dtype), normal(rng, outputs, dtype=dtype)

    @jax.jit
    def run(grid, *arrays):
        def layer(features, weights, bias, residual):
            x = sj.SparseTensor(features, grid)
            return ours(x, weights, bias=bias, residual=residual, activation=activation).features

        out, pullback = jax.vjp(layer, *arrays)
        return layer(*arrays), out, *pullback(cotangent)

    found = run(grid, features, weights, bias, residual)
    wide = (each.astype(np.float64) for each in (features[mask], weights, bias, residual[mask], cotangent[mask]))
    expected = oracle(*wide, activation, lambda numbers: numbers.astype(dtype).astype(np.float64))
    for result, wanted, by_row in zip(
        map(np.asarray, found), (expected[0], *expected), (1, 1, 1, 0, 0, 1), strict=True
    ):
        assert result.dtype == dtype
        assert_close(result[mask] if by_row else result, wanted)
        assert not (by_row and result[~mask].any())
