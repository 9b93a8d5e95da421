"""Times the GPU backends and then their peers, runs the backend suite, and prints Markdown tables.

Each job is a process with a share of the time, so none can crash or hold up the rest.
"""

import argparse
import collections
import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PEERS = ("spconv", "spconv_triton")
SUITE = [
    *("kernels/test_conformance.py", "ops/test_conv.py", "ops/test_norms.py", "ops/test_pooling.py"),
    *("ops/test_neighbor_conv.py", "quant/test_integer_conv.py", "ops/test_pitfalls.py", "core/test_faults.py"),
]


class Job(NamedTuple):
    side: str
    part: str
    share: float  # of the time; what a job does not use goes to the later ones
    command: list[str]


def jobs(args: argparse.Namespace, backends: list[str]) -> list[Job]:
    def timing(side: str, part: str, share: float) -> Job:
        options = ["--toy"] * args.toy + (["--scans", str(args.scans.resolve())] if args.scans else [])
        return Job(side, part, share, ["-m", "benchmarks.gpu_cases", side, part, *options])

    peers = [name for name in PEERS if not args.toy and importlib.util.find_spec(name)]
    found = [timing(backends[0], "step", 5), timing(backends[0], "layers", 3)]
    found += [timing(side, "layers", 1) for side in (*backends[1:], "xla", "dense product")]
    found += [timing(peer, part, share) for peer in peers for part, share in [("step", 4), ("layers", 2)]]
    if importlib.util.find_spec("pytest"):
        chosen = f"({' or '.join(backends)}) and {'second_derivatives' if args.toy else 'not interpret'}"
        workers = ["-n", "0" if args.toy else "8"] if importlib.util.find_spec("xdist") else ["-o", "addopts="]
        tests = [f"tests/{name}" for name in SUITE]
        found.append(Job("the suite", "tests", 4, ["-m", "pytest", "-q", "--tb=line", *workers, "-k", chosen, *tests]))
    return found + [timing(backends[0], "sweep", 2)] * args.sweep


def lines_of(job: Job, seconds: float, failures: list[str], notes: list[str]) -> Iterator[str]:
    """What the job prints, as it comes. When its time is up it is killed, with any processes that it has started."""
    # A peer's process needs JAX only to lay out the model, and must leave the GPU to torch.
    environment = os.environ | ({"JAX_PLATFORMS": "cpu"} if job.side in PEERS else {})
    command = [sys.executable, "-u", *job.command]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=ROOT, env=environment, start_new_session=True
    ) as process:

        def kill() -> None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        assert process.stdout is not None
        timer = threading.Timer(seconds, kill)
        timer.start()
        try:
            yield from process.stdout
            process.wait()
        finally:
            timed_out = timer.finished.is_set()
            timer.cancel()
            kill()
    if timed_out:
        notes.append(f"{job.side}, {job.part}: stopped after {seconds:.0f} s; raise --minutes for the rest")
    elif process.returncode:
        failures.append(f"{job.side}, {job.part}: ended with status {process.returncode}")


def print_table(times: dict[str, dict[str, float]], backends: list[str]) -> None:
    columns = list(dict.fromkeys(side for sides in times.values() for side in sides))
    print(f"\n| milliseconds | {' | '.join(columns)} | speed over the best peer |\n{'|---' * (len(columns) + 2)}|")
    for case, sides in times.items():
        ours, theirs = ([sides[side] for side in group if side in sides] for group in (backends, PEERS))
        cells = [f"{1e3 * sides[side]:.3f}" if side in sides else "" for side in columns]
        print(f"| {case} | {' | '.join(cells)} | {f'{min(theirs) / min(ours):.2f}' if ours and theirs else ''} |")


def gpu_backends(toy: bool) -> list[str]:
    """Says what the machine has."""
    import jax

    import sparsejax as sj

    status = sj.backend_status()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    if toy:
        print("A toy run in the interpreter: its times say nothing about a GPU.")
        return ["pallas-interpret"]
    for name in ("pallas", "triton"):
        print(f"{name}{'' if status[name].available else ' cannot run'}: {status[name].detail}")
    usable = [name for name in ("pallas", "triton") if status[name].available]
    return usable or (["xla"] if jax.default_backend() == "gpu" else [])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=Path, help="a folder of .laz tiles and a labelled .bin; else a simulated scene")
    parser.add_argument("--sweep", action="store_true", help="also try other tile sizes, in the time that is left")
    parser.add_argument("--minutes", type=float, default=8.75, help="end within this time (8.75)")
    parser.add_argument("--toy", action="store_true", help="run a tiny case in the interpreter, to test this script")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # this process and the tests' share the GPU
    if not (backends := gpu_backends(args.toy)):
        print("There is no GPU to test or time. `python -m benchmarks.gpu_counts` needs none.")
        return 0

    times: dict[str, dict[str, float]] = collections.defaultdict(dict)
    failures: list[str] = []
    notes: list[str] = []
    waiting = jobs(args, backends)
    while waiting:
        seconds = (deadline - time.monotonic()) * waiting[0].share / sum(each.share for each in waiting)
        job = waiting.pop(0)
        problems = notes if job.side in PEERS or job.part == "sweep" else failures
        print(f"\n{job.side}, {job.part}, for at most {seconds:.0f} s", flush=True)
        for line in lines_of(job, seconds, problems, notes):
            if not line.startswith('{"case"'):
                print(line, end="", flush=True)
            elif "error" in (result := json.loads(line)):
                problems.append(f"{job.side}, {result['case']}: {result['error']}")
                print(f"  {problems[-1]}", flush=True)
            else:
                times[result["case"]][job.side] = result["seconds"]
                print(f"  {result['case']}: {1e3 * result['seconds']:.3f} ms", flush=True)

    print_table(times, backends)
    if not any(peer in sides for sides in times.values() for peer in PEERS):
        notes.append("Neither spconv nor spconv-triton ran.")
    if not importlib.util.find_spec("pytest"):
        notes.append("The suite did not run, since pytest is missing; `python -m sparsejax doctor` needs none.")
    print("", *notes, *(f"FAILED: {each}" for each in failures), sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
