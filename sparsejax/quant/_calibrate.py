"""Learns from samples what each convolution takes in."""

from collections.abc import Container, Iterable

import jax
import numpy as np
from flax import nnx

from sparsejax._core.tracing import is_concrete
from sparsejax._values.plan import Plan
from sparsejax.nn._observer import Arguments, Arithmetic, Observer, watched_copy


def input_ranges(
    model: nnx.Module, convolutions: Container[str], samples: Iterable[Arguments]
) -> dict[str, np.ndarray]:
    """For each of these convolutions that gets an active row, the largest magnitude `[I]` in each input channel."""
    ranges = _Ranges(convolutions)
    trial = watched_copy(model, ranges)
    for arguments in samples:
        trial(*arguments)
    return ranges.largest


class _Ranges(Observer):
    def __init__(self, convolutions: Container[str]) -> None:
        self.largest: dict[str, np.ndarray] = {}
        self._convolutions = convolutions

    def convolve(self, name: str, arithmetic: Arithmetic, features: jax.Array, plan: Plan) -> jax.Array:
        if name in self._convolutions:
            self._measure(name, features, plan)
        return arithmetic(features, plan)

    def _measure(self, name: str, features: jax.Array, plan: Plan) -> None:
        if not is_concrete(features, plan):
            raise ValueError(
                f"quantize cannot calibrate {name or 'the model'}, which runs inside a transformation (jit, vmap, "
                "scan, remat); quantise the model without it, or name the layer in skip="
            )
        active = np.asarray(features)[np.asarray(plan.in_grid.mask)]
        largest = abs(active).max(0, initial=0).astype(np.float64)
        if not np.isfinite(largest).all():
            raise ValueError(f"samples must give finite features, but the input of {name or 'the model'} is not")
        if len(active):
            self.largest[name] = np.maximum(self.largest.get(name, 0), largest)
