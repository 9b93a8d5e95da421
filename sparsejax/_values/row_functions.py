"""Runs a function of each row so that padding can spoil neither its result nor a gradient."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import arguments
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.faults import Record
from sparsejax._core.rows import clipped_rows
from sparsejax._core.tracing import mesh_jit
from sparsejax._row_check import call_on_rows
from sparsejax._values.grid import Grid, finish_rows

Operator = Callable[[jax.Array, jax.Array], jax.Array]


def on_each_row(
    name: str, function: Callable[[jax.Array], jax.Array], features: jax.Array, active: jax.Array, fault: Record
) -> jax.Array:
    """A user's function of `features [rows, C]`. The rows of its result that are not `active` may hold anything."""
    result = call_on_rows(name, function, _with_harmless_padding(features, active, fault))
    return arguments.features(f"the result of {name}", result, (len(features), "C"))


@mesh_jit()
def _with_harmless_padding(features: jax.Array, active: jax.Array, fault: Record) -> jax.Array:
    """`features [rows, C]` for a function of each row, with a copy of the first `active` row in all the others.

    Zeros would not do. Where the function has no finite slope, as a norm has none at 0, the zero cotangent of a
    discarded row still makes the gradients of its parameters NaN.
    """
    if not features.size:
        return features
    first = clipped_rows(lax.stop_gradient(features), active.argmax()[None])
    # If no row is active, distinct values between 0 and 1 suit most functions.
    ordinary = np.linspace(0.25, 0.75, features.shape[1]).astype(features.dtype)[None]
    return jnp.where(
        active[:, None], Epilogue(fault).finish(features, active), jnp.where(active.any(), first, ordinary)
    )


@mesh_jit("operator")
def combined(operator: Operator, left: jax.Array, right: jax.Array, grid: Grid) -> jax.Array:
    """`operator(left, right)`, for operands that broadcast to `[capacity, C]`."""
    left, right = (lax.broadcast_to_rank(each, 2) for each in (left, right))
    if operator not in (jnp.add, jnp.subtract):  # whose slopes do not depend on the operands
        left, right = (jnp.where(grid.mask[:, None], each, jnp.ones_like(each)) for each in (left, right))
    return finish_rows(operator(left, right), grid)
