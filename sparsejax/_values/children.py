"""A site's children on a finer lattice. Their numbers have the first axis fastest, unlike a window's taps."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from sparsejax._core import arguments, faults
from sparsejax._core.arguments import INT32_MAX, ArrayLike
from sparsejax._core.faults import Kind, Record
from sparsejax._core.rows import compact, fit_rows, gather_rows
from sparsejax._core.site_keys import COORDINATE_LIMIT, Sites
from sparsejax._core.tracing import eager_jit
from sparsejax._core.window import Window
from sparsejax._values.grid import Grid
from sparsejax._values.make_grid import sort_sites
from sparsejax.backends._settings import Settings


def checked_mask(mask: ArrayLike, grid: Grid, window: Window) -> Any:
    """A `mask` argument, which has an entry for each row or for each child."""
    mask = arguments.array("mask", mask)
    if mask.shape not in ((grid.capacity,), (grid.capacity, window.taps)):
        raise ValueError(
            f"mask must have shape [{grid.capacity}], or [{grid.capacity}, {window.taps}] for each child; got "
            f"{list(mask.shape)}"
        )
    if mask.size > INT32_MAX:
        raise ValueError(f"mask has {mask.size} entries, but the limit is 2^31 - 1")
    return arguments.booleans("mask", mask, mask.shape)


def _place_values(factor: tuple[int, ...]) -> list[int]:
    return [math.prod(factor[:axis]) for axis in range(len(factor))]


@eager_jit("factor")
def parent_sites(coords: jax.Array, factor: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The coordinates `[N, D]` of each site's parent, and which child of it the site is, `[N]`."""
    parents, offsets = zip(*map(divmod, coords.T, factor), strict=True)
    return jnp.stack(parents, 1), sum(map(jnp.multiply, offsets, _place_values(factor)), jnp.int32(0))


@eager_jit("factor")
def parent_rows(
    fine: Grid, coarse: Grid, factor: tuple[int, ...], mask: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """For each fine row, its parent's row and which child it is. The row is -1 if it is absent or `mask` says so."""
    parents, children = parent_sites(fine.coords, factor)
    rows = jnp.where(fine.mask, coarse.lookup(parents, fine.batch), -1)
    if mask is not None and coarse.capacity:
        entries = rows if mask.ndim == 1 else rows * mask.shape[1] + children
        rows = jnp.where(gather_rows(mask.ravel(), entries), rows, -1)
    return rows, children


@eager_jit()
def count_marked(grid: Grid, mask: jax.Array) -> jax.Array:
    """How many children of active rows `mask [capacity, children]` marks."""
    return (mask & grid.mask[:, None]).sum(dtype=jnp.int32)


@eager_jit("window", "capacity", "settings")
def marked_sites(
    grid: Grid, mask: jax.Array, window: Window, capacity: int, settings: Settings
) -> tuple[Sites, Record]:
    """Those children, of which only `capacity` are listed and sorted, and a fault if one is out of range."""
    marked = (mask & grid.mask[:, None]).ravel()
    entries = compact(jnp.arange(len(marked), dtype=jnp.int32), marked, capacity, len(marked))
    (rows, children), active = divmod(entries, window.taps), entries < len(marked)
    parents, batch = (gather_rows(fit_rows(each, max(len(each), 1)), rows) for each in (grid.coords, grid.batch))
    columns = [
        window.first_fine(parents[:, axis], axis) + children // place % window.stride[axis]
        for axis, place in enumerate(_place_values(window.stride))
    ]
    coords = jnp.stack(columns, 1)
    too_far = active & (abs(coords) > COORDINATE_LIMIT).any(1)
    fault = faults.record(Kind.GENERATED, too_far.any(), jnp.where(too_far, rows, grid.capacity).min(initial=INT32_MAX))
    sites, needed = sort_sites(coords, batch, active, grid.batch_size, settings)[0], marked.sum(dtype=jnp.int32)
    return sites._replace(needed=jnp.where(needed > capacity, needed, sites.needed)), fault
