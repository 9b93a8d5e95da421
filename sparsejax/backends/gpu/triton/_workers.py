"""A pool of processes that each answer a line of text with another.

Triton holds Python's lock for much of a compilation, and aborts on some errors, so threads would not do. The pools of
`multiprocessing` would run the user's script again in each process.
"""

import collections
import contextlib
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple

_SHOWN_BYTES = 1500  # of what a process has printed before it died


class _Job(NamedTuple):
    request: str
    keep: Callable[[str], None]
    reply: Future[str]


class Workers:
    """Up to `most` processes start as they are needed. Each ends with this one, or after `idle_seconds` idle."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], most: int, idle_seconds: float) -> None:
        self._command, self._environment, self._most, self._idle_seconds = command, environment, most, idle_seconds
        self._waiting: collections.deque[_Job] = collections.deque()
        self._changed = threading.Condition()
        self._started = self._idle = 0

    def submit(self, request: str, keep: Callable[[str], None]) -> Future[str]:
        """The reply, which `keep` sees first. A process that dies gives a `ChildProcessError`, and is replaced."""
        job = _Job(request, keep, Future())
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
            if len(self._waiting) > self._idle and self._started < self._most:
                self._started += 1
                threading.Thread(target=self._serve, name="sparsejax-compiler", daemon=True).start()
        return job.reply

    def _serve(self) -> None:
        with contextlib.ExitStack() as stack:
            process = None
            for job in self._jobs():
                try:
                    process = process or _Process(self._command, self._environment, stack)
                    job.keep(reply := process.ask(job.request))
                    job.reply.set_result(reply)
                except Exception as error:
                    job.reply.set_exception(error)
                    process = None
                    with contextlib.suppress(BrokenPipeError):
                        stack.close()

    def _jobs(self) -> Iterator[_Job]:
        while True:
            with self._changed:
                self._idle += 1
                self._changed.wait_for(lambda: self._waiting, self._idle_seconds)
                self._idle -= 1
                if not self._waiting:
                    self._started -= 1
                    return
                job = self._waiting.popleft()
            yield job


class _Process:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str], stack: contextlib.ExitStack) -> None:
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # In a session of its own, it outlives the Ctrl-C that stops a notebook's cell.
        self._process = stack.enter_context(
            subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env=environment,
                text=True,
                start_new_session=True,
            )
        )

    def ask(self, request: str) -> str:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(request, file=self._process.stdin, flush=True)
        if (reply := self._process.stdout.readline()).endswith("\n"):
            return reply
        status = self._process.wait()
        self._log.seek(0)
        printed = self._log.read()[-_SHOWN_BYTES:].decode(errors="replace")
        raise ChildProcessError(f"its process ended with status {status}\n{printed}")
