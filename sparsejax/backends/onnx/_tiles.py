"""Goes through a lattice's target rows a tile at a time."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.typing import DTypeLike

from sparsejax.backends.onnx._graph import Value
from sparsejax.backends.onnx._rows import lengthened, masked, shortened
from sparsejax.backends.onnx._tables import heights, tables
from sparsejax.backends.onnx._vectors import scattered, up_to

_MOST_ROWS = 8192  # of a tile
_GRAIN = 64  # its rows are a multiple of this, so that it can be halved
_MOST_TERMS = 2**25  # the numbers that a tile's pairs make, if it has all that it can


@dataclasses.dataclass(frozen=True)
class Tile:
    """Its rows may be padding, but not all of them. `Tables` says more of the first three fields."""

    sources: list[Value]  # for each tap, the rows that its pairs read
    tables: dict[int, Value]  # by height
    columns: Value | None  # `None` if there is no tap
    own_rows: list[Value]  # this tile's part of each array that goes with the targets
    slots: Value  # [rows]
    active: Value  # []; the rows in the slots from here on are padding
    is_full: Value  # []

    def by_target(self, parts: Sequence[Value], gap: float, reduce: Callable[[Value, int], Value]) -> Value:
        """From the parts of an array `[pairs, channels]` to `[rows, channels]`, with zeros for a row with no pair.

        `reduce(terms, height)` takes the first axis from `terms [height, any]`, whose columns are filled up with `gap`.
        """
        assert self.columns is not None
        add, channels, dtype = self.slots.graph.add, parts[0].shape[1], parts[0].dtype
        terms = add("Concat", np.full((1, channels), gap, dtype), *parts, axis=0)
        reduced = [
            terms[table].reshape(-1) if height == 1 else reduce(terms[table].reshape(height, -1), height)
            for height, table in self.tables.items()
        ]
        rows = add("Concat", np.zeros(channels, dtype), *reduced, axis=0).reshape(-1, channels)[self.columns]
        return rows.shaped(*self.slots.shape, channels)

    def finished(self, finish: Callable[..., Value], *operands: Value) -> Value:
        """`finish(*operands)`, with zeros in the padding. It runs in a branch, which would otherwise have to copy."""
        graph = self.slots.graph

        def whole(inside: Sequence[Value]) -> list[Value]:
            return [finish(*inside[1:])]

        def padded(inside: Sequence[Value]) -> list[Value]:
            result = finish(*inside[1:])
            return [masked(result, graph.add("Less", inside[0], self.active), np.zeros((), result.dtype))]

        return graph.choose(self.is_full, whole, padded, [self.slots, *operands])[0]


def map_tiles(
    edges: Any,
    on_tile: Callable[[Tile], Value],
    channels: int,
    dtype: DTypeLike,
    own_rows: Sequence[Value] = (),
    skipped: int | None = None,
) -> Value:
    """The tiles' results `[rows, channels]`, one below the other. A tile of padding is not visited, and gives zeros.

    Args:
        edges: holds values.
        on_tile: ends with `Tile.finished`.
        own_rows: arrays `[target capacity, any]`, to be cut into tiles too.
        skipped: a tap to leave out.
    """
    graph, capacity, taps = edges.tap_starts.graph, edges.target.capacity, edges.taps - (skipped is not None)
    tiles, rows = _tiling(capacity, edges.taps * channels)
    length = tiles * rows

    slots = scattered(graph, capacity, [length], edges.target.rows, up_to(graph, capacity)).reshape(tiles, rows)
    # The tables do not read this, since each layer has its own: a fault may revive a row.
    active = edges.target.active.combined("Min", capacity).astype(np.int64)
    has_any, has_all = (
        graph.add("Less", graph.add(extreme, slots, [1], keepdims=0), active).shaped(tiles)
        for extreme in ("ReduceMin", "ReduceMax")
    )
    stacks = [has_all, slots.shaped(tiles, rows)]
    stacks += [
        lengthened(each, length).reshape(tiles, rows, -1).shaped(tiles, rows, each.shape[1]) for each in own_rows
    ]
    if taps:
        sources, pairs, columns = tables(graph, edges, skipped, tiles, rows)
        ladder = heights(taps)
        stacks += [each.shaped(tiles, None) for each in (*sources[1:], *pairs[1:], columns)]

    def visit(parts: Sequence[Value]) -> list[Value]:
        is_full, slots, *parts = parts
        own, index = parts[: len(own_rows)], parts[len(own_rows) :]
        if not taps:
            return [on_tile(Tile([], {}, None, own, slots, active, is_full))]
        by_tap = graph.split(sources.values[index[0] : index[1]], index[2], taps)
        by_height = graph.split(pairs.values[index[3] : index[4]], index[5], len(ladder))
        return [on_tile(Tile(by_tap, dict(zip(ladder, by_height, strict=True)), index[6], own, slots, active, is_full))]

    def skip(parts: Sequence[Value]) -> list[Value]:
        return [graph.add("Expand", np.zeros((), dtype), [rows, channels]).shaped(rows, channels)]

    (results,) = graph.scan(lambda wanted, *parts: graph.choose(wanted, visit, skip, parts), [has_any, *stacks])
    return shortened(results.reshape(length, channels).shaped(length, channels), capacity)


def _tiling(capacity: int, terms: int) -> tuple[int, int]:
    """How many tiles there are, and the rows of each, if a row has up to so many `terms`.

    Together they have the same rows whatever the terms, so one layer reads another's result with no copy.
    """
    tiles = -(-capacity // _MOST_ROWS)
    rows = -(-capacity // (tiles * _GRAIN)) * _GRAIN
    length = tiles * rows
    while rows * terms > _MOST_TERMS and rows % 2 == 0:
        rows //= 2
    return length // rows, rows
