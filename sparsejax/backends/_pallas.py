"""Hands a plan's edges to the Pallas kernels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gather_matmul import gather_matmul
from pallas_kernels.pair_products import pair_products
from pallas_kernels.schedule import Schedule, make_schedule
from pallas_kernels.tiles import Tiles, choose_tiles
from sparsejax.backends._edges import Edges, pair_rows


def conv(
    features: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    edges: Edges,
    *,
    groups: int,
    precision: Any,
    interpret: bool = False,
) -> jax.Array:
    tiles = _tiles(features, kernel.shape[2], groups)
    return gather_matmul(
        features,
        kernel,
        bias,
        schedule(edges, tiles.rows),
        rows=len(edges.target.rows),
        groups=groups,
        tiles=tiles,
        precision=precision,
        interpret=interpret,
    )


def kernel_grad(
    features: jax.Array,
    cotangent: jax.Array,
    edges: Edges,
    *,
    groups: int,
    precision: Any,
    interpret: bool = False,
) -> jax.Array:
    sources, targets = (pair_rows(side, side.slots, _exists(edges)) for side in (edges.source, edges.target))
    return pair_products(
        features,
        cotangent,
        sources,
        targets,
        edges.counts,
        groups=groups,
        tiles=_tiles(features, cotangent.shape[1], groups),
        precision=precision,
        interpret=interpret,
    )


def schedule(edges: Edges, tile_rows: int) -> Schedule:
    source, target, counts = edges
    capacity, exists = len(target.rows), _exists(edges)
    taps = lax.broadcasted_iota(jnp.int32, exists.shape, 0)
    table = jnp.full((len(counts), capacity), -1, jnp.int32)
    table = table.at[taps, jnp.where(exists, target.slots, capacity)].set(
        pair_rows(source, source.slots, exists), mode="drop"
    )
    return make_schedule(table, target.rows, jnp.arange(capacity, dtype=jnp.int32) < target.active, tile_rows)


def _exists(edges: Edges) -> jax.Array:
    return lax.broadcasted_iota(jnp.int32, edges.source.slots.shape, 1) < edges.counts[:, None]


def _tiles(features: jax.Array, outputs: int, groups: int) -> Tiles:
    inputs = features.shape[1]
    if inputs == outputs == groups:
        return choose_tiles(features.dtype, 1, outputs)
    return choose_tiles(features.dtype, inputs // groups, outputs // groups)
