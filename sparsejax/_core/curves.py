"""Each site's place along a space-filling curve."""

import jax
import jax.numpy as jnp
from jax import lax

ORDERS = ("z", "z-trans", "hilbert", "hilbert-trans")
_WORD_BITS = 30  # a place is two words, each of which is in range as a coordinate


def deepest(ndim: int, batch_size: int) -> int:
    """The greatest depth at which the places and samples still sort as the sites of one grid."""
    return min((2 * _WORD_BITS - (batch_size - 1).bit_length()) // ndim, _WORD_BITS)


def places(coords: jax.Array, depth: jax.Array, order: str, levels: int) -> jax.Array:
    """int32 `[N, 2]`, high word first, for `coords [N, D]` from 0 to below `2**depth`. `levels` bounds the depth."""
    columns = list(coords.T)
    if order.endswith("-trans"):
        columns[:2] = columns[:2][::-1]
    hilbert = order.startswith("hilbert")

    def descend(state: list[jax.Array], level: jax.Array) -> tuple[list[jax.Array], None]:
        """Appends each axis's bit at this level."""
        high, low, *columns = state
        if hilbert:
            columns = _turned(columns, level, jnp.where(level < depth, (1 << level) - 1, 0))
        for column in columns:
            bit = (column >> level) & 1
            bit = bit ^ (low & 1) if hilbert else bit  # the turned bits are the Gray code of Hilbert's
            high, low = (high << 1) | (low >> (_WORD_BITS - 1)), ((low << 1) | bit) & (2**_WORD_BITS - 1)
        return [high, low, *columns], None

    zeros = jnp.zeros_like(columns[0] + depth)  # varies over the same mesh axes as both
    start = [zeros, zeros, *(column + zeros for column in columns)]
    return jnp.stack(lax.scan(descend, start, jnp.arange(levels, dtype=jnp.int32)[::-1])[0][:2], 1)


def _turned(columns: list[jax.Array], level: jax.Array, below: jax.Array) -> list[jax.Array]:
    """One level of Skilling's transform, which turns and mirrors the bits `below` as the cell at this level asks."""
    columns = list(columns)
    for axis in range(len(columns)):
        is_set = (columns[axis] >> level) & 1 == 1
        exchanged = jnp.where(is_set, 0, (columns[0] ^ columns[axis]) & below)
        columns[axis] ^= exchanged
        columns[0] ^= jnp.where(is_set, below, exchanged)
    return columns
