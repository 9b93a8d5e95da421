"""Where the rows of a function's argument are in an array that was computed from it."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from sparsejax._row_check.axes import Moves


class Digit(NamedTuple):
    """A digit of an element's row number, which is `index[axis] // stride % size`.

    There is one, unless a reshape has spread the rows over several axes. Inside a `scan` over the rows, their axis is
    negative: it stands for the loop's counter.
    """

    axis: int
    stride: int
    size: int


class Mixed(NamedTuple):
    """An element may depend on several rows."""

    primitive: str  # the first that made it so
    is_known: bool = True  # false if nothing is known of that primitive


Rows: TypeAlias = tuple[Digit, ...]  # the most significant first
Layout: TypeAlias = Rows | Mixed | None  # `None` for an array that does not depend on the argument


def joined(layouts: Iterable[Layout], primitive: str) -> Layout:
    """That of an array whose elements each depend on the same element of all these."""
    distinct = list(dict.fromkeys(each for each in layouts if each is not None))
    if len(distinct) > 1:
        return next((each for each in distinct if isinstance(each, Mixed)), Mixed(primitive))
    return distinct[0] if distinct else None


def moved(layout: Layout, moves: Moves, primitive: str) -> Layout:
    if layout is None or isinstance(layout, Mixed):
        return layout
    if any(digit.axis >= 0 and digit.axis not in moves for digit in layout):
        return Mixed(primitive)
    return tuple(digit._replace(axis=moves.get(digit.axis, digit.axis)) for digit in layout)


def shifted(layout: Layout, by: int, *, only_counters: bool = False) -> Layout:
    """Renumbers the axes, on the way into or out of a `scan`."""
    if layout is None or isinstance(layout, Mixed):
        return layout
    return tuple(each if only_counters and each.axis >= 0 else each._replace(axis=each.axis + by) for each in layout)


def reshaped(layout: Layout, before: Sequence[int], after: Sequence[int]) -> Layout:
    if layout is None or isinstance(layout, Mixed):
        return layout
    if not math.prod(before):
        return None
    digits: list[Digit] = []
    for digit in layout:
        parts = (
            [digit] if digit.axis < 0 else _parts(digit.stride * math.prod(before[digit.axis + 1 :]), digit.size, after)
        )
        if parts is None:
            return Mixed("reshape")
        for part in parts:
            if digits and (digits[-1].axis, digits[-1].stride) == (part.axis, part.stride * part.size):
                part = part._replace(size=digits.pop().size * part.size)
            digits.append(part)
    return tuple(digits)


def _parts(stride: int, size: int, shape: Sequence[int]) -> list[Digit] | None:
    """A digit of the flat index, as digits of the axes of `shape`. `None` if some axis ends in the middle of a step."""
    strides = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
    bounds = sorted({*strides, stride, stride * size})
    if any(greater % less for less, greater in itertools.pairwise(bounds)):
        return None
    parts = []
    for axis, (end, step) in enumerate(itertools.pairwise(strides)):
        low, high = max(step, stride), min(end, stride * size)
        parts += [Digit(axis, low // step, high // low)] if low < high else []
    return parts
