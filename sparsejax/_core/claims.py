"""A layer's capacity, as the layer passes it to a function. `auto_jit` may grow that, and not a plain number."""

import dataclasses
from typing import cast

Capacity = int | float | None  # rows, a share of the input's rows, or the function's default


@dataclasses.dataclass(frozen=True)
class Claim:
    """Two claims are equal if they ask for the same rows, so like layers stay the same pytree.

    Attributes:
        capacity: what applies under a plain `jit`.
        given: what the layer's user gave it, which is where `auto_jit` starts from.
        grows: whether `auto_jit` may give it more.
        is_for_shapes: whether the layer runs only for its shapes, so that any rows will do where none are given.
        owner: the layer's name among the models that are being fitted.
        mark: what an overflow's record says of the layer, for `check`.
    """

    capacity: Capacity
    given: Capacity
    grows: bool = True
    is_for_shapes: bool = False
    owner: str | None = dataclasses.field(default=None, compare=False)
    mark: int = dataclasses.field(default=0, compare=False)


class _Carrier:
    """A layer's `capacity` that also holds a claim. Code that reads it finds a number, and stores just that."""

    claim: Claim

    def __deepcopy__(self, memo: object) -> object:
        return self

    def __reduce__(self) -> tuple[type, tuple[Capacity]]:
        return type(self.claim.capacity), (self.claim.capacity,)


class _Rows(_Carrier, int):
    pass


class _Share(_Carrier, float):
    pass


def carrying(claim: Claim) -> Capacity:
    """A `capacity` that holds the claim, which any function that asks for a room accepts."""
    if claim.capacity is None:
        return cast(Capacity, claim)
    number = (_Share if isinstance(claim.capacity, float) else _Rows)(claim.capacity)
    number.claim = claim
    return number


def carried(capacity: object) -> Claim | None:
    return capacity.claim if isinstance(capacity, _Carrier) else capacity if isinstance(capacity, Claim) else None


def claim_of(capacity: object) -> Claim:
    """Of any `capacity` argument. A plain number is a limit that the caller has set."""
    return carried(capacity) or Claim(capacity, capacity, grows=False)  # type: ignore[arg-type]
