"""The native kernels' builds for this CPU beside the one for AVX2."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from benchmarks.measure import take_turns
from benchmarks.workloads import Figures, build_plan, gradients, normal, rng, verify
from sparsejax import quant
from sparsejax.backends import native
from sparsejax.backends._registry import registered
from sparsejax.backends.native import _calls, _library

BASELINE = "AVX2"


def instruction_sets(coords: np.ndarray) -> Figures:
    names = _library.instruction_sets()
    if BASELINE not in names[:-1]:
        return
    plan, best = build_plan(coords), names[-1]
    integer = functools.partial(quant.conv_bias_activation, in_scale=1, kernel_scale=1, out_scale=999)
    for width in (16, 64, 128):
        x, kernel = normal(len(coords), width), normal(3, 3, 3, width, width)
        codes = [jnp.asarray(rng.integers(-128, 128, each.shape, np.int8)) for each in (x, kernel)]
        cases: list[tuple[str, Callable[..., object], tuple[object, ...]]] = [
            ("float32 layer", sj.conv, (x, kernel, plan)),
            ("both gradients", gradients, (x, kernel, x, plan)),
            ("int8 layer", integer, (*codes, None, plan)),
        ]
        for what, function, arguments in cases:
            sides = [_compiled_for(name, function, arguments) for name in (BASELINE, best)]
            verify(sides[1](), sides[0]())
            baseline, ours = take_turns(*sides, rounds=4)
            yield f"{what}, {best}: speed over {BASELINE}", f"{width} channels", baseline / ours


def _compiled_for(name: str, function: Callable[..., object], arguments: tuple[object, ...]) -> Callable[[], object]:
    backend = dataclasses.replace(native.BACKEND, name=name, kernels=lambda: _calls.table(name))
    with registered(backend), sj.default_backend(name):
        return functools.partial(jax.jit(function).lower(*arguments).compile(), *arguments)
