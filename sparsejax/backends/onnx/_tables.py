"""Lays a plan's pairs out for tiles of consecutive target rows.

ONNX has no fast way to add rows into an array. So a tile computes a row for each of its pairs, and then each target
gathers its own through a table. Targets with about as many pairs share a table, which leaves few gaps in it. All this
depends on the pairs alone, so the layers that share a plan share these nodes.
"""

from typing import Any, NamedTuple

import numpy as np

from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._vectors import after_zero, entries, every, ones_like, scattered


class Runs(NamedTuple):
    """A vector that is cut into tiles, and each tile into the same number of parts."""

    values: Value
    begins: Value  # [tiles, 1]
    ends: Value  # [tiles, 1]
    part_sizes: Value  # [tiles, parts]


class Tables(NamedTuple):
    """Each tile's pairs are numbered from 1, in order of tap and then of target."""

    sources: Runs  # a part for each tap: the rows that its pairs read
    pairs: Runs  # a part for each height: `[height, targets]`, with each target's pairs and then zeros
    columns: Value  # [tiles, rows]; each target's place in its tile's tables, from 1. It is 0 if it has no pair.


def heights(taps: int) -> list[int]:
    """Those of the tables: 1, 2, 3, 4, 6, 8, 12 and so on, up to `taps`."""
    ladder = sorted(first << doubling for first in (1, 3) for doubling in range(taps.bit_length()))
    return [height for height in ladder if height < taps] + [taps]


def tables(graph: Graph, edges: Any, skipped: int | None, tiles: int, rows: int) -> Tables:
    """For `tiles` of `rows` targets, without the tap that is `skipped`. `edges` holds values."""
    taps = edges.taps - (skipped is not None)
    pair_taps, sources, targets = _pairs(graph, edges, skipped)
    tile_of_pair = targets // rows
    pairs = _Numbering(graph, tiles, taps, rows, targets + (tile_of_pair * (taps - 1) + pair_taps) * rows)
    listed = scattered(graph, np.int32(0), pairs.bounds[-1:], pairs.numbers - 1, sources)
    so_far = graph.add("CumSum", pairs.present.reshape(tiles, taps, rows), 1)

    ladder = [0, *heights(taps)]
    counts = graph.add("Gather", so_far, taps - 1, axis=1)
    tile_starts = graph.add("Range", 0, tiles * len(ladder), len(ladder)).reshape(tiles, 1)
    rungs = entries(graph.constant(np.searchsorted(ladder, np.arange(taps + 1))), counts.reshape(-1))
    table_of_target = tile_starts + rungs.reshape(tiles, rows)
    spots = (table_of_target * rows + graph.add("Range", 0, rows, 1)).reshape(-1)
    table_of_target = table_of_target.reshape(-1)
    by_table = _Numbering(graph, tiles, len(ladder), rows, spots)

    table_sizes = by_table.sizes.reshape(tiles, -1) * ladder
    table_bounds = after_zero(graph.add("CumSum", table_sizes.reshape(-1), 0))
    # A target's pairs lie a table's width apart, and the first is one width after this.
    origins = by_table.numbers + entries(table_bounds[:-1] - by_table.bounds[1:] - 1, table_of_target)
    widths = entries(by_table.sizes, table_of_target)
    ranks = entries(so_far.reshape(-1), pairs.spots).astype(np.int64)
    places = entries(origins, targets) + ranks * entries(widths, targets)
    own_numbers = pairs.numbers - entries(_each_tile(pairs.bounds, taps), tile_of_pair)
    filled = scattered(graph, np.int32(0), table_bounds[-1:], places, own_numbers.astype(np.int32))

    pairless = graph.add("Slice", by_table.bounds[1:].reshape(tiles, -1), [0], [1], [1])
    return Tables(
        _runs(listed, pairs.bounds, taps, pairs.sizes.reshape(tiles, taps)),
        _runs(filled, table_bounds, len(ladder), graph.add("Slice", table_sizes, [1], [len(ladder)], [1])),
        (by_table.numbers.reshape(tiles, rows) - pairless).combined("Max", 0),
    )


class _Numbering:
    """Puts things in order without a sort. Each has its own spot in a flat array `[tiles, groups, rows]`.

    Attributes:
        present: int32, 1 at the spots.
        numbers: each thing's place in the order of the spots, from 1.
        sizes: `[tiles * groups]`; how many things each group has.
        bounds: `[tiles * groups + 1]`; how many come before each group, and then all.
    """

    def __init__(self, graph: Graph, tiles: int, groups: int, rows: int, spots: Value) -> None:
        self.spots = spots
        self.present = scattered(graph, np.int32(0), [tiles * groups * rows], spots, ones_like(spots, np.int32))
        totals = graph.add("CumSum", self.present, 0)
        self.numbers = entries(totals, spots).astype(np.int64)
        self.bounds = after_zero(every(totals, rows).astype(np.int64))
        self.sizes = self.bounds[1:] - self.bounds[:-1]


def _pairs(graph: Graph, edges: Any, skipped: int | None) -> tuple[Value, Value, Value]:
    """Each pair's tap among those kept, source row and target row. They are in range even if the plan is faulty."""
    sizes = graph.call(lambda edges: edges.spans()[1], edges).astype(np.int64)
    bounds = after_zero(graph.add("CumSum", sizes, 0)).combined("Min", edges.capacity)
    first, last = (edges.taps, edges.taps) if skipped is None else (skipped, skipped + 1)
    kept = slice(bounds[first : first + 1]), slice(bounds[last : last + 1], bounds[-1:])
    sources, targets = (
        entries(
            side.rows,
            graph.add("Concat", *(side.slots[run] for run in kept), axis=0).combined("Clip", 0, side.capacity - 1),
        )
        for side in (edges.source, edges.target)
    )
    later = bounds[last + 1 :] - (kept[1].start - kept[0].stop)
    ends = graph.add("Concat", bounds[1 : first + 1], later, axis=0)
    marks = scattered(graph, 0, ends[-1:] + 1, ends, ones_like(ends, np.int64), "add")
    return graph.add("CumSum", marks[:-1], 0), sources, targets.astype(np.int64)


def _each_tile(bounds: Value, parts: int) -> Value:
    """From the bounds of the parts to those of the tiles."""
    return after_zero(every(bounds[1:], parts))


def _runs(values: Value, bounds: Value, parts: int, part_sizes: Value) -> Runs:
    of_tiles = _each_tile(bounds, parts).reshape(-1, 1)
    return Runs(values, of_tiles[:-1], of_tiles[1:], part_sizes)
