"""Counts the work of the default U-Net's training step on an H100, with no GPU. No figure here is a time on one."""

import argparse
import collections
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from benchmarks import launches
from benchmarks.clouds import load_clouds
from benchmarks.launches import CAPACITIES, Launch
from pallas_kernels.chunks import Chunks
from pallas_kernels.compiler import Compiler
from pallas_kernels.tiles import conv_tiling, pair_tiling
from sparsejax._core.edges import Edges
from sparsejax.backends.gpu import _schedule
from sparsejax.nn._observer import Observer, watched_copy

ROOT = Path(__file__).parents[1]


class Work(Observer):
    """Adds up what the kernels would do for each layer that runs, from its real schedule and tiles."""

    def __init__(self) -> None:
        self.useful = self.issued = self.weight_bytes = self.longest_steps = 0
        self._steps: dict[bytes, int] = {}

    def convolve(
        self, name: str, arithmetic: Callable[..., jax.Array], features: jax.Array, plan: sj.Plan
    ) -> jax.Array:
        out, edges = arithmetic(features, plan), plan._edges
        inputs, outputs = features.shape[1], out.shape[1]
        if self.useful:  # no one asks for the gradient of the first layer's input
            self._add_convolution(_schedule.backward(edges)[0], outputs, inputs)
        self._add_convolution(edges, inputs, outputs)
        tiling = pair_tiling(jnp.bfloat16, (edges.taps, inputs, outputs), 1, edges.capacity // edges.taps, 90, {})
        self.longest_steps += int(
            Chunks(_schedule.pairs(edges)[2], tiling.rows, (tiling.splits - 1) * edges.taps).steps
        )
        return out

    def _add_convolution(self, edges: Edges, inputs: int, outputs: int) -> None:
        tiling = conv_tiling(jnp.bfloat16, (edges.taps, inputs, outputs), 1, edges.target.capacity, 90, {})
        key = np.asarray(edges.target.slots).tobytes()
        if key not in self._steps:
            self._steps[key] = int(_schedule.schedule(edges, tiling.rows, Compiler(90)).tile_tap_counts.sum())
        padded = tiling.input_blocks * tiling.inputs * tiling.output_blocks * tiling.width
        self.useful += int(edges.tap_starts[-1]) * inputs * outputs
        self.issued += self._steps[key] * tiling.rows * padded
        self.weight_bytes += self._steps[key] * 2 * inputs * outputs


def count_in(checkout: Path) -> dict[str, float]:
    """The figures of `benchmarks.launches` for a checkout's library, from a process of their own."""
    # That folder comes first on the path, so its own benchmarks would hide these.
    program = "import runpy, sys, benchmarks; sys.path.insert(0, sys.argv.pop()); "
    program += "runpy.run_module('benchmarks.launches', run_name='__main__')"

    def launches_of(name: str) -> list[Launch]:
        text = subprocess.check_output([sys.executable, "-c", program, name, checkout.resolve()], cwd=ROOT, text=True)
        return [Launch(*each) for each in json.loads(text.splitlines()[-1])[0]]

    plan, step = launches_of("plan"), launches_of("step")
    plan = [each for each in plan if each.kind != "gather_matmul"]
    print_parts(f"step in {checkout.resolve().name}", step)
    return {
        "operations in a step": len(step),
        "MB moved in a step": sum(each.moved for each in step) / 1e6,
        "bitonic sorts in a step": sum(each.kind == "bitonic sort" for each in step),
        "a submanifold plan from coordinates, with its schedule: operations": len(plan),
        "the same: MB": sum(each.moved for each in plan) / 1e6,
    }


def print_parts(title: str, step: list[Launch]) -> None:
    parts: dict[str, list[int]] = collections.defaultdict(list)
    for kind, moved in step:
        parts[kind].append(moved)
    print(f"\n| {title} | operations | MB |\n|---|---|---|")
    for kind, sizes in sorted(parts.items(), key=lambda part: -sum(part[1])):
        print(f"| {kind} | {len(sizes)} | {sum(sizes) / 1e6:,.0f} |", flush=True)


def work_on(coords: np.ndarray) -> Work:
    work, model = Work(), launches.unet()
    x = sj.sparse_tensor(np.ones((len(coords), 4), np.float32), coords, capacity=CAPACITIES[0])
    watched_copy(model, work)(x)
    return work


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scans", type=Path, help="a folder with a labelled .bin sweep; else a simulated scene")
    parser.add_argument("--versus", type=Path, help="another checkout, to compile beside this one")
    args = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu", JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1")
    jax.config.update("jax_platforms", "cpu")

    columns: list[dict[str, Any]] = [count_in(each) for each in (ROOT, args.versus) if each]
    cloud, coords = next(iter(load_clouds(args.scans, 60).items()))
    work = work_on(coords[: CAPACITIES[0]])
    print(
        f"\n| bfloat16, {CAPACITIES[0]:,} rows | this{' | other' * bool(args.versus)} |\n{'|---' * (1 + len(columns))}|"
    )
    for what in columns[0]:
        print(f"| {what} | {' | '.join(f'{column[what]:,.0f}' for column in columns)} |")
    print(f"\n| {cloud} | this |\n|---|---|")
    print(f"| multiply-adds issued for each useful one, channel padding included | {work.issued / work.useful:.2f} |")
    print(f"| GB of weights read by the convolutions | {work.weight_bytes / 1e9:.2f} |")
    print(f"| steps of the kernel gradients' longest programs | {work.longest_steps} |")


if __name__ == "__main__":
    main()
