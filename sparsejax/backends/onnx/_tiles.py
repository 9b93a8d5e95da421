"""Goes through a lattice's targets a tile at a time.

ONNX has no fast way to add rows into an array. So a tile computes a row for each of its pairs, and then each target
gathers its own. The targets are sorted by how many pairs they have, which leaves few gaps in that gather. The tables
depend on the pairs alone, so the layers that share a plan share those nodes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from sparsejax.backends.onnx._graph import Graph, Value

_MOST_ROWS, _LEAST_ROWS, _MOST_PAIRS = 2048, 8, 2**16  # of a tile
_REGION_TILES = 4  # Targets are sorted only within a region, so that its sources stay in the cache.


class Tile(NamedTuple):
    """Its pairs are in order of tap. The results of targets that are padding are dropped."""

    targets: Value  # [rows]
    sources: Value  # [pairs]
    tap_sizes: Value  # [taps]; how many pairs each has
    table: Value  # [most pairs of a target, rows]; each target's pairs, counted from 1, and then zeros

    def by_target(self, parts: list[Value], fill: float, channels: int) -> Value:
        """From the parts of an array `[pairs, channels]` to `[most pairs of a target, rows, channels]`."""
        gap = np.full((1, channels), fill, parts[0].dtype)
        return self.table.graph.add("Concat", gap, *parts, axis=0)[self.table]


def map_tiles(graph: Graph, edges: Any, channels: int, on_tile: Callable[[Tile], Value]) -> Value:
    """Puts each tile's `[rows, channels]` in its targets' rows, and zeros in the padding. `edges` holds values."""
    capacity = edges.target.capacity
    size = min(max(_MOST_PAIRS // edges.taps, _LEAST_ROWS), _MOST_ROWS, capacity)
    count, region = -(-capacity // size), _REGION_TILES * size
    taps, sources, targets = _pairs(graph, edges)
    order = slots = _up_to(graph, capacity)
    if edges.taps > 1:
        keys = slots // region * (edges.taps + 1)
        keys = graph.add("ScatterElements", keys, targets, _ones(taps, np.int64), reduction="add")
        order = graph.order(keys, [capacity])
    places = _scattered(graph, 0, [capacity], order, slots)
    tile_at = _tiles(graph, edges.taps, size, count, taps, sources, _entries(places, targets))
    tile_rows = graph.add("Pad", _entries(edges.target.rows, order), [0, count * size - capacity]).reshape(-1, size)

    def body(turn: Value) -> tuple[None, list[Value], list[Value]]:
        return None, [], [on_tile(Tile(tile_rows[turn].shaped(size), *tile_at(turn)))]

    # Nothing above reads this, since each layer has its own: a fault may revive a row.
    active = edges.target.active.combined("Clip", 0, capacity).astype(np.int64)
    # Runtimes disagree on the shape of a stack of no tiles.
    turns = ((active + (region - 1)) // region * _REGION_TILES).combined("Clip", 1, count)
    results = graph.loop(body, turns)[1][0].reshape(-1, channels)
    origins = _scattered(graph, -1, [capacity], edges.target.rows[: active.reshape(1)], places[: active.reshape(1)])
    return graph.add("Pad", results, [0, 0, 1, 0])[origins]


def _pairs(graph: Graph, edges: Any) -> tuple[Value, Value, Value]:
    """Each pair's tap, source row and target slot. They are in range even if the plan is faulty."""
    if edges.centre is not None and edges.taps == 1:  # each row is its own pair, so the search is left out
        slots = _up_to(graph, edges.target.capacity)
        return slots * 0, edges.source.rows, slots
    ends = edges.tap_starts[1:].combined("Clip", 0, edges.capacity).astype(np.int64)
    count = ends[-1:]
    marks = _scattered(graph, 0, count + 1, ends.combined("Min", count), np.ones(edges.taps, np.int64), "add")
    sources, targets = (
        side.slots[:count].combined("Clip", 0, side.capacity - 1) for side in (edges.source, edges.target)
    )
    return graph.add("CumSum", marks[:-1], 0), _entries(edges.source.rows, sources), targets


def _tiles(
    graph: Graph, window: int, size: int, count: int, taps: Value, sources: Value, places: Value
) -> Callable[[Value], tuple[Value, Value, Value]]:
    """From each pair's tap, source and place among the sorted targets, to what gives a tile's last three fields."""
    add, tiles = graph.add, places // size
    rows = places - tiles * size
    spots = (tiles * window + taps) * size + rows
    present = _scattered(graph, np.int32(0), [count * window * size], spots, _ones(spots, np.int32))

    # The pairs in order of tile, tap and target.
    totals = add("CumSum", present, 0)
    numbers = _entries(totals, spots).astype(np.int64)
    tap_ends = _every(totals, size).astype(np.int64)
    tap_sizes = (tap_ends - _after_zero(tap_ends)[:-1]).reshape(-1, window)
    pair_bounds = _after_zero(_every(tap_ends, window))
    listed = _scattered(graph, np.int32(0), pair_bounds[-1:], numbers - 1, sources)

    # The tiles' tables, one below the other.
    ranks = add("CumSum", present.reshape(-1, window, size), 1)
    heights = add("ReduceMax", add("Gather", ranks, window - 1, axis=1), [1], keepdims=0).combined("Max", 1)
    table_bounds = _after_zero(add("CumSum", heights.astype(np.int64), 0))
    lines = _entries(table_bounds, tiles) + _entries(ranks.reshape(-1), spots).astype(np.int64) - 1
    own_numbers = numbers - _entries(pair_bounds, tiles)
    tables = _scattered(graph, 0, table_bounds[-1:] * size, lines * size + rows, own_numbers).reshape(-1, size)

    def run(bounds: Value, turn: Value) -> slice:
        return slice(bounds[:-1].reshape(-1, 1)[turn], bounds[1:].reshape(-1, 1)[turn])

    return lambda turn: (listed[run(pair_bounds, turn)], tap_sizes[turn], tables[run(table_bounds, turn)])


def _every(vector: Value, step: int) -> Value:
    """The last entry of each `step`."""
    return vector.graph.add("Gather", vector.reshape(-1, step), step - 1, axis=1)


def _after_zero(vector: Value) -> Value:
    return vector.graph.add("Pad", vector, [1, 0])


def _ones(like: Value, dtype: type) -> Value:
    return like.graph.add("Expand", np.ones((), dtype), like.graph.add("Shape", like))


def _up_to(graph: Graph, count: int) -> Value:
    return graph.add("Range", 0, count, 1)


def _entries(vector: Value, places: Value) -> Value:
    return vector.graph.add("GatherElements", vector, places)


def _scattered(graph: Graph, fill: Any, size: Any, places: Value, values: Any, reduction: str = "none") -> Value:
    """A vector of `fill`, whose length is `size [1]`, with the values at these places."""
    return graph.add("ScatterElements", graph.add("Expand", fill, size), places, values, reduction=reduction)
