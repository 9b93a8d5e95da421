"""Learns from samples what each convolution takes in, and checks the result against them."""

from collections.abc import Container, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparsejax._core.faults import CapacityError
from sparsejax._core.tracing import is_concrete
from sparsejax._fitting.samples import Arguments
from sparsejax._values.plan import Plan
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._observer import Arithmetic, Observer, watched_copy

_MOST_ERROR = 0.1  # a deep network's rounding gives a few percent
_SITES = "coords", "batch", "mask"


def calibrate(
    model: nnx.Module, convolutions: Container[str], samples: Iterable[Arguments]
) -> tuple[dict[str, np.ndarray], list[object]]:
    """The largest input magnitudes `[I]` of each of these convolutions that gets an active row, and the results."""
    ranges = _Ranges(convolutions)
    trial = watched_copy(model, ranges)
    return ranges.largest, [trial(*arguments) for arguments in samples]


def discrepancy(model: nnx.Module, samples: Iterable[Arguments], expected: Iterable[object]) -> str | None:
    """How the model's results on the samples stray from those `expected`, if it is by more than rounding explains."""
    trial = watched_copy(model, Observer())
    for position, (arguments, wanted) in enumerate(zip(samples, expected, strict=True)):
        try:
            result = trial(*arguments)
        except CapacityError as error:  # sites that follow from features may be more than they were
            return f"on sample {position} it overflows ({error})"
        if (share := _relative_error(result, wanted)) > _MOST_ERROR:
            return f"on sample {position} its result is off by {share:.0%}"
    return None


def _relative_error(result: object, expected: object) -> float:
    """The worst over the float arrays and tensors in two trees, in the 2-norm. Those on other sites are left out."""
    worst = 0.0
    leaves = (jax.tree.leaves(each, lambda node: isinstance(node, SparseTensor)) for each in (result, expected))
    for got, wanted in zip(*leaves, strict=False):
        if isinstance(got, SparseTensor) and isinstance(wanted, SparseTensor):
            if not all(np.array_equal(*(getattr(x.grid, name) for x in (got, wanted))) for name in _SITES):
                continue
            got, wanted = (np.asarray(x.features)[np.asarray(x.grid.mask)] for x in (got, wanted))
        if all(map(_is_floats, (got, wanted))) and got.shape == wanted.shape:
            got, wanted = np.asarray(got, np.float64), np.asarray(wanted, np.float64)
            finite = np.isfinite(wanted)
            if size := np.linalg.norm(wanted[finite]):
                error = np.linalg.norm(got[finite] - wanted[finite]) / size
                worst = max(worst, np.inf if np.isnan(error) else float(error))
    return worst


def _is_floats(value: object) -> bool:
    return isinstance(value, jax.Array | np.ndarray) and jnp.issubdtype(value.dtype, jnp.floating)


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
