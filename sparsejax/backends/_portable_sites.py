"""The kernels that find and sort sites, in plain JAX."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import site_keys
from sparsejax._core.rows import compact
from sparsejax._core.site_keys import COORDINATE_LIMIT
from sparsejax._core.window import Window, tap_period


class Sites(NamedTuple):
    """Distinct sites, sorted."""

    keys: jax.Array  # [2, rows]; padding last
    box: jax.Array  # [2, 1 + ndim]
    needed: jax.Array  # []; how many there are, which may be more than the rows


def sort_sites(coords: jax.Array, batch: jax.Array, mask: jax.Array, *, batch_size: int) -> Sequence[jax.Array]:
    """The `Sites` of the active rows, all rows in sorted order, and the site of each of those (`N` for padding).

    The sort is stable, with padding last. Rows out of range, which are faults, move to the border.
    """
    columns = list(jnp.clip(coords, -COORDINATE_LIMIT, COORDINATE_LIMIT).T)
    box = _bounding_box(columns, columns, mask, batch_size)
    keys = site_keys.pack([jnp.clip(batch, 0, batch_size - 1), *columns], box, mask)
    high, low, order = lax.sort((*keys, jnp.arange(len(mask), dtype=jnp.int32)), num_keys=2, is_stable=True)
    sites, numbers = _distinct(jnp.stack([high, low]), box, len(mask))
    return *sites, order, numbers


def reach_sites(
    keys: jax.Array,
    box: jax.Array,
    *,
    window: Window,
    transposed: bool,
    batch_size: int,
    out_shape: tuple[int, ...] | None,
    capacity: int,
) -> Sequence[jax.Array]:
    """The `Sites` that have an edge to a sorted grid, and its first slot that reaches out of range (or `N`)."""
    sample, *columns = site_keys.unpack(keys, box)
    ndim, size = len(columns), len(sample)

    # Axes are independent, so each lists its own candidates, `[choices, N]`, and the keys are their product.
    candidates, valids, lows, highs = [], [], [], []
    reaches, too_far = site_keys.is_site(keys), jnp.zeros(size, bool)
    for axis, column in enumerate(columns):
        reached, valid = (_fine_candidates if transposed else _coarse_candidates)(column, window, axis)
        if out_shape is not None:
            valid &= (reached >= 0) & (reached < out_shape[axis])
        reaches &= valid.any(0)
        too_far |= (valid & (abs(reached) > COORDINATE_LIMIT)).any(0)
        reached = jnp.clip(reached, -COORDINATE_LIMIT, COORDINATE_LIMIT)
        lows.append(jnp.where(valid, reached, COORDINATE_LIMIT).min(0))
        highs.append(jnp.where(valid, reached, -COORDINATE_LIMIT).max(0))
        others = [other for other in range(ndim) if other != axis]
        candidates.append(jnp.expand_dims(reached, others))
        valids.append(jnp.expand_dims(valid, others))

    box = _bounding_box(lows, highs, reaches, batch_size)
    exists = jnp.expand_dims(reaches, range(ndim))
    for valid in valids:
        exists = exists & valid
    keys = site_keys.pack([jnp.expand_dims(sample, range(ndim)), *candidates], box, exists)
    sites, _ = _distinct(jnp.stack(lax.sort(tuple(keys.reshape(2, -1)), num_keys=2, is_stable=False)), box, capacity)
    return *sites, jnp.where(reaches & too_far, jnp.arange(size, dtype=jnp.int32), size).min()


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


def _fine_candidates(coarse: jax.Array, window: Window, axis: int) -> tuple[jax.Array, jax.Array]:
    size, _, _, dilation = window.axes()[axis]
    fine = window.first_fine(coarse, axis)[None] + dilation * np.arange(size, dtype=np.int32)[:, None]
    return fine, jnp.ones(fine.shape, bool)


def _coarse_candidates(fine: jax.Array, window: Window, axis: int) -> tuple[jax.Array, jax.Array]:
    size, stride, padding, dilation = window.axes()[axis]
    period = min(tap_period(stride, dilation), size)
    first_taps = np.arange(period, dtype=np.int32)[:, None]
    divides = (fine[None] + padding - dilation * first_taps) % stride == 0
    taps = jnp.where(divides, first_taps, size).min(0)[None] + np.arange(0, size, period, dtype=np.int32)[:, None]
    return (fine[None] + padding - dilation * jnp.minimum(taps, size - 1)) // stride, taps < size
