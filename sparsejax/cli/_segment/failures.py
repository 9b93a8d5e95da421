"""Lets the other test files be classified when one cannot be."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from sparsejax.cli._errors import Refusal, refusal_of
from sparsejax.lidar import ScanError


class FilesFailed(Exception):
    """Its arguments are one line for each file, with its name and the cause."""


class Failures:
    """The test files that are given up, each with its cause."""

    def __init__(self) -> None:
        self.causes: dict[Path, str] = {}  # an exception would keep its frames, and so its file's points

    @contextlib.contextmanager
    def noted_for(self, path: Path) -> Iterator[None]:
        try:
            yield
        except (Refusal, ScanError, OSError) as error:
            self.causes[path] = str(refusal_of(error, path))

    def raise_any(self) -> None:
        if self.causes:
            raise FilesFailed(*self.causes.values())
