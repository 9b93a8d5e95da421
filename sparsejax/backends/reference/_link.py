"""The kernel that finds each tap's pairs."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import site_keys
from sparsejax._core.rows import fit_rows
from sparsejax._core.window import Window
from sparsejax.backends._backend import Call
from sparsejax.backends.reference._runs import coarse_runs

Pairs = tuple[jax.Array, jax.Array, jax.Array]
_SORT_COST = 8  # of a candidate that must be sorted by tap, in candidates that come in order


def link(
    call: Call,
    fine_keys: jax.Array,
    fine_box: jax.Array,
    coarse_keys: jax.Array,
    coarse_box: jax.Array,
    *,
    window: Window,
) -> Pairs:
    """The pairs between two sorted grids, as `Edges` holds them: fine slots, coarse slots and the taps' starts."""
    grids = fine_keys, fine_box, coarse_keys, coarse_box
    fine_rows, coarse_rows = fine_keys.shape[1], coarse_keys.shape[1]
    capacity = window.most_pairs(fine_rows, coarse_rows)
    if looks_from_fine(window, fine_rows, coarse_rows):
        return _from_fine(*grids, window, capacity)
    return _from_coarse(*grids, window, capacity, at_once=call.platform == "cuda")


def looks_from_fine(window: Window, fine_rows: int, coarse_rows: int) -> bool:
    """Whether so many cells of the windows must be empty that it costs less to start from the fine sites."""
    return window.taps * coarse_rows > _SORT_COST * fine_rows * math.prod(window.reach(False))


def strips(window: Window) -> tuple[int, np.ndarray]:
    """How many taps one search serves, and the offset `[strips, D]` of the first tap of each such strip.

    Undilated taps along the last axis are neighbours in sorted order.
    """
    strip = window.kernel_size[-1] if window.dilation[-1] == 1 else 1
    taps = np.array(list(itertools.product(*map(range, window.kernel_size))), np.int32)
    return strip, taps[::strip] * np.array([window.dilation], np.int32)


def holding_windows(
    fine_keys: jax.Array, fine_box: jax.Array, window: Window
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """All `[fine rows, most windows]`: the coarse site and tap of each window, and whether it holds the fine site."""
    sample, *fine = site_keys.unpack(fine_keys, fine_box)
    choices = np.array(list(itertools.product(*map(range, window.reach(False)))), np.int32).T
    site, taps, found = [sample[:, None]], jnp.int32(0), site_keys.is_site(fine_keys)[:, None]
    for axis, (size, stride, padding, dilation) in enumerate(window.axes()):
        along, steps = coarse_runs(fine[axis], window, axis), choices[axis][None]
        site.append(along.first[:, None] + steps * along.step)
        taps = taps * size + (fine[axis][:, None] + padding - stride * site[-1]) // dilation
        found &= steps < along.length[:, None]
    return site, taps, found


def _from_coarse(
    fine_keys: jax.Array,
    fine_box: jax.Array,
    coarse_keys: jax.Array,
    coarse_box: jax.Array,
    window: Window,
    capacity: int,
    at_once: bool,
) -> Pairs:
    """Looks in every cell of every window. `at_once` does it in a few large kernels with no loop, which suits a GPU."""
    sample, *coarse = site_keys.unpack(coarse_keys, coarse_box)
    corner = [window.first_fine(coordinate, axis) for axis, coordinate in enumerate(coarse)]
    strip, offsets = strips(window)
    strip_offsets = jnp.asarray(offsets)

    def search_strip(offset: jax.Array) -> jax.Array:
        """The fine slot `[strip, coarse rows]` at each tap of each window, or -1."""
        *leading, last = [sample] + [start + step for start, step in zip(corner, offset, strict=True)]

        def search_tap(slot: jax.Array, step: jax.Array) -> tuple[jax.Array, jax.Array]:
            site = [*leading, last + step]
            found = site_keys.equal(site_keys.take(fine_keys, slot), site_keys.pack(site, fine_box))
            found &= site_keys.inside(site, fine_box) & site_keys.is_site(coarse_keys)
            return slot + found.astype(jnp.int32), jnp.where(found, slot, -1)

        first = site_keys.pack([*leading, jnp.clip(last, fine_box[0, -1], fine_box[1, -1])], fine_box)
        slot = site_keys.lower_bound(fine_keys, first, at_once)
        return lax.scan(search_tap, slot, jnp.arange(strip, dtype=jnp.int32), unroll=at_once)[1]

    def append(pairs: Pairs, table: jax.Array) -> tuple[Pairs, jax.Array]:
        """Adds the pairs in some taps' `table [taps, coarse rows]`, and returns where each of those taps ends."""
        fine_slots, coarse_slots, so_far = pairs
        found = table >= 0
        in_tap = jnp.cumsum(found, 1, jnp.int32)
        ends = so_far + jnp.cumsum(in_tap[:, -1], dtype=jnp.int32)
        places = jnp.where(found, (ends - in_tap[:, -1])[:, None] + in_tap - 1, capacity)
        fine_slots, coarse_slots = (
            slots.at[places].set(values, mode="drop", wrap_negative_indices=False)
            for slots, values in ((fine_slots, table), (coarse_slots, lax.broadcasted_iota(jnp.int32, table.shape, 1)))
        )
        return (fine_slots, coarse_slots, ends[-1]), ends

    none = jnp.full(capacity, -1, jnp.int32)
    start = none, none, jnp.int32(0)
    if at_once:
        pairs, ends = append(start, jax.vmap(search_strip)(strip_offsets).reshape(window.taps, -1))
    else:
        pairs, ends = lax.scan(lambda pairs, offset: append(pairs, search_strip(offset)), start, strip_offsets)
    return pairs[0], pairs[1], jnp.pad(jnp.minimum(ends.ravel(), capacity), (1, 0))


def _from_fine(
    fine_keys: jax.Array,
    fine_box: jax.Array,
    coarse_keys: jax.Array,
    coarse_box: jax.Array,
    window: Window,
    capacity: int,
) -> Pairs:
    """Looks for the few windows that hold each fine site, which costs less where most cells of a window are empty."""
    site, taps, found = holding_windows(fine_keys, fine_box, window)
    keys = site_keys.pack(site, coarse_box)
    coarse_slots = site_keys.lower_bound(coarse_keys, keys)
    found &= site_keys.inside(site, coarse_box) & site_keys.equal(site_keys.take(coarse_keys, coarse_slots), keys)

    fine_slots = lax.broadcasted_iota(jnp.int32, found.shape, 0)
    columns = ((taps, window.taps), (fine_slots, -1), (coarse_slots, -1))
    entries = [jnp.where(found, values, absent).ravel() for values, absent in columns]
    taps, fine_slots, coarse_slots = (
        fit_rows(each, capacity) for each in lax.sort(entries, num_keys=1, is_stable=True)
    )
    counts = jnp.zeros(window.taps + 1, jnp.int32).at[taps + 1].add(1, mode="drop")
    return fine_slots, coarse_slots, jnp.cumsum(counts, dtype=jnp.int32)
