"""Filters on a raster of heights, in NumPy or JAX. An exported model runs the same code as the command."""

import functools
from collections.abc import Iterator
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

Array = TypeVar("Array", np.ndarray, jax.Array)

_LEVELS, _SWEEPS = 8, 3
_SPARE = 2 * _SWEEPS + 2  # cells past the end, which keep a raster's own size from reaching its values


def module_of(array: np.ndarray | jax.Array) -> ModuleType:
    return np if isinstance(array, np.ndarray) else jnp


def least_in_cells(cells: Array, values: Array, count: int) -> Array:
    """float32 `[count]`, which is infinite for a cell with no value."""
    if isinstance(cells, np.ndarray):
        np.minimum.at(least := np.full(count, np.inf, np.float32), cells, values)
        return least
    return jnp.full(count, np.inf, np.float32).at[cells].min(values)


def count_in_cells(cells: Array, chosen: Array, count: int) -> Array:
    if isinstance(cells, np.ndarray):
        return np.bincount(cells[chosen], minlength=count)
    return jnp.zeros(count, np.int32).at[cells].add(chosen.astype(np.int32))


def shifted(raster: Array, axis: int, step: int, outside: float) -> Array:
    """The value that lies `step` cells further along the axis."""
    side, more, part = raster.shape[axis], [(0, 0), (0, 0)], [slice(None), slice(None)]
    more[axis], part[axis] = (max(-step, 0), max(step, 0)), slice(max(step, 0), max(step, 0) + side)
    return _padded(raster, more, outside)[tuple(part)]


def neighbours(raster: Array, radius: int, outside: float) -> Iterator[Array]:
    """For each other cell of the square about a cell, the raster of its values."""
    wide, (rows, columns) = _padded(raster, [(radius, radius)] * 2, outside), raster.shape
    steps = range(2 * radius + 1)
    return (wide[x : x + rows, y : y + columns] for x in steps for y in steps if (x, y) != (radius, radius))


def least_within(raster: Array, radius: int) -> Array:
    """In the square about each cell. Each pass doubles the run that is covered."""
    side, raster = 2 * radius + 1, _padded(raster, [(radius, radius)] * 2, np.inf)
    for axis in range(2):
        covered = 1
        while covered < side:
            step = min(covered, side - covered)
            first, second = ((slice(None),) * axis + (part,) for part in (slice(-step), slice(step, None)))
            raster, covered = module_of(raster).minimum(raster[first], raster[second]), covered + step
    return raster


def greatest_within(raster: Array, radius: int) -> Array:
    """Of the finite values. It is infinite where there is none."""
    xp = module_of(raster)
    greatest = -least_within(xp.where(raster < np.inf, -raster, np.inf), radius)
    return xp.where(greatest > -np.inf, greatest, np.inf)


def halved(raster: Array) -> Array:
    """The least of each block of two by two."""
    return functools.reduce(module_of(raster).minimum, _quarters(_evened(raster, 0, np.inf)))


def repeated(raster: Array, times: int, shape: tuple[int, ...]) -> Array:
    """On the finer raster of that shape."""
    xp = module_of(raster)
    return xp.repeat(xp.repeat(raster, times, 0), times, 1)[: shape[0], : shape[1]]


def filled(raster: Array, known: Array) -> Array:
    """A smooth surface through the `known` cells. Each level is filled from a coarser one, and then relaxed."""
    return _filled(module_of(raster).where(known, raster, 0), known.astype(np.float32), _LEVELS)


def at_places(raster: Array, x: Array, y: Array) -> Array:
    """Bilinear between the cells' centres, for places `[n]` in cells from the raster's corner."""
    xp, values, stride = module_of(raster), raster.ravel(), raster.shape[1]
    x, y = (xp.clip(along - 0.5, 0, side - 1.001) for along, side in zip((x, y), raster.shape, strict=True))
    u, v, first = x - xp.floor(x), y - xp.floor(y), x.astype(np.int32) * stride + y.astype(np.int32)
    near, far = ((1 - v) * values[row] + v * values[row + 1] for row in (first, first + stride))
    return (1 - u) * near + u * far


def _filled(sums: Array, counts: Array, levels: int) -> Array:
    xp, (rows, columns) = module_of(sums), sums.shape
    if not levels:
        return xp.where(counts > 0, sums / xp.maximum(counts, 1), sums.sum() / xp.maximum(counts.sum(), 1))
    sums, counts = _evened(sums, _SPARE, 0), _evened(counts, _SPARE, 0)
    known, means = counts > 0, sums / xp.maximum(counts, 1)
    coarse_sums, coarse_counts = (functools.reduce(xp.add, _quarters(each)) for each in (sums, counts))
    surface = repeated(_filled(coarse_sums, coarse_counts, levels - 1), 2, sums.shape)
    for _ in range(_SWEEPS):
        surface = xp.where(known, means, _blurred(surface))
    return surface[:rows, :columns]


def _blurred(raster: Array) -> Array:
    xp = module_of(raster)
    raster = xp.concatenate([raster[:1], raster, raster[-1:]])
    raster = raster[:-2] + raster[1:-1] + raster[2:]
    raster = xp.concatenate([raster[:, :1], raster, raster[:, -1:]], 1)
    return (raster[:, :-2] + raster[:, 1:-1] + raster[:, 2:]) / 9


def _quarters(raster: Array) -> list[Array]:
    """The four cells of each block of two by two, in a raster whose sides are even."""
    blocks = raster.reshape(len(raster) // 2, 2, -1, 2)
    return [blocks[:, x, :, y] for x, y in np.ndindex(2, 2)]


def _evened(raster: Array, spare: int, value: float) -> Array:
    """With at least `spare` more cells at the far ends, and even sides."""
    return _padded(raster, [(0, spare + (side + spare) % 2) for side in raster.shape], value)


def _padded(raster: Array, more: list[tuple[int, int]], value: float) -> Array:
    if not isinstance(raster, np.ndarray):
        return jnp.pad(raster, more, constant_values=value)
    # `np.pad` takes longer than a filter on the small rasters of training.
    ((top, bottom), (left, right)), (rows, columns) = more, raster.shape
    wide = np.full((top + rows + bottom, left + columns + right), value, raster.dtype)
    wide[top : top + rows, left : left + columns] = raster
    return wide
