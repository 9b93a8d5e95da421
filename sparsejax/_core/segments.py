"""Many rows to one and back, with the same bits every time: no sum uses atomics, in either pass."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.rows import gather_rows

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
        firsts = jax.ops.segment_min(jnp.arange(len(runs), dtype=jnp.int32), runs, count, indices_are_sorted=True)
        return gather_rows(combine_runs(values, runs, combine), firsts, unique=True)

    return lax.platform_dependent(values, runs, cpu=in_order, default=by_doubling)


def combine_runs(values: jax.Array, runs: jax.Array, combine: Callable[..., jax.Array]) -> jax.Array:
    """Leaves the total of each run of equal `runs [N]` in its first row of `values [N, C]`, without atomics.

    Each row takes in twice as many of its run at every step.
    """
    for step in range((len(values) - 1).bit_length()):
        shift = 1 << step
        same = (runs[shift:] == runs[:-shift])[:, None]
        merged = jnp.where(same, combine(values[:-shift], values[shift:]), values[:-shift])
        values = jnp.concatenate([merged, values[-shift:]])
    return values


def sum_rows(values: jax.Array, rows: jax.Array, count: int) -> jax.Array:
    """Sums `values [N, C]` into `[count, C]` by their `rows [N]`, in any order. Rows past the end are left out."""

    def sorted_first(values: jax.Array, rows: jax.Array) -> jax.Array:
        runs, order = lax.sort((rows, jnp.arange(len(rows), dtype=jnp.int32)), num_keys=1)
        return reduce_runs(gather_rows(values, order, unique=True), runs, count, "sum")

    return lax.platform_dependent(
        values, rows, cpu=functools.partial(jax.ops.segment_sum, num_segments=count), default=sorted_first
    )


@jax.custom_jvp
def take_rows(array: jax.Array, rows: jax.Array) -> jax.Array:
    """`array[rows]` for `rows [N]` that may repeat, with zeros for those past the end."""
    return gather_rows(array, rows)


@take_rows.defjvp
def _take_rows_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Reverse mode runs the transpose of this, and that of a plain gather is a scatter-add.
    array, rows = primals
    change = tangents[0].astype(accumulator_dtype(array.dtype))
    change = lax.platform_dependent(change, rows, cpu=gather_rows, default=_spread_by_doubling)
    return take_rows(array, rows), change.astype(array.dtype)


def _spread_by_doubling(array: jax.Array, rows: jax.Array) -> jax.Array:
    """Gathers each distinct row once, then copies it along its sorted run."""
    places = jnp.arange(len(rows), dtype=jnp.int32)
    runs, order = lax.sort((rows, places), num_keys=1)
    first = (places == 0) | (runs != jnp.roll(runs, 1))
    depth = places - lax.cummax(jnp.where(first, places, 0))
    values = gather_rows(array, jnp.where(first, runs, len(array)), unique=True)
    for step in range((len(rows) - 1).bit_length()):
        values = jnp.where((depth >> step == 1)[:, None], jnp.roll(values, 1 << step, 0), values)
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)
