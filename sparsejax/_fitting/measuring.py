"""The one way to find out what a function needs: count its sites, with more room each time, until none overflows."""

from sparsejax._core import limits
from sparsejax._core.ledger import Fit
from sparsejax._fitting.calls import Call
from sparsejax._fitting.report import Report
from sparsejax._fitting.variant import Variant

# A level after an overflow has seen only part of its input. With this much to spare, one more round is usually enough.
_SLACK = 3


def measure(variant: Variant, call: Call) -> tuple[Report, Variant]:
    """The exact needs, and a variant that had room for them, which is a good start for the next call."""
    rounds = 0
    while (report := variant.count(call)).overflowed:
        report.give_up_after(rounds := rounds + 1)
        variant = widened(variant, report)
    return report, variant


def widened(variant: Variant, report: Report) -> Variant:
    """Rows follow from needs alone, so two requests for the same sites keep the same shape."""
    fits, outline = dict(variant.fits), report.outline
    for number, (request, need) in enumerate(zip(outline.requests, report.needs, strict=True)):
        needed = max(need.rows, fits.get(request.key, Fit(0, None)).needed)
        rows = min(max(request.rows, _SLACK * need.rows), limits.MOST_ROWS)
        fits[request.key] = outline.fit(number, needed, rows)
    return variant.with_fits(fits)
