"""Goes through a lattice's target rows a tile at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from sparsejax.backends.onnx._graph import Value
from sparsejax.backends.onnx._rows import lengthened, masked, shortened
from sparsejax.backends.onnx._tables import Pairs, laid_out
from sparsejax.backends.onnx._vectors import scattered, up_to

_MOST_ROWS = 8192  # of a tile
_GRAIN = 64  # its rows are a multiple of this, so that it can be halved
_MOST_TERMS = 2**23  # the numbers that a tile's pairs make, if it has all that it can


@dataclasses.dataclass(frozen=True)
class Tile:
    """Some of its rows may be padding, but not all."""

    pairs: Pairs | None  # `None` if there is no tap
    own_rows: list[Value]  # its part of each array that goes with the targets
    slots: Value  # [rows]
    active: Value  # []; the rows in the slots from here on are padding
    is_full: Value  # []; whether none is

    def by_target(
        self, of_sources: Callable[[int, Value], Value], gap: float, reduce: Callable[[Value, int], Value]
    ) -> Value:
        """Combines a row for each pair into `[rows, channels]`. A target with no pair gets zeros.

        Args:
            of_sources: from a batch's number and its source rows `[taps, pairs]` to `[taps, pairs, channels]`.
            gap: what changes no result of `reduce`.
            reduce: takes the first axis from `[height, any]`, given that and the height.
        """
        assert self.pairs is not None
        parts = list(itertools.starmap(of_sources, enumerate(self.pairs.sources)))
        add, (taps, _, channels), dtype = self.slots.graph.add, parts[0].shape, parts[0].dtype
        terms = add("Concat", np.full((taps, 1, channels), gap, dtype), *parts, axis=1).reshape(-1, channels)
        reduced = [
            terms[table].reshape(-1) if height == 1 else reduce(terms[table].reshape(height, -1), height)
            for height, table in self.pairs.tables.items()
        ]
        rows = add("Concat", np.zeros(channels, dtype), *reduced, axis=0).reshape(-1, channels)[self.pairs.columns]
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
        channels, dtype: those of its result.
        own_rows: arrays `[target capacity, any]`, to be cut into tiles too.
        skipped: a tap to leave out.
    """
    graph, capacity, taps = edges.tap_starts.graph, edges.target.capacity, edges.taps - (skipped is not None)
    tiles, rows = _tiling(capacity, edges.taps * channels)
    length = tiles * rows

    slots = scattered(graph, capacity, [length], edges.target.rows, up_to(graph, capacity)).reshape(tiles, rows)
    # The layout does not read this, since each layer has its own: a fault may revive a row.
    active = edges.target.active.combined("Min", capacity).astype(np.int64)
    has_any, has_all = (
        graph.add("Less", graph.add(extreme, slots, [1], keepdims=0), active).shaped(tiles)
        for extreme in ("ReduceMin", "ReduceMax")
    )
    layout = laid_out(graph, edges, skipped, tiles, rows) if taps else None
    own_rows = [
        lengthened(each, length).reshape(tiles, rows, -1).shaped(tiles, rows, each.shape[1]) for each in own_rows
    ]
    stacks, structure = jax.tree.flatten((own_rows, slots.shaped(tiles, rows), has_all, layout and layout.by_tile))

    def visit(parts: Sequence[Value]) -> list[Value]:
        own, own_slots, is_full, cuts = jax.tree.unflatten(structure, parts)
        return [on_tile(Tile(layout.pairs(cuts) if layout else None, own, own_slots, active, is_full))]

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
