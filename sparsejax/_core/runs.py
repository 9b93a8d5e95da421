"""Combines runs of consecutive rows without atomics, so that a GPU gives the same bits every time."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from sparsejax._core.rows import gather_rows

Combine = Callable[[jax.Array, jax.Array], jax.Array]


def combine_runs(values: jax.Array, runs: jax.Array, combine: Combine) -> jax.Array:
    """Leaves the total of each run of equal `runs [N]` in its first row of `values [N, C]`.

    Each row takes in twice as many of its run at every step.
    """
    for step in range((len(values) - 1).bit_length()):
        shift = 1 << step
        same = (runs[shift:] == runs[:-shift])[:, None]
        merged = jnp.where(same, combine(values[:-shift], values[shift:]), values[:-shift])
        values = jnp.concatenate([merged, values[-shift:]])
    return values


def run_totals(values: jax.Array, runs: jax.Array, count: int, combine: Combine) -> jax.Array:
    """The totals `[count, C]` of rising `runs [N]`, with zeros for an empty one. Runs from `count` on are left out."""
    return gather_rows(combine_runs(values, runs, combine), run_starts(runs, count), unique=True)


def run_starts(runs: jax.Array, count: int, *, rising: bool = True) -> jax.Array:
    """The first row `[count]` that has each number of `runs [N]`, or one past the end if none has."""
    return jax.ops.segment_min(jnp.arange(len(runs), dtype=jnp.int32), runs, count, indices_are_sorted=rising)
