"""Many rows to one and back, with the same bits every time: no sum uses atomics, in either pass."""

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax import _kernels
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.rows import gather_rows
from sparsejax._core.runs import run_starts
from sparsejax.backends._settings import Settings

SELECTIONS = ("max", "min", "first")  # these take a row's value as it is
REDUCTIONS = ("mean", "sum", *SELECTIONS)
_ANY_BACKEND = Settings(None)  # these kernels have only their definitions


def take_rows(array: jax.Array, rows: jax.Array, *, rising: bool = False) -> jax.Array:
    """`array[rows]` for `rows [N]` that may repeat, with zeros for those past the end."""
    return _kernels.take_rows(array, rows, settings=_ANY_BACKEND, rising=rising)


def sum_rows(values: jax.Array, rows: jax.Array, count: int, *, rising: bool = False) -> jax.Array:
    """Sums `values [N, C]` into `[count, C]` by their `rows [N]`. Rows past the end are left out."""
    return _kernels.sum_rows(values, rows, settings=_ANY_BACKEND, count=count, rising=rising)


def reversed_order(values: jax.Array) -> jax.Array:
    """Numbers that rise as these fall. Integers are not negated, which would wrap the least and the unsigned."""
    return -values if jnp.issubdtype(values.dtype, jnp.floating) else ~values


def reduce_runs(values: jax.Array, runs: jax.Array, count: int, reduce: str) -> jax.Array:
    """Reduces `values [N, C]` by their rising `runs [N]` to `[count, C]`.

    Rows whose run is `count` or more are left out, and an empty run gives 0. An extreme's gradient goes to
    the first row that has it.
    """
    if not len(values) or not count:
        return jnp.zeros((count, values.shape[1]), values.dtype)
    if reduce == "first":
        return gather_rows(values, run_starts(runs, count), unique=True)
    if reduce in ("max", "min"):
        scores = lax.stop_gradient(values if reduce == "max" else reversed_order(values))
        winners = _kernels.best_rows(scores, runs, settings=_ANY_BACKEND, count=count)
        channels = lax.broadcasted_iota(jnp.int32, winners.shape, 1)
        return values.at[winners, channels].get(mode="fill", fill_value=0, unique_indices=True)
    total = sum_rows(values.astype(accumulator_dtype(values.dtype)), runs, count, rising=True)
    if reduce == "mean":
        sizes = jax.ops.segment_sum(jnp.ones_like(runs), runs, count, indices_are_sorted=True)[:, None]
        total = total / jnp.maximum(sizes, 1).astype(total.dtype)
    return total.astype(values.dtype)
