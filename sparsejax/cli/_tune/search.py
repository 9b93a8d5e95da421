"""Looks for faster sizes, one move at a time from the defaults. It can be stopped between or during any two trials."""

import collections
import dataclasses
import itertools
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from sparsejax.backends.gpu._tile_choice import all_sizes
from sparsejax.cli._tune.launches import Launch
from sparsejax.cli._tune.moves import Move, all_moves, next_value
from sparsejax.cli._tune.rejection import Rejected

Sizes = Mapping[str, int]
MARGIN = 0.05  # the share of the time that a move must save, in every timing
_RETIMINGS = 2


class Trials(Protocol):
    """Each raises `Rejected` if the sizes do not compile, crash or give wrong numbers."""

    def seconds(self, launch: Launch, sizes: Sizes) -> float: ...
    def check_other_uses(self, launch: Launch, sizes: Sizes) -> None: ...


class Rejection(NamedTuple):
    launch: Launch
    sizes: Sizes  # those that differ from the defaults; with none, the library is at fault
    cause: str


@dataclasses.dataclass(frozen=True)
class Choice:
    """The best that is known for a launch."""

    moved: Sizes  # the sizes that moves have set. The others still follow these, as warps follow rows.
    seconds: float
    default_seconds: float


def pinned(launch: Launch, moved: Sizes) -> dict[str, int]:
    """What goes into the table: nothing for the defaults, and otherwise every size.

    Defaults depend on the capacity and on the release, and a mix that was never checked might not fit the chip.
    """
    sizes = all_sizes(launch.work, launch.pairs, moved)
    return {} if sizes == all_sizes(launch.work, launch.pairs, {}) else sizes


def changes(launch: Launch, moved: Sizes) -> dict[str, int]:
    """The sizes that differ from the defaults."""
    default = all_sizes(launch.work, launch.pairs, {})
    return {name: size for name, size in pinned(launch, moved).items() if size != default[name]}


class Search:
    """Coordinate descent for all the launches in turn.

    Attributes:
        chosen: for each launch whose defaults have been checked and timed. It only ever holds sizes that have passed.
        rejections: in the order in which they came.
        taken: how many moves have been tried.
    """

    def __init__(self, launches: Sequence[Launch], trials: Trials) -> None:
        self.chosen: dict[Launch, Choice] = {}
        self.rejections: list[Rejection] = []
        self.taken = 0
        self._trials, self._moves = trials, list(all_moves(launches))
        self._waiting = collections.deque(self._moves)
        self._broken: set[Launch] = set()
        self._tried: set[tuple[tuple[Launch, tuple[int, ...]], ...]] = set()

    @property
    def waiting(self) -> int:
        """How many moves are still to be tried. Each one that succeeds adds more."""
        return len(self._waiting)

    def steps(self) -> Iterator[Move]:
        """Gives each move before trying it, and ends when no move helps."""
        while self._waiting:
            yield (move := self._waiting[0])
            improved = self._try(move)
            self._waiting.popleft()
            self.taken += 1
            if improved:  # so the other sizes may have a new best too
                again = [move, *(each for each in self._moves if set(each.launches) & set(move.launches))]
                self._waiting.extend(each for each in dict.fromkeys(again) if each not in self._waiting)

    def _try(self, move: Move) -> bool:
        old = {launch: self.chosen[launch].moved for launch in move.launches if self._has_choice(launch)}
        new = {launch: moved for launch in old if (moved := _after(move, launch, old[launch])) is not None}
        if not new or _identity(new) in self._tried:
            return False
        self._tried |= {_identity(old), _identity(new)}
        if not (times := self._times_if_faster(old, new)):
            return False
        self.chosen |= {
            launch: dataclasses.replace(self.chosen[launch], moved=moved, seconds=times[launch])
            for launch, moved in new.items()
        }
        return True

    def _has_choice(self, launch: Launch) -> bool:
        """Times the defaults when a launch first comes up. If they fail, it is left out from then on."""
        if launch not in self.chosen and launch not in self._broken:
            timings = list(itertools.takewhile(bool, (self._times({launch: {}}) for _ in range(1 + _RETIMINGS))))
            if len(timings) > _RETIMINGS and self._serve_other_uses({launch: {}}):
                # One lucky timing would be a mark that no move could beat.
                seconds = statistics.median(each[launch] for each in timings if each)
                self.chosen[launch] = Choice({}, seconds, seconds)
            else:
                self._broken.add(launch)
        return launch in self.chosen

    def _times_if_faster(self, old: Mapping[Launch, Sizes], new: Mapping[Launch, Sizes]) -> dict[Launch, float] | None:
        """One lucky timing must not displace a choice, so a winner is timed again, in turns with what it beat."""
        times = self._times(new)
        if not _saves_enough({launch: self.chosen[launch].seconds for launch in new}, times):
            return None
        for _ in range(_RETIMINGS):
            if not _saves_enough(self._times(old), times := self._times(new)):
                return None
        return times if self._serve_other_uses(new) else None

    def _serve_other_uses(self, moved: Mapping[Launch, Sizes]) -> bool:
        for launch, sizes in moved.items():
            try:
                self._trials.check_other_uses(launch, pinned(launch, sizes))
            except Rejected as rejected:
                self._reject(launch, sizes, rejected)
                return False
        return True

    def _times(self, moved: Mapping[Launch, Sizes]) -> dict[Launch, float] | None:
        """`None` if any of them is rejected."""
        times = {}
        for launch, sizes in moved.items():
            try:
                times[launch] = self._trials.seconds(launch, pinned(launch, sizes))
            except Rejected as rejected:
                self._reject(launch, sizes, rejected)
                return None
        return times

    def _reject(self, launch: Launch, moved: Sizes, rejected: Rejected) -> None:
        self.rejections.append(Rejection(launch, changes(launch, moved), str(rejected)))
        if (choice := self.chosen.get(launch)) and choice.moved == moved:  # it passed before, so it fails only at times
            self.chosen[launch] = dataclasses.replace(choice, moved={}, seconds=choice.default_seconds)


def _after(move: Move, launch: Launch, moved: Sizes) -> Sizes | None:
    value = next_value(launch.work, move.size, all_sizes(launch.work, launch.pairs, moved)[move.size], move.upward)
    return None if value is None else {**moved, move.size: value}


def _identity(moved: Mapping[Launch, Sizes]) -> tuple[tuple[Launch, tuple[int, ...]], ...]:
    return tuple((launch, tuple(pinned(launch, sizes).values())) for launch, sizes in moved.items())


def _saves_enough(old: Mapping[Launch, float] | None, new: Mapping[Launch, float] | None) -> bool:
    """A time is the difference of two, so one that is not positive is only noise."""
    if old is None or new is None or min(new.values()) <= 0:
        return False
    before, after = (sum(launch.uses * seconds for launch, seconds in times.items()) for times in (old, new))
    return after <= (1 - MARGIN) * before
