"""Gets a kernel compiled, in the background and only once."""

import base64
import functools
import json
import os
import sys
import threading
from concurrent.futures import Future

from sparsejax.backends.gpu.triton import _cache, _environment
from sparsejax.backends.gpu.triton._kernel import Compiled, Kernel
from sparsejax.backends.gpu.triton._workers import Workers

_MOST_WORKERS = 8  # tracing keeps no more than these busy
_IDLE_SECONDS = 30

_replies: dict[Kernel, Future[str]] = {}
_lock = threading.Lock()


def start(kernel: Kernel) -> Future[str]:
    """Asks for a kernel, without waiting for it. One whose worker has died is tried again."""
    with _lock:
        reply = _replies.get(kernel)
        if reply is None or (reply.done() and reply.exception()):
            reply = _replies[kernel] = _from_cache(kernel) or _from_a_worker(kernel)
        return reply


def compiled(kernel: Kernel) -> Compiled:
    """Waits for a kernel."""
    try:
        fields = json.loads(start(kernel).result())
    except OSError as error:
        fields = {"error": str(error)}
    if "error" in fields:
        raise RuntimeError(f"Triton could not compile {kernel.name} for sm_{kernel.capability}: {fields['error']}")
    return Compiled(fields["target"], fields["typed"], base64.b64decode(fields["description"]))


def _from_cache(kernel: Kernel) -> Future[str] | None:
    if (stored := _cache.read(kernel)) is None:
        return None
    reply: Future[str] = Future()
    reply.set_result(stored)
    return reply


def _from_a_worker(kernel: Kernel) -> Future[str]:
    def keep(reply: str) -> None:
        if "error" not in json.loads(reply):
            _cache.write(kernel, reply)

    return _workers().submit(json.dumps(kernel), keep)


@functools.cache
def _workers() -> Workers:
    command = [sys.executable, "-P", "-m", f"{__package__}._worker"]
    cores = len(os.sched_getaffinity(0))
    return Workers(command, _environment.for_workers(), min(cores, _MOST_WORKERS), _IDLE_SECONDS)
