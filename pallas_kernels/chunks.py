"""Cuts segments of any lengths into a fixed number of chunks, so that no program has more work than another."""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.schedule import Segments

MOST_SEGMENTS = 2048  # a program holds a few vectors of this length


class Chunks:
    """Each chunk has whole tiles of one segment, and a segment's chunks follow each other. The last may be empty.

    It runs inside a Pallas program as well as outside, so it picks from a vector by summing.

    Args:
        segments: followed by any number of empty ones.
        tile_rows: the entries in a tile.
        spare: how many more chunks there are than segments, not counting those added empty ones.
    """

    def __init__(self, segments: Segments, tile_rows: int, spare: jax.Array | int) -> None:
        tiles = ceiling(segments.counts, tile_rows)
        # Each segment rounds up by less than one chunk.
        self.steps = jnp.maximum(ceiling(tiles.sum(dtype=jnp.int32), spare + 1), 1)
        self._segments, self._size = segments, self.steps * tile_rows
        self._numbers = jnp.arange(len(tiles), dtype=jnp.int32)
        self._shares = ceiling(tiles, self.steps)
        self._firsts = jnp.cumsum(self._shares, dtype=jnp.int32) - self._shares

    def entries_of(self, chunk: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """A chunk's segment, its first entry and its number of entries."""
        own = (chunk >= self._firsts) & (chunk < self._firsts + self._shares)
        skipped = (chunk - self._firsts) * self._size
        starts, counts = self._segments.starts + skipped, jnp.minimum(self._segments.counts - skipped, self._size)
        return _pick(self._numbers, own), _pick(starts, own), _pick(counts, own)

    def chunks_of(self, segment: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A segment's first chunk and its number of chunks."""
        return _pick(self._firsts, self._numbers == segment), _pick(self._shares, self._numbers == segment)


def ceiling(values: jax.Array, divisor: jax.Array | int) -> jax.Array:
    """The quotient of numbers that are not negative, rounded up."""
    return lax.div(values + divisor - 1, jnp.int32(divisor))


def _pick(values: jax.Array, chosen: jax.Array) -> jax.Array:
    return jnp.where(chosen, values, 0).sum(dtype=jnp.int32)
