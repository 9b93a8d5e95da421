"""Tests and times the GPU backends beside spconv, and prints Markdown tables. Without a GPU, reports the schedule."""

import argparse
import functools
import importlib.util
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import sparsejax as sj
from benchmarks.clouds import load_clouds
from benchmarks.measure import take_turns
from benchmarks.workloads import build_plan, gradients, layer, normal, pair_count, verify
from pallas_kernels.schedule import TILE_ROWS
from sparsejax import models, nn
from sparsejax.backends.gpu._schedule import schedule

Call = Callable[[], Any]
Row = tuple[str, dict[str, Callable[[], Call]]]  # a case, and how to set each side of it up
SWEEP = [
    {"rows": rows, "inputs": inputs, "warps": warps, "stages": stages}
    for (rows, warps), inputs, stages in itertools.product([(64, 4), (128, 4), (128, 8), (256, 8)], (32, 64), (3, 4))
]


def wasted_work(coords: np.ndarray) -> float:
    """Multiply-adds issued for each useful one."""
    edges = build_plan(coords)._edges
    return int(schedule(edges).tile_tap_counts.sum()) * TILE_ROWS / int(edges.tap_starts[-1])


def run_suite(backends: list[str], toy: bool) -> None:
    tests = Path(__file__).parent.parent / "tests"
    chosen = "(" + " or ".join(backends) + ")" + (" and second_derivatives" if toy else " and not interpret")
    files = [str(tests / name) for name in ("ops/test_conv.py", "ops/test_pitfalls.py", "core/test_faults.py")]
    command = [sys.executable, "-m", "pytest", "-q", "-n", "0" if toy else "auto", "--maxprocesses", "8", "-k", chosen]
    if subprocess.run(command + files).returncode:
        raise SystemExit("error: the backend suite fails on this device, so nothing was timed")


def in_context(context: Callable[[], Any], function: Callable[..., Any], *arguments: Any) -> Any:
    with context():
        return function(*arguments)


@jax.jit(static_argnums=0)
def descend(graph: Any, params: Any, rest: Any, features: jax.Array, coords: jax.Array) -> Any:
    def loss(params: Any) -> tuple[jax.Array, Any]:
        model = nnx.merge(graph, params, rest, copy=True)
        logits = model(sj.sparse_tensor(features, coords)).features
        return jnp.square(logits.astype(jnp.float32)).mean(), nnx.state(model, nnx.BatchStat)

    slopes, statistics = jax.grad(loss, has_aux=True)(params)
    return jax.tree.map(lambda value, slope: value - 1e-3 * slope, params, slopes), statistics


class Cases:
    """The rows for one cloud and dtype."""

    def __init__(self, coords: np.ndarray, dtype: str, backends: list[str], peers: list[str]) -> None:
        self.coords, self.dtype, self.backends, self.peers = coords, dtype, backends, peers
        self.plan = build_plan(coords)

    def sides(self, ours: Callable[[str], Call], theirs: Callable[[Any], Call]) -> dict[str, Callable[[], Call]]:
        def peer(package: str) -> Call:
            from benchmarks.spconv_peer import Peer

            # spconv has float16 kernels but no bfloat16 ones.
            return theirs(Peer(package, "cuda", self.dtype.removeprefix("b") if package == "spconv" else self.dtype))

        return {
            name: functools.partial(ours if name in self.backends else peer, name)
            for name in self.backends + self.peers
        }

    def forward(self, width: int, backend: str) -> functools.partial[Any]:
        return layer(self.plan, width, width, dtype=jnp.dtype(self.dtype), backend=backend)

    def backward(self, width: int, backend: str) -> Call:
        x, kernel, plan = self.forward(width, backend).args
        verify(gradients(x, kernel, x, plan, backend), gradients(x, kernel, x, plan, "xla"))
        return functools.partial(gradients, x, kernel, x, plan, backend)

    def layers(self, width: int) -> Iterator[Row]:
        def dense() -> Call:
            left, right = (normal(rows, width, dtype=jnp.dtype(self.dtype)) for rows in (pair_count(self.plan), width))
            return lambda: left @ right

        forward = self.sides(functools.partial(self.forward, width), lambda peer: peer.layer(self.coords, width))
        yield f"forward, {width} channels", forward | {"dense product": dense}
        backward = self.sides(
            functools.partial(self.backward, width), lambda peer: peer.layer(self.coords, width, True)
        )
        yield f"both gradients, {width} channels", backward

    def planning(self) -> Row:
        def ours(backend: str) -> Call:
            x, kernel, _ = self.forward(16, backend).args
            run = jax.jit(lambda coords, x, kernel: sj.conv(x, kernel, build_plan(coords), backend=backend))
            return functools.partial(run, jnp.asarray(self.coords), x, kernel)

        return "plan and forward, 16 channels", self.sides(ours, lambda peer: peer.plan(self.coords))

    def step(self, widths: tuple[int, ...]) -> Row:
        features = normal(len(self.coords), 4)
        model = models.UNet(4, 20, widths=widths, blocks=1, dtype=jnp.dtype(self.dtype), rngs=nnx.Rngs(0))
        parts = nnx.split(nn.fit_capacities(model, [sj.sparse_tensor(features, self.coords)]), nnx.Param, ...)

        def ours(backend: str) -> Call:
            context = functools.partial(sj.default_backend, backend)
            return functools.partial(in_context, context, descend, *parts, features, jnp.asarray(self.coords))

        return "U-Net step", self.sides(ours, lambda peer: peer.unet(model, self.coords, np.array(features), True))

    def swept(self, width: int, tiles: dict[str, int]) -> Iterator[Row]:
        def ours(setup: Callable[[int, str], Any], backend: str) -> Call:
            context = functools.partial(sj.gpu_tiles, **tiles)
            return functools.partial(in_context, context, in_context(context, setup, width, backend))

        for name, setup in [("forward", self.forward), ("both gradients", self.backward)]:
            sides = {each: functools.partial(ours, setup, each) for each in self.backends if each != "xla"}
            yield f"{name}, {width} channels, {tiles}", dict(sides)


def measure(sides: dict[str, Callable[[], Call]], may_fail: Callable[[str], bool], notes: set[str]) -> dict[str, float]:
    calls = {}
    for name, setup in sides.items():
        try:
            jax.block_until_ready((call := setup())())
            calls[name] = call
        except Exception as error:
            if not may_fail(name):
                raise
            notes.add(f"{name} did not run a case: {' '.join(str(error).split())[:200]}")
    return dict(zip(calls, take_turns(*calls.values(), rounds=2), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=Path, help="a folder of .laz tiles and a labelled .bin; else a simulated scene")
    parser.add_argument("--sweep", action="store_true", help="also try other tile sizes, in the time that is left")
    parser.add_argument("--minutes", type=float, default=7, help="start no case after this long (7)")
    parser.add_argument("--toy", action="store_true", help="run a tiny case in the interpreter, to test this script")
    args = parser.parse_args()
    deadline = time.monotonic() + 60 * args.minutes
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the tests and the peers share the GPU

    clouds = load_clouds(args.scans, 3 if args.toy else 120)
    clouds = {name: coords for name, coords in clouds.items() if "shuffled" not in name}
    for name, coords in clouds.items():
        print(
            f"{name}: {wasted_work(coords):.2f} multiply-adds issued for each useful one, in tiles of {TILE_ROWS} rows"
        )
    status = sj.backend_status()
    if args.toy:
        print("A toy run in the interpreter: its times say nothing about a GPU.")
    elif not status["pallas"].available:
        return print(f"There is no GPU to test or time: {status['pallas'].detail}.")
    backends = ["pallas-interpret"] if args.toy else [name for name in ("pallas", "triton") if status[name].available]
    peers = [name for name in ("spconv", "spconv_triton") if not args.toy and importlib.util.find_spec(name)]
    notes = {f"triton did not run: {status['triton'].detail}"} if "triton" not in backends else set()
    run_suite(backends, args.toy)

    dtypes, widths = (["bfloat16"], [16]) if args.toy else (["bfloat16", "float32"], [32, 128])
    groups = {
        f"{name}, {dtype}": Cases(coords, dtype, [*backends, "xla"], peers)
        for dtype in dtypes
        for name, coords in clouds.items()
    }

    def rows() -> Iterator[tuple[str, Row]]:
        for name, cases in groups.items():
            yield from ((name, row) for width in widths for row in cases.layers(width))
            yield name, cases.planning()
        for name, cases in groups.items():
            yield name, cases.step((16,) if args.toy else (32, 64, 96, 128))
        name, cases = next(iter(groups.items()))
        for tiles in (SWEEP[-1:] if args.toy else SWEEP) if args.sweep else []:
            yield from ((name, row) for row in cases.swept(widths[-1], tiles))

    columns = [*backends, "xla", *peers, "dense product"]
    print(f"\n{jax.devices()[0].device_kind}, JAX {jax.__version__}; milliseconds\n")
    print(f"| cloud | case | {' | '.join(columns)} | speed over the best peer |\n{'|---' * (len(columns) + 3)}|")
    for name, (case, sides) in rows():
        if time.monotonic() > deadline:
            notes.add(f"Stopped at '{name}, {case}'; raise --minutes for the rest.")
            break
        # A peer may lack a case, and swept tiles may not fit the chip.
        times = measure(sides, lambda side, swept="xla" not in sides: swept or side in peers, notes)  # type: ignore[misc]
        ours, theirs = ([times[side] for side in group if side in times] for group in (backends, peers))
        cells = [f"{1e3 * times[side]:.3f}" if side in times else "" for side in columns]
        lead = f"{min(theirs) / min(ours):.2f}" if ours and theirs else ""
        print(f"| {name} | {case} | {' | '.join(cells)} | {lead} |", flush=True)
    print("", *sorted(notes), *([] if peers else ["Neither spconv nor spconv-triton ran."]), sep="\n")


if __name__ == "__main__":
    main()
