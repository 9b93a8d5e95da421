"""Lays a plan's pairs out for tiles of consecutive target rows.

ONNX has no fast way to add rows into an array. So a tile computes a row for each of its pairs, and then each target
gathers its own through a table. Targets with about as many pairs share a table, which leaves few gaps in it. All this
depends on the pairs alone, so the layers that share a plan share these nodes.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._vectors import after_zero, entries, every, ones_like, scattered, up_to


class Cuts(NamedTuple):
    """How the last axis of an array divides into tiles, and each tile into the same number of parts."""

    begins: Value  # [tiles, 1]
    ends: Value  # [tiles, 1]
    part_sizes: Value  # [tiles, parts]


class Pairs(NamedTuple):
    """One tile's. A pair's number is its flat place in the `sources`, once they stand side by side after one column."""

    sources: list[Value]  # for each of the `batches`, `[its taps, any]`: the rows that the pairs read, and then row 0
    tables: dict[int, Value]  # for each of the `heights`, a flat `[height, targets]`: the targets' pairs, and then 0
    columns: Value  # [rows]; each target's place among those of all the tables, from 1, or 0 if it has no pair


class Layout(NamedTuple):
    """The `Pairs` of all the tiles, end to end."""

    taps: int
    sources: Value
    tables: Value
    by_tile: tuple[Cuts, Cuts, Value]  # the cuts of those two, and the columns

    def pairs(self, own: tuple[Cuts, Cuts, Value]) -> Pairs:
        """From one tile's part of `by_tile`."""
        (lines, count), ladder = batches(self.taps).shape, heights(self.taps)
        sources = [each.shaped(lines, None) for each in _parts(self.sources, own[0], count)]
        return Pairs(sources, dict(zip(ladder, _parts(self.tables, own[1], len(ladder)), strict=True)), own[2])


def batches(taps: int) -> np.ndarray:
    """The taps that one node takes together, a column for each. Opposite ones have about as many pairs."""
    every_tap = np.arange(taps)
    return every_tap[None] if taps % 2 else np.stack([every_tap, every_tap[::-1]])[:, : taps // 2]


def heights(taps: int) -> list[int]:
    """Those of the tables: 1, 2, 3, 4, 6, 8, 12 and so on, up to `taps`."""
    ladder = sorted(first << doubling for first in (1, 3) for doubling in range(taps.bit_length()))
    return [height for height in ladder if height < taps] + [taps]


def laid_out(graph: Graph, edges: Any, skipped: int | None, tiles: int, rows: int) -> Layout:
    """For `tiles` of `rows` targets, without the tap that is `skipped`. `edges` holds values."""
    taps = edges.taps - (skipped is not None)
    pair_taps, sources, targets = _pairs(graph, edges, skipped)
    tile_of_pair = targets // rows
    groups = tile_of_pair * taps + pair_taps
    pairs = _Numbering(graph, tiles, taps, rows, (groups - tile_of_pair) * rows + targets)
    listed, source_cuts, numbers = _in_batches(graph, pairs, groups, sources)
    tables, table_cuts, columns = _by_target(graph, pairs, targets, numbers)
    by_tile = jax.tree.map(lambda each: each.shaped(tiles, None), (source_cuts, table_cuts, columns))
    return Layout(taps, listed, tables, by_tile)


class _Numbering:
    """Puts things in order without a sort. Each has its own spot in a flat array `[tiles, groups, rows]`.

    Attributes:
        present: int32, 1 at the spots.
        numbers: each thing's place in the order of the spots, from 1.
        sizes: `[tiles, groups]`; how many things each group has.
        before: `[tiles, groups]`; how many come before each group.
    """

    def __init__(self, graph: Graph, tiles: int, groups: int, rows: int, spots: Value) -> None:
        self.shape, self.spots = (tiles, groups, rows), spots
        self.present = scattered(graph, np.int32(0), [tiles * groups * rows], spots, ones_like(spots, np.int32))
        totals = graph.add("CumSum", self.present, 0)
        self.numbers = entries(totals, spots).astype(np.int64)
        bounds = after_zero(every(totals, rows).astype(np.int64))
        self.sizes, self.before = (each.reshape(tiles, groups) for each in (bounds[1:] - bounds[:-1], bounds[:-1]))


def _pairs(graph: Graph, edges: Any, skipped: int | None) -> tuple[Value, Value, Value]:
    """Each pair's tap among those kept, source row and target row. They are in range even if the plan is faulty."""
    sizes = graph.call(lambda edges: edges.spans()[1], edges).astype(np.int64)
    bounds = after_zero(graph.add("CumSum", sizes, 0)).combined("Min", edges.capacity)
    first, last = (edges.taps, edges.taps) if skipped is None else (skipped, skipped + 1)
    cut, resumed = bounds[first : first + 1], bounds[last : last + 1]

    def rows_of(side: Any) -> Value:
        slots = graph.add("Concat", side.slots[:cut], side.slots[resumed : bounds[-1:]], axis=0)
        return entries(side.rows, slots.combined("Clip", 0, side.capacity - 1))

    ends = graph.add("Concat", bounds[1 : first + 1], bounds[last + 1 :] - (resumed - cut), axis=0)
    marks = scattered(graph, 0, ends[-1:] + 1, ends, ones_like(ends, np.int64), "add")
    return graph.add("CumSum", marks[:-1], 0), rows_of(edges.source), rows_of(edges.target).astype(np.int64)


def _in_batches(graph: Graph, pairs: _Numbering, groups: Value, sources: Value) -> tuple[Value, Cuts, Value]:
    """`Layout.sources`, its cuts, and each pair's number. `groups` has each pair's flat place in `[tiles, taps]`."""
    members = batches(pairs.shape[1])
    line_of_tap, batch_of_tap = np.divmod(np.argsort(members.ravel()), members.shape[1])
    widths = graph.add("ReduceMax", graph.add("Gather", pairs.sizes, members, axis=1), [1], keepdims=0)
    cuts, starts, total = _cut(graph, widths)
    to_column = graph.add("Gather", starts, batch_of_tap, axis=1) - pairs.before - 1

    def moved(offsets: Value) -> Value:
        return pairs.numbers + entries(offsets.reshape(-1), groups)

    listed = scattered(graph, np.int32(0), total * len(members), moved(to_column + total * line_of_tap), sources)
    numbers = moved(to_column - cuts.begins + 1 + (cuts.ends - cuts.begins + 1) * line_of_tap)
    return listed.reshape(len(members), -1), cuts, numbers


def _by_target(graph: Graph, pairs: _Numbering, targets: Value, numbers: Value) -> tuple[Value, Cuts, Value]:
    """`Layout.tables`, its cuts, and the columns."""
    tiles, taps, rows = pairs.shape
    ladder = [0, *heights(taps)]
    so_far = graph.add("CumSum", pairs.present.reshape(*pairs.shape), 1)
    counts = graph.add("Gather", so_far, taps - 1, axis=1).reshape(-1)
    rungs = entries(graph.constant(np.searchsorted(ladder, np.arange(taps + 1))), counts).reshape(tiles, rows)
    table = rungs + graph.add("Range", 0, tiles * len(ladder), len(ladder)).reshape(tiles, 1)
    by_table = _Numbering(graph, tiles, len(ladder), rows, (table * rows + up_to(graph, rows)).reshape(-1))
    cuts, starts, total = _cut(graph, by_table.sizes * ladder)

    # A target's pairs lie a table's width apart, and the first is one width after its origin.
    widths = entries(by_table.sizes.reshape(-1), table.reshape(-1))
    origins = by_table.numbers - widths + entries((starts - by_table.before - 1).reshape(-1), table.reshape(-1))
    ranks = entries(so_far.reshape(-1), pairs.spots).astype(np.int64)
    places = entries(origins, targets) + ranks * entries(widths, targets)

    paired = graph.add("Slice", cuts.part_sizes, [1], [len(ladder)], [1])
    columns = by_table.numbers.reshape(tiles, rows) - graph.add("Gather", by_table.before, [1], axis=1)
    filled = scattered(graph, np.int32(0), total, places, numbers.astype(np.int32))
    return filled, cuts._replace(part_sizes=paired), columns.combined("Max", 0)


def _cut(graph: Graph, part_sizes: Value) -> tuple[Cuts, Value, Value]:
    """Lays the parts `[tiles, parts]` end to end. Also gives where each begins, and their whole length `[1]`."""
    ends = graph.add("Reshape", graph.add("CumSum", part_sizes.reshape(-1), 0), graph.add("Shape", part_sizes))
    starts = ends - part_sizes
    cuts = Cuts(graph.add("Gather", starts, [0], axis=1), graph.add("Gather", ends, [-1], axis=1), part_sizes)
    return cuts, starts, ends.reshape(-1)[-1:]


def _parts(whole: Value, cuts: Cuts, count: int) -> list[Value]:
    """From one tile's cuts."""
    own = whole.graph.add("Slice", whole, cuts.begins, cuts.ends, [-1])
    return whole.graph.split(own, cuts.part_sizes, count, axis=-1)
