"""The processes that compile kernels, and the cache of their replies, with a script in place of Triton."""

import base64
import json
import os
import sys
import time

import pytest

from sparsejax.backends.gpu.triton import _cache, _compiling, _environment
from sparsejax.backends.gpu.triton._kernel import Kernel
from sparsejax.backends.gpu.triton._workers import Workers

# A kernel's source is a line of Python here, and its description is the number of the process that has run that.
SCRIPT = """
import base64, json, os, pathlib, sys, time
for line in sys.stdin:
    reply = {"target": "launch", "typed": True, "description": base64.b64encode(b"%d" % os.getpid()).decode()}
    exec(json.loads(line)[1])
    print(json.dumps(reply), flush=True)
"""


def kernel(source="pass", **fields):
    return Kernel("sparsejax_test", source, "int32", 1, "int32", 4, 1, 90)._replace(**fields)


@pytest.fixture
def restart(monkeypatch, tmp_path):
    """Gives a function that makes this look like a new process, with the same cache."""

    def run(idle_seconds=1):
        workers = Workers([sys.executable, "-S", "-c", SCRIPT], os.environ, 2, idle_seconds)
        monkeypatch.setattr(_compiling, "_workers", lambda: workers)
        monkeypatch.setattr(_compiling, "_replies", {})

    monkeypatch.setenv("SPARSEJAX_CACHE_DIR", str(tmp_path / "a [cache]"))
    run()
    return run


def test_kernels_compile_side_by_side_in_no_more_processes_than_allowed(restart, tmp_path):
    """Each of the first two ends only when the other has begun."""
    meet = "pathlib.Path({!r}).touch()\nwhile not os.path.exists({!r}): time.sleep(0.01)"
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    kernels = [kernel(meet.format(first, second)), kernel(meet.format(second, first)), kernel(), kernel(warps=8)]
    replies = [each.result(60) for each in list(map(_compiling.start, kernels))]
    assert len({base64.b64decode(json.loads(each)["description"]) for each in replies}) == 2


def test_a_later_process_compiles_only_what_has_changed(restart, monkeypatch):
    first = _compiling.compiled(kernel())
    restart()
    assert _compiling.compiled(kernel()) == first
    changes = {"source": "0", "operands": "uint32", "results": "bool", "warps": 8, "stages": 2, "capability": 80}
    assert all(_compiling.compiled(kernel(**{name: value})) != first for name, value in changes.items())
    for change in (
        lambda patch: patch.setattr(_environment, "tool_paths", lambda: {"TRITON_PTXAS_PATH": "elsewhere"}),
        lambda patch: patch.setattr(_cache, "_toolchain", lambda: ["triton 99"]),
    ):
        restart()
        with pytest.MonkeyPatch.context() as patch:
            change(patch)
            assert _compiling.compiled(kernel()) != first


def test_a_damaged_file_is_never_used(restart, tmp_path):
    _compiling.compiled(kernel())
    (path,) = (each for each in tmp_path.rglob("*") if each.is_file())
    whole, reply = path.read_bytes(), _cache.read(kernel())
    flipped = (whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :] for place in range(len(whole)))
    for damaged in (*flipped, *(whole[:size] for size in range(len(whole)))):
        path.write_bytes(damaged)
        assert _cache.read(kernel()) in (None, reply)  # gzip's header has a date, which says nothing
    restart()
    assert _compiling.compiled(kernel()).target == "launch" and _cache.read(kernel()) not in (None, reply)


def test_a_cache_that_cannot_be_written_is_done_without(restart, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SPARSEJAX_CACHE_DIR", str(tmp_path / "file"))
    assert _compiling.compiled(kernel()).target == "launch"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("reply = {'error': 'too wide'}", "too wide"),
        ("sys.exit('LLVM ERROR')", "its process ended with status 1\nLLVM ERROR"),
    ],
)
def test_a_failure_names_its_kernel_and_costs_no_other(restart, source, message):
    _compiling.start(kernel(source))
    _compiling.start(kernel())
    with pytest.raises(RuntimeError, match=f"could not compile sparsejax_test for sm_90: {message}"):
        _compiling.compiled(kernel(source))
    assert _compiling.compiled(kernel()).target == "launch" and _cache.read(kernel(source)) is None


def test_idle_processes_end_and_new_ones_start(restart):
    restart(idle_seconds=0.01)
    process, deadline = int(_compiling.compiled(kernel()).description), time.monotonic() + 60
    with pytest.raises(ProcessLookupError):
        while time.monotonic() < deadline:
            os.kill(process, 0)  # only asks whether it is there
            time.sleep(0.01)
    assert int(_compiling.compiled(kernel(warps=8)).description) != process
