"""A progress bar. It is drawn here, since a machine with a GPU may have nothing installed but JAX."""

import shutil
import time
from typing import Self, TextIO

_BAR_WIDTH = 20
_LOG_EVERY = 30.0  # seconds


class Progress:
    """On a terminal it redraws one line. In a log it adds one every half minute."""

    def __init__(self, stream: TextIO, start: float, limit: float) -> None:
        self._stream, self._start, self._limit = stream, start, limit
        self._share, self._next_log = 0.0, start

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._redraw("")

    def show(self, done: int, total: int, doing: str) -> None:
        """The run ends with its moves or with its time, so the bar follows whichever is further on."""
        now = time.monotonic()
        self._share = min(max(self._share, done / total, (now - self._start) / self._limit), 1)
        bar = ("#" * int(self._share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
        times = f"{_minutes(now - self._start)} of at most {_minutes(self._limit)}"
        line = f"{self._share:4.0%} [{bar}] {times}, move {done + 1}/{total}: {doing}"
        self._redraw(line)
        if not self._stream.isatty() and now >= self._next_log:
            self._next_log = now + _LOG_EVERY
            self.say(line)

    def say(self, line: str) -> None:
        """A line that stays."""
        self._redraw("")
        print(line, file=self._stream, flush=True)

    def _redraw(self, line: str) -> None:
        if self._stream.isatty():
            width = shutil.get_terminal_size().columns - 1
            print(f"\r{line[:width]:{width}}\r", end="", file=self._stream, flush=True)


def _minutes(seconds: float) -> str:
    return "{}:{:02}".format(*divmod(round(seconds), 60))
