"""The definition of the two kernels. JAX differentiates these itself, in either mode."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax.backends._edges import Edges, active_rows, gather_rows, pair_rows
from sparsejax.backends._products import apply_tap, tap_gradient


def conv(
    features: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    edges: Edges,
    gain: jax.Array,
    *,
    groups: int,
    precision: Any,
) -> jax.Array:
    """`[N, I]`, `[taps, I // groups, O]` and a bias `[O]` in the accumulator's dtype give `[M, O]`.

    `gain` scales the kernel a tap at a time, so that `vmap` never copies the whole of it.
    """
    wide_features = features.astype(bias.dtype)  # so that their gradient is summed in this dtype too

    @jax.checkpoint  # or reverse mode would keep every tap's gathered rows
    def add_tap(total: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        sources, targets = _tap_rows(edges, tap)
        products = apply_tap(gather_rows(wide_features, sources), kernel[tap] * gain, groups, precision)
        return total.at[targets].add(products, mode="drop"), None

    start = jnp.where(active_rows(edges.target)[:, None], bias[None], 0)
    return lax.scan(add_tap, start, jnp.arange(len(kernel), dtype=jnp.int32))[0].astype(features.dtype)


def kernel_grad(features: jax.Array, cotangent: jax.Array, edges: Edges, *, groups: int, precision: Any) -> jax.Array:
    """`[N, I]` and `[M, O]` give `[taps, I // groups, O]`."""

    @jax.checkpoint
    def one_tap(tap: jax.Array) -> jax.Array:
        sources, targets = _tap_rows(edges, tap)
        return tap_gradient(gather_rows(features, sources), gather_rows(cotangent, targets), groups, precision)

    return lax.map(one_tap, jnp.arange(len(edges.counts), dtype=jnp.int32)).astype(features.dtype)


def _tap_rows(edges: Edges, tap: jax.Array) -> list[jax.Array]:
    exists = jnp.arange(edges.source.slots.shape[1], dtype=jnp.int32) < edges.counts[tap]
    return [pair_rows(side, side.slots[tap], exists) for side in (edges.source, edges.target)]
