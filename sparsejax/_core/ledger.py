"""How traced code talks to the `auto_jit` that is tracing it: it is given rooms, and leaves a note at each fault.

A note is an equation of the jaxpr that computes nothing. JAX carries it through every transformation, and
`_fitting/collecting.py` then turns it into a result. With no ledger open nothing is written, so a plain `jit` pays
nothing.
"""

import collections
import contextlib
import enum
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparsejax._core import jax_compat
from sparsejax._core.claims import Claim

NO_REQUEST = -1


class Fit(NamedTuple):
    """What is known of a request from measuring it."""

    needed: int
    rows: int | None  # that need with its headroom; `None` if the request keeps the rows that a plain `jit` gives it
    is_tied: bool = False  # whether `rows` must match another request's, and so may pass its bound


Fits = Mapping[str, Fit]  # by the key of a request


class Column(enum.IntEnum):
    """A note is int32 `[5]`. Its first three entries are a record of `faults.py`."""

    KIND = 0
    VALUE = 1  # for a request, the rows that it needed, whether or not they fitted
    LIMIT = 2
    REQUEST = 3  # its place in `Ledger.requests`, or `NO_REQUEST`
    ACTIVE = 4  # the active rows of that request's input


class Source(NamedTuple):
    """What sites or edges are generated from."""

    rows: int  # of which a float capacity is a share
    active: Callable[[], ArrayLike]  # counts those rows less their padding, if a ledger is open
    deciding: object  # the arrays that decide how many are generated; if those are concrete, the number is known
    bound: int  # the most that there can be
    reach: float = 1  # the most that one row can generate


class Request(NamedTuple):
    """A call that generates sites or edges, and the room that it was given."""

    key: str  # what it is, and how many like it came before
    owner: str | None  # the layer that made it, if that has a name
    own: int | None  # the rows that its caller asked for
    is_share: bool  # whether those are a layer's share, which a fit may take the place of
    follows_headroom: bool  # whether the request before it had no capacity or a share
    rows: int
    input_rows: int
    bound: int  # as in its `Source`
    reach: float

    @property
    def needs_measuring(self) -> bool:
        """False if its own rows will do until they overflow. A share of rows with headroom would compound that."""
        return self.own is None or (self.is_share and self.follows_headroom)

    @property
    def has_plain_rows(self) -> bool:
        """Whether it has the rows that a plain `jit` would give it, and those are its own or cannot overflow."""
        return self.rows == self.bound <= self.input_rows if self.own is None else self.rows == self.own


class Choice(NamedTuple):
    """A call whose capacity, if it has one, chooses how many rows stay."""

    owner: str | None
    rows: int | None
    keeps_all: bool


class Ledger:
    """What one trace of a step has asked for. It is open only during that trace.

    Args:
        fits: the rows to give out.
        is_trial: whether the trace is only for `fit_capacities`, which runs a model outside its `vmap` or `shard_map`.
    """

    def __init__(self, fits: Fits, is_trial: bool) -> None:
        self.is_trial = is_trial
        self.requests: list[Request] = []
        self.choices: list[Choice] = []
        self._fits = fits
        self._asked: collections.Counter[str] = collections.Counter()
        self._contexts, self._pages = contextlib.ExitStack(), itertools.count()

    def request(self, operation: str, claim: Claim, own: int | None, source: Source) -> Request:
        """Gives a call its room. With no `own` rows and no fit, that is as many rows as its input has."""
        name = operation if claim.owner is None else f"{claim.owner}: {operation}"
        key = f"{name} #{self._asked[name]}"
        self._asked[name] += 1
        fit = self._fits.get(key, Fit(0, None))
        is_share = claim.grows and isinstance(claim.given, float)
        if own is not None and own >= fit.needed and not (is_share and fit.rows):
            rows = own
        else:
            rows = max(fit.rows or source.rows, fit.needed)
            rows = rows if fit.is_tied and fit.rows else min(rows, source.bound)
        follows = any(before.own is None or before.is_share for before in self.requests[-1:])
        self.requests.append(
            Request(key, claim.owner, own, is_share, follows, rows, source.rows, source.bound, source.reach)
        )
        self._turn_page()
        return self.requests[-1]

    def _turn_page(self) -> None:
        """Changes `jit`'s cache key, so that a jitted block is traced, and makes its requests, each time it is used."""
        self._contexts.enter_context(_OPEN.set_to((self, next(self._pages))))


_OPEN = jax_compat.Setting[tuple[Ledger, int] | None](None)
NOTE = jax_compat.marker_primitive("sparsejax_note")


def current() -> Ledger | None:
    return _OPEN.value and _OPEN.value[0]


@contextlib.contextmanager
def opened(fits: Fits, is_trial: bool = False) -> Iterator[Ledger]:
    """Code that is traced in here gets its rows from `fits`, and leaves notes."""
    ledger = Ledger(fits, is_trial)
    with ledger._contexts:
        ledger._turn_page()
        yield ledger


def set_aside() -> contextlib.AbstractContextManager[None]:
    """For code that neither asks for room nor reports a fault, so that all ledgers share its traces."""
    return _OPEN.set_to(None) if current() else contextlib.nullcontext()


def write(record: ArrayLike) -> None:
    """Leaves a note of this record, or of each in a stack."""
    _write(record, None, {})


def write_need(request: Request, overflow: ArrayLike, needed: ArrayLike, active: ArrayLike) -> None:
    """Leaves a note of what a request has needed, whether or not the record `overflow` holds a fault."""
    _write(overflow, request, {Column.VALUE: needed, Column.ACTIVE: active})


def _write(record: ArrayLike, request: Request | None, more: Mapping[Column, ArrayLike]) -> None:
    running = current()
    assert running is not None
    if jax_compat.is_probe_of_linens_scan():
        running._turn_page()  # so that the real trace reuses nothing that lacks its notes
        return
    number = NO_REQUEST if request is None else running.requests.index(request)
    with set_aside(), jax_compat.on_mesh_of(record, more):
        notes = jax_compat.replicated(jnp.asarray(record)).reshape(-1, Column.REQUEST)
        notes = jnp.pad(notes, ((0, 0), (0, len(Column) - Column.REQUEST)))
        # Not `concatenate`, which `vmap` cannot batch on an explicit mesh if only some operands are mapped.
        for column, value in {Column.REQUEST: number, **more}.items():
            notes = jnp.where(np.arange(len(Column))[None] == column, jnp.asarray(value, jnp.int32), notes)
        NOTE.bind(notes, label=number)
