"""Max pooling on a lattice, and the two linear maps that are its derivatives.

A *winner* is the source row that a maximum came from, or -1 if the window is empty.
"""

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.rows import gather_rows
from sparsejax.backends._backend import Call
from sparsejax.backends.reference._taps import each_tap, pairs_of


def max_pool(
    call: Call, features: jax.Array, fault: jax.Array, edges: Edges, *, with_winners: bool
) -> tuple[jax.Array, jax.Array | None]:
    """`features [N, C]` give the maxima `[M, C]`, and if asked their winners: the first NaN, or the first of a tie."""

    def take_tap(winners: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        sources, targets, _ = pairs_of(edges, tap)
        so_far = gather_rows(winners, targets)
        value, best = gather_rows(features, sources), _take_channels(features, so_far)
        wins = (so_far < 0) | (~(value <= best) & (best == best))
        return winners.at[targets].set(jnp.where(wins, sources[:, None], so_far), mode="drop"), None

    start = jnp.full((edges.target.capacity, features.shape[1]), -1, jnp.int32)
    winners = lax.scan(take_tap, start, each_tap(edges))[0]
    return pick(call, features, winners, fault, edges), winners if with_winners else None


def pick(call: Call, features: jax.Array, winners: jax.Array, fault: jax.Array, edges: Edges) -> jax.Array:
    """The entries of `features [N, C]` that the `winners [M, C]` name, as `[M, C]`."""
    return Epilogue(fault).finish(_take_channels(features, winners), edges.target.mask())


def unpool(call: Call, values: jax.Array, winners: jax.Array, fault: jax.Array, edges: Edges) -> jax.Array:
    """On the pool's transposed edges: each target's sum `[N, C]` of the `values [M, C]` whose winner it is."""

    def add_tap(total: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        sources, targets, _ = pairs_of(edges, tap)
        won = gather_rows(winners, sources) == targets[:, None]
        shares = jnp.where(won, gather_rows(values, sources), 0).astype(total.dtype)
        return total.at[targets].add(shares, mode="drop"), None

    start = jnp.zeros((edges.target.capacity, values.shape[1]), accumulator_dtype(values.dtype))
    total = lax.scan(add_tap, start, each_tap(edges))[0]
    return Epilogue(fault, dtype=values.dtype).finish(total, edges.target.mask())


def _take_channels(features: jax.Array, rows: jax.Array) -> jax.Array:
    """`features[rows[i, c], c]`, or 0 where the row is -1."""
    channels = lax.broadcasted_iota(jnp.int32, rows.shape, 1)
    return features.at[rows, channels].get(mode="fill", fill_value=0, wrap_negative_indices=False)
