"""From each sample's rows to one, and back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.rows import gather_rows, owners
from sparsejax._core.tracing import mesh_jit
from sparsejax._values.grid import Grid, finish_rows, single_grid
from sparsejax._values.segments import REDUCTIONS, reduce_runs, take_rows
from sparsejax._values.tensor import SparseTensor, floating_tensor

_LARGEST_TILE = 256


class SampleTiles(NamedTuple):
    """A grid's active rows, in tiles that each hold one sample's.

    Summing tiles first keeps long sums accurate and needs no atomics, and no sample's NaN reaches another.
    """

    rows: jax.Array  # [tiles, size]; past the end for an empty lane
    filled: jax.Array  # [tiles, size, 1]
    samples: jax.Array  # [tiles], rising; `batch_size` for an empty tile
    counts: jax.Array  # [batch_size]

    def gather(self, features: jax.Array) -> jax.Array:
        """`[capacity, C]` to `[tiles, size, C]`, in the accumulator's dtype."""
        return gather_rows(features, self.rows, unique=True).astype(accumulator_dtype(features.dtype))

    def scatter(self, tiled: jax.Array, capacity: int) -> jax.Array:
        lanes = jnp.arange(self.rows.size, dtype=jnp.int32)
        places = jnp.full(capacity, len(lanes), jnp.int32).at[self.rows.ravel()].set(lanes, mode="drop")
        return gather_rows(tiled.reshape(len(lanes), tiled.shape[2]), places, unique=True)

    def sum(self, tiled: jax.Array) -> jax.Array:
        """`[tiles, size, C]`, with zeros in the empty lanes, to `[batch_size, C]`."""
        return reduce_runs(tiled.sum(1), self.samples, len(self.counts), "sum")

    def mean(self, tiled: jax.Array) -> jax.Array:
        return self.sum(tiled) / jnp.maximum(self.counts, 1).astype(tiled.dtype)[:, None]

    def spread(self, values: jax.Array) -> jax.Array:
        """`[batch_size, C]` to `[tiles, 1, C]`."""
        return take_rows(values, self.samples, rising=True)[:, None]


def _samples(grid: Grid) -> jax.Array:
    """Each row's sample, or `batch_size` in the padding."""
    return jnp.where(grid.mask, jnp.clip(grid.batch, 0, grid.batch_size - 1), grid.batch_size)


def sample_counts(grid: Grid) -> jax.Array:
    """Each sample's active rows, `[batch_size]`."""
    return jnp.zeros(grid.batch_size, jnp.int32).at[_samples(grid)].add(1, mode="drop")


def sample_tiles(grid: Grid) -> SampleTiles:
    """For a grid with at least one row."""
    capacity, batch_size = grid.capacity, grid.batch_size
    size = min(max(capacity // (4 * batch_size), 1), _LARGEST_TILE)  # empty lanes stay under a quarter of the rows
    counts = sample_counts(grid)
    tiles = (counts + size - 1) // size
    slot_ends, tile_ends = jnp.cumsum(jnp.stack([counts, tiles]), 1, jnp.int32)
    numbers = jnp.arange(min(capacity // size + batch_size, capacity), dtype=jnp.int32)
    samples = owners(tile_ends, len(numbers))
    # The grid's sorted order has each sample's rows together.
    first = gather_rows(slot_ends - counts - (tile_ends - tiles) * size, samples) + numbers * size
    slots = first[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
    filled = slots < gather_rows(slot_ends, samples)[:, None]
    return SampleTiles(
        jnp.where(filled, gather_rows(grid._index.rows, slots), capacity), filled[..., None], samples, counts
    )


def global_pool(x: SparseTensor, reduce: str = "mean") -> jax.Array:
    """Reduces the active rows of each sample to one row, as a classifier's head needs.

    Args:
        x: a tensor with float features `[capacity, C]`.
        reduce: `"mean"` (the default), `"sum"` or `"max"`.

    Returns:
        `[batch_size, C]` in the features' dtype, with zeros for an empty sample. It is NaN if the grid has a fault.
    """
    x = floating_tensor("x", x)
    return _global_pool(x.features, x.grid, arguments.choice("reduce", reduce, REDUCTIONS))


@mesh_jit("reduce")
def _global_pool(features: jax.Array, grid: Grid, reduce: str) -> jax.Array:
    epilogue = Epilogue(grid._fault, dtype=features.dtype)
    if not features.size:
        return epilogue.finish(jnp.zeros((grid.batch_size, features.shape[1]), features.dtype))
    tiles = sample_tiles(grid)
    tiled = tiles.gather(features)
    if reduce == "max":
        lanes = lax.argmax(jnp.where(tiles.filled, lax.stop_gradient(tiled), -jnp.inf), 1, jnp.int32)
        chosen = lax.broadcasted_iota(jnp.int32, tiled.shape, 1) == lanes[:, None]
        # Finished first, so that a fault's NaN reaches the gradient of the rows that lose too.
        best = jnp.where(chosen, Epilogue(grid._fault).finish(tiled), 0).sum(1)
        result = reduce_runs(best, tiles.samples, grid.batch_size, "max")
    else:
        result = tiles.sum(tiled) if reduce == "sum" else tiles.mean(tiled)
    return epilogue.finish(result)


def broadcast(values: ArrayLike, grid: Grid) -> jax.Array:
    """Gives each active row the values of its sample, as a time step's embedding or a gate from `global_pool` needs.

    Args:
        values: `[batch_size, C]`.
        grid: the sites.

    Returns:
        `[capacity, C]` in the dtype of `values`, with zeros in the padding. Floats are NaN if the grid has a fault.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [0]], [0, 0, 1], batch_size=2)
        >>> (x - sj.broadcast(sj.global_pool(x), x.grid)).features[:, 0].tolist()
        [-1.0, 1.0, 0.0]
    """
    return _broadcast(arguments.features("values", values, (single_grid("grid", grid).batch_size, "C")), grid)


@mesh_jit()
def _broadcast(values: jax.Array, grid: Grid) -> jax.Array:
    take = take_rows if jnp.issubdtype(values.dtype, jnp.floating) else gather_rows
    return finish_rows(take(values, _samples(grid)), grid)
