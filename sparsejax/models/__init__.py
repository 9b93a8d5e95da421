"""Whole networks, built from `sparsejax.nn`."""

from sparsejax._core.publish import publish as _publish
from sparsejax.models._unet import UNet

__all__ = ["UNet"]

_publish(__name__, *(globals()[name] for name in __all__))
