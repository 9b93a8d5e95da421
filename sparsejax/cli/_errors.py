"""What stops a run, and what only deserves a remark. Each is one line."""

import contextlib
import re
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import TextIO

from sparsejax.lidar import ScanError, ScanWarning


class Refusal(Exception):
    """Names the file or option at fault, and the cause."""

    def __init__(self, subject: object, cause: object) -> None:
        super().__init__(f"{subject}: {' '.join(str(cause).split())}")


def refusal_of(error: Refusal | ScanError | OSError, subject: object) -> Refusal:
    """In the command's words. `subject` is named if the error names no file."""
    if isinstance(error, ScanError):
        return Refusal(error.path, _naming_options(error.cause))
    if isinstance(error, OSError):
        return Refusal(error.filename or subject, error.strerror or error)
    return error


def warn(subject: object, remark: str) -> None:
    print(f"warning: {subject}: {remark}", file=sys.stderr)


@contextlib.contextmanager
def reporting_on_files() -> Iterator[None]:
    """Words the errors and warnings of `sparsejax.lidar` as the command's own. A file read twice is warned of once."""
    shown, show_others = set(), warnings.showwarning

    def show(
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if not isinstance(message, ScanWarning):
            show_others(message, category, filename, lineno, file, line)
        elif message.args not in shown:
            shown.add(message.args)
            warn(message.path, _naming_options(message.cause))

    with warnings.catch_warnings(action="always", category=ScanWarning):
        warnings.showwarning = show
        try:
            yield
        except ScanError as error:
            raise refusal_of(error, error.path) from None


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """A scheduler's SIGTERM acts as Ctrl-C does, so that drafts are cleared away."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)


def _naming_options(cause: str) -> str:
    return re.sub(r"\b(unit|columns)=", r"--\1", cause)
