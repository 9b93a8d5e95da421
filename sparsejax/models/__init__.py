"""Whole networks, built from `sparsejax.nn`."""

from sparsejax.models._unet import UNet

__all__ = ["UNet"]
