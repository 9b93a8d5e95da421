"""Keeps compiled kernels on disk, between processes. A file that cannot be read or written only costs a compilation."""

import contextlib
import functools
import gzip
import hashlib
import importlib.metadata
import json
import os
import tempfile
import zlib
from pathlib import Path

from sparsejax.backends.gpu.triton import _environment
from sparsejax.backends.gpu.triton._kernel import Kernel

_COMPILERS = ("jax", "jaxlib", "triton", "jax-triton")
_OWN_PARTS = ("_environment.py", "_kernel.py", "_worker.py")


def read(kernel: Kernel) -> str | None:
    """What a worker once replied. gzip's checksum finds any damage."""
    with contextlib.suppress(OSError, EOFError, RuntimeError, zlib.error):
        return gzip.decompress(_path(kernel).read_bytes()).decode() or None
    return None


def write(kernel: Kernel, reply: str) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        path = _path(kernel)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:  # so that no reader sees half a file
            unfinished = Path(scratch, path.name)
            unfinished.write_bytes(gzip.compress(reply.encode(), compresslevel=3))
            unfinished.replace(path)


def _path(kernel: Kernel) -> Path:
    digest = hashlib.sha256(json.dumps([kernel, _environment.tool_paths(), _toolchain()]).encode()).hexdigest()
    return _folder() / "kernels" / f"{kernel.name}-{digest[:32]}.gz"


def _folder() -> Path:
    """It raises a `RuntimeError` if the user has no home folder."""
    if chosen := os.environ.get("SPARSEJAX_CACHE_DIR"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sparsejax")


@functools.cache
def _toolchain() -> list[str]:
    """The versions of all else that decides a kernel's code. PyTorch may have installed Triton under another name."""
    found = (
        f"{each.name} {each.version}"
        for name in (*_COMPILERS, "pytorch-triton")
        for each in importlib.metadata.distributions(name=name)
    )
    return [*found, *(Path(__file__).with_name(name).read_text(encoding="utf-8") for name in _OWN_PARTS)]
