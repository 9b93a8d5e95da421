"""Finds each tap's pairs by a binary search on keys of one word."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import site_keys
from sparsejax._core.rows import fit_rows
from sparsejax._core.window import Window
from sparsejax.backends._backend import Call, Declined
from sparsejax.backends.onnx import _vectors as vectors
from sparsejax.backends.onnx._graph import Graph, Value
from sparsejax.backends.onnx._nodes import entries, nodes
from sparsejax.backends.reference._link import Pairs, holding_windows, looks_from_fine, strips

Grid = tuple[Any, Any]  # its keys and its box, as arrays or as values
Found = tuple[jax.Array, jax.Array]  # both `[taps, coarse rows]`: whether there is a fine site, and if so its slot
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
    build = functools.partial(_link, window, call.results[0].shape[0])
    return nodes(build, call.results, (fine_keys, fine_box), (coarse_keys, coarse_box))


def _link(window: Window, capacity: int, graph: Graph, fine: Grid, coarse: Grid) -> list[Value]:
    rows, one_grid = coarse[0].shape[1], all(a.name == b.name for a, b in zip(fine, coarse, strict=True))
    mirrored = one_grid and window.taps > 1 and all(_is_centred(*axis) for axis in window.axes())
    found, slots = graph.call(functools.partial(_past_centre if mirrored else _all_taps, window), fine, coarse)
    places = graph.add("NonZero", found.reshape(-1)).reshape(-1)
    sizes = graph.call(lambda found: found.sum(1, np.int32), found)
    sides = [vectors.entries(slots.reshape(-1), places), (places - places // rows * rows).astype(np.int32)]
    if mirrored:  # a tap before the centre has the pairs of one past it, the other way round
        sites = graph.call(lambda keys: site_keys.is_site(keys).sum(dtype=np.int32), coarse[0])
        centre = graph.add("Range", np.int32(0), sites, np.int32(1))
        before = [graph.split(side, sizes.astype(np.int64), window.taps // 2)[::-1] for side in sides[::-1]]
        sides = [graph.add("Concat", *each, centre, side, axis=0) for each, side in zip(before, sides, strict=True)]
        sizes = graph.call(lambda sizes, sites: jnp.concatenate([sizes[::-1], sites[None], sizes]), sizes, sites)
    starts = vectors.after_zero(graph.add("CumSum", sizes, 0)).combined("Min", capacity)
    return [*(vectors.fitted(side, capacity, np.int32(-1)) for side in sides), starts]


def _is_centred(size: int, stride: int, padding: int, dilation: int) -> bool:
    return size % 2 == 1 and stride == 1 and padding == size // 2 * dilation


def _all_taps(window: Window, fine: Grid, coarse: Grid) -> Found:
    strip, offsets = strips(window)
    if max(window.reach(False)) == 1 and fine[0].shape[1] < len(offsets) * coarse[0].shape[1]:
        return _from_fine(window, fine, coarse)
    return _search(window, strip, offsets, fine, coarse)


def _from_fine(window: Window, fine: Grid, coarse: Grid) -> Found:
    """Where windows do not overlap, each fine site needs just one search."""
    coarse_keys, coarse_box = coarse
    site, taps, found = jax.tree.map(jnp.ravel, holding_windows(*fine, window))
    cells, wanted = _sorted_cells(coarse), _cell_numbers(site, coarse_box)
    coarse_slots = _lower_bound(cells, wanted)
    found &= site_keys.inside(site, coarse_box) & (entries(cells, coarse_slots) == wanted)
    rows = coarse_keys.shape[1]
    spots = jnp.where(found, taps.astype(np.int64) * rows + coarse_slots.astype(np.int64), window.taps * rows)
    slots = (
        jnp.full(window.taps * rows, -1, np.int32).at[spots].set(jnp.arange(len(found), dtype=np.int32), mode="drop")
    )
    return slots.reshape(-1, rows) >= 0, slots.reshape(-1, rows)


def _past_centre(window: Window, fine: Grid, coarse: Grid) -> Found:
    """Only the taps after the centre, for a centred window from a grid to itself."""
    strip, offsets = strips(window)
    middle, parts = len(offsets) // 2, []
    if strip > 1:  # The centre's own strip goes on in the next slot.
        rest = offsets[middle, None] + np.eye(len(window.stride), dtype=np.int32)[-1] * (strip // 2 + 1)
        next_slots = jnp.arange(1, coarse[0].shape[1] + 1, dtype=np.int32)
        parts.append(_search(window, strip // 2, rest, fine, coarse, next_slots[None]))
    if middle:
        parts.append(_search(window, strip, offsets[middle + 1 :], fine, coarse))
    found, slots = map(jnp.concatenate, zip(*parts, strict=True))
    return found, slots


def _search(
    window: Window, strip: int, offsets: np.ndarray, fine: Grid, coarse: Grid, start: jax.Array | None = None
) -> Found:
    """Looks along the strips that begin at `offsets`, from the slots in `start` if those are known."""
    cells, fine_box, (coarse_keys, coarse_box) = _sorted_cells(fine), fine[1], coarse
    sample, *sites = site_keys.unpack(coarse_keys, coarse_box)
    # Each is `[strips, coarse rows]`, or broadcasts to that.
    steps = [each[:1] if (each == each[0]).all() else each for each in offsets.T]
    corner = (window.first_fine(column, axis)[None] + steps[axis][:, None] for axis, column in enumerate(sites))
    *leading, last = sample[None], *corner
    on_a_line = site_keys.inside(leading, fine_box[:, :-1]) & site_keys.is_site(coarse_keys)[None]
    least, greatest = fine_box[:, -1]
    first = _cell_numbers([*leading, last], fine_box)

    def search_tap(slot: jax.Array, step: jax.Array) -> tuple[jax.Array, Found]:
        found = on_a_line & ((last >= least - step) & (last <= greatest - step))
        found &= entries(cells, slot) == first + step.astype(np.int64)
        return jnp.minimum(slot + found.astype(np.int32), len(cells) - 1), (found, slot)

    if start is None:
        start = _lower_bound(cells, first + (jnp.maximum(last, least) - last).astype(np.int64))
    by_step = lax.scan(search_tap, start, jnp.arange(strip, dtype=np.int32))[1]
    found, slots = (each.swapaxes(0, 1).reshape(-1, len(sample)) for each in by_step)
    return found, slots


def _sorted_cells(grid: Grid) -> jax.Array:
    """The cell numbers of its slots, for `_lower_bound`."""
    cells = jnp.where(site_keys.is_site(grid[0]), _cell_numbers(site_keys.unpack(*grid), grid[1]), _PAST_ALL)
    return fit_rows(cells, 1 << len(cells).bit_length(), _PAST_ALL)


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
