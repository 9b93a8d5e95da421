"""Measures what each generating layer needs, while a model runs with room for whatever comes."""

import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from sparsejax._core import capacities, faults, limits
from sparsejax._core.capacities import Capacity
from sparsejax._core.faults import CapacityError
from sparsejax._core.tracing import is_concrete, numpy_for
from sparsejax._values.grid import Grid
from sparsejax._values.neighbor_plan import NeighborPlan
from sparsejax._values.plan import Plan
from sparsejax.nn._base import GeneratingModule, is_users
from sparsejax.nn._observer import Call, Generated, Observer, Source
from sparsejax.nn._traced_counts import note_when_run, note_when_used

_FIRST_ROOM = 64


class Need(NamedTuple):
    """The most that a layer has generated."""

    rows: int = 0
    share: float = 0  # rows for each active row of its input; 0 if it has had none
    reach: float = 0  # the greatest share that there can be; 0 if its input is not known

    def in_rows(self, headroom: float) -> int:
        return max(math.ceil(self.rows * headroom), 1)  # a fault needs a row to carry its NaN

    def as_share(self, headroom: float) -> int | float:
        """It holds even when the input has no padding left. A layer whose input is not known gets rows."""
        if not self.reach:
            return self.in_rows(headroom)
        thousandths = math.ceil(round(1000 * (self.share * headroom or 1), 6))
        return float(min(max(thousandths, 1) / 1000, self.reach))


class Fitter(Observer):
    """Keeps in `needs` the most that each layer has needed.

    Concrete sites are counted on the spot. Traced ones are counted when their program runs, and if they did not fit,
    the whole run is repeated with more room. A room is a power of two that only grows, so little is compiled.

    Args:
        keep_shapes: starts each layer with its own capacity, since the code around it may count on that shape.
        pure: counts traced sites with no side effect, which Linen's `scan` would refuse. A layer is then counted only
            if the run's result depends on it.
    """

    def __init__(self, *, keep_shapes: bool = False, pure: bool = False) -> None:
        self.needs: dict[str, Need] = {}
        self._keep_shapes, self._pure = keep_shapes, pure
        self._rooms: dict[str, int] = {}
        self._overflowed: set[str] = set()
        # Of the current run:
        self.traced: set[str] = set()
        self._short: set[str] = set()
        self._seen: list[tuple[str, Need]] = []
        self._observer = self

    def measure(self, run: Callable[["Fitter"], object]) -> None:
        """Calls `run`, which runs a model under the observer that it is given, until no layer lacks room."""
        while True:
            for record in (self.traced, self._short, self._seen):
                record.clear()
            jax.block_until_ready(run(self._observer))
            jax.effects_barrier()
            if not self._short:  # or else the later layers have seen only part of their input
                break
            self._observer = copy.copy(self)  # shares all the state, but finds no trace cached with the old rooms
        for name, need in self._seen:
            self.needs[name] = Need(*map(max, need, self.needs.get(name, Need())))  # type: ignore[arg-type]

    def generate(
        self, name: str, build: Callable[[Capacity], Generated], capacity: Capacity, source: Source
    ) -> Generated:
        own = capacities.in_rows(capacity, source.rows) if self._keep_shapes else None
        room = max(self._rooms.get(name, 0), own or _FIRST_ROOM)
        while True:
            try:
                result = build(room)
            except CapacityError as error:
                if error.needed is None or not room < error.needed <= limits.MOST_ROWS:
                    raise CapacityError(f"in layer {name!r}, {error}", error.needed, name) from None
                room = self._enlarge(name, error.needed)
                continue
            counts = (*_filled(result), source.active())
            if is_concrete(counts):
                self._note(name, room, source.reach, *counts)
            elif not own and room < source.rows:  # a guess that is too low now costs a whole run
                room = source.rows
                continue
            else:
                self.traced.add(name)
                note = functools.partial(self._note, name, room, source.reach)
                if self._pure:
                    result = note_when_used(note, counts, result)
                else:
                    note_when_run(note, counts)
                if self._keep_shapes and capacity is None:  # a branch that is not taken must compile too
                    self._seen.append((name, Need(reach=source.reach)))
            return result

    def _note(
        self, name: str, room: int, reach: float, filled: jax.Array, fault: jax.Array, active: Sequence[Any]
    ) -> None:
        rows, record, inputs = int(filled), np.asarray(fault), sum(map(int, active))
        if rows < room or not record[0] or room == limits.MOST_ROWS:
            self._seen.append((name, Need(rows, max(rows, 1) / inputs if inputs else 0, reach)))
        else:  # the record may be of an earlier fault, which hides this layer's overflow
            self._short.add(name)
            self._enlarge(name, max(faults.overflow_need(record), room + 1))

    def _enlarge(self, name: str, needed: int) -> int:
        self._rooms[name] = min(max(1 << (needed - 1).bit_length(), self._rooms.get(name, 0)), limits.MOST_ROWS)
        return self._rooms[name]

    def follows(self, module: nnx.Module) -> bool:
        return isinstance(module, GeneratingModule) and is_users(module)

    def call(self, name: str, call: Call) -> object:
        """A user's subclass may read its `capacity` without calling `generate`. Then only overflows show its need."""
        layer = call.module
        assert isinstance(layer, GeneratingModule)
        own, room = layer.capacity, max(self.needs.get(name, Need()).rows, 1)
        while True:
            vars(layer)["capacity"] = room  # Flax refuses `setattr` inside a transformation
            try:
                result = call.run()
            except CapacityError as error:
                if error.needed is None or not room < error.needed <= limits.MOST_ROWS:
                    raise
                room = error.needed
                self._overflowed.add(name)
                continue
            except (TypeError, ValueError):  # the capacity may decide a shape, and the run below will tell
                if name in self._overflowed:
                    raise
            finally:
                vars(layer)["capacity"] = own
            if name not in self._overflowed:  # so the capacity is unused, or is a choice, as with a `score`
                return call.run()
            self._seen.append((name, Need(room)))
            return result


def _filled(result: Generated) -> tuple[jax.Array, jax.Array]:
    """How much of its capacity is used, and its fault."""
    if isinstance(result, NeighborPlan):
        return numpy_for(result.row_splits).asarray(result.row_splits)[-1], result._fault
    grid = result if isinstance(result, Grid) else result.out_grid if isinstance(result, Plan) else result.grid
    return grid.count, grid._fault
