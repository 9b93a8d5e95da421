"""The yardstick: a bare loop of multiply-adds on every core. It needs a C++ compiler."""

import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_STEPS = 2_000_000  # about 10 ms


class BareLoop:
    """A call that `take_turns` can time beside a kernel, and the `flops` that it does."""

    def __init__(self, dtype: str = "float32") -> None:
        self._loop = getattr(_library(), dtype)
        self._loop.argtypes, self._loop.restype = [ctypes.c_int64], ctypes.c_double
        self._cores = len(os.sched_getaffinity(0))
        self._threads = ThreadPoolExecutor(self._cores)
        self.flops = self()

    def __call__(self) -> float:
        return sum(self._threads.map(self._loop, [_STEPS] * self._cores))


@functools.cache
def _library() -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    this_cpu = "-march=native" if platform.machine() == "x86_64" else "-mcpu=native"
    with tempfile.TemporaryDirectory() as folder:
        built, source = Path(folder, "limit.so"), Path(__file__).with_suffix(".cc")
        options = "-std=c++17", "-O3", "-ffp-contract=fast", this_cpu, "-shared", "-fPIC"
        subprocess.run([*compiler, *options, source, "-o", built], check=True)
        return ctypes.CDLL(str(built))
