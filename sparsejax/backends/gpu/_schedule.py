"""What the GPU kernels derive from the edges.

All of it depends on the pairs alone, and is traced once. So where several layers and their gradients use one plan,
XLA finds the same computation each time, and runs it once.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas.schedule import in_tiles, make_schedule
from pallas_kernels.schedule import Runs, Schedule, Segments
from sparsejax._core.edges import Edges
from sparsejax.backends._backend import Declined

_SMALL_TABLE = 2**23
_MOST_ENTRIES_EACH = 64  # for each pair and row


def check_table_size(edges: Edges) -> None:
    """A schedule has an entry for each tap of each target. Where a wide window leaves most empty, `xla` does better."""
    rows = edges.target.capacity
    if edges.taps * rows > max(_SMALL_TABLE, _MOST_ENTRIES_EACH * (edges.capacity + rows)):
        raise Declined(f"a window of {edges.taps} taps would need too large a table")


@jax.jit(static_argnums=(1, 2))
def schedule(edges: Edges, tile_rows: int, compiler: Compiler) -> Schedule:
    """The order in which the kernels go through the targets."""
    source, target = edges.source, edges.target
    if _is_identity(edges):
        table = jnp.where(jnp.arange(source.capacity, dtype=jnp.int32) < source.active, source.rows, -1)[:, None]
        return in_tiles(table, None, target.rows, tile_rows=tile_rows, compiler=compiler)
    slots, rows = (None, None) if edges.is_list else (source.slots, source.rows)
    operands = slots, target.slots, Segments(*edges.spans()), rows, target.rows
    return make_schedule(*operands, kernel_size=edges.kernel_size, tile_rows=tile_rows, compiler=compiler)


@jax.jit
def pairs(edges: Edges) -> tuple[jax.Array, jax.Array, Segments]:
    """The source row and the target row of each pair, and which pairs each tap has.

    If the edges are `mirrored`, a tap after the centre has its mirror's pairs, whose ends the kernel must exchange.
    """
    source, target = edges.source, edges.target
    if _is_identity(edges):
        return source.rows, target.rows, Segments(jnp.zeros(1, jnp.int32), source.active[None])
    size, (starts, counts) = edges.capacity, edges.spans()
    if mirrored(edges):
        size, taps = min((size + source.capacity) // 2, size), np.arange(edges.taps, dtype=np.int32)
        starts, counts = (each[np.minimum(taps, taps[::-1])] for each in (starts, counts))
        counts = jnp.clip(size - starts, 0, counts)  # only a faulty plan has more
    sources, targets = (side.rows_in(side.slots[:size], side.slots[:size] >= 0) for side in (source, target))
    return sources, targets, Segments(starts, counts)


def mirrored(edges: Edges) -> bool:
    """In an odd submanifold window, each tap has the pairs of the opposite one, from target to source."""
    return edges.centre is not None and edges.taps % 2 == 1


def backward(edges: Edges) -> tuple[Edges, bool]:
    """The edges from target to source, and whether their taps are in reverse order.

    The pairs of `mirrored` edges stay as they are, and so does their schedule.
    """
    if not mirrored(edges):
        return edges.transpose(), False
    # Both ends have the same rows, but in a plan that is an argument of `jit` they are separate arrays.
    return dataclasses.replace(edges, target=edges.target._replace(active=edges.source.active)), True


def runs(edges: Edges, weights: jax.Array) -> Runs:
    """A neighbour list's pairs, in runs that share a tap and a target."""
    numbers, taps, targets = jnp.arange(edges.capacity, dtype=jnp.int32), edges.pair_taps(), edges.target.slots
    ends_a_run = ((taps != jnp.roll(taps, -1)) | (targets != jnp.roll(targets, -1))).at[-1].set(True)
    lengths = lax.cummin(jnp.where(ends_a_run, numbers, len(numbers)), reverse=True) + 1 - numbers
    return Runs(pairs(edges)[0], weights, lengths)


def _is_identity(edges: Edges) -> bool:
    """A submanifold window of one tap joins each row to itself. Nothing reads its pairs, so XLA drops the search."""
    return edges.centre is not None and edges.taps == 1
