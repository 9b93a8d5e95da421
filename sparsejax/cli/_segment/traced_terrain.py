"""What `Terrain` computes, in the fixed shapes of an exported model: a loop takes one block at a time."""

import jax
import jax.numpy as jnp

from sparsejax.cli._segment import ground_filter, rasters
from sparsejax.cli._segment.terrain import BLOCK, REACH, cell_in_voxels


def heights_above_terrain(positions: jax.Array, mask: jax.Array, voxel_size: float) -> jax.Array:
    """`[n]` in voxels, for `positions [n, 3]` in voxels from their corner. It is 0 where `mask` is false."""
    cell, side = cell_in_voxels(voxel_size), BLOCK + 2 * REACH + 1
    places = positions / cell
    blocks = jnp.floor(places[:, :2] / BLOCK)

    def with_next_block(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        waiting, heights = state
        block = blocks[waiting.argmax()]
        own = waiting & (blocks == block[None]).all(1)
        near = mask & (abs(jnp.floor(places[:, :2]) + 0.5 - (block[None] + 0.5) * BLOCK) < BLOCK / 2 + REACH).all(1)
        corner = jnp.floor(places.min(0, initial=jnp.inf, where=near[:, None]))
        x, y, z = jnp.where(near[:, None], places - corner[None], 0).T
        cells = x.astype(jnp.int32) * side + y.astype(jnp.int32)
        lows = ground_filter.lowest_surface(cells, jnp.where(near, z, jnp.inf), side**2)
        surface = ground_filter.bare_surface(lows.reshape(side, side))
        return waiting & ~own, jnp.where(own, z - rasters.at_places(surface, x, y), heights)

    start = mask, jnp.zeros(len(mask), jnp.float32)
    return cell * jax.lax.while_loop(lambda state: state[0].any(), with_next_block, start)[1]
