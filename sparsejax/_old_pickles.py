"""Opens the pickles of format version 1, which name private modules. Later pickles name only public paths.

Each of those modules that has since gone is stood in for by an empty one, which looks names up when a pickle asks
for them. Those in `KEPT` still exist; if you move one, list it in `_GONE` instead.
"""

import pkgutil
import sys
from types import ModuleType

import sparsejax

_GONE = (
    *("_conv", "_convert", "_faults", "_grid", "_group_norm", "_interpolate", "_make_grid", "_neighbor_conv"),
    *("_neighbor_plan", "_norms", "_plan", "_point_plan", "_pool", "_resample", "_samples", "_structure", "_tensor"),
    *("_voxelize", "backends._window", "models._unet"),
)
KEPT = (
    *("backends._gpu_options", "backends._select", "interop._layouts", "interop._onnx", "interop._state_dict"),
    *("nn._capacities", "nn._conv", "nn._module", "nn._norms", "nn._points", "nn._pool", "nn._profile"),
    *("nn._structure", "quant._conv", "quant._layers", "quant._model"),
)
# Where the names are that `sparsejax` itself does not export. They are imported when asked for, as some need Flax.
_ELSEWHERE = {
    "Index": "sparsejax._values.grid:Index",
    "Pairs": "sparsejax._values.plan:Pairs",
    "Window": "sparsejax._core.window:Window",
    "UNet": "sparsejax.models:UNet",
    "_Block": "sparsejax.models:ResidualBlock",
    "_Unit": "sparsejax.models:ConvNorm",
}


class _GoneModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name in _ELSEWHERE:
            return pkgutil.resolve_name(_ELSEWHERE[name])
        if name in sparsejax.__all__:
            return getattr(sparsejax, name)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")


def install() -> None:
    for name in _GONE:
        sys.modules.setdefault(f"sparsejax.{name}", _GoneModule(f"sparsejax.{name}"))
