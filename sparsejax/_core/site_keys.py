"""Sites as 64-bit sort keys, held in two 32-bit words so that they work with x64 off.

A site is a column `[sample, *coordinates]`. A box is `[2, 1 + D]`: the least and greatest value of each field.
Each field takes just the bits that the box needs. That wastes under one bit for each of five fields at most,
so a box of 2^60 cells fits in 64 bits and leaves the all-ones key free to mark padding.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core.rows import clipped_rows

COORDINATE_LIMIT = 2**30
PADDING = np.uint32(0xFFFFFFFF)


class Sites(NamedTuple):
    """Distinct sites, sorted."""

    keys: jax.Array  # [2, rows]; padding last
    box: jax.Array  # [2, 1 + ndim]
    needed: jax.Array  # []; how many there are, which may be more than the rows


def _unsigned(values: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(values, jnp.uint32)


def _layout(box: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
    """The width and the shift of each field, in bits."""
    widths = list(32 - lax.clz(_unsigned(box[1] - box[0])))
    return widths, [sum(widths[field + 1 :], jnp.uint32(0)) for field in range(len(widths))]


def pack(fields: list[jax.Array], box: jax.Array, valid: jax.Array | bool = True) -> jax.Array:
    """Keys `[2, ...]`, high word first, for int32 fields that broadcast together and lie in `box`."""
    _, shifts = _layout(box)
    high = low = jnp.uint32(0)
    for field, least, shift in zip(fields, box[0], shifts, strict=True):
        offset = _unsigned(field - least)
        # An unsigned shift of 32 or more gives 0, which is what a wrapped "negative" shift must give.
        high = high | (offset << (shift - 32)) | (offset >> (32 - shift))
        low = low | (offset << shift)
    return jnp.stack([jnp.where(valid, high, PADDING), jnp.where(valid, low, PADDING)])


def unpack(keys: jax.Array, box: jax.Array) -> list[jax.Array]:
    high, low = keys
    fields = []
    for least, width, shift in zip(box[0], *_layout(box), strict=True):
        bits = (low >> shift) | (high << (32 - shift)) | (high >> (shift - 32))
        offset = bits & ((jnp.uint32(1) << width) - 1)
        fields.append(lax.bitcast_convert_type(offset, jnp.int32) + least)
    return fields


def inside(fields: list[jax.Array], box: jax.Array) -> jax.Array:
    result = jnp.bool_(True)
    for field, least, greatest in zip(fields, *box, strict=True):
        result = result & (field >= least) & (field <= greatest)
    return result


def is_site(keys: jax.Array) -> jax.Array:
    return (keys[0] != PADDING) | (keys[1] != PADDING)


def equal(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a[0] == b[0]) & (a[1] == b[1])


def take(keys: jax.Array, slots: jax.Array) -> jax.Array:
    return jnp.stack([clipped_rows(word, slots) for word in keys])


def sort(high: jax.Array, low: jax.Array, *, by_word: bool) -> tuple[jax.Array, jax.Array]:
    """Sorts keys `[N]`. `by_word` takes two passes, since XLA has a GPU's radix sort only for one key and one value."""
    if by_word:
        low, high = lax.sort((low, high), num_keys=1, is_stable=False)
    high, low = lax.sort((high, low), num_keys=1 if by_word else 2, is_stable=by_word)
    return high, low


def sort_with_order(high: jax.Array, low: jax.Array, *, by_word: bool) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A stable `sort`, which also gives the index that each key had."""
    order = jnp.arange(len(low), dtype=jnp.int32)
    if not by_word:
        high, low, order = lax.sort((high, low, order), num_keys=2, is_stable=True)
        return high, low, order
    _, order = lax.sort((low, order), num_keys=1, is_stable=True)
    high, order = lax.sort((clipped_rows(high, order), order), num_keys=1, is_stable=True)
    return high, clipped_rows(low, order), order


def lower_bound(keys: jax.Array, queries: jax.Array, unroll: bool = False) -> jax.Array:
    """For each query, how many of the sorted, non-empty `keys` are smaller."""
    size = keys.shape[1]

    def narrow(below: jax.Array, step: jax.Array) -> tuple[jax.Array, None]:
        trial = below + step
        high, low = take(keys, trial - 1)
        smaller = (high < queries[0]) | ((high == queries[0]) & (low < queries[1]))
        return jnp.where(smaller & (trial <= size), trial, below), None

    start = jnp.zeros_like(queries[0] | keys[0, 0], jnp.int32)  # varies over the same mesh axes as both
    steps = 1 << np.arange(size.bit_length(), dtype=np.int32)[::-1]
    return lax.scan(narrow, start, jnp.asarray(steps), unroll=unroll)[0]


def too_many_cells(box: jax.Array) -> jax.Array:
    """Whether the box holds more than 2^60 cells, exactly."""
    extents = _unsigned(box[1] - box[0]) + 1
    high, low = jnp.uint32(0), jnp.uint32(1)
    for extent in extents:
        high, low = high * extent + _product_high_word(low, extent), low * extent
    wrapped = math.prod(extents.astype(jnp.float32)) > 2.0**62
    return wrapped | (high > 2**28) | ((high == 2**28) & (low > 0))


def _product_high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    first = a_high * b_low + ((a_low * b_low) >> 16)
    second = a_low * b_high + (first & 0xFFFF)
    return a_high * b_high + (first >> 16) + (second >> 16)
