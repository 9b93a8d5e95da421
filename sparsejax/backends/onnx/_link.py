"""Finds each tap's pairs by a binary search on keys of one word."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import site_keys
from sparsejax._core.rows import fit_rows
from sparsejax._core.window import Window
from sparsejax.backends._backend import Call, Declined
from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._nodes import entries, nodes
from sparsejax.backends.reference._link import Pairs, looks_from_fine, strips

_PAST_ALL = np.int64(2**62)  # a sound box has at most 2^60 cells


def link(
    call: Call,
    fine_keys: jax.Array,
    fine_box: jax.Array,
    coarse_keys: jax.Array,
    coarse_box: jax.Array,
    *,
    window: Window,
) -> Pairs:
    if looks_from_fine(window, fine_keys.shape[1], coarse_keys.shape[1]):
        raise Declined
    cells = _cell_numbers(site_keys.unpack(fine_keys, fine_box), fine_box)
    cells = jnp.where(site_keys.is_site(fine_keys), cells, _PAST_ALL)
    cells = fit_rows(cells, 1 << len(cells).bit_length(), _PAST_ALL)

    strip, offsets = strips(window)
    sample, *coarse = site_keys.unpack(coarse_keys, coarse_box)
    # Each is `[strips, coarse rows]`, or broadcasts to that.
    corner = (window.first_fine(column, axis)[None] + offsets[:, axis, None] for axis, column in enumerate(coarse))
    *leading, last = sample[None], *corner
    on_a_line = site_keys.inside(leading, fine_box[:, :-1]) & site_keys.is_site(coarse_keys)[None]
    least, greatest = fine_box[:, -1]
    first = _cell_numbers([*leading, last], fine_box)

    def search_tap(slot: jax.Array, step: jax.Array) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
        found = on_a_line & (last >= least - step) & (last <= greatest - step)
        found &= entries(cells, slot) == first + step.astype(np.int64)
        return jnp.minimum(slot + found.astype(np.int32), len(cells) - 1), (found, slot)

    start = _lower_bound(cells, first + (jnp.maximum(last, least) - last).astype(np.int64))
    found, slots = (each.swapaxes(0, 1) for each in lax.scan(search_tap, start, jnp.arange(strip, dtype=np.int32))[1])
    capacity, rows = call.results[0].shape[0], len(sample)
    ends = jnp.cumsum(found.reshape(window.taps, rows).sum(1, np.int32), dtype=np.int32)
    compacted = functools.partial(_compacted, rows, capacity)
    fine_slots, coarse_slots = nodes(compacted, call.results[:2], found.ravel(), slots.ravel())
    return fine_slots, coarse_slots, jnp.pad(jnp.minimum(ends, capacity), (1, 0))


def _cell_numbers(fields: list[jax.Array], box: jax.Array) -> jax.Array:
    """Each site's int64 place among the cells of the box, which rises as its key does."""
    number = jnp.zeros((), np.int64)
    for field, least, greatest in zip(fields, *box.astype(np.int64), strict=True):
        number = number * (greatest - least + 1) + (field.astype(np.int64) - least)
    return number


def _lower_bound(cells: jax.Array, queries: jax.Array) -> jax.Array:
    """How many of the sorted `cells` are smaller than each query. They number a power of two, and the last is spare."""
    below, step = jnp.zeros(queries.size, np.int32), len(cells) // 2
    while step:
        smaller = entries(cells[step - 1 :: 2 * step], below) < queries.ravel()
        below, step = below + below + smaller.astype(np.int32), step // 2
    return below.reshape(queries.shape)


def _compacted(rows: int, capacity: int, graph: Graph, found: Value, slots: Value) -> list[Value]:
    """The fine and the coarse slots of the entries that were found, then -1. There are `rows` entries for each tap."""
    places = graph.add("NonZero", found).reshape(-1)[:capacity]
    spare = graph.add("Concat", [0], graph.constant([capacity]) - graph.add("Size", places), axis=0)
    sides = graph.add("GatherElements", slots, places), places.combined("Mod", rows).astype(np.int32)
    return [graph.add("Pad", side, spare, np.int32(-1)) for side in sides]
