"""int8 inference. The two convolutions need only JAX; the functions on models need the extra `flax`."""

import importlib
from typing import TYPE_CHECKING, Any

from sparsejax._core.publish import publish as _publish
from sparsejax.quant._conv import batch_conv_bias_activation, conv_bias_activation

if TYPE_CHECKING:
    from sparsejax.quant._model import float_layers, quantize, restore

__all__ = ["batch_conv_bias_activation", "conv_bias_activation", "float_layers", "quantize", "restore"]

# The names that need Flax are loaded on first use, and published by their own modules.
_publish(__name__, batch_conv_bias_activation, conv_bias_activation)


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}._model"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
