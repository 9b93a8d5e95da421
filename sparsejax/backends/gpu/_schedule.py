"""What the GPU kernels derive from the edges.

All of it depends on the pairs alone, and is traced outside any loop. So where several layers and their gradients use
one plan, XLA finds the same computation each time, and runs it once.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.schedule import Runs, Schedule, make_schedule
from sparsejax._core.edges import Edges
from sparsejax.backends._backend import Declined

_SMALL_TABLE = 2**23
_MOST_ENTRIES_EACH = 64  # for each pair and row


def check_table_size(edges: Edges) -> None:
    """A schedule has an entry for each tap of each target. Where a wide window leaves most empty, `xla` does better."""
    rows = edges.target.capacity
    if edges.taps * rows > max(_SMALL_TABLE, _MOST_ENTRIES_EACH * (edges.capacity + rows)):
        raise Declined


@jax.jit
def schedule(edges: Edges) -> Schedule:
    """The order in which the kernels go through the targets."""
    source, target, taps = edges.source, edges.target, edges.pair_taps()
    wanted = taps < edges.taps
    if edges.is_list:
        entries, wanted = jnp.arange(edges.capacity, dtype=jnp.int32), wanted & _starts_a_run(edges)
    else:
        entries = source.rows_in(source.slots, wanted)
    table = jnp.full((edges.taps, target.capacity), -1, jnp.int32)
    places = taps, jnp.where(wanted, target.slots, target.capacity)
    return make_schedule(table.at[places].set(entries, mode="drop", unique_indices=True), target.rows)


@jax.jit
def pair_rows(edges: Edges) -> tuple[jax.Array, jax.Array]:
    """The source row and the target row of each pair."""
    exists = edges.pair_taps() < edges.taps
    return edges.source.rows_in(edges.source.slots, exists), edges.target.rows_in(edges.target.slots, exists)


def runs(edges: Edges, weights: jax.Array) -> Runs:
    """A neighbour list's pairs, in runs that share a tap and a target."""
    numbers = jnp.arange(edges.capacity, dtype=jnp.int32)
    ends_a_run = jnp.roll(_starts_a_run(edges), -1)
    lengths = lax.cummin(jnp.where(ends_a_run, numbers, len(numbers)), reverse=True) + 1 - numbers
    return Runs(pair_rows(edges)[0], weights, lengths)


def _starts_a_run(edges: Edges) -> jax.Array:
    taps, targets = edges.pair_taps(), edges.target.slots
    return ((taps != jnp.roll(taps, 1)) | (targets != jnp.roll(targets, 1))).at[0].set(True)
