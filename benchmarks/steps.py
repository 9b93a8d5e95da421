"""Whole training steps: to compile, to run and in memory."""

import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import sparsejax as sj
from benchmarks.limit import BareLoop
from benchmarks.measure import take_turns
from benchmarks.networks import INPUTS, NETWORKS, DenseTwin, Step, fitted
from benchmarks.workloads import Figures, normal
from sparsejax import nn


class Convolution(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    pairs: int


def convolutions(model: Any, coords: np.ndarray) -> list[Convolution]:
    layers: dict[str, Any] = {".".join(map(str, path)): layer for path, layer in nnx.iter_modules(model)}
    calls = nn.profile(model, sj.sparse_tensor(normal(len(coords), INPUTS), coords))
    return [
        Convolution(call.capacity, layers[call.name].in_features, layers[call.name].out_features, call.pairs)
        for call in calls
        if call.pairs
    ]


def useful_flops(layers: list[Convolution]) -> int:
    """The result and two gradients of each layer. No one asks for that of the first layer's input."""
    return sum(2 * (3 if index else 2) * each.pairs * each.inputs * each.outputs for index, each in enumerate(layers))


def seconds_to_compile(step: Step) -> float:
    """Of all cores, from tracing on."""
    jax.clear_caches()
    start = time.process_time()
    step.compiled()
    return time.process_time() - start


def scratch_bytes(step: Step) -> int:
    analysis: Any = step.compiled().memory_analysis()
    return analysis.temp_size_in_bytes


def steps(coords: np.ndarray) -> Figures:
    loop = BareLoop()
    for network in NETWORKS:
        model = fitted(network, coords)
        layers = convolutions(model, coords)
        step, twin = Step(model, coords), Step(DenseTwin([each[:3] for each in layers]), coords)
        roomy = Step(fitted(network, coords, spare=3), coords, 3 * len(coords))
        half = Step(fitted(network, coords, dtype=jnp.bfloat16), coords)
        dense, ours = seconds_to_compile(twin), seconds_to_compile(step)
        yield "step: time to trace and compile, over a dense twin's", network, ours / dense

        scratch = scratch_bytes(step)
        outputs = sum(4 * each.rows * each.outputs for each in layers)
        yield "step: scratch memory over the convolutions' outputs", network, scratch / outputs
        yield "step in bfloat16: scratch memory over float32", network, scratch_bytes(half) / scratch

        # Steps follow each other, as in training, so that each finds the pages that the last one freed.
        exact, padded, halved = take_turns(step, roomy, half, rounds=3, patience=30, turn=4)
        (bare,) = take_turns(loop)
        print(f"  {network}: {ours:.1f} s to compile (twin {dense:.1f}), a step {exact:.2f} s and {scratch >> 20} MiB")
        share = useful_flops(layers) / exact / (loop.flops / bare)
        yield "step: share of the limit", network, share
        yield "step with three times every capacity: time over an exact fit", network, padded / exact
        yield "step in bfloat16: speed over float32", network, exact / halved
