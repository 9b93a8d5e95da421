"""Values that are NaN or infinite, as many scanners write for a beam that had no echo."""

import numpy as np

from sparsejax.lidar._scan import Scan


def located(scan: Scan) -> np.ndarray:
    """bool `[N]`: the rows that have a position."""
    if scan.stored.dtype.kind != "f":
        return np.ones(len(scan), bool)
    x, y, z = scan.stored.T
    return np.isfinite(x) & np.isfinite(y) & np.isfinite(z)


def mend_gaps(scan: Scan) -> list[str]:
    """Sets aside the rows that have no position, and fills in intensities. Returns what to warn of."""
    remarks, placed = [], located(scan)
    if (lost := ~placed).any():
        # Arithmetic on a quiet NaN gives no NumPy warning, whereas that on an infinity can.
        scan.stored = np.where(lost[:, None], np.nan, scan.stored)
        scan.aside |= lost
        remarks.append(f"rows with a NaN or infinite position are set aside: {_which(lost)}")
    if (unknown := ~np.isfinite(scan.intensity)).any():
        known = scan.intensity[placed & ~unknown]
        median = np.quantile(known, 0.5, method="lower") if len(known) else 0
        scan.intensity = np.where(unknown, median, scan.intensity)
        if (unknown := unknown & placed).any():
            remarks.append(f"NaN or infinite intensities are taken for {median:g}: {_which(unknown)}")
    return remarks


def _which(rows: np.ndarray) -> str:
    return f"{rows.sum()} of {len(rows)}, from point {rows.argmax()}"
