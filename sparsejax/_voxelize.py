"""From points to voxels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax import _make_grid
from sparsejax._core import arguments, faults
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.edges import gather_rows
from sparsejax._core.faults import Kind
from sparsejax._core.segments import REDUCTIONS, reduce_runs
from sparsejax._core.tracing import eager_jit, is_concrete, numpy_for
from sparsejax._grid import seal
from sparsejax._tensor import SparseTensor

_FAR = 2**31 - 128  # the largest float32 that fits in an int32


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
    capacity: int | None = None,
    reduce: str = "mean",
) -> tuple[SparseTensor, jax.Array]:
    """Merges points into the voxels `floor((points - origin) / voxel_size)`.

    The division is float32, or float64 for float64 points. With x64 off, `jit` narrows its arguments to
    float32 first, so voxelise survey coordinates as NumPy arrays outside `jit`, or subtract an origin before.

    Args:
        points: `[N, D]`. Those that are masked, not finite or outside `spatial_shape` are left out.
        features: `[N, C]`, floating; `"max"` takes integers too.
        voxel_size, origin: each a number, or one for each axis.
        capacity: by default the number of voxels, or `N` if that number is traced.
        reduce: `"mean"`, `"sum"` or `"max"`. The other arguments are `make_grid`'s.

    Returns:
        The voxels, sorted by sample and coordinates, and each point's row `[N]`, or -1.
    """
    points = arguments.reals("points", points, ("N", "D"))
    reduce = arguments.choice("reduce", reduce, REDUCTIONS)
    features = (arguments.array if reduce == "max" else arguments.floats)("features", features, (len(points), "C"))
    batch, mask, batch_size, shape = _make_grid.site_arguments("points", points, batch, mask, batch_size, spatial_shape)
    capacity = arguments.optional_capacity(capacity)

    positions, finite, bad_lattice = lattice_positions(points, voxel_size, origin)
    cells = floor_cells(positions)
    kept = numpy_for(mask).asarray(mask) & finite
    if shape is not None:
        kept = kept & ~_make_grid.outside(cells, shape)
    fault = faults.report(bad_lattice, *_make_grid.range_faults(cells, batch, kept, batch_size, None))
    sites, order, numbers = _make_grid.sort_sites(cells, batch, kept, batch_size)
    capacity = _make_grid.counted_capacity(sites.needed, capacity, len(points), fault)
    grid = _make_grid.generated_grid(sites, capacity, batch_size, shape, fault)
    runs, rows = _rows(order, numbers, capacity)
    return SparseTensor(seal(_merge(jnp.asarray(features), order, runs, capacity, reduce), grid), grid), rows


def lattice_positions(points: Any, voxel_size: ArrayLike, origin: ArrayLike) -> tuple[Any, Any, Any]:
    """The points in voxels, whether each is finite, and a fault if the lattice makes no sense."""
    xp = numpy_for(points, voxel_size, origin)
    narrow = jnp.issubdtype(points.dtype, jnp.floating) and points.dtype.itemsize < 8
    dtype = np.float32 if narrow else np.float64 if xp is np else jax.dtypes.canonicalize_dtype(np.float64)
    size, start, sound = lattice_arguments(voxel_size, "origin", origin, points.shape[1], dtype)
    with np.errstate(all="ignore"):
        points = xp.asarray(points).astype(dtype)
        finite = xp.isfinite(points).all(1)
        offsets, divisor = xp.where(finite[:, None], points - start, 0), xp.broadcast_to(size, points.shape)
        if xp is jnp:
            # Without the barrier XLA multiplies by the reciprocal, which misplaces points on voxel borders.
            offsets, divisor = lax.optimization_barrier((offsets, divisor))
        return offsets / divisor, finite, faults.record(Kind.VOXEL_SIZE, ~sound)


def floor_cells(positions: Any) -> Any:
    xp = numpy_for(positions)
    return xp.clip(xp.nan_to_num(xp.floor(positions)), -_FAR, _FAR).astype(np.int32)


def lattice_arguments(
    voxel_size: ArrayLike, name: str, shift: ArrayLike, ndim: int, dtype: Any
) -> tuple[Any, Any, Any]:
    """The voxel size and the argument `name` as rows, and whether they are sound. Raises if it is known that not."""
    with np.errstate(all="ignore"):
        size, shift = (_per_axis(*each, ndim).astype(dtype) for each in (("voxel_size", voxel_size), (name, shift)))
        sound = ((size > 0) & (size < np.inf) & (abs(shift) < np.inf)).all()
    if is_concrete(sound) and not sound:
        raise ValueError(f"voxel_size must be positive and finite, and {name} finite; got {size} and {shift}")
    return size, shift, sound


def _per_axis(name: str, value: ArrayLike, ndim: int) -> Any:
    value = arguments.array(name, value)
    if value.shape not in ((), (ndim,)):
        raise ValueError(f"{name} must be a number or one for each of {ndim} axes; got {list(value.shape)}")
    return numpy_for(value).asarray(value).reshape(1, -1)


@eager_jit("capacity")
def _rows(order: jax.Array, numbers: jax.Array, capacity: int) -> tuple[jax.Array, jax.Array]:
    """The voxel of each sorted point, or `capacity`, and that of each point as given, or -1."""
    kept = numbers < min(capacity, len(numbers))
    rows = jnp.zeros_like(order).at[order].set(jnp.where(kept, numbers, -1), unique_indices=True)
    return jnp.where(kept, numbers, capacity), rows


@functools.partial(jax.jit, static_argnames=("capacity", "reduce"))
def _merge(features: jax.Array, order: jax.Array, runs: jax.Array, capacity: int, reduce: str) -> jax.Array:
    if len(features):
        features = gather_rows(features, jnp.where(runs < capacity, order, len(features)), unique=True)
    return reduce_runs(features, runs, capacity, reduce)
