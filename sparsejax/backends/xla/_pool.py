"""Max pooling and its gradient, tile by tile. `backends.reference` defines them."""

import jax
import jax.numpy as jnp

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.rows import clipped_rows
from sparsejax.backends._backend import Call
from sparsejax.backends.xla._tiles import Tile, add_to_rows, fold_tiles, set_rows


def max_pool(
    call: Call, features: jax.Array, fault: jax.Array, edges: Edges, *, with_winners: bool
) -> tuple[jax.Array, jax.Array | None]:
    def add_tile(state: tuple[jax.Array, jax.Array], tile: Tile) -> tuple[jax.Array, jax.Array]:
        value = clipped_rows(features, tile.sources)
        best, winner = (clipped_rows(array, tile.targets) for array in state)
        wins = (winner < 0) | (~(value <= best) & (best == best))
        return (
            set_rows(state[0], tile.targets, jnp.where(wins, value, best)),
            set_rows(state[1], tile.targets, jnp.where(wins, tile.sources[:, None], winner)),
        )

    shape = (edges.target.capacity, features.shape[1])
    best, winners = fold_tiles(add_tile, (jnp.zeros(shape, features.dtype), jnp.full(shape, -1, jnp.int32)), edges)
    return Epilogue(fault).finish(best, edges.target.mask()), winners if with_winners else None


def unpool(call: Call, values: jax.Array, winners: jax.Array, fault: jax.Array, edges: Edges) -> jax.Array:
    def add_tile(total: jax.Array, tile: Tile) -> jax.Array:
        won = clipped_rows(winners, tile.sources) == tile.targets[:, None]
        return add_to_rows(
            total, tile.targets, jnp.where(won, clipped_rows(values, tile.sources), 0).astype(total.dtype)
        )

    total = fold_tiles(add_tile, jnp.zeros(call.results.shape, accumulator_dtype(values.dtype)), edges)
    return Epilogue(fault, dtype=values.dtype).finish(total, edges.target.mask())
