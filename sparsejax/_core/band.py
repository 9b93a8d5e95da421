"""Which rows attend to which, as every attention kernel reads it."""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from sparsejax._core.pytree import PyTree, static
from sparsejax._core.rows import owners


class Band(PyTree):
    """The rows in an order in which each sees one run of them. Neither end of the runs ever moves back.

    Attributes:
        rows: `[capacity]`, the row in each slot, with the padding last.
        first, end: `[capacity]`, the slots that each slot sees. For padding, both are the number of active rows.
        widest: a bound on the length of a run.
    """

    rows: jax.Array
    first: jax.Array
    end: jax.Array
    widest: int = static()

    def transpose(self) -> Self:
        """The slots that see each slot, which are a run too."""
        size, count = len(self.rows), self.end[-1]
        first, end = (jnp.minimum(owners(each, size), count) for each in (self.end, self.first))
        return dataclasses.replace(self, first=first, end=end, widest=min(2 * self.widest, size))

    def in_row_order(self, by_slot: jax.Array) -> jax.Array:
        """`[capacity, ...]`, from the order of the slots to that of the rows."""
        rows = jnp.zeros_like(by_slot).at[self.rows]
        return rows.set(by_slot, mode="drop", unique_indices=True, wrap_negative_indices=False)


class Heads(NamedTuple):
    """Attention's inputs, or their changes. Each is `[capacity, heads, depth]`."""

    query: jax.Array
    key: jax.Array
    value: jax.Array


class Attended(NamedTuple):
    """Attention's result, and what spares its backward pass from finding each softmax's total again."""

    out: jax.Array  # [capacity, heads, depth]
    log_total: jax.Array  # [capacity, heads], in the accumulator's dtype


def mean_slopes(cotangent: jax.Array, attended: Attended) -> jax.Array:
    """`[capacity, heads]`: the mean, under each query's softmax, of the slopes of its weights."""
    dtype = attended.log_total.dtype
    return (cotangent.astype(dtype) * attended.out.astype(dtype)).sum(2)
