"""The kernels on either side of a sort of sites: their box and their keys, and then the distinct ones."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks, compaction
from pallas_kernels.pallas.buffers import Buffer, row_count
from pallas_kernels.pallas.keys import PADDING, Box, Key

_MOST_BOXES = 256  # partial ones, which each program of the next kernel joins
_GREATEST = 2**31 - 1


class Reach(NamedTuple):
    """The sites that each row of a block stands for."""

    valid: jax.Array
    sample: jax.Array
    runs: Sequence[Any]  # along each axis, `length` coordinates that go from `first` to `last` by a static `step`


ReachOf = Callable[[Any, blocks.Span], Reach]  # from the operands' references and some rows


def candidate_keys(
    operands: Any,
    *,
    reach_of: ReachOf,
    rows: int,
    pattern: tuple[int, ...],
    samples: int,
    limit: int,
    compiler: Compiler,
) -> tuple[Key, jax.Array, jax.Array]:
    """The keys `[prod(pattern) * rows]` of all that the rows reach, their box, and the first row that passes ±`limit`.

    `pattern` is the longest run along each axis. Coordinates past the limit move to it. With none, that row is `rows`.
    """
    size, classes = compaction.TILE, math.prod(pattern)
    minima = _partial_boxes(operands, reach_of, rows, len(pattern), limit, compiler)

    def program(refs: Any, minima_ref: Any, high_ref: Any, low_ref: Any, box_ref: Any, far_ref: Any) -> None:
        parts = blocks.block_of_rows(0, pl.next_power_of_2(_MOST_BOXES), minima.shape[1])
        far, *ends = (blocks.load_vector(minima_ref, parts, _GREATEST, each).min() for each in range(len(minima)))
        some = ends[0] <= -ends[1]
        least, greatest = (
            [jnp.where(some, sign * each, 0) for each in ends[end::2]] for end, sign in [(0, 1), (1, -1)]
        )
        box = Box([jnp.int32(0), *least], [jnp.int32(samples - 1), *greatest])
        is_first = (pl.program_id(0) == 0) & (pl.program_id(1) == 0)
        box.store(box_ref, is_first)
        blocks.store_number(far_ref, 0, far, when=is_first)

        own, choice = blocks.block_of_rows(pl.program_id(0), size, rows), pl.program_id(1)
        valid, sample, runs = reach_of(refs, own)
        site, first_key = [sample], choice * row_count(rows)
        for axis, run in enumerate(runs):
            choice, steps = blocks.divide(choice, pattern[axis])
            site.append(jnp.clip(run.first + steps * run.step, -limit, limit))
            valid &= steps < run.length
        for ref, word in zip((high_ref, low_ref), box.pack(site).where(valid), strict=True):
            blocks.store_vector(ref, own.moved(first_key), word)

    word = jax.ShapeDtypeStruct((classes * rows,), jnp.uint32)
    out = word, word, blocks.integers(2, 1 + len(pattern)), blocks.integers(1)
    run = blocks.call(program, "site_keys", out, (pl.cdiv(rows, size), classes), compiler, compaction.WARPS)
    high, low, box, far = run(operands, minima)
    return Key(high, low), box, far[0]


def _partial_boxes(operands: Any, reach_of: ReachOf, rows: int, ndim: int, limit: int, compiler: Compiler) -> jax.Array:
    """Minima `[1 + 2 * ndim, parts]`: of the rows that pass the limit, then of each coordinate and of its negative."""
    size = compaction.TILE
    steps = pl.cdiv(rows, size * _MOST_BOXES)
    parts = pl.cdiv(rows, size * steps)

    def program(refs: Any, out_ref: Any) -> None:
        part, no_row = pl.program_id(0), row_count(rows)

        def take_in(step: jax.Array, minima: list[jax.Array]) -> list[jax.Array]:
            own = blocks.block_of_rows(part * row_count(steps) + step, size, rows)
            valid, _, runs = reach_of(refs, own)
            ends = [end for run in runs for end in (run.first, -run.last)]
            too_far = functools.reduce(jnp.logical_or, [(end < -limit) | (end > limit) for end in ends])
            values = [jnp.where(too_far, own.indices, no_row), *(jnp.clip(end, -limit, limit) for end in ends)]
            return [jnp.where(valid, jnp.minimum(old, new), old) for old, new in zip(minima, values, strict=True)]

        nothing = [jnp.full(size, no_row), *[jnp.full(size, limit, jnp.int32)] * (2 * ndim)]
        minima = blocks.repeat(row_count(steps), take_in, nothing)
        for field, values in enumerate(minima):
            blocks.store_number(out_ref, part, values.min(), field)

    out = blocks.integers(1 + 2 * ndim, parts)
    return blocks.call(program, "site_box", out, (parts,), compiler, compaction.WARPS)(operands)


def distinct(
    keys: Key, *, capacity: int, with_numbers: bool, compiler: Compiler
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Of sorted keys `[N]`: the first distinct ones `[2, capacity]`, their number, and each key's place among them.

    Padding has the place `N`.
    """
    rows = len(keys.high)
    entries = max(rows, capacity)  # so that every place of the result is filled
    size = compaction.TILE
    tiles = pl.cdiv(entries, size)

    def read(refs: Sequence[Buffer], tile: jax.Array) -> tuple[blocks.Span, Key, jax.Array]:
        """A tile's entries, their keys, and which of those differ from the one before."""
        own = blocks.block_of_rows(tile, size, rows)
        key, previous = (
            Key(*(blocks.load_vector(ref, at, PADDING) for ref in refs))
            for at in (own, own.moved(-1).only(own.indices > 0))
        )
        return own, key, key.is_site() & ~key.equals(previous)

    def count(refs: Sequence[Buffer], counts_ref: Any) -> None:
        blocks.store_number(counts_ref, pl.program_id(0), compaction.count(read(refs, pl.program_id(0))[2]))

    def compact(refs: Sequence[Buffer], counts_ref: Any, sites_ref: Any, needed_ref: Any, *numbers_ref: Any) -> None:
        def move(tile: jax.Array, progress: compaction.Progress) -> None:
            own, key, new = read(refs, tile)
            places = blocks.row_span(progress.places(new, own.indices), capacity)
            for word, values in enumerate(key.where(new)):
                blocks.store_vector(sites_ref, places, values, word)
            blocks.store_number(needed_ref, 0, progress.total, when=tile == 0)
            for ref in numbers_ref:
                blocks.store_vector(ref, own, jnp.where(key.is_site(), progress.seen(new) - 1, row_count(rows)))

        compaction.for_each_tile(counts_ref, move)

    counts = blocks.call(count, "count_sites", blocks.integers(tiles), (tiles,), compiler, compaction.WARPS)(keys)
    out = [jax.ShapeDtypeStruct((2, capacity), jnp.uint32), blocks.integers(1), blocks.integers(rows)]
    grid = (compaction.programs(tiles),)
    run = blocks.call(compact, "distinct_sites", out[: 2 + with_numbers], grid, compiler, compaction.WARPS)
    sites, needed, *numbers = run(keys, counts)
    return sites, needed[0], numbers[0] if with_numbers else None
