"""What one run of a step tells the host: its first fault, and what each request needed."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from sparsejax._core import faults, limits
from sparsejax._core.ledger import NO_REQUEST, Choice, Column, Fit, Request

_SPARE_ROUNDS = 20


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Outline:
    """What tracing alone has shown. Requests are given by their place in `requests`.

    Attributes:
        pinned, ties: see the functions of those names in `jaxprs.py`.
        has_effects: whether running the step twice would show, through a callback or a `jax.Ref`.
        read, decide_sites: the leaves of the arguments that the step reads, and those that its notes depend on.
    """

    requests: tuple[Request, ...]
    choices: tuple[Choice, ...]
    pinned: frozenset[int]
    ties: tuple[tuple[int, ...], ...]
    has_effects: bool
    read: frozenset[int]
    decide_sites: frozenset[int]

    def fit(self, number: int, needed: int, rows: int) -> Fit:
        """Gives a request these rows, unless those that a plain `jit` gives it are enough and should stay."""
        request = self.requests[number]
        has_its_own = not request.needs_measuring and request.has_plain_rows
        stays = needed <= request.rows and (number in self.pinned or has_its_own)
        return Fit(needed, None if stays else rows, any(number in tie for tie in self.ties))


class Need(NamedTuple):
    """The most that a request, or a layer, has generated."""

    rows: int = 0
    share: float = 0  # rows for each active row of its input; 0 if it has had none
    reach: float = 0  # the greatest share that there can be

    @classmethod
    def greatest(cls, needs: Iterable["Need"]) -> "Need":
        return cls(*map(max, zip(cls(), *needs, strict=True)))

    def in_rows(self, headroom: float) -> int:
        return min(max(math.ceil(self.rows * headroom), 1), limits.MOST_ROWS)  # a fault needs a row to carry its NaN

    def as_share(self, headroom: float) -> float:
        """It holds even when the input has no padding left."""
        thousandths = math.ceil(round(1000 * (self.share * headroom or 1), 6))
        return float(min(max(thousandths, 1) / 1000, self.reach))


class Report:
    """Reads a run's condensed notes, and so waits for the device.

    Attributes:
        needs: of each request. After an overflow, those of the requests that follow it are only estimates.
        overflowed: the request whose overflow was the first fault, or `None` if there was no fault.
        active_rows: of the first request's input, which is the size of the scan.

    Raises:
        CapacityError, GridError: the first fault is one that more room would not cure.
    """

    def __init__(self, condensed: jax.Array, outline: Outline) -> None:
        notes, count = np.asarray(condensed), len(outline.requests)
        fault, largest, densest = notes[0], notes[1 : 1 + count].tolist(), notes[1 + count :].tolist()
        self.outline = outline
        self.overflowed = _overflowed(fault, outline)
        self._rows_at_overflow = int(fault[Column.VALUE])
        self.active_rows: int = largest[0][Column.ACTIVE] if count else 0
        self.needs = [
            Need(most[Column.VALUE], _share(dense[Column.VALUE], dense[Column.ACTIVE]), request.reach)
            for request, most, dense in zip(outline.requests, largest, densest, strict=True)
        ]
        for tie in outline.ties:
            shared = Need.greatest(self.needs[number] for number in tie)
            for number in tie:
                self.needs[number] = shared

    def include(self, overflow: "Report") -> None:
        """Takes in the need that stopped another run. It differs if the sites depend on a capacity or on rounding."""
        for number, request in enumerate(self.outline.requests):
            if overflow.overflowed and request.key == overflow.overflowed.key:
                self.needs[number] = Need.greatest([self.needs[number], Need(overflow._rows_at_overflow)])

    def give_up_after(self, rounds: int) -> None:
        """Each round should settle a request, or multiply the rows of one in a loop."""
        if self.overflowed and rounds > _SPARE_ROUNDS + len(self.needs):
            raise faults.CapacityError(
                f"{self.overflowed.key} still overflows after growing {rounds} times, so the step does not ask for the "
                "same sites each time that it is traced",
                self._rows_at_overflow,
                self.overflowed.owner,
            )

    def needs_of_layers(self, left_out: frozenset[int] = frozenset()) -> dict[str, Need]:
        """By owner, but for layers whose capacity also chooses how many rows stay."""
        choosing, found = {choice.owner for choice in self.outline.choices}, dict[str, Need]()
        for number, (request, need) in enumerate(zip(self.outline.requests, self.needs, strict=True)):
            if request.owner is not None and request.owner not in choosing and number not in left_out:
                found[request.owner] = Need.greatest([need, found.get(request.owner, need)])
        return found


def _share(needed: int, active: int) -> float:
    return max(needed, 1) / active if active else 0


def _overflowed(fault: np.ndarray, outline: Outline) -> Request | None:
    if not fault[Column.KIND]:
        return None
    if fault[Column.REQUEST] == NO_REQUEST:
        faults.raise_recorded(fault[: Column.REQUEST])
    request, needed = outline.requests[fault[Column.REQUEST]], int(fault[Column.VALUE])
    if needed > min(request.bound, limits.MOST_ROWS):
        raise faults.beyond_any_capacity(needed, request.owner)
    return request
