"""Goes through a lattice's targets a tile at a time, and in each tile through only the taps that it has.

ONNX has no fast way to add rows into an array, so each target gathers all its sources at once. The targets are sorted
by which taps they have, which leaves few gaps in a tile. All of that depends on the pairs alone, so the layers that
share a plan share those nodes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core.edges import Edges
from sparsejax.backends.onnx._graph import Graph, Value

_MOST_ROWS, _LEAST_ROWS, _MOST_ENTRIES = 256, 8, 2**15  # of a tile
_KEY_BITS = 62


class Tile(NamedTuple):
    """The last tile ends with rows whose results are dropped."""

    targets: Value  # [rows]
    taps: Value  # [its taps], at least one
    sources: Value  # [rows, its taps]; one past the last row where there is no pair


def map_tiles(graph: Graph, edges: Any, channels: int, on_tile: Callable[[Tile], Value]) -> Value:
    """Puts each tile's `[rows, channels]` in its targets' rows, and zeros in the padding. `edges` holds values."""
    capacity = edges.target.capacity
    size = min(max(_MOST_ENTRIES // edges.taps, _LEAST_ROWS), _MOST_ROWS, capacity)
    active = edges.target.active.combined("Clip", 0, capacity).astype(np.int64).reshape(1)
    # Runtimes disagree on the shape of a stack of no tiles.
    count = (active + (size - 1)).combined("Max", size) // size
    taps, sources, targets = _pairs(graph, edges, active)
    order = _by_taps(graph, edges, taps, targets, active)
    places = _scattered(graph, 0, count * size, order, _up_to(graph, active))
    bounds, tile_taps, table = _table(graph, edges, size, count, taps, sources, _entries(places, targets))

    rows = _entries(edges.target.rows, order)
    tile_rows = _scattered(graph, np.int32(0), count * size, _up_to(graph, active), rows).reshape(-1, size)

    def body(turn: Value) -> tuple[None, list[Value], list[Value]]:
        own = slice(bounds[:-1].reshape(-1, 1)[turn], bounds[1:].reshape(-1, 1)[turn])
        tile = Tile(tile_rows[turn].shaped(size), tile_taps[own], table[own].reshape(size, -1))
        return None, [], [on_tile(tile)]

    results = graph.loop(body, graph.add("Squeeze", count))[1][0].reshape(-1, channels)
    origins = _scattered(graph, -1, [capacity], rows, _up_to(graph, active))
    return with_last_row(results, 0)[origins]


def with_last_row(rows: Value, fill: float) -> Value:
    return rows.graph.add("Pad", rows, [0, 0, 1, 0], np.array(fill, rows.dtype))


def _pairs(graph: Graph, edges: Any, active: Value) -> tuple[Value, Value, Value]:
    """Each pair's tap, source row and target slot. They are in range even if the plan is faulty."""
    if edges.centre is not None and edges.taps == 1:  # each row is its own pair, so the search is left out
        slots = _up_to(graph, active)
        return slots * 0, edges.source.rows[:active], slots
    ends = edges.tap_starts[1:].combined("Clip", 0, edges.capacity).astype(np.int64)
    count = ends[-1:] * active.combined("Min", 1)
    marks = _scattered(graph, 0, count + 1, ends.combined("Min", count), np.ones(edges.taps, np.int64), "add")
    sources = edges.source.slots[:count].combined("Clip", 0, edges.source.capacity - 1)
    targets = edges.target.slots[:count].combined("Clip", 0, graph.add("Squeeze", (active - 1).astype(np.int32)))
    return graph.add("CumSum", marks[:-1], 0), _entries(edges.source.rows, sources), targets


def _by_taps(graph: Graph, edges: Edges, taps: Value, targets: Value, active: Value) -> Value:
    """The active slots, in the Gray-code order of a word that has a bit for each of their taps."""
    if edges.taps == 1:
        return _up_to(graph, active)
    words = _scattered(graph, 0, active, targets, _entries(graph.call(_tap_bits, edges.tap_starts), taps), "add")
    for shift in (1, 2, 4, 8, 16, 32):
        if shift < edges.taps:
            words = words.combined("BitwiseXor", words // (1 << shift))
    return graph.order(words, active)


def _tap_bits(tap_starts: jax.Array) -> jax.Array:
    """The rarer a tap, the higher its bit. Where taps must share one, carries only make the order less good."""
    taps = len(tap_starts) - 1
    bits = 1 << (np.arange(taps, dtype=np.int64) * min(taps, _KEY_BITS - (taps // _KEY_BITS).bit_length()) // taps)
    return jnp.zeros(taps, np.int64).at[jnp.argsort(-jnp.diff(tap_starts))].set(bits)


def _table(
    graph: Graph, edges: Edges, size: int, count: Value, taps: Value, sources: Value, places: Value
) -> tuple[Value, Value, Value]:
    """Where each tile starts `[count + 1]` in a list of all the tiles' taps, that list, and `size` sources for each."""
    tiles = places // size
    cells = tiles * edges.taps + taps
    used = _scattered(graph, 0, count * edges.taps, cells, cells * 0 + 1)
    used = used.reshape(-1, edges.taps)
    unused = graph.add("ReduceSum", used, [1]).combined("Equal", 0).astype(np.int64)
    used += unused * (np.arange(edges.taps) == 0)
    widths = graph.add("ReduceSum", used, [1], keepdims=0)
    bounds = graph.add("Pad", graph.add("CumSum", widths, 0), [1, 0])
    columns = _entries(graph.add("CumSum", used, 1, exclusive=1).reshape(-1), cells)
    spots = _entries(bounds, tiles) * size + (places - tiles * size) * _entries(widths, tiles) + columns
    table = _scattered(graph, np.int32(edges.source.capacity), bounds[-1:] * size, spots, sources)
    tile_taps = graph.add("NonZero", used)[1:].reshape(-1)
    return bounds, tile_taps, table.reshape(-1, size)


def _up_to(graph: Graph, count: Value) -> Value:
    return graph.add("Range", 0, graph.add("Squeeze", count), 1)


def _entries(vector: Value, places: Value) -> Value:
    return vector.graph.add("GatherElements", vector, places)


def _scattered(graph: Graph, fill: Any, size: Any, places: Value, values: Any, reduction: str = "none") -> Value:
    """A vector of `fill`, whose length is `size [1]`, with the values at these places."""
    return graph.add("ScatterElements", graph.add("Expand", fill, size), places, values, reduction=reduction)
