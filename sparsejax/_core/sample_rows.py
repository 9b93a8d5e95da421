"""What a kernel sees of a grid when it works on each sample's rows."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.pytree import PyTree, static
from sparsejax._core.rows import gather_rows, owners

_LARGEST_TILE = 256


class SampleTiles(NamedTuple):
    """The active rows, in tiles that each hold one sample's.

    Summing tiles first keeps long sums accurate and needs no atomics, and no sample's NaN reaches another.
    """

    rows: jax.Array  # [tiles, size]; past the end for an empty lane
    filled: jax.Array  # [tiles, size, 1]
    samples: jax.Array  # [tiles], rising; the number of samples for an empty tile

    def gather(self, features: jax.Array) -> jax.Array:
        """`[capacity, C]` to `[tiles, size, C]`, in the accumulator's dtype and with zeros in the empty lanes."""
        return gather_rows(features, self.rows, unique=True).astype(accumulator_dtype(features.dtype))


class SampleRows(PyTree):
    """Which rows are active, and whose they are. With no `batch`, they all count as one sample's.

    Attributes:
        mask: bool `[capacity]`.
        batch: `[capacity]`, each active row's sample. One that is out of range counts as the nearest.
        order: `[capacity]`, the active rows of each sample in turn, and then the padding.
        samples: how many there are.
    """

    mask: jax.Array
    batch: jax.Array | None = None
    order: jax.Array | None = None
    samples: int = static(default=1)

    def numbers(self) -> jax.Array:
        """Each row's sample, or `samples` in the padding."""
        sample = 0 if self.batch is None else jnp.clip(self.batch, 0, self.samples - 1)
        return jnp.where(self.mask, sample, jnp.int32(self.samples))

    def counts(self) -> jax.Array:
        """Each sample's active rows, `[samples]`."""
        return jnp.zeros(self.samples, jnp.int32).at[self.numbers()].add(1, mode="drop")

    def tiles(self) -> SampleTiles:
        """It takes an `order`, and at least one row."""
        assert self.order is not None
        capacity, counts = len(self.mask), self.counts()
        size = min(max(capacity // (4 * self.samples), 1), _LARGEST_TILE)  # at most a quarter as many empty lanes
        tiles = (counts + size - 1) // size
        slot_ends, tile_ends = jnp.cumsum(jnp.stack([counts, tiles]), 1, jnp.int32)
        numbers = jnp.arange(min(capacity // size + self.samples, capacity), dtype=jnp.int32)
        samples = owners(tile_ends, len(numbers))
        first = gather_rows(slot_ends - counts - (tile_ends - tiles) * size, samples) + numbers * size
        slots = first[:, None] + jnp.arange(size, dtype=jnp.int32)[None]
        filled = slots < gather_rows(slot_ends, samples)[:, None]
        return SampleTiles(jnp.where(filled, gather_rows(self.order, slots), capacity), filled[..., None], samples)
