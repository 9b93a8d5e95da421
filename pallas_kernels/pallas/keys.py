"""Sites as sort keys of two 32-bit words, inside a program.

A site is `[sample, *coordinates]`. Each field takes the bits that its range in a box needs, and the last is the lowest.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.pallas import blocks

PADDING = np.uint32(0xFFFFFFFF)


class Key(NamedTuple):
    high: jax.Array
    low: jax.Array

    @classmethod
    def load(cls, ref: Any, slots: blocks.Span) -> Self:
        """From keys `[2, N]`."""
        return cls(*(blocks.load_vector(ref, slots, PADDING, word) for word in range(2)))

    def where(self, valid: jax.Array) -> "Key":
        return Key(*(jnp.where(valid, word, PADDING) for word in self))

    def moved(self, cells: jax.Array) -> "Key":
        """Along the last axis, to a site in the same box."""
        return Key(self.high, self.low + lax.bitcast_convert_type(cells, jnp.uint32))

    def is_site(self) -> jax.Array:
        return (self.high & self.low) != PADDING

    def equals(self, other: Self) -> jax.Array:
        return (self.high == other.high) & (self.low == other.low)

    def is_before(self, other: Self) -> jax.Array:
        return (self.high < other.high) | ((self.high == other.high) & (self.low < other.low))


class Box:
    """The least and the greatest value of each field."""

    def __init__(self, least: list[jax.Array], greatest: list[jax.Array]) -> None:
        self.least, self.greatest = least, greatest
        self._widths = [blocks.bit_length(high - low) for low, high in zip(least, greatest, strict=True)]
        self._shifts = [sum(self._widths[field + 1 :], jnp.int32(0)) for field in range(len(least))]

    @classmethod
    def load(cls, ref: Any) -> Self:
        """From an array `[2, fields]`."""
        return cls(*([ref[end, field] for field in range(ref.shape[1])] for end in range(2)))

    def store(self, ref: Any, when: jax.Array) -> None:
        fields = blocks.span(0, pl.next_power_of_2(len(self.least)), len(self.least)).only(when)
        for end, values in enumerate((self.least, self.greatest)):
            vector = sum(jnp.where(fields.indices == field, value, 0) for field, value in enumerate(values))
            blocks.store_vector(ref, fields, vector, end)

    def holds(self, site: list[jax.Array]) -> jax.Array:
        bounds = zip(site, self.least, self.greatest, strict=True)
        return functools.reduce(jnp.logical_and, [(field >= low) & (field <= high) for field, low, high in bounds])

    def pack(self, site: list[jax.Array]) -> Key:
        high = low = jnp.zeros(site[0].shape, jnp.uint32)
        for field, least, shift in zip(site, self.least, self._shifts, strict=True):
            offset = lax.bitcast_convert_type(field - least, jnp.uint32)
            high, low = high | _shifted(offset, shift, 32), low | _shifted(offset, shift, 0)
        return Key(high, low)

    def unpack(self, key: Key) -> list[jax.Array]:
        site = []
        for least, width, shift in zip(self.least, self._widths, self._shifts, strict=True):
            bits = _shifted(key.low, 0, shift) | _shifted(key.high, 32, shift)
            site.append(
                lax.bitcast_convert_type(bits & (_shifted(jnp.ones_like(bits), width, 0) - 1), jnp.int32) + least
            )
        return site


@jax.jit(inline=True)  # a plan calls it dozens of times, and so traces it once
def _shifted(word: jax.Array, up: jax.Array | int, down: jax.Array | int) -> jax.Array:
    """By `up - down` bits. Triton leaves a shift of 32 or more undefined."""
    left, right = (jnp.clip(count, 0, 31).astype(jnp.uint32) for count in (up - down, down - up))
    return jnp.where((up - down < 32) & (down - up < 32), word << left >> right, jnp.zeros_like(word))
