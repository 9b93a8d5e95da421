"""The kernels that find and sort sites."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import site_keys
from sparsejax._core.arguments import INT32_MAX
from sparsejax._core.rows import compact
from sparsejax._core.site_keys import COORDINATE_LIMIT, Sites
from sparsejax._core.window import Window
from sparsejax.backends._backend import Call
from sparsejax.backends.reference._runs import reached_runs

_LEAST_CLASSES_AT_ONCE = 8  # all that a window of size 3 and stride 2 has in three dimensions
_MANY_TURNS = 64


def sort_sites(
    call: Call, coords: jax.Array, batch: jax.Array, mask: jax.Array, *, batch_size: int
) -> tuple[Sites, jax.Array, jax.Array]:
    """The distinct sites of `N` rows, all rows in sorted order, and the site of each of those (`N` for padding).

    The sort is stable, with padding last. Rows out of range, which are faults, move to the border.
    """
    columns = list(jnp.clip(coords, -COORDINATE_LIMIT, COORDINATE_LIMIT).T)
    box = _bounding_box(columns, columns, mask, batch_size)
    keys = site_keys.pack([jnp.clip(batch, 0, batch_size - 1), *columns], box, mask)
    high, low, order = site_keys.sort_with_order(*keys, by_word=call.platform == "cuda")
    sites, numbers = _distinct(jnp.stack([high, low]), box, len(mask))
    return sites, order, numbers


def reach_sites(
    call: Call,
    keys: jax.Array,
    box: jax.Array,
    *,
    window: Window,
    transposed: bool,
    batch_size: int,
    out_shape: tuple[int, ...] | None,
    capacity: int,
) -> tuple[Sites, jax.Array]:
    """The first `capacity` sites with an edge to a sorted grid, and its first slot that reaches out of range (or `N`).

    The cells of the other lattice are coloured in a repeating pattern, in which no site reaches two cells of one
    *class*. So a class has at most `N` candidates, and no two classes share a site. A few classes at a time are merged
    into the result, which keeps the memory in proportion to the input and the capacity, and the count exact.
    """
    sample, *columns = site_keys.unpack(keys, box)
    size, pattern = len(sample), window.reach(transposed)
    runs = reached_runs(columns, window, transposed, out_shape)
    reaches = site_keys.is_site(keys) & jnp.stack([along.length > 0 for along in runs]).all(0)
    lows, highs = [along.first for along in runs], [along.last for along in runs]
    too_far = (abs(jnp.stack(lows + highs)) > COORDINATE_LIMIT).any(0)
    box = _bounding_box(list(map(_in_range, lows)), list(map(_in_range, highs)), reaches, batch_size)

    classes = math.prod(pattern)

    def candidates(numbers: jax.Array) -> jax.Array:
        """The keys `[2, len(numbers) * N]` of each site's cell in each of these classes."""
        fields, exists = [sample[None]], reaches[None] & (numbers < classes)[:, None]
        for along, period, colours in zip(runs, pattern, jnp.unravel_index(numbers, pattern), strict=True):
            steps = (colours[:, None] - (along.first // along.step)[None]) % period
            fields.append(_in_range(along.first[None] + steps * along.step))
            exists &= steps < along.length[None]
        return site_keys.pack(fields, box, exists).reshape(2, -1)

    at_once = classes_at_once(classes, size, capacity)
    lanes = jnp.arange(at_once, dtype=jnp.int32)

    def merged(*parts: jax.Array) -> Sites:
        words = site_keys.sort(*jnp.concatenate(parts, 1), by_word=call.platform == "cuda")
        return _distinct(jnp.stack(words), box, capacity)[0]

    def add_classes(turn: jax.Array, sites: Sites) -> Sites:
        more = merged(sites.keys, candidates(turn * at_once + lanes))
        added = more.needed - jnp.minimum(sites.needed, capacity)
        return more._replace(needed=sites.needed + jnp.minimum(added, INT32_MAX - sites.needed))

    if at_once == classes:
        sites = merged(candidates(lanes))
    else:
        none = Sites(jnp.full((2, capacity), site_keys.PADDING), box, jnp.int32(0))
        turns = -(-classes // at_once)
        if turns > _MANY_TURNS and transposed and all(d * (k - 1) < s for k, s, _, d in window.axes()):
            # No two windows overlap, so the count is a sum. If it overflows, any sites will do for the faulty grid.
            needed = _saturating_sum(jnp.where(reaches, math.prod(along.length for along in runs), 0))
            sites = lax.fori_loop(
                jnp.int32(0), jnp.where(needed > capacity, 1, jnp.int32(turns)), add_classes, none
            )._replace(needed=needed)
        else:
            sites = lax.fori_loop(jnp.int32(0), jnp.int32(turns), add_classes, none)
    return sites, jnp.where(reaches & too_far, jnp.arange(size, dtype=jnp.int32), size).min()


def classes_at_once(classes: int, rows: int, capacity: int) -> int:
    return min(max(_LEAST_CLASSES_AT_ONCE, 2 * capacity // rows), classes)


_in_range = functools.partial(jnp.clip, min=-COORDINATE_LIMIT, max=COORDINATE_LIMIT)


def _saturating_sum(counts: jax.Array) -> jax.Array:
    total = counts.sum(dtype=jnp.int32)
    return jnp.where((total < 0) | (counts.sum(dtype=jnp.float32) > 3e9), INT32_MAX, total)


def _distinct(keys: jax.Array, box: jax.Array, capacity: int) -> tuple[Sites, jax.Array]:
    new = site_keys.is_site(keys) & ~jnp.pad(site_keys.equal(keys[:, 1:], keys[:, :-1]), (1, 0))
    seen = jnp.cumsum(new, dtype=jnp.int32)
    sites = Sites(jnp.stack([compact(word, new, capacity, site_keys.PADDING) for word in keys]), box, seen[-1])
    return sites, jnp.where(site_keys.is_site(keys), seen - 1, len(new))


def _bounding_box(lows: list[jax.Array], highs: list[jax.Array], valid: jax.Array, batch_size: int) -> jax.Array:
    """The box of the valid rows, given each axis's least and greatest coordinate `[N]` for every row."""
    least = jnp.where(valid[None], jnp.stack(lows), COORDINATE_LIMIT).min(1)
    greatest = jnp.where(valid[None], jnp.stack(highs), -COORDINATE_LIMIT).max(1)
    box = jnp.where(least[0] <= greatest[0], jnp.stack([least, greatest]), 0)
    return jnp.concatenate([np.array([[0], [batch_size - 1]], np.int32), box], axis=1)
