"""From points to voxels."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core import arguments, capacities, faults
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.capacities import Capacity
from sparsejax._core.positions import lattice_cells
from sparsejax._core.rows import fit_rows, gather_rows
from sparsejax._core.tracing import eager_jit, eagerly_if_concrete, mesh_jit, numpy_for
from sparsejax._values import make_grid
from sparsejax._values.grid import finish_rows, outside
from sparsejax._values.segments import REDUCTIONS, reduce_runs
from sparsejax._values.tensor import SparseTensor
from sparsejax.backends._settings import requested_settings


def voxelize(
    points: ArrayLike,
    features: ArrayLike,
    voxel_size: ArrayLike,
    *,
    origin: ArrayLike = 0,
    batch: ArrayLike | None = None,
    batch_size: int = 1,
    mask: ArrayLike | None = None,
    spatial_shape: Sequence[int] | None = None,
    capacity: Capacity = None,
    reduce: str = "mean",
    backend: str | None = None,
) -> tuple[SparseTensor, jax.Array]:
    """Makes a tensor from points. Those in one voxel, `floor((points - origin) / voxel_size)`, merge into one site.

    The division is float32, or float64 for float64 or integer points. With x64 off, your own `jit` narrows its float64
    arguments to float32 first, which is too coarse for large map coordinates. Pass those as integers, or as NumPy
    arrays outside `jit`, or subtract an origin before.

    Errors that depend on traced values cannot be raised. They are recorded on the result as a fault, for `check`.

    Args:
        points: `[N, D]` with `D` from 1 to 4, the positions. Those that are not finite are left out.
        features: floats `[N, C]`, a row for each point. With `reduce="max"` they may be integers.
        voxel_size: a voxel's side, in the points' units: a positive number, or one for each axis.
        origin: the position of voxel 0's low corner: a number, or one for each axis. By default 0.
        batch: integers `[N]` below `batch_size`, each point's sample. By default all are in sample 0.
        batch_size: the number of samples, by default 1.
        mask: bool `[N]`. Points where it is false are left out. By default none is.
        spatial_shape: the lattice's extent in voxels along each axis. Points outside it are left out. By default the
            lattice has no border.
        capacity: the result's rows, padding included, or as a float a share of `N`. By default the number of voxels, or
            `N` if that number is traced.
        reduce: how the features in a voxel merge: `"mean"` (the default), `"sum"` or `"max"`.
        backend: a key of `backend_status()`. By default, that of `default_backend`, or else the best for the platform.
            Every backend builds the same grids and plans.

    Returns:
        A tensor with features `[capacity, C]`, sorted by sample and coordinates, and int32 `rows [N]`: the row that
        each point went to, or -1 if it was left out. `x.gather(rows)` gives each point its voxel's features.

    Raises:
        GridError: a sample is out of range, or a voxel's coordinates are beyond ±2^30.
        CapacityError: there are more voxels than `capacity`.

    Example:
        >>> x, rows = sj.voxelize(np.float32([[3.7], [1.0], [1.4]]), np.float32([[1], [2], [3]]), 0.5)
        >>> x.grid.coords.tolist(), x.features.tolist(), rows.tolist()
        ([[2], [7]], [[2.5], [1.0]], [1, 0, 0])
    """
    points = arguments.reals("points", points, ("N", "D"))
    reduce = arguments.choice("reduce", reduce, REDUCTIONS)
    features = (arguments.features if reduce == "max" else arguments.floats)("features", features, (len(points), "C"))
    batch, mask, batch_size, shape = make_grid.site_arguments("points", points, batch, mask, batch_size, spatial_shape)
    capacity = capacities.in_rows(capacity, len(points))

    cells, _, finite, bad_lattice = lattice_cells(points, voxel_size, origin)
    kept = numpy_for(mask).asarray(mask) & finite
    if shape is not None:
        kept = kept & ~outside(cells, shape)
    fault = faults.report(bad_lattice, *make_grid.range_faults(cells, batch, kept, batch_size, None))
    on_host = all(isinstance(each, np.ndarray) for each in (cells, batch, kept))
    padded = on_host and (capacity is not None or capacities.is_bucketed())
    if padded:  # so that all the clouds of a bucket share their compiled programs
        size = capacities.bucket(len(points))
        cells, batch, kept, features = (fit_rows(each, size) for each in (cells, batch, kept, features))
    sites, order, numbers = make_grid.sort_sites(cells, batch, kept, batch_size, requested_settings(backend))
    capacity = make_grid.counted_capacity(sites.needed, capacity, len(points), fault)
    grid = make_grid.generated_grid(sites, capacity, batch_size, shape, fault)
    runs, rows = _rows(order, numbers, capacity)
    if padded:
        with eagerly_if_concrete(rows):
            rows = jax.device_put(np.asarray(rows)[: len(points)])
    return SparseTensor(finish_rows(_merge(jnp.asarray(features), order, runs, capacity, reduce), grid), grid), rows


@eager_jit("capacity")
def _rows(order: jax.Array, numbers: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    """The voxel of each sorted point, or `capacity`, and that of each point as given, or -1."""
    kept = numbers < min(capacity, len(numbers))
    rows = jnp.zeros_like(order).at[order].set(jnp.where(kept, numbers, -1), unique_indices=True)
    return jnp.where(kept, numbers, capacity), rows


@mesh_jit("capacity", "reduce")
def _merge(features: jax.Array, order: jax.Array, runs: jax.Array, capacity: int, reduce: str) -> jax.Array:
    if len(features):
        features = gather_rows(features, jnp.where(runs < capacity, order, len(features)), unique=True)
    return reduce_runs(features, runs, capacity, reduce)
