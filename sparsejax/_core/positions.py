"""From float positions to the cells of a lattice."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sparsejax._core import arguments, faults, numbers
from sparsejax._core.arguments import Array, ArrayLike
from sparsejax._core.division import quotient
from sparsejax._core.faults import Kind, Record
from sparsejax._core.tracing import is_concrete, numpy_for

_FAR = 2**31 - 128  # the largest float32 that fits in an int32
_OVER_HALF = np.float32(0.5 + 2.0**-20)


class Cells(NamedTuple):
    """Where `N` points lie on a lattice."""

    cells: Any  # int32 [N, D]
    offsets: Any  # [N, D]; from the cell's centre, in voxels
    finite: Any  # bool [N]
    blurred: jax.Array | None  # what `too_coarse` gives
    fault: Record  # if the lattice makes no sense


def lattice_cells(points: Array, voxel_size: ArrayLike, origin: ArrayLike) -> Cells:
    xp, widest = numpy_for(points, voxel_size, origin), jax.dtypes.canonicalize_dtype(np.float64)
    wide = {"origin": np.asarray(origin)} if _needs_float64(origin, voxel_size, points.shape[1]) else {}
    with numbers.position_precision(points=points, **wide) as dtype, np.errstate(all="ignore"):
        size, start, sound = lattice_arguments(voxel_size, "origin", origin, points.shape[1], dtype)
        blurred = too_coarse(points, size)
        given = _per_axis("origin", origin, points.shape[1])
        if given.dtype == np.float32 and (far := too_coarse(given, size.astype(np.float32))) is not None:
            blurred = jnp.broadcast_to(far, len(points)) if blurred is None else blurred | far
        points = xp.asarray(points).astype(dtype)
        finite = xp.isfinite(points).all(1)
        shifted, divisor = xp.where(finite[:, None], points, start) - start, xp.broadcast_to(size, points.shape)
        positions = quotient(shifted, divisor)
        cells = xp.clip(xp.nan_to_num(xp.floor(positions)), -_FAR, _FAR)
        # Taking the half from the fraction, not from the position, rounds little.
        offsets = xp.where(abs(positions) < 2.0**31, positions - cells, 0) - 0.5
        cells, offsets = cells.astype(np.int32), offsets if dtype == np.float32 else offsets.astype(widest)
    return Cells(cells, offsets, finite, blurred, faults.record(Kind.VOXEL_SIZE, ~sound))


def _needs_float64(origin: ArrayLike, voxel_size: ArrayLike, ndim: int) -> bool:
    """Whether float32 would move the origin by more than a thousandth of a voxel, as it does a map's."""
    if not is_concrete(origin):
        return False
    start = np.asarray(_per_axis("origin", origin, ndim), np.float64)
    size = np.asarray(_per_axis("voxel_size", voxel_size, ndim) if is_concrete(voxel_size) else 1, np.float64)
    with np.errstate(all="ignore"):
        return bool((abs(start.astype(np.float32) - start) > size * 2.0**-10).any())


def too_coarse(points: Array, size: Array) -> jax.Array | None:
    """bool `[N]`: where neighbouring float32 numbers are more than `size [1, D]` apart, so that voxels are skipped.

    It is `None` unless the points are traced and worked on in float32: only then may a `jit` have narrowed them.
    """
    if is_concrete(points) or size.dtype != np.float32:
        return None
    distance = jnp.abs(points.astype(np.float32))
    return (distance + size * _OVER_HALF == distance).any(1)  # less than half a step is rounded away


def spacing_fault(blurred: jax.Array | None, used: Array) -> Record:
    return faults.NONE if blurred is None else faults.record_row(Kind.SPACING, blurred & used)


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
