"""Reads point clouds as `sparsejax segment` does. Every problem is a `ScanError` of one line."""

from sparsejax.cli._segment.errors import Refusal as ScanError
from sparsejax.cli._segment.files.reading import read_scan

__all__ = ["ScanError", "read_scan"]
