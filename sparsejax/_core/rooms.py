"""How a function that generates sites comes by its rows. Each calls `ask`, and nothing more is needed to fit it."""

from typing import NamedTuple

import numpy as np
from jax.typing import ArrayLike

from sparsejax._core import capacities, faults, ledger, limits
from sparsejax._core.claims import Claim, claim_of
from sparsejax._core.faults import Kind, Record
from sparsejax._core.ledger import Source
from sparsejax._core.numbers import Array
from sparsejax._core.tracing import is_concrete, numpy_for


class Room(NamedTuple):
    """The answer to `ask`."""

    rows: int | None  # `None` stands for as many as are needed, which is then a concrete number
    source: Source
    mark: int = 0  # of the layer that asked
    request: ledger.Request | None = None  # if the running `auto_jit` may change `rows`

    def rows_for(self, needed: ArrayLike, inherited: Record = faults.NONE) -> int:
        """The capacity of the result. A faulty one needs a row to carry its NaN."""
        if self.rows is not None:
            return self.rows
        count = int(needed)  # type: ignore[arg-type]
        if count > limits.MOST_ROWS:
            raise faults.beyond_any_capacity(count)
        return capacities.default_rows(max(count, int(is_concrete(inherited) and not faults.known_sound(inherited))))

    def report(
        self, needed: ArrayLike, rows: int, inherited: Record = faults.NONE, kind: Kind = Kind.CAPACITY
    ) -> Record:
        """Reports an overflow if more than `rows` are `needed`, and returns what to record."""
        overflow = faults.record_overflow(needed, rows, kind, self.mark)
        if self.request is None:
            return faults.report(overflow, inherited=inherited)
        ledger.write_need(self.request, overflow, needed, self.source.active())
        return faults.first(inherited, overflow)


def ask(operation: str, capacity: object, source: Source) -> Room:
    """The room of one call.

    Args:
        operation: says what the call does, with its static settings. Fitted capacities are kept under it.
        capacity: the caller's argument, or a layer's `Claim`.
        source: its input.
    """
    claim, running = claim_of(capacity), ledger.current()
    concrete = is_concrete(source.deciding)
    if running and _may_change(claim, running):
        request = running.request(operation, claim, capacities.in_rows(claim.given, source.rows), source)
        return Room(None if request.own is None and concrete else request.rows, source, claim.mark, request)
    rows = capacities.in_rows(claim.capacity, source.rows)
    if rows is None and not concrete:
        if source.bound > source.rows and not claim.is_for_shapes:
            raise ValueError(
                f"capacity= is needed: the input of {operation} is traced, and its {source.rows} rows may generate up "
                f"to {source.bound}. Pass capacity=, or use {faults.fitters(claim.mark)}."
            )
        rows = min(source.bound, source.rows)
    return Room(rows, source, claim.mark)


def _may_change(claim: Claim, running: ledger.Ledger) -> bool:
    """A function's own capacity is a limit, unless it is a share of rows that fitting may have made fewer."""
    is_share = isinstance(capacities.checked(claim.given), float)
    return claim.grows or claim.given is None or (is_share and bool(running.requests))


def chosen_rows(capacity: object, input_rows: int) -> int | None:
    """The rows of a capacity that decides the result, and so is never fitted."""
    claim = claim_of(capacity)
    rows = capacities.in_rows(claim.given, input_rows)
    if running := ledger.current():
        running.choices.append(ledger.Choice(claim.owner, rows, keeps_all=rows is None or rows >= input_rows))
    return rows


def masked_source(mask: Array, *deciding: object) -> Source:
    """Of an input with a row for each entry of `mask`, none of which generates more than one site."""
    return Source(mask.size, lambda: numpy_for(mask).sum(mask, dtype=np.int32), (mask, deciding), mask.size)
