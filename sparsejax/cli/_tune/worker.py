"""Keeps trials in a process of their own.

A compiler can abort, a kernel can hang, and after an illegal address CUDA fails every later call. So the process is
replaced after any failure but one to compile, and the search goes on.
"""

import contextlib
import functools
import multiprocessing
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Concatenate, Generic, NamedTuple, ParamSpec, Self, TypeVar

from sparsejax.cli._tune.rejection import OutOfTime, Rejected, one_line

P = ParamSpec("P")
State = TypeVar("State")
Result = TypeVar("Result")
_PATIENCE = 300.0  # the seconds after which one trial counts as hung


class _Running(NamedTuple):
    process: BaseProcess
    pipe: Connection


class Worker(Generic[State]):
    """Holds what `start()` returns in another process, until `deadline` on the clock `time.monotonic`."""

    def __init__(self, start: Callable[[], State], deadline: float, patience: float = _PATIENCE) -> None:
        self._start, self._deadline, self._patience = start, deadline, patience
        self._running: _Running | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def call(self, method: Callable[Concatenate[State, P], Result], *args: P.args, **kwargs: P.kwargs) -> Result:
        """`method(state, ...)` in that process. Raises `Rejected` if anything goes wrong there, or `OutOfTime`."""
        if time.monotonic() >= self._deadline:
            raise OutOfTime
        try:
            pipe = (self._running or self._launch()).pipe
            pipe.send((method, args, kwargs))
            left = self._deadline - time.monotonic()
            if not pipe.poll(max(min(left, self._patience), 0)):
                self._stop()
                raise OutOfTime if left <= self._patience else Rejected(f"it did not end in {self._patience:.0f} s")
            answer = pipe.recv()
        except (EOFError, ConnectionError):
            raise Rejected(f"it crashed its process ({_ending(self._stop())})") from None
        if isinstance(answer, Rejected):
            if answer.has_run:
                self._stop()
            raise answer
        return answer

    def _launch(self) -> _Running:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,), daemon=True)
        with theirs:  # which must be closed here, so that a crash closes the pipe
            process.start()
        self._running = _Running(process, ours)
        ours.send(self._start)
        return self._running

    def _stop(self) -> int | None:
        """The process's exit code."""
        if self._running is None:
            return None
        (process, pipe), self._running = self._running, None
        process.kill()
        process.join()
        pipe.close()
        return process.exitcode


def _ending(code: int | None) -> str:
    return f"signal {-code}, {signal.strsignal(-code)}" if code and code < 0 else f"status {code}"


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches both processes, and the other one answers it
    with contextlib.suppress(EOFError, ConnectionError):  # the command has been killed
        start = functools.cache(pipe.recv())
        while True:
            method, args, kwargs = pipe.recv()
            try:
                answer = method(start(), *args, **kwargs)
            except Rejected as rejected:
                answer = rejected
            except Exception as error:
                answer = Rejected(f"it failed ({one_line(error)})")
            pipe.send(answer)
