"""Reductions over runs of rows, with the same bits every time."""

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax.backends._edges import accumulator_dtype, gather_rows

REDUCTIONS = ("mean", "sum", "max")
_OPERATIONS = {
    "sum": (jnp.add, jax.ops.segment_sum),
    "max": (jnp.maximum, jax.ops.segment_max),
    "min": (jnp.minimum, jax.ops.segment_min),
}


def reduce_runs(values: jax.Array, runs: jax.Array, count: int, reduce: str) -> jax.Array:
    """Reduces `values [N, C]` by their rising `runs [N]` to `[count, C]`.

    Rows whose run is `count` or more are left out, and an empty run gives 0. The maximum's gradient goes to
    the first row that has it.
    """
    if not len(values) or not count:
        return jnp.zeros((count, values.shape[1]), values.dtype)
    sizes = jax.ops.segment_sum(jnp.ones_like(runs), runs, count, indices_are_sorted=True)[:, None]
    if reduce == "max":
        plain = lax.stop_gradient(values)
        best = (plain == gather_rows(_scan(plain, runs, count, "max"), runs)) | (plain != plain)
        rows = jnp.arange(len(values), dtype=jnp.int32)[:, None]
        winners = jnp.where(sizes > 0, _scan(jnp.where(best, rows, len(values)), runs, count, "min"), len(values))
        channels = lax.broadcasted_iota(jnp.int32, winners.shape, 1)
        return values.at[winners, channels].get(mode="fill", fill_value=0, unique_indices=True)
    total = _scan(values.astype(accumulator_dtype(values.dtype)), runs, count, "sum")
    if reduce == "mean":
        total = total / jnp.maximum(sizes, 1).astype(total.dtype)
    return total.astype(values.dtype)


def _scan(values: jax.Array, runs: jax.Array, count: int, operation: str) -> jax.Array:
    combine, scatter = _OPERATIONS[operation]

    def in_order(values: jax.Array, runs: jax.Array) -> jax.Array:
        return scatter(values, runs, count, indices_are_sorted=True)

    def by_doubling(values: jax.Array, runs: jax.Array) -> jax.Array:
        """Where a scatter would use atomics, each row takes in twice as many of its run at every step."""
        for step in range((len(values) - 1).bit_length()):
            shift = 1 << step
            same = (runs[shift:] == runs[:-shift])[:, None]
            merged = jnp.where(same, combine(values[:-shift], values[shift:]), values[:-shift])
            values = jnp.concatenate([merged, values[-shift:]])
        firsts = jax.ops.segment_min(jnp.arange(len(runs), dtype=jnp.int32), runs, count, indices_are_sorted=True)
        return gather_rows(values, firsts, unique=True)

    return lax.platform_dependent(values, runs, cpu=in_order, default=by_doubling)
