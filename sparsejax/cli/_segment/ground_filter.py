"""Finds the bare terrain on a raster whose cells are a metre wide, in NumPy or JAX.

It starts from the lowest point in each cell. Stray echoes from below the ground are dropped, then whatever stands on
the ground, and the gaps are filled. Objects are found as in the simple morphological filter of Pingel, Clarke and
McBride (2013). All lengths are in metres, and a cell with no height is infinite.

A saved model has learned from this very filter, so a change to its results needs a new format version.
"""

import functools
import itertools

import numpy as np

from sparsejax.cli._segment import rasters
from sparsejax.cli._segment.rasters import Array, module_of

_LAYER = 1.0  # the thickness of one surface within a cell
_STRAY_DEPTH = 1.5
_RADII = range(1, 17)  # of the squares that are pushed up from below
_LEAST_DROP, _DROP_PER_CELL = 0.15, 0.15
_WALL, _ROOF_PITCH, _ROOF_DOUBLINGS = 2.0, 0.12, 7  # a wall is looked for up to 2 * 2**7 m away


def lowest_surface(cells: Array, heights: Array, count: int) -> Array:
    """The least of the heights `[n]` in each of `count` cells, but for a few points under a solid surface.

    A pulse passes through foliage, but not through a surface that has returned much of a cell's echoes.
    """
    xp = module_of(heights)
    lows = level = rasters.least_in_cells(cells, heights, count)
    total = left = rasters.count_in_cells(cells, heights < np.inf, count)
    for layer in range(3):
        above = (heights > (level + _LAYER)[cells]) & (heights < np.inf)
        beneath, left = total - left, rasters.count_in_cells(cells, above, count)
        own = total - beneath - left
        lows = xp.where((own > 4 * beneath) & (4 * own >= total), level, lows)
        if layer < 2:
            level = rasters.least_in_cells(cells, xp.where(above, heights, np.inf), count)
    return lows


def bare_surface(lows: Array) -> Array:
    """The terrain's height in each cell, from that of its lowest point."""
    inside = _box_of(lows < np.inf)
    for halvings in (0, 0, 1):
        lows = _without_points_under_floors(lows, halvings)
    for _ in range(3):
        lows = _without_pits(lows)
    # A square that lay mostly beyond a ragged outline could rest on a roof alone.
    openings = _openings(lows, inside & (rasters.least_within(lows, 1) < np.inf))
    is_ground = (lows < np.inf) & ~_is_object(lows, openings) & ~_is_wide_roof(lows, openings[-1], inside)
    return rasters.filled(lows, is_ground)


def _box_of(known: Array) -> Array:
    """True up to the last row and column that have a known cell. An exported model's raster goes on beyond them."""
    xp = module_of(known)
    x, y = (np.arange(side, dtype=np.int32) for side in known.shape)
    return (x <= xp.where(known.any(1), x, 0).max())[:, None] & (y <= xp.where(known.any(0), y, 0).max())[None]


def _count_between(raster: Array, low: Array | float, high: Array | float) -> Array:
    """How many of the 24 cells around each lie from `low` to below `high`."""
    found = (((other >= low) & (other < high)).astype(np.int8) for other in rasters.neighbours(raster, 2, np.inf))
    return functools.reduce(module_of(raster).add, found)


def _without_points_under_floors(lows: Array, halvings: int) -> Array:
    """Those well below a level that most cells around share. A canopy is too rough for that, so its ground stays."""
    coarse = rasters.halved(lows) if halvings else lows
    floor = rasters.least_within(rasters.greatest_within(coarse, 1), 1)
    is_solid = _count_between(coarse, floor - _STRAY_DEPTH, floor + _STRAY_DEPTH) >= 12
    return _without_those_below(lows, module_of(lows).where(is_solid, floor - _STRAY_DEPTH, -np.inf), 2**halvings)


def _without_pits(lows: Array) -> Array:
    """In cells of 4 m, sparse ground has company at its own height, and a cluster of stray points has none."""
    coarse = rasters.halved(rasters.halved(lows))
    rim = coarse + _STRAY_DEPTH
    is_pit = (_count_between(coarse, -np.inf, rim) < 2) & (_count_between(coarse, rim, np.inf) >= 10)
    return _without_those_below(lows, module_of(lows).where(is_pit, rim, -np.inf), 4)


def _without_those_below(lows: Array, limits: Array, side: int) -> Array:
    return module_of(lows).where(lows < rasters.repeated(limits, side, lows.shape), np.inf, lows)


def _openings(lows: Array, inside: Array) -> list[Array]:
    """For each of `_RADII`, how high a level square can be pushed up at each cell before it touches a point."""
    eroded, found = lows, []
    for radius in _RADII:
        eroded = rasters.least_within(eroded, 1)
        found.append(rasters.greatest_within(module_of(lows).where(inside, eroded, np.inf), radius))
    return found


def _is_object(lows: Array, openings: list[Array]) -> Array:
    """As the squares widen, those in an object drop all at once, but those in a ridge sink by its slope each time."""
    xp = module_of(lows)
    levels = [xp.where(lows < np.inf, each, 0) for each in (lows, *openings)]
    slope = xp.minimum(levels[-9] - levels[-5], levels[-5] - levels[-1]) / 4
    drops = (
        narrow - wide > slope + (_LEAST_DROP + _DROP_PER_CELL * radius)
        for radius, (narrow, wide) in zip(_RADII, itertools.pairwise(levels), strict=True)
    )
    return functools.reduce(xp.logical_or, drops)


def _is_wide_roof(lows: Array, opened: Array, inside: Array) -> Array:
    """Nearly level up to a wall on three sides. Squares as wide as a warehouse would take hilltops too."""
    xp = module_of(lows)
    coarse = rasters.halved(xp.where(inside, opened, np.inf))
    feet = [_foot_of_wall(coarse, axis, sign) for axis in (0, 1) for sign in (1, -1)]
    walls = functools.reduce(xp.add, ((foot < np.inf).astype(np.int8) for foot in feet))
    highest = functools.reduce(xp.maximum, (xp.where(foot < np.inf, foot, -np.inf) for foot in feet))
    # A roof's rim shares its coarse cells with the ground, so it is found by its height beside the others.
    foot = rasters.least_within(xp.where(walls >= 3, highest, np.inf), 1)
    return lows > rasters.repeated(foot, 2, lows.shape) + _WALL


def _foot_of_wall(coarse: Array, axis: int, sign: int) -> Array:
    """Where a walk from each cell lands, if the first wall that it meets goes down, and the way there is level."""
    xp = module_of(coarse)
    heights = xp.where(coarse < np.inf, coarse, np.nan)
    before, foot, after = (rasters.shifted(heights, axis, sign * step, np.nan) for step in (-1, 1, 2))
    # A wall is steeper than the ground on both of its sides.
    slope = xp.nan_to_num(xp.maximum(abs(before - heights), abs(foot - after)))
    is_wall = abs(heights - foot) > _WALL + slope
    top, distance = heights, xp.where(is_wall, np.float32(0), np.float32(np.inf))
    for step in 2 ** np.arange(_ROOF_DOUBLINGS):
        found = distance < np.inf
        top, foot, distance = (
            xp.where(found, each, rasters.shifted(each, axis, sign * int(step), np.inf) + more)
            for each, more in ((top, 0), (foot, 0), (distance, 2 * int(step)))
        )
    is_level = abs(top - heights) < _WALL / 2 + _ROOF_PITCH * distance
    return xp.where((distance < np.inf) & is_level & (foot + _WALL < xp.minimum(top, heights)), foot, np.inf)
