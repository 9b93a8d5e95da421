"""Compiles a plan and a training step for an H100, and counts their operations and bytes. It runs on any release."""

import argparse
import json
import math
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
from flax import nnx
from jax import ShapeDtypeStruct

import sparsejax as sj
from benchmarks import offline
from sparsejax import models, nn

CAPACITIES = 100_000, 86_000, 52_000, 26_000  # what `fit_capacities` gives for a SemanticKITTI sweep at 5 cm
_FREE = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element", "copy-done", "async-done", "add-dependency"}
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(, .*)?$")
_ARRAY = re.compile(r"([a-z]+)(\d*)\[([\d,]*)\]")


class Launch(NamedTuple):
    kind: str  # a Pallas kernel's name, "radix sort", "bitonic sort", or XLA's name for the operation
    moved: int  # the bytes of its operands and results, each counted once and in full


def unet() -> Any:
    model = models.UNet(4, 20, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    nn.set_capacities(model, dict(zip(nn.get_capacities(model), CAPACITIES[1:], strict=True)))
    return model


def step() -> tuple[Any, ...]:
    """One of gradient descent, from coordinates, and its arguments."""
    graph, *state = nnx.split(nnx.eval_shape(unet), nnx.Param, ...)

    def run(params: Any, rest: Any, features: jax.Array, coords: jax.Array, mask: jax.Array) -> Any:
        def loss(params: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(graph, params, rest, copy=True)
            logits = model(sj.sparse_tensor(features, coords, mask=mask)).features
            return jnp.square(logits.astype(jnp.float32)).mean(), nnx.state(model, nnx.BatchStat)

        slopes, statistics = jax.grad(loss, has_aux=True)(params)
        return jax.tree.map(lambda value, slope: value - 1e-3 * slope, params, slopes), statistics

    rows = CAPACITIES[0]
    inputs = ((rows, 4), jnp.float32), ((rows, 3), jnp.int32), ((rows,), jnp.bool_)
    return run, *state, *(ShapeDtypeStruct(*each) for each in inputs)


def plan() -> tuple[Any, ...]:
    """A submanifold plan with a layer of one channel, which makes the kernels work out their schedule too."""

    def run(coords: jax.Array, features: jax.Array, kernel: jax.Array) -> Any:
        plan = sj.submanifold_plan(sj.make_grid(coords), 3)
        return plan.out_grid.ok, sj.conv(features, kernel, plan)

    rows = CAPACITIES[0]
    inputs = ((rows, 3), jnp.int32), ((rows, 1), jnp.bfloat16), ((3, 3, 3, 1, 1), jnp.bfloat16)
    return run, *(ShapeDtypeStruct(*each) for each in inputs)


class Compilation(NamedTuple):
    launches: list[Launch]
    lowering_seconds: float  # with tracing
    compiling_seconds: float


def compilation(function: Callable[..., Any], *arguments: Any) -> Compilation:
    jax.clear_caches()
    # Earlier releases ask for the default backend, to learn whether a plan needs a schedule.
    with tempfile.TemporaryDirectory() as folder, mock.patch("jax.default_backend", lambda: "gpu"):
        start = time.perf_counter()
        lowered = offline.lower(offline.GPUS[90], 90, function, *arguments, radix_sorts=True)
        middle = time.perf_counter()
        with offline.ignoring_the_missing_gpu():
            offline.compile_into(Path(folder), lowered)
        end = time.perf_counter()
        program = next(Path(folder).glob("*after_optimizations.txt")).read_text()
    return Compilation(launches(program), middle - start, end - middle)


def launches(program: str) -> list[Launch]:
    """Those of an optimised program's text."""
    sorting = {body.split()[0] for body in re.split(r"\n(?=%|ENTRY)", program) if " sort(" in body}
    sizes: dict[str, list[int]] = {}
    found = []
    for line in program[program.index("\nENTRY") :].splitlines():
        if not (instruction := _INSTRUCTION.match(line)):
            continue
        name, shape, code, operands, attributes = instruction.groups("")
        sizes[name] = [int(bits or 8) // 8 * _entries(extents) for _, bits, extents in _ARRAY.findall(shape)]
        if code not in _FREE:
            parts = set(re.findall(r"%([\w.\-]+)(?:#(\d+))?", operands))
            read = sum(sizes[operand][int(part)] if part else sum(sizes[operand]) for operand, part in parts)
            sorts = code == "sort" or sorting.intersection(re.findall(r"calls=(%[\w.\-]+)", attributes))
            found.append(Launch("bitonic sort" if sorts else _kind(code, attributes), read + sum(sizes[name])))
    return found


def _entries(extents: str) -> int:
    return math.prod(int(each) for each in extents.split(",") if each)


def _kind(code: str, attributes: str) -> str:
    if code == "custom-call" and "cub_sort" in attributes:
        return "radix sort"
    kernel = (
        re.search(r"sparsejax_(\w+)/pallas_call", attributes.partition("backend_config")[0])
        if code == "custom-call"
        else None
    )
    return kernel[1] if kernel else f"XLA's {code}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=f"{__doc__} Prints JSON for the other benchmarks.")
    parser.add_argument("program", choices=["plan", "step"])
    parser.add_argument("--backend")
    args = parser.parse_args()
    with sj.default_backend(args.backend):
        print(json.dumps(compilation(*{"plan": plan, "step": step}[args.program]())))
