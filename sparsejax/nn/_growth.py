"""The capacities that `auto_jit` gives a layer, which are its own for each shape of a step's data.

With one capacity for all shapes, each growth would compile every bucket again. And the share that a small, sparse
scan needs would be mostly padding for a large one. Between calls the layer holds the greatest, which serves them all.
"""

import contextlib
import dataclasses
import weakref
from collections.abc import Iterable, Iterator, MutableMapping

from sparsejax._core.capacities import Capacity
from sparsejax.nn._base import GeneratingModule
from sparsejax.nn._fitter import Need
from sparsejax.nn._step import Shapes

_HEADROOM = 1.25
# These two were chosen on crops of driving and aerial scans, as a trade of compilations against padding.
_UNEVEN_HEADROOM = 1.6  # where shapes vary, since each compiles apart and a single scan varies more than a batch
_SHARE_EXPONENT = -0.2  # more rows need a smaller share, as less of a cloud is border


@dataclasses.dataclass
class _History:
    greatest: Capacity  # if the layer holds another, its user has set it
    chosen: dict[Shapes, Capacity]
    needs: list[tuple[Shapes, Need]] = dataclasses.field(default_factory=list)

    def capacity_for(self, shapes: Shapes) -> Capacity:
        if shapes not in self.chosen:
            self.choose(shapes)
        return self.chosen[shapes]

    def choose(self, shapes: Shapes) -> None:
        if isinstance(self.greatest, int):
            grown = [need.in_rows(_HEADROOM) for _, need in self.needs if need.rows > self.greatest]
            self.greatest = self.chosen[shapes] = max(grown, default=self.greatest)
            return
        headroom = _UNEVEN_HEADROOM if any(_rows(other) != _rows(shapes) for other in self.chosen) else _HEADROOM
        shares = [
            need.as_share(headroom * (_rows(shapes) / _rows(seen)) ** _SHARE_EXPONENT) for seen, need in self.needs
        ]
        self.chosen[shapes] = share = max(self.chosen.get(shapes) or 0.0, *shares)
        self.greatest = max(self.greatest or 0.0, share)


def _rows(shapes: Shapes) -> int:
    """The longest axis, which is the data's capacity. Only a guess depends on it."""
    return max((size for shape in shapes for size in shape), default=0) or 1


# Shared by all steps, so that an evaluation step does not take a training step's growth for a user's choice.
_HISTORIES: MutableMapping[GeneratingModule, _History] = weakref.WeakKeyDictionary()


def grow(layer: GeneratingModule, need: Need, shapes: Shapes, compiled: Iterable[Shapes]) -> bool:
    """Gives the layer room for `need`, but not in the programs of other shapes. Returns whether that is a change."""
    history = _history(layer) or _History(layer.capacity, dict.fromkeys(compiled, layer.capacity))
    before = history.chosen.get(shapes)
    history.needs.append((shapes, need))
    history.choose(shapes)
    _HISTORIES[layer], layer.capacity = history, history.greatest
    return history.chosen[shapes] != before


@contextlib.contextmanager
def capacities_for(shapes: Shapes, layers: Iterable[GeneratingModule]) -> Iterator[None]:
    """In here, the layers have the capacities for data of these shapes."""
    changed = []
    try:
        for layer in layers:
            if history := _history(layer):
                capacity = history.capacity_for(shapes)
                if not capacity == layer.capacity == history.greatest:  # Flax is slow to set an attribute
                    changed.append((layer, history))
                    layer.capacity = capacity
        yield
    finally:
        for layer, history in changed:
            layer.capacity = history.greatest


def _history(layer: GeneratingModule) -> _History | None:
    history = _HISTORIES.get(layer)
    return history if history and repr(history.greatest) == repr(layer.capacity) else None  # 2 is not 2.0
