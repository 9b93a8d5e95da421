"""From float positions to the cells of a lattice."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from sparsejax._core import arguments, faults
from sparsejax._core.arguments import Array, ArrayLike
from sparsejax._core.faults import Kind, Record
from sparsejax._core.tracing import is_concrete, numpy_for

_FAR = 2**31 - 128  # the largest float32 that fits in an int32


def lattice_positions(points: Array, voxel_size: ArrayLike, origin: ArrayLike) -> tuple[Any, Any, Record]:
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


def floor_cells(positions: Array) -> Any:
    xp = numpy_for(positions)
    return xp.clip(xp.nan_to_num(xp.floor(positions)), -_FAR, _FAR).astype(np.int32)


def lattice_arguments(
    voxel_size: ArrayLike, name: str, shift: ArrayLike, ndim: int, dtype: DTypeLike
) -> tuple[Array, Array, jax.Array | np.bool_]:
    """The voxel size and the argument `name` as rows, and whether they are sound. Raises if it is known that not."""
    with np.errstate(all="ignore"):
        size, shift = (_per_axis(*each, ndim).astype(dtype) for each in (("voxel_size", voxel_size), (name, shift)))
        sound = ((size > 0) & (size < np.inf) & (abs(shift) < np.inf)).all()
    if is_concrete(sound) and not sound:
        raise ValueError(f"voxel_size must be positive and finite, and {name} finite; got {size} and {shift}")
    return size, shift, sound


def _per_axis(name: str, value: ArrayLike, ndim: int) -> Array:
    value = arguments.array(name, value)
    if value.shape not in ((), (ndim,)):
        raise ValueError(f"{name} must be a number or one for each of {ndim} axes; got {list(value.shape)}")
    return numpy_for(value).asarray(value).reshape(1, -1)
