"""The kernel that finds each tap's pairs, in plain JAX."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import site_keys
from sparsejax._core.window import Window


def link(
    fine_keys: jax.Array,
    fine_box: jax.Array,
    coarse_keys: jax.Array,
    coarse_box: jax.Array,
    *,
    window: Window,
    at_once: bool,
) -> Sequence[jax.Array]:
    """Each tap's pairs between two sorted grids: fine slots, coarse slots (both filled with -1) and counts.

    `at_once` does all taps together, in a few large kernels without loops, which suits a GPU.
    """
    capacity = min(fine_keys.shape[1], coarse_keys.shape[1])
    sample, *coarse = site_keys.unpack(coarse_keys, coarse_box)
    corner = [window.first_fine(coordinate, axis) for axis, coordinate in enumerate(coarse)]
    coarse_slots = jnp.arange(len(sample), dtype=jnp.int32)

    # Undilated taps along the last axis are neighbours in sorted order, so one search serves that whole run.
    run = window.kernel_size[-1] if window.dilation[-1] == 1 else 1
    taps = np.array(list(itertools.product(*map(range, window.kernel_size))), np.int32)
    run_offsets = taps[::run] * np.array(window.dilation, np.int32)

    def link_run(offset: jax.Array) -> Sequence[jax.Array]:
        *leading, last = [sample] + [start + step for start, step in zip(corner, offset, strict=True)]

        def link_tap(slot: jax.Array, step: jax.Array) -> tuple[jax.Array, Sequence[jax.Array]]:
            site = [*leading, last + step]
            found = site_keys.equal(site_keys.take(fine_keys, slot), site_keys.pack(site, fine_box))
            found &= site_keys.inside(site, fine_box) & site_keys.is_site(coarse_keys)
            place = jnp.where(found, jnp.cumsum(found, dtype=jnp.int32) - 1, capacity + coarse_slots)
            lists = [
                jnp.full(capacity, -1, jnp.int32).at[place].set(slots, mode="drop", unique_indices=True)
                for slots in (slot, coarse_slots)
            ]
            count = jnp.minimum(found.sum(dtype=jnp.int32), capacity)
            return slot + found.astype(jnp.int32), (*lists, count)

        first = site_keys.pack([*leading, jnp.clip(last, fine_box[0, -1], fine_box[1, -1])], fine_box)
        return lax.scan(
            link_tap, site_keys.lower_bound(fine_keys, first, at_once), jnp.arange(run, dtype=jnp.int32), unroll=at_once
        )[1]

    runs = jax.vmap(link_run)(jnp.asarray(run_offsets)) if at_once else lax.map(link_run, run_offsets)
    return [part.reshape(window.taps, *part.shape[2:]) for part in runs]
