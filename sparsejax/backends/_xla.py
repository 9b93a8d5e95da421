"""The kernels in plain JAX, as a loop over the tiles of pairs that exist."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges, active_rows, pair_rows
from sparsejax._core.rows import clipped_rows, gather_rows
from sparsejax._core.segments import combine_runs
from sparsejax.backends._options import Options
from sparsejax.backends._products import apply_tap, tap_gradient
from sparsejax.backends._requantize import requantize_rows

_LARGEST_TILE = 4096
Total = TypeVar("Total")


class _Tile(NamedTuple):
    """Some consecutive pairs of one tap. Lanes without a pair have distinct rows past the end."""

    tap: jax.Array
    sources: jax.Array
    targets: jax.Array
    weights: jax.Array | None  # [size, 1]
    places: jax.Array  # in the tap's line; also past the end


def conv(features: jax.Array, kernel: jax.Array, bias: jax.Array, edges: Edges, options: Options) -> jax.Array:
    return _sums(features, kernel, bias, edges, options).astype(features.dtype)


def integer_conv(
    codes: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    factors: jax.Array,
    edges: Edges,
    options: Options,
    finish: str,
) -> jax.Array:
    sums = _sums(codes, kernel, jnp.zeros_like(bias), edges, options)
    return requantize_rows(sums, bias, factors, active_rows(edges.target), finish)


def _sums(features: jax.Array, kernel: jax.Array, bias: jax.Array, edges: Edges, options: Options) -> jax.Array:
    def add_tile(total: jax.Array, tile: _Tile) -> jax.Array:
        products = apply_tap(clipped_rows(features, tile.sources), kernel[tile.tap], options.groups, options.precision)
        if tile.weights is None:
            return _at(total, tile.targets, "add", products)
        products, targets = products * tile.weights, tile.targets
        if options.platform == "cpu":
            return total.at[targets].add(products, mode="drop", wrap_negative_indices=False)
        # A list's targets repeat, and elsewhere such a scatter would use atomics.
        lanes = jnp.arange(len(targets), dtype=jnp.int32)
        first = (lanes == 0) | (targets != jnp.roll(targets, 1))
        return _at(
            total, jnp.where(first, targets, len(total) + lanes), "add", combine_runs(products, targets, jnp.add)
        )

    start = bias[None]
    if (centre := options.centre) is not None:  # it needs no gather or scatter
        start = start + apply_tap(features, kernel[centre], options.groups, options.precision)
        edges = edges._replace(counts=edges.counts.at[centre].set(0))
    return _fold_tiles(add_tile, jnp.where(active_rows(edges.target)[:, None], start, 0), edges)


def kernel_grad(features: jax.Array, cotangent: jax.Array, edges: Edges, options: Options) -> jax.Array:
    wide = accumulator_dtype(features.dtype)

    def add_tile(total: jax.Array, tile: _Tile) -> jax.Array:
        left, right = gather_rows(features, tile.sources).astype(wide), gather_rows(cotangent, tile.targets)
        left = left if tile.weights is None else left * tile.weights
        part = tap_gradient(left, right, options.groups, options.precision)
        return lax.dynamic_update_index_in_dim(total, total[tile.tap] + part, tile.tap, 0)

    shape = (len(edges.counts), features.shape[1] // options.groups, cotangent.shape[1])
    return _fold_tiles(add_tile, jnp.zeros(shape, wide), edges).astype(features.dtype)


def edge_dots(
    features: jax.Array, kernel: jax.Array, cotangent: jax.Array, edges: Edges, options: Options
) -> jax.Array:
    def add_tile(dots: jax.Array, tile: _Tile) -> jax.Array:
        products = apply_tap(clipped_rows(features, tile.sources), kernel[tile.tap], 1, options.precision)
        return _at(
            dots, tile.places, "set", (products * clipped_rows(cotangent, tile.targets).astype(dots.dtype)).sum(1)
        )

    return _fold_tiles(add_tile, jnp.zeros(edges.source.slots.shape[1], accumulator_dtype(features.dtype)), edges)[None]


def max_pool(
    features: jax.Array, gain: jax.Array, edges: Edges, options: Options, with_winners: bool
) -> tuple[jax.Array, jax.Array]:
    def add_tile(state: tuple[jax.Array, jax.Array], tile: _Tile) -> tuple[jax.Array, jax.Array]:
        value = clipped_rows(features, tile.sources)
        best, winner = (clipped_rows(array, tile.targets) for array in state)
        wins = (winner < 0) | (~(value <= best) & (best == best))
        return (
            _at(state[0], tile.targets, "set", jnp.where(wins, value, best)),
            _at(state[1], tile.targets, "set", jnp.where(wins, tile.sources[:, None], winner)),
        )

    shape = (len(edges.target.rows), features.shape[1])
    best, winners = _fold_tiles(add_tile, (jnp.zeros(shape, features.dtype), jnp.full(shape, -1, jnp.int32)), edges)
    return _gained(best, gain, edges), winners if with_winners else winners[:0]


def unpool(values: jax.Array, winners: jax.Array, gain: jax.Array, edges: Edges, options: Options) -> jax.Array:
    def add_tile(total: jax.Array, tile: _Tile) -> jax.Array:
        won = clipped_rows(winners, tile.sources) == tile.targets[:, None]
        return _at(
            total, tile.targets, "add", jnp.where(won, clipped_rows(values, tile.sources), 0).astype(total.dtype)
        )

    start = jnp.zeros((len(edges.target.rows), values.shape[1]), accumulator_dtype(values.dtype))
    return _gained(_fold_tiles(add_tile, start, edges), gain, edges).astype(values.dtype)


def _gained(result: jax.Array, gain: jax.Array, edges: Edges) -> jax.Array:
    return result * jnp.where(active_rows(edges.target), gain, 1).astype(result.dtype)[:, None]


def _at(array: jax.Array, rows: jax.Array, method: str, values: jax.Array) -> jax.Array:
    return getattr(array.at[rows], method)(values, mode="drop", unique_indices=True, wrap_negative_indices=False)


def _fold_tiles(add_tile: Callable[[Total, _Tile], Total], start: Total, edges: Edges) -> Total:
    """Folds `add_tile` over every tile, tap by tap."""
    lines, capacity = edges.source.slots.shape
    size = min(_LARGEST_TILE, 1 << max((capacity // 64).bit_length(), 5), capacity)
    tiles = (jnp.clip(edges.counts, 0, capacity) + size - 1) // size
    ends = jnp.cumsum(tiles, dtype=jnp.int32)
    lanes = jnp.arange(size, dtype=jnp.int32)

    def step(tile: jax.Array, total: Total) -> Total:
        tap = (ends <= tile).sum(dtype=jnp.int32)
        begin = 0 if edges.starts is None else edges.starts[tap]
        wanted = begin + (tile - ends[tap] + tiles[tap]) * size
        first = jnp.minimum(wanted, capacity - size)
        exists = (first + lanes >= wanted) & (first + lanes < begin + edges.counts[tap])

        def cut(array: jax.Array) -> jax.Array:
            return lax.dynamic_slice(array, (tap % lines, first), (1, size))[0]

        # Distinct out-of-range rows keep the scatters' promise of unique indices.
        spare = jnp.where(exists, 0, lanes)
        sources, targets = (pair_rows(side, cut(side.slots), exists) + spare for side in (edges.source, edges.target))
        weights = None if edges.weights is None else jnp.where(exists, cut(edges.weights), 0)[:, None]
        return add_tile(total, _Tile(tap, sources, targets, weights, jnp.where(exists, first, capacity) + lanes))

    return lax.fori_loop(jnp.int32(0), ends[-1], step, start)
