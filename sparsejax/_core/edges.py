"""What a kernel sees of a plan, whether it came from a lattice or from a neighbour list.

A *row* is a place in an array of features. A *slot* is a place in a grid's sorted order, where the active rows come
first. A *pair* joins a source slot to a target slot through one tap.
"""

import dataclasses
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from sparsejax._core.pytree import PyTree, static
from sparsejax._core.rows import clipped_rows, gather_rows, owners


class Side(NamedTuple):
    """One end of the edges."""

    slots: jax.Array  # [pair capacity]; this end of each pair, and -1 after the last
    rows: jax.Array  # [capacity]; the row in each slot
    active: jax.Array  # []; how many rows are active

    @property
    def capacity(self) -> int:
        return self.rows.shape[-1]

    def rows_in(self, slots: jax.Array, exists: jax.Array) -> jax.Array:
        """The rows in `slots`. Where no pair `exists` it is one past the last, which gathers fill and scatters drop."""
        return jnp.where(exists, clipped_rows(self.rows, slots), self.capacity)

    def mask(self) -> jax.Array:
        """bool `[capacity]`, true for the active rows."""
        active = jnp.arange(self.capacity, dtype=jnp.int32) < self.active
        return jnp.zeros_like(active).at[self.rows].set(active, unique_indices=True)


class Edges(PyTree):
    """All the pairs, in order of tap and then of target slot.

    On a lattice a tap joins each slot to one other at most, and keeps their order, so the pairs are in order of
    source too. In a neighbour list a tap may reach a slot many times.

    Attributes:
        tap_starts: `[taps + 1]`; tap `t` has the pairs from `tap_starts[t]` up to `tap_starts[t + 1]`.
        by_source: for a neighbour list, `[pair capacity]`: the pairs' numbers in order of tap and then of source.
        centre: a tap that is known to pair every active row with itself.
        kernel_size: on a lattice, the shape in which the taps lie. It is only a hint for ordering the work.
    """

    source: Side
    target: Side
    tap_starts: jax.Array
    by_source: jax.Array | None = None
    centre: int | None = static(default=None)
    kernel_size: tuple[int, ...] = static(default=())

    @property
    def taps(self) -> int:
        return self.tap_starts.shape[-1] - 1

    @property
    def capacity(self) -> int:
        """The most pairs that there can be."""
        return self.source.slots.shape[-1]

    @property
    def is_list(self) -> bool:
        return self.by_source is not None

    @property
    def tap_capacity(self) -> int:
        """The most pairs that one tap can have."""
        return self.capacity if self.is_list else min(self.capacity, self.source.capacity, self.target.capacity)

    def transpose(self) -> Self:
        """The same pairs from target to source, through the same taps."""
        source, target = (
            side._replace(slots=self.in_transposed_order(side.slots)) for side in (self.target, self.source)
        )
        back = self.by_source
        if back is not None:
            back = jnp.zeros_like(back).at[back].set(jnp.arange(len(back), dtype=jnp.int32), unique_indices=True)
        return dataclasses.replace(self, source=source, target=target, by_source=back)

    def in_transposed_order(self, values: jax.Array) -> jax.Array:
        """One value for each pair, `[pair capacity]`, reordered to go with `transpose()`."""
        return values if self.by_source is None else gather_rows(values, self.by_source, unique=True)

    def spans(self) -> tuple[jax.Array, jax.Array]:
        """Each tap's first pair and its number of pairs, both `[taps]`. They stay in range whatever the plan holds."""
        bounds = jnp.clip(self.tap_starts, 0, self.capacity)
        return bounds[:-1], jnp.clip(jnp.diff(bounds), 0, self.tap_capacity)

    def pair_taps(self) -> jax.Array:
        """The tap of each pair, `[pair capacity]`, and `taps` after the last."""
        return owners(self.tap_starts[1:], self.capacity)
