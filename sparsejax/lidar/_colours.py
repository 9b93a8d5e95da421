"""Brings colour and near infrared to one scale, that of LAS."""

from pathlib import Path

import numpy as np

from sparsejax.lidar._errors import ScanError

_BRIGHTEST, _BRIGHTEST_BYTE = 2**16 - 1, 2**8 - 1


def full_range(values: np.ndarray) -> np.ndarray | None:
    """Stretches uint16 values in place if they all fit in 8 bits, as many writers leave them. `None` for only zeros."""
    if not (brightest := values.max(initial=0)):
        return None
    if brightest <= _BRIGHTEST_BYTE:
        values *= _BRIGHTEST // _BRIGHTEST_BYTE
    return values


def from_array(path: Path, name: str, values: np.ndarray) -> np.ndarray | None:
    """As uint16, from integers or from floats of 0 to 1. NaN stands for a point that has no colour."""
    floating = values.dtype.kind == "f"
    values = np.where(np.isnan(values), 0, values) if floating else values
    for extreme in (values.min(initial=0).item(), values.max(initial=0).item()):
        if not 0 <= extreme <= (1 if floating else _BRIGHTEST):
            raise ScanError(path, f"{name!r} must hold integers from 0 to 65535, or floats from 0 to 1; got {extreme}")
    if not floating:
        return full_range(values.astype(np.uint16))
    return np.rint(values.astype(np.float32) * _BRIGHTEST).astype(np.uint16) if values.any() else None
