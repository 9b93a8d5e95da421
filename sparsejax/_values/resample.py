"""Coarser and finer grids."""

import jax
import jax.numpy as jnp

from sparsejax._core import arguments, faults, limits, rooms
from sparsejax._core.arguments import ArrayLike, Ints
from sparsejax._core.capacities import Capacity
from sparsejax._core.rooms import Room
from sparsejax._core.tracing import eager_jit
from sparsejax._core.window import GEOMETRY_LIMIT, Window
from sparsejax._values import geometry
from sparsejax._values.children import checked_mask, count_marked, marked_sites
from sparsejax._values.grid import Grid, Index, grid_source, single_grid
from sparsejax._values.make_grid import Shape, generated_grid, kept_index
from sparsejax._values.plan import reached_grid
from sparsejax.backends._settings import Settings, requested_settings


def coarsen(grid: Grid, factor: Ints, *, capacity: Capacity = None, backend: str | None = None) -> Grid:
    """The grid of the distinct sites `coords // factor`, as if the voxels were `factor` times as large.

    Errors that depend on traced values cannot be raised. They are recorded on the result as a fault, for `check`.

    Args:
        grid: the fine sites.
        factor: a positive int, or one for each axis.
        capacity: the result's rows, padding included, or as a float a share of `grid.capacity`. By default exactly
            those needed, or `grid.capacity` if `grid` is traced.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.
            Every backend builds the same grids and plans.

    Returns:
        A grid sorted by sample and coordinates. Each extent `n` of a `spatial_shape` becomes `ceil(n / factor)`, so no
        site is dropped.

    Raises:
        CapacityError: there are more sites than `capacity`.
    """
    window = factor_window("factor", factor, single_grid("grid", grid).ndim)
    shape = coarse_shape(grid.spatial_shape, window.stride)
    room = rooms.ask(f"coarsen(factor={window.stride})", capacity, grid_source(grid))
    return reached_grid(grid, grid._index, window, False, shape, room, requested_settings(backend))


def refine(
    grid: Grid, factor: Ints, *, mask: ArrayLike | None = None, capacity: Capacity = None, backend: str | None = None
) -> Grid:
    """Splits each site into its children: the sites `fine` for which `fine // factor` is that site.

    Errors that depend on traced values cannot be raised. They are recorded on the result as a fault, for `check`.

    Args:
        grid: the coarse sites.
        factor: a positive int, or one for each axis.
        mask: bool `[grid.capacity]`, the rows to split, or `[grid.capacity, children]`, the children to make. A child's
            number has the first axis fastest, as in `space_to_channel`. By default all are made.
        capacity: the result's rows, padding included, or as a float a share of `grid.capacity`. By default exactly
            those needed. Outside `auto_jit`, it must be given if `grid` or `mask` is traced.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.
            Every backend builds the same grids and plans.

    Returns:
        The grid of the children, sorted by sample and coordinates. A `spatial_shape` is multiplied by `factor`.

    Raises:
        CapacityError: there are more children than `capacity`.
    """
    window = factor_window("factor", factor, single_grid("grid", grid).ndim)
    limits.check_taps("factor", window.kernel_size)
    mask = None if mask is None else checked_mask(mask, grid, window)
    shape = geometry.output_shape(grid.spatial_shape, window, True, (0,) * grid.ndim)
    source = geometry.window_source(grid, window, True, shape, mask)
    room, settings = rooms.ask(f"refine(factor={window.stride})", capacity, source), requested_settings(backend)
    if mask is not None and mask.ndim == 2:
        return _marked_grid(grid, mask, window, shape, room, settings)
    index = grid._index if mask is None else _masked_index(grid, mask)
    return reached_grid(grid, index, window, True, shape, room, settings)


def _marked_grid(grid: Grid, mask: jax.Array, window: Window, shape: Shape, room: Room, settings: Settings) -> Grid:
    rows = room.rows_for(count_marked(grid, mask), grid._fault) if room.rows is None else room.rows
    sites, too_far = marked_sites(grid, mask, window, rows, settings)
    fault = faults.report(too_far, inherited=grid._fault)
    return generated_grid(sites, room._replace(rows=rows), grid.batch_size, shape, fault)


def coarse_shape(shape: Shape, factor: tuple[int, ...]) -> Shape:
    return shape and tuple(-(-n // f) for n, f in zip(shape, factor, strict=True))


def factor_window(name: str, factor: Ints, ndim: int) -> Window:
    sizes = arguments.per_axis(name, factor, ndim, 1, GEOMETRY_LIMIT)
    return geometry.make_window(ndim, sizes, sizes)


@eager_jit()
def _masked_index(grid: Grid, mask: jax.Array) -> Index:
    return kept_index(grid._index, jnp.logical_and(grid.mask, mask))
