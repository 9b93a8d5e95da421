"""From many rows to one, and back. A row number past the end names no row."""

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.rows import gather_rows
from sparsejax._core.runs import run_totals
from sparsejax.backends._backend import Call

SCATTERS_IN_ORDER = ("cpu",)  # elsewhere a scatter with repeated rows uses atomics


def take_rows(call: Call, array: jax.Array, rows: jax.Array, *, rising: bool) -> jax.Array:
    """`array [count, C]` at `rows [N]`, which may repeat, or zeros: `[N, C]`. `rising` says that they are sorted."""
    return gather_rows(array, rows)


def sum_rows(call: Call, values: jax.Array, rows: jax.Array, *, count: int, rising: bool) -> jax.Array:
    """The sums `[count, C]` of `values [N, C]` by their `rows [N]`. They stay accurate however many share a row."""
    if call.platform in SCATTERS_IN_ORDER:
        # Added one by one in float32, a million equal numbers come out 1% off.
        with jax.enable_x64():
            return jax.ops.segment_sum(values.astype(jnp.float64), rows, count).astype(values.dtype)
    wide = values.astype(accumulator_dtype(values.dtype))
    if not rising:
        rows, order = lax.sort((rows, jnp.arange(len(rows), dtype=jnp.int32)), num_keys=1)
        wide = gather_rows(wide, order, unique=True)
    return run_totals(wide, rows, count, jnp.add).astype(values.dtype)


def best_rows(call: Call, values: jax.Array, runs: jax.Array, *, count: int) -> jax.Array:
    """For rising `runs [N]`, the row `[count, C]` of each run's first NaN or first maximum; `N` if it is empty."""

    def greatest(values: jax.Array) -> jax.Array:
        if call.platform in SCATTERS_IN_ORDER:
            return jax.ops.segment_max(values, runs, count, indices_are_sorted=True)
        return run_totals(values, runs, count, jnp.maximum)

    is_best = (values == gather_rows(greatest(values), runs)) | (values != values)
    rows_after = len(values) - jnp.arange(len(values), dtype=jnp.int32)[:, None]  # the first row has the most
    return len(values) - jnp.maximum(greatest(jnp.where(is_best, rows_after, 0)), 0)
