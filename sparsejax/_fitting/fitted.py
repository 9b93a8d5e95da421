"""The capacities of a step as a value, and how much headroom they get.

Each shape of the arguments has its own, so growth for one bucket does not compile the others again.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from sparsejax._core import arguments, limits
from sparsejax._core.ledger import Fit, Fits
from sparsejax._fitting.report import Report

_FIRST_HEADROOM = 1.25
_LATER_HEADROOM = 1.5  # the data has shown that it varies
_MOST_HEADROOM = 1.6  # which rounding a small need up must not pass

# These serve `_anticipated`. They were chosen on crops of driving and aerial scans, as a trade of compilations
# against padding.
_TELLING_ROWS = 1000  # a smaller scan says little about others
_UNEVEN = 1.15  # the ratio of two scans' densities from which they count as unlike
_SIZE_EXPONENT = 0.6  # needs grow more slowly than scans, as less of a larger one is border
_CAUTION = 1.6


class Scan(NamedTuple):
    """One call that was measured."""

    shapes: str  # the name of its `Key`
    active_rows: int
    needs: dict[str, int]  # by the key of a request


@dataclasses.dataclass(frozen=True)
class Fitted:
    """All that a step has learned. Growing makes a new one.

    Attributes:
        scans: the calls that were measured.
        fits: for each name of a `Key`, what its requests get.
    """

    scans: tuple[Scan, ...] = ()
    fits: Mapping[str, Fits] = dataclasses.field(default_factory=dict)

    def grown(self, shapes: str, report: Report) -> "Fitted":
        """With room for the call that was measured. No request loses rows."""
        outline = report.outline
        needs = {request.key: need.rows for request, need in zip(outline.requests, report.needs, strict=True)}
        scans = (*self.scans, Scan(shapes, report.active_rows, needs))
        headroom = _LATER_HEADROOM if self.scans else _FIRST_HEADROOM
        anticipated = _anticipated(scans, outline.requests[0].input_rows)
        fits = dict(self.fits.get(shapes, {}))
        for number, (key, needed) in enumerate(needs.items()):
            before = fits.get(key, Fit(0, None))
            roomy = min(math.ceil(needed * headroom), int(needed * _MOST_HEADROOM))
            rows = min(max(roomy, int(anticipated.get(key, 0)), before.rows or 1), limits.MOST_ROWS)
            fits[key] = outline.fit(number, max(needed, before.needed), rows)
        return Fitted(scans, {**self.fits, shapes: fits})

    def to_json(self) -> dict[str, object]:
        return {
            "fits": {shapes: {key: fit._asdict() for key, fit in fits.items()} for shapes, fits in self.fits.items()},
            "scans": [scan._replace(needs=dict(scan.needs))._asdict() for scan in self.scans],
        }

    @classmethod
    def from_json(cls, value: object) -> Self:
        def count(number: object) -> int:
            return arguments.integer("each number in it", number, 0)

        def fit(needed: object, rows: object, is_tied: object) -> Fit:
            return Fit(count(needed), None if rows is None else count(rows), bool(is_tied))

        def scan(shapes: str, active_rows: object, needs: Mapping[str, object]) -> Scan:
            return Scan(shapes, count(active_rows), {key: count(rows) for key, rows in needs.items()})

        try:
            if not isinstance(value, Mapping) or set(value) != {"fits", "scans"}:
                raise TypeError("it must have the keys 'fits' and 'scans'")
            fits = {name: {key: fit(**each) for key, each in one.items()} for name, one in value["fits"].items()}
            return cls(tuple(scan(**each) for each in value["scans"]), fits)
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                f"capacities must be what a step's `capacities` gave, but {error}. What nn.get_capacities gave goes "
                "to nn.set_capacities."
            ) from None


def _anticipated(scans: Sequence[Scan], input_rows: int) -> dict[str, float]:
    """The rows that later scans of the last one's shape may need, if scans have shown to differ in shape and density.

    Then every bucket compiles apart, and a single scan varies far more than a batch. So each bucket gets room for the
    sparsest scan so far, scaled to its size. Small levels vary most and cost least, and get more. That margin falls as
    more scans are seen.
    """
    keys = list(scans[-1].needs)
    like = [scan for scan in scans if scan.active_rows >= _TELLING_ROWS and list(scan.needs) == keys]
    densities = [sum(scan.needs.values()) / scan.active_rows for scan in like]
    if len({scan.shapes for scan in like}) < 2 or max(densities) <= _UNEVEN * min(densities):
        return {}
    expected = {
        key: max(scan.needs[key] * (input_rows / scan.active_rows) ** _SIZE_EXPONENT for scan in like) for key in keys
    }
    doubt, first = (3 / len(like)) ** 0.5, expected[keys[0]]
    return {key: rows * (_CAUTION * max(first / rows, 1) ** 0.5) ** doubt for key, rows in expected.items() if rows}
