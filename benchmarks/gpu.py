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
Times = dict[str, dict[str, float]]  # seconds, by case and side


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
    found = [timing(backends[0], "step", 7), timing(backends[0], "layers", 3)]
    found += [timing(side, "layers", 1) for side in (*backends[1:], "xla", "dense product")]
    found += [timing(peer, part, share) for peer in peers for part, share in [("step", 4), ("layers", 2)]]
    if not missing_for_the_suite():
        # Tests that name no backend run on the default one.
        others = {"pallas-interpret", "reference", "native", "xla", "triton"} - set(backends)
        chosen = "interpret and second_derivatives" if args.toy else f"not ({' or '.join(sorted(others))})"
        options = ["-v", "--tb=line", "-n", "0" if args.toy else str(min(os.cpu_count() or 1, 8)), "-k", chosen]
        found.append(Job("the suite", "tests", 4, ["-m", "pytest", *options, *(f"tests/{name}" for name in SUITE)]))
    return found


def missing_for_the_suite() -> list[str]:
    return [package for package in ("pytest", "xdist", "hypothesis") if not importlib.util.find_spec(package)]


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
        timer, deadline = threading.Timer(seconds, kill), time.monotonic() + seconds
        timer.start()
        try:
            yield from process.stdout
            process.wait()
        finally:
            timer.cancel()
            kill()
    if process.returncode and time.monotonic() >= deadline:
        notes.append(f"{job.side}, {job.part}: stopped after {seconds:.0f} s; raise --minutes for the rest")
    elif process.returncode:
        failures.append(f"{job.side}, {job.part}: ended with status {process.returncode}")


def follow_timing(job: Job, lines: Iterator[str], times: Times, problems: list[str]) -> None:
    cases = 0
    for line in lines:
        if not line.startswith('{"case"'):
            print(line, end="", flush=True)
            continue
        cases, result = cases + 1, json.loads(line)
        if "error" in result:
            problems.append(f"{job.side}, {result['case']}: {result['error']}")
            print(f"  {problems[-1]}", flush=True)
        else:
            times[result["case"]][job.side] = result["seconds"]
            print(f"  {result['case']}: {1e3 * result['seconds']:.3f} ms", flush=True)
    if not cases:
        problems.append(f"{job.side}, {job.part}: no figure at all")


def follow_suite(lines: Iterator[str], problems: list[str]) -> None:
    """Names each failure as it comes, since the suite may not live to sum up."""
    passed = failed = 0
    for line in lines:
        passed, failed = passed + ("PASSED" in line), failed + ("FAILED" in line or "ERROR" in line)
        if "FAILED" in line or "ERROR" in line or line.startswith("E "):
            print(line, end="", flush=True)
    print(f"  {passed} tests passed", flush=True)
    if failed:
        problems.append("the suite: see the tests named above")


def print_table(times: Times, backends: list[str]) -> None:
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
    parser.add_argument("--minutes", type=float, default=8.75, help="end within this time (8.75)")
    parser.add_argument("--toy", action="store_true", help="run a tiny case in the interpreter, to test this script")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # this process and the tests' share the GPU
    if not (backends := gpu_backends(args.toy)):
        print("There is no GPU to test or time. `python -m benchmarks.gpu_counts` needs none.")
        return 0

    times: Times = collections.defaultdict(dict)
    failures: list[str] = []
    notes: list[str] = []
    waiting = jobs(args, backends)
    while waiting:
        seconds = (deadline - time.monotonic()) * waiting[0].share / sum(each.share for each in waiting)
        job = waiting.pop(0)
        problems = notes if job.side in PEERS else failures
        print(f"\n{job.side}, {job.part}, for at most {seconds:.0f} s", flush=True)
        lines = lines_of(job, seconds, problems, notes)
        if job.part == "tests":
            follow_suite(lines, problems)
        else:
            follow_timing(job, lines, times, problems)

    print_table(times, backends)
    if any(peer in sides for sides in times.values() for peer in PEERS):
        notes.append(
            "A peer's layer is a whole eager call, and ours is one more in a jitted chain; steps compare alike."
        )
        notes.append("spconv, which has no bfloat16 kernels, takes float16 in those rows.")
    else:
        notes.append("Neither spconv nor spconv-triton ran.")
    if missing := missing_for_the_suite():
        notes.append(f"The suite did not run without {', '.join(missing)}; `python -m sparsejax doctor` needs none.")
    print("", *notes, *(f"FAILED: {each}" for each in failures), sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
