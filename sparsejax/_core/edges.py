"""What a backend sees of a plan."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax


class Side(NamedTuple):
    """One end of the edges. A slot is a position in a grid's sorted order."""

    slots: jax.Array  # [lines, pair capacity]
    rows: jax.Array  # [capacity]; the row in each slot, active rows first
    active: jax.Array  # []; how many rows are active
    schedule: Any = None  # the GPU kernels' order of work when this end is the target, if the plan holds it


class Edges(NamedTuple):
    """The pairs of each tap, by rising target slot, in line `tap % lines` of the slots.

    A lattice plan has a line for each tap. Its relation keeps order, so one list is sorted for both ends. A
    neighbour list has one line and `weights`, and only there may a tap reach a row twice.
    """

    source: Side
    target: Side
    counts: jax.Array  # [taps]
    starts: jax.Array | None = None  # [taps]; where taps share a line, which they fill in order
    weights: jax.Array | None = None  # [1, pair capacity], in the accumulator's dtype

    def reversed(self) -> Self:
        """For a lattice plan."""
        return self._replace(source=self.target, target=self.source)


def pair_taps(edges: Edges) -> jax.Array:
    """The tap of each entry of the slots, or one past the last tap or more where there is no pair."""
    shape, taps = edges.source.slots.shape, len(edges.counts)
    lines, places = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
    if edges.starts is None:
        return jnp.where(places < edges.counts[:, None], lines, taps)
    ends = jnp.arange(taps, dtype=jnp.int32) % shape[0], edges.starts + edges.counts
    return jnp.cumsum(jnp.zeros_like(lines).at[ends].add(1, mode="drop"), 1, jnp.int32) * shape[0] + lines


def pair_rows(side: Side, slots: jax.Array, exists: jax.Array) -> jax.Array:
    """The rows in `slots`, or one past the last row, which gathers fill and scatters drop."""
    return jnp.where(exists, side.rows.at[slots].get(mode="clip"), side.rows.shape[0])


def active_rows(side: Side) -> jax.Array:
    """The grid's mask, `[capacity]`."""
    active = jnp.arange(side.rows.shape[0], dtype=jnp.int32) < side.active
    return jnp.zeros_like(active).at[side.rows].set(active, unique_indices=True)
