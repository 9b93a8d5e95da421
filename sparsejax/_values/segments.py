"""Many rows to one and back, with the same bits every time: no sum uses atomics, in either pass."""

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax import _kernels
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax.backends._settings import Settings

REDUCTIONS = ("mean", "sum", "max")
_ANY_BACKEND = Settings(None)  # these kernels have only their definitions


def take_rows(array: jax.Array, rows: jax.Array, *, rising: bool = False) -> jax.Array:
    """`array[rows]` for `rows [N]` that may repeat, with zeros for those past the end."""
    return _kernels.take_rows(array, rows, settings=_ANY_BACKEND, rising=rising)


def sum_rows(values: jax.Array, rows: jax.Array, count: int, *, rising: bool = False) -> jax.Array:
    """Sums `values [N, C]` into `[count, C]` by their `rows [N]`. Rows past the end are left out."""
    return _kernels.sum_rows(values, rows, settings=_ANY_BACKEND, count=count, rising=rising)


def reduce_runs(values: jax.Array, runs: jax.Array, count: int, reduce: str) -> jax.Array:
    """Reduces `values [N, C]` by their rising `runs [N]` to `[count, C]`.

    Rows whose run is `count` or more are left out, and an empty run gives 0. The maximum's gradient goes to
    the first row that has it.
    """
    if not len(values) or not count:
        return jnp.zeros((count, values.shape[1]), values.dtype)
    if reduce == "max":
        winners = _kernels.best_rows(lax.stop_gradient(values), runs, settings=_ANY_BACKEND, count=count)
        channels = lax.broadcasted_iota(jnp.int32, winners.shape, 1)
        return values.at[winners, channels].get(mode="fill", fill_value=0, unique_indices=True)
    total = sum_rows(values.astype(accumulator_dtype(values.dtype)), runs, count, rising=True)
    if reduce == "mean":
        sizes = jax.ops.segment_sum(jnp.ones_like(runs), runs, count, indices_are_sorted=True)[:, None]
        total = total / jnp.maximum(sizes, 1).astype(total.dtype)
    return total.astype(values.dtype)
