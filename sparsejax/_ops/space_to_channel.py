"""Trading resolution for channels, and back."""

import math

import jax
import jax.numpy as jnp

from sparsejax._core import capacities, limits, rooms
from sparsejax._core.arguments import ArrayLike, Ints
from sparsejax._core.capacities import Capacity
from sparsejax._core.jax_compat import mapped_like
from sparsejax._core.rows import gather_rows
from sparsejax._core.tracing import mesh_jit
from sparsejax._values.children import checked_mask, parent_rows, parent_sites
from sparsejax._values.grid import Grid, finish_rows, grid_source, source_rows
from sparsejax._values.merge import merge_sites
from sparsejax._values.plan import given_out_grid
from sparsejax._values.resample import coarse_shape, factor_window, refine
from sparsejax._values.tensor import SparseTensor, single_tensor
from sparsejax.backends._settings import requested_settings


def space_to_channel(
    x: SparseTensor, factor: Ints, *, capacity: Capacity = None, backend: str | None = None
) -> SparseTensor:
    """Moves to the sites `coords // factor`, each of which holds the channels of all its children side by side.

    A child's number has the first axis fastest, as in TRELLIS.2: with factor `f`, the one at offset `(i, j, k)` in its
    parent is `i + f * j + f * f * k`. Its channel `c` becomes `child * C + c`, and an absent child gives zeros.

    Errors that depend on traced values cannot be raised. They are recorded on the result as a fault, for `check`.

    Args:
        x: a tensor with features `[N, C]`, of any dtype.
        factor: a positive int, or one for each axis. A site has as many children as their product.
        capacity: the result's rows, padding included, or as a float a share of `N`. By default exactly those needed, or
            `N` if the grid is traced.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.
            Every backend builds the same grids and plans.

    Returns:
        A tensor with features `[capacity, children * C]` and no `plans`, on the sites that `coarsen` gives.

    Raises:
        CapacityError: there are more sites than `capacity`.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [2], [3]]), [[7], [2], [3]])
        >>> y = sj.space_to_channel(x, 2)
        >>> y.coords.tolist(), y.features.tolist()
        ([[1], [3]], [[2.0, 3.0], [0.0, 1.0]])
    """
    grid = single_tensor("x", x).grid
    sizes = factor_window("factor", factor, grid.ndim).stride
    limits.check_taps("factor", sizes)
    room = rooms.ask(f"space_to_channel(factor={sizes})", capacity, grid_source(grid))
    settings = requested_settings(backend)
    shape, (parents, children) = coarse_shape(grid.spatial_shape, sizes), parent_sites(grid.coords, sizes)
    merge = merge_sites(parents, grid.batch, grid.mask, grid.batch_size, shape, room, grid._fault, settings)
    limits.check_dense((merge.grid.capacity, math.prod(sizes), x.shape[1]), "capacity, factor")
    return SparseTensor(
        _side_by_side(x.features, merge.rows(), children, grid, merge.grid, math.prod(sizes)), merge.grid
    )


@mesh_jit("count")
def _side_by_side(
    features: jax.Array, rows: jax.Array, children: jax.Array, grid: Grid, out: Grid, count: int
) -> jax.Array:
    sources = jnp.full((out.capacity, count), -1, jnp.int32)
    sources = sources.at[rows, children].set(
        jnp.arange(len(rows), dtype=jnp.int32), mode="drop", wrap_negative_indices=False
    )
    taken = gather_rows(source_rows(features, grid, out), sources, unique=True)
    return finish_rows(taken.reshape(out.capacity, count * features.shape[1]), out)


def channel_to_space(
    x: SparseTensor,
    factor: Ints,
    *,
    mask: ArrayLike | None = None,
    out_grid: Grid | None = None,
    capacity: Capacity = None,
    backend: str | None = None,
) -> SparseTensor:
    """Shares out each site's channels among its children, which undoes `space_to_channel`.

    Channel `child * C + c` becomes that child's channel `c`. A child's number has the first axis fastest.

    Errors that depend on traced values cannot be raised. They are recorded on the result as a fault, for `check`.

    Args:
        x: a tensor with features `[N, children * C]`, of any dtype.
        factor: a positive int, or one for each axis. A site has as many children as their product.
        mask: bool `[N]` or `[N, children]`, true for the rows to split or the children to make. By default, all.
        out_grid: the output's sites and rows, in place of the children. A site gets zeros if its parent is absent or
            `mask` leaves it out. Pass the grid from before `space_to_channel` to restore its rows.
        capacity: the result's rows, padding included, or as a float a share of `N`. By default exactly those needed.
            Outside `auto_jit`, it must be given if the grid or `mask` is traced. It is ignored with `out_grid`.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.
            Every backend builds the same grids and plans.

    Returns:
        A tensor with features `[capacity, C]` and no `plans`, on `out_grid` or else on the sites that `refine` gives,
        which are sorted by sample and coordinates.

    Raises:
        CapacityError: there are more children than `capacity`.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[2, 3], [0, 1]]), [[1], [3]])
        >>> y = sj.channel_to_space(x, 2, mask=[[True, True], [False, True]])
        >>> y.coords.tolist(), y.features.tolist()
        ([[2], [3], [7]], [[2.0], [3.0], [1.0]])
    """
    grid = single_tensor("x", x).grid
    window = factor_window("factor", factor, grid.ndim)
    limits.check_taps("factor", window.stride)
    if x.shape[1] % window.taps:
        raise ValueError(
            f"factor={window.stride} gives {window.taps} children, which must divide the {x.shape[1]} channels of x"
        )
    mask = None if mask is None else checked_mask(mask, grid, window)
    if out_grid is None:
        out = refine(grid, window.stride, mask=mask, capacity=capacity, backend=backend)
    else:
        capacities.checked(capacity)
        out = given_out_grid(out_grid, grid)
    rows, children = parent_rows(out, grid, window.stride, mask)
    return SparseTensor(_shared_out(x.features, rows, children, grid, out, window.taps), out)


@mesh_jit("count")
def _shared_out(
    features: jax.Array, rows: jax.Array, children: jax.Array, grid: Grid, out: Grid, count: int
) -> jax.Array:
    source = source_rows(features, grid, out)
    source = mapped_like(source.reshape(len(source), count, features.shape[1] // count), rows)
    taken = source.at[rows, children].get(mode="fill", fill_value=0, unique_indices=True, wrap_negative_indices=False)
    return finish_rows(taken, out)
