"""Opens the pickles of format version 1, which name private modules that have since moved.

Each of those modules is stood in for by an empty one, which looks names up when a pickle asks for them.
"""

import sys
from types import ModuleType

import sparsejax
from sparsejax._core.window import Window
from sparsejax._values.grid import Index
from sparsejax._values.plan import Pairs

_MODULES = (
    *("_conv", "_convert", "_faults", "_grid", "_group_norm", "_interpolate", "_make_grid", "_neighbor_conv"),
    *("_neighbor_plan", "_norms", "_plan", "_point_plan", "_pool", "_resample", "_samples", "_structure", "_tensor"),
    *("_voxelize", "backends._window"),
)
_PRIVATE = {"Index": Index, "Pairs": Pairs, "Window": Window}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name in _PRIVATE:
            return _PRIVATE[name]
        if name in sparsejax.__all__:
            return getattr(sparsejax, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def install() -> None:
    for name in _MODULES:
        sys.modules.setdefault(f"sparsejax.{name}", _MovedModule(f"sparsejax.{name}"))
