"""Moving a tensor's rows to other sites."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sparsejax._core import arguments, rooms
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.capacities import Capacity
from sparsejax._core.tracing import eager_jit
from sparsejax._values.grid import grid_source
from sparsejax._values.make_grid import checked_range, site_arguments
from sparsejax._values.merge import merge_sites, reducible
from sparsejax._values.segments import REDUCTIONS
from sparsejax._values.tensor import SparseTensor, single_tensor
from sparsejax.backends._settings import requested_settings


def reindex(
    x: SparseTensor,
    coords: ArrayLike,
    batch: ArrayLike | None = None,
    *,
    reduce: str = "sum",
    batch_size: int | None = None,
    spatial_shape: Sequence[int] | None = None,
    capacity: Capacity = None,
    backend: str | None = None,
) -> tuple[SparseTensor, jax.Array]:
    """Moves each active row to a new site, and merges the rows that meet. A fault of `x` passes to the result.

    Errors that depend on traced values cannot be raised. They are recorded on the result as a fault, for `check`.

    Args:
        x: a tensor with float features `[N, C]`. For `"max"`, `"min"` and `"first"` they may be integers.
        coords: integers `[N, D]` within ±2^30, each row's new site. `D` is from 1 to 4, and need not be that of `x`.
            Padding rows may hold anything.
        batch: integers `[N]` below `batch_size`, each row's new sample. By default it stays in its own.
        reduce: how rows merge: `"sum"` (the default), `"mean"`, `"max"`, `"min"` or `"first"`, which is the lowest row.
        batch_size: the result's number of samples, by default that of `x`.
        spatial_shape: the new lattice's extent along each of the `D` axes. By default it has no border, whatever that
            of `x` has.
        capacity: the result's rows, padding included, or as a float a share of `N`. By default the number of sites, or
            `N` if that number is traced.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.
            Every backend builds the same grids and plans.

    Returns:
        A tensor with features `[capacity, C]`, sorted by sample and coordinates and with no `plans`, and int32
        `rows [N]`: the row that each one went to, or -1 for padding. The tensor's `gather(rows)` goes back.

    Raises:
        GridError: an active row's new site or sample is out of range.
        CapacityError: there are more sites than `capacity`.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [2], [3]]), [[7], [2], [3]])
        >>> y, rows = sj.reindex(x, x.coords // 2, reduce="max")
        >>> y.coords.tolist(), y.features.tolist(), rows.tolist()
        ([[1], [3]], [[3.0], [1.0]], [1, 0, 0])
    """
    grid = single_tensor("x", x).grid
    reduce = arguments.choice("reduce", reduce, REDUCTIONS)
    features = reducible("the features of x", x.features, grid.capacity, reduce)
    coords = arguments.integers("coords", coords, (grid.capacity, "D"))
    batch, batch_size = grid.batch if batch is None else batch, grid.batch_size if batch_size is None else batch_size
    batch, mask, batch_size, shape = site_arguments("coords", coords, batch, grid.mask, batch_size, spatial_shape)
    room = rooms.ask("reindex", capacity, grid_source(grid, coords, batch))
    fault = checked_range(coords, batch, mask, batch_size, shape, grid._fault)
    merge = merge_sites(coords, batch, mask, batch_size, shape, room, fault, requested_settings(backend))
    return SparseTensor(merge.reduced(features, reduce), merge.grid), merge.rows()


def collapse(
    x: SparseTensor, axis: int, *, reduce: str = "sum", capacity: Capacity = None, backend: str | None = None
) -> SparseTensor:
    """Drops one spatial axis and merges the rows along it, as for a bird's-eye view. A fault passes to the result.

    Errors that depend on traced values cannot be raised. They are recorded on the result as a fault, for `check`.

    Args:
        x: a tensor with two or more axes, and float features `[N, C]`. For `"max"`, `"min"` and `"first"` they may be
            integers.
        axis: the column of `coords` to drop. A negative one counts from the last.
        reduce: how rows merge: `"sum"` (the default), `"mean"`, `"max"`, `"min"` or `"first"`, which is the lowest row.
            Inactive sites do not count.
        capacity: the result's rows, padding included, or as a float a share of `N`. By default the number of sites, or
            `N` if that number is traced.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.
            Every backend builds the same grids and plans.

    Returns:
        A tensor with features `[capacity, C]`, sorted by sample and coordinates, with no `plans`. A `spatial_shape`
        loses that axis too.

    Raises:
        CapacityError: there are more sites than `capacity`.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [2], [3]]), [[4, 0], [1, 5], [4, 2]], spatial_shape=(8, 6))
        >>> y = sj.collapse(x, 1)
        >>> y.coords.tolist(), y.features.tolist(), y.grid.spatial_shape
        ([[1], [4]], [[2.0], [4.0]], (8,))
    """
    grid = single_tensor("x", x).grid
    if grid.ndim == 1:
        raise ValueError("x must have two or more spatial axes; got one. To reduce a whole sample, use global_pool")
    axis = arguments.integer("axis", axis, -grid.ndim, grid.ndim - 1) % grid.ndim
    reduce = arguments.choice("reduce", reduce, REDUCTIONS)
    features = reducible("the features of x", x.features, grid.capacity, reduce)
    shape = grid.spatial_shape and grid.spatial_shape[:axis] + grid.spatial_shape[axis + 1 :]
    room, settings = rooms.ask(f"collapse(axis={axis})", capacity, grid_source(grid)), requested_settings(backend)
    coords = _without_column(grid.coords, axis)
    merge = merge_sites(coords, grid.batch, grid.mask, grid.batch_size, shape, room, grid._fault, settings)
    return SparseTensor(merge.reduced(features, reduce), merge.grid)


@eager_jit("axis")
def _without_column(coords: jax.Array, axis: int) -> jax.Array:
    return jnp.concatenate([coords[:, :axis], coords[:, axis + 1 :]], axis=1)
