"""The steps that the search can take: one size, to its next smaller or larger value."""

import collections
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sparsejax.backends.gpu._tile_table import CHOICES, Work, choices_of
from sparsejax.cli._tune.launches import Launch

_ORDER = ("rows", "stages", "splits", "warps", "inputs", "outputs")
_STAGES = (2, 3, 5, 7)  # a gather and the load of its indices take one each, so 4 does no more than 3


class Move(NamedTuple):
    launches: tuple[Launch, ...]  # which take it together, or not at all
    size: str
    upward: bool


def all_moves(launches: Sequence[Launch]) -> Iterator[Move]:
    """In rounds, each of which has one move for every launch, so that a time limit cuts them all alike.

    The launches that may share a schedule do so only if their tiles have the same rows. A second schedule would cost a
    sort that no launch's time includes, so they change their rows together.
    """
    sharing = collections.defaultdict(list)
    for launch in launches:
        work = launch.work
        sharing[work if work.kind == "kernel_grad" else (work.kernel_shape[0], work.rows)].append(launch)
    for size in _ORDER:
        for upward in (True, False):
            for together in sharing.values() if size == "rows" else ([launch] for launch in launches):
                yield Move(tuple(together), size, upward)


def next_value(work: Work, size: str, value: int, upward: bool) -> int | None:
    """`None` if there is none that could help."""
    if size == "splits":
        most = choices_of(size, work.kind)[-1]
        most = most if work.kind == "kernel_grad" else min(most, work.kernel_shape[0])
        values: Sequence[int] = [max(value // 2, 1), min(2 * value, most)]
    else:
        values = _useful_values(work, size)
    if upward:
        return min((each for each in values if each > value), default=None)
    return max((each for each in values if each < value), default=None)


def _useful_values(work: Work, size: str) -> Sequence[int]:
    _, group_inputs, outputs = work.kernel_shape
    depthwise = group_inputs == 1 and outputs == work.groups
    if size == "inputs":
        return _up_to_one_block(CHOICES[size], group_inputs)
    if size == "outputs" and depthwise:  # whose tiles span groups, in one block
        return _up_to_one_block(CHOICES["inputs"], outputs)
    if size == "outputs":
        return _up_to_one_block(CHOICES[size], outputs // work.groups)
    return _STAGES if size == "stages" else CHOICES[size]


def _up_to_one_block(widths: Sequence[int], channels: int) -> Sequence[int]:
    """A tile that is wider than the first to hold all the channels would only multiply more zeros."""
    return widths[: sum(width < channels for width in widths) + 1]
