"""Tile sizes for each layer and pass, as `sparsejax tune` finds them, and how a launch finds its own."""

import dataclasses
from collections.abc import Mapping
from typing import Literal, NamedTuple, Self

import numpy as np

Pass = Literal["forward", "feature_grad", "kernel_grad", "pool", "edge_dots"]
TUNED_PASSES: tuple[Pass, ...] = ("forward", "feature_grad", "kernel_grad")
TUNED_DTYPES = ("float32", "bfloat16", "float16")
CAPACITY_FACTOR = 2  # an entry serves launches with up to this many times more or fewer rows

_POWERS = (16, 32, 64, 128, 256)
CHOICES: Mapping[str, tuple[int, ...] | range] = {
    "rows": _POWERS,
    "inputs": _POWERS,
    "outputs": (16, 32, 48, 64, 96, 128, 192, 256),  # one product, or two from the same gather
    "warps": (1, 2, 4, 8, 16),
    "stages": range(1, 9),
    "splits": range(1, 65),
}
_KERNEL_GRAD_SPLITS = range(1, 2049)  # a layer with few taps needs many to fill the chip


def choices_of(name: str, kind: Pass | None) -> tuple[int, ...] | range:
    """What a size may be in one pass, or for `None` in all of them."""
    return _KERNEL_GRAD_SPLITS if (name, kind) == ("splits", "kernel_grad") else CHOICES[name]


def checked_size(name: str, value: object, kind: Pass | None = None) -> int:
    choices = choices_of(name, kind)
    if type(value) is not int or value not in choices:
        allowed = f"from 1 to {choices[-1]}" if isinstance(choices, range) else f"one of {choices}"
        raise ValueError(f"{name} must be an int, {allowed}; got {value!r:.40}")
    return value


class Work(NamedTuple):
    """One launch that is cut into tiles."""

    kind: Pass
    dtype: np.dtype
    kernel_shape: tuple[int, ...]  # taps, a group's inputs, and outputs; `feature_grad` has the channels exchanged
    groups: int
    rows: int  # the capacity of the edges' targets, which for `feature_grad` are the layer's inputs
    capability: int


class Shape(NamedTuple):
    """A pass of a layer, whatever its rows. The channels are the layer's own, in every pass."""

    kind: Pass
    dtype: str
    taps: int
    in_features: int
    out_features: int
    groups: int

    @classmethod
    def of(cls, work: Work) -> Self:
        taps, group_inputs, outputs = work.kernel_shape
        channels = group_inputs * work.groups, outputs
        in_features, out_features = channels[::-1] if work.kind == "feature_grad" else channels
        return cls(work.kind, np.dtype(work.dtype).name, taps, in_features, out_features, work.groups)


class Entry(NamedTuple):
    shape: Shape
    capacity: int  # the `rows` of the work that was timed
    sizes: tuple[tuple[str, int], ...]  # none if the defaults were kept, which stops a farther entry from serving

    @classmethod
    def of(cls, work: Work, sizes: Mapping[str, int]) -> Self:
        return cls(Shape.of(work), work.rows, tuple((name, sizes[name]) for name in CHOICES if name in sizes))


@dataclasses.dataclass(frozen=True)
class TileTable:
    """It is part of `jit`'s cache key. A frozenset keeps its hash, so a call does not pay for the table's length."""

    device: str  # what it was timed on, for people to read
    capability: int | None  # of that GPU; the interpreter has none
    entries: frozenset[Entry] = dataclasses.field(repr=False)
    source: str = dataclasses.field(default="", compare=False)  # its file, for messages

    def sizes_for(self, work: Work) -> dict[str, int]:
        """Those of the entry of the same shape whose capacity is nearest, if it is near enough."""

        def factor(entry: Entry) -> float:
            return max(entry.capacity, work.rows) / max(min(entry.capacity, work.rows), 1)

        shape = Shape.of(work)
        near = [entry for entry in self.entries if entry.shape == shape and factor(entry) <= CAPACITY_FACTOR]
        return dict(min(near, key=lambda entry: (factor(entry), entry.capacity)).sizes) if near else {}

    def check_fits(self, capability: int | None) -> None:
        """Generations differ in shared memory. With no GPU only the interpreter runs, and any tile fits that."""
        if capability not in (None, self.capability):
            generation = "no GPU" if self.capability is None else f"sm_{self.capability}"
            raise ValueError(
                f"{self.source} was tuned on {self.device} ({generation}), and its tiles may not fit this GPU "
                f"(sm_{capability}). Run `sparsejax tune` on this one, or leave the table out."
            )
