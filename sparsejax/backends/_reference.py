"""The definition of the kernels. JAX differentiates these itself, in either mode."""

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges, active_rows, pair_rows
from sparsejax._core.rows import gather_rows
from sparsejax.backends._options import Options
from sparsejax.backends._products import apply_tap, tap_gradient
from sparsejax.backends._requantize import requantize_rows


def conv(
    features: jax.Array, kernel: jax.Array, bias: jax.Array, edges: Edges, gain: jax.Array, options: Options
) -> jax.Array:
    """`[N, I]`, `[taps, I // groups, O]` and a bias `[O]` give `[M, O]`; the last two are in the accumulator's dtype.

    `gain` scales the kernel a tap at a time, so that `vmap` never copies the whole of it.
    """
    wide_features = features.astype(bias.dtype)  # so that their gradient is summed in this dtype too

    @jax.checkpoint  # or reverse mode would keep every tap's gathered rows
    def add_tap(total: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        inputs, targets = _tap_inputs(wide_features, edges, tap)
        products = apply_tap(inputs, kernel[tap] * gain, options.groups, options.precision)
        return total.at[targets].add(products, mode="drop"), None

    start = jnp.where(active_rows(edges.target)[:, None], bias[None], 0)
    return lax.scan(add_tap, start, _taps(edges))[0]


def integer_conv(
    codes: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    factors: jax.Array,
    edges: Edges,
    options: Options,
    finish: str,
) -> jax.Array:
    sums = conv(codes, kernel, jnp.zeros_like(bias), edges, jnp.int8(1), options)
    return requantize_rows(sums, bias, factors, active_rows(edges.target), finish)


def kernel_grad(features: jax.Array, cotangent: jax.Array, edges: Edges, options: Options) -> jax.Array:
    """`[N, I]` and `[M, O]` give `[taps, I // groups, O]`."""

    @jax.checkpoint
    def one_tap(tap: jax.Array) -> jax.Array:
        inputs, targets = _tap_inputs(features, edges, tap)
        return tap_gradient(inputs, gather_rows(cotangent, targets), options.groups, options.precision)

    return lax.map(one_tap, _taps(edges)).astype(features.dtype)


def winners(features: jax.Array, edges: Edges) -> jax.Array:
    """The input row `[M, C]` of each output's maximum, or -1. The first tap wins a tie, and so does the first NaN."""

    def take_tap(rows: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        sources, targets, _ = _tap_rows(edges, tap)
        old = gather_rows(rows, targets)
        value, best = gather_rows(features, sources), take_channels(features, old)
        wins = (old < 0) | (~(value <= best) & (best == best))
        return rows.at[targets].set(jnp.where(wins, sources[:, None], old), mode="drop"), None

    start = jnp.full_like(edges.target.rows, -1)[:, None].repeat(features.shape[1], 1)
    return lax.scan(take_tap, start, _taps(edges))[0]


def take_channels(features: jax.Array, rows: jax.Array) -> jax.Array:
    """`features[rows[i, c], c]`, or 0 where the row is -1."""
    channels = lax.broadcasted_iota(jnp.int32, rows.shape, 1)
    return features.at[rows, channels].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def _taps(edges: Edges) -> jax.Array:
    return jnp.arange(len(edges.counts), dtype=jnp.int32)


def _tap_rows(edges: Edges, tap: jax.Array) -> list[jax.Array]:
    """The source and target rows along a tap's line, and which of them are its pairs."""
    lines, capacity = edges.source.slots.shape
    places = jnp.arange(capacity, dtype=jnp.int32) - (0 if edges.starts is None else edges.starts[tap])
    exists = (places >= 0) & (places < edges.counts[tap])
    return [*(pair_rows(side, side.slots[tap % lines], exists) for side in (edges.source, edges.target)), exists]


def _tap_inputs(features: jax.Array, edges: Edges, tap: jax.Array) -> tuple[jax.Array, jax.Array]:
    sources, targets, exists = _tap_rows(edges, tap)
    inputs = gather_rows(features, sources).astype(accumulator_dtype(features.dtype))
    return inputs if edges.weights is None else inputs * jnp.where(exists, edges.weights[0], 0)[:, None], targets
