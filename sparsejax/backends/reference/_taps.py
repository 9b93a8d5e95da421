"""Goes through the pairs one whole tap at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsejax._core.edges import Edges
from sparsejax._core.rows import clipped_rows


class TapPairs(NamedTuple):
    """Each is `[edges.tap_capacity]`. After the tap's last pair they are out of range."""

    sources: jax.Array  # rows
    targets: jax.Array  # rows
    numbers: jax.Array  # places among all the pairs


def each_tap(edges: Edges) -> jax.Array:
    return jnp.arange(edges.taps, dtype=jnp.int32)


def pairs_of(edges: Edges, tap: jax.Array) -> TapPairs:
    first, end = edges.tap_starts[tap], edges.tap_starts[tap + 1]
    numbers = first + jnp.arange(edges.tap_capacity, dtype=jnp.int32)
    exists = numbers < end
    sources, targets = (
        side.rows_in(clipped_rows(side.slots, numbers), exists) for side in (edges.source, edges.target)
    )
    return TapPairs(sources, targets, jnp.where(exists, numbers, edges.capacity))
