"""Learns from samples what each convolution takes in, and which norms can be folded."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from sparsejax._core.tracing import is_concrete
from sparsejax._values.plan import Plan
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn import BatchNorm
from sparsejax.nn._capacities import local_copy
from sparsejax.nn._watch import named_modules, watch

Arguments = tuple[Any, ...]
Fold = tuple[str, str]  # a convolution, and the norm after it


class Calibration:
    """Runs a model, which is in evaluation mode, without changing it.

    Attributes:
        largest: for each of the `convolutions` that ran, the largest magnitude in each input channel.
        folds: for some of those, the norm that takes all their results, which nothing else uses.
    """

    def __init__(self, model: nnx.Module, convolutions: Sequence[str], samples: Sequence[Arguments]) -> None:
        self.largest: dict[str, np.ndarray] = {}
        self._model, self._convolutions, self._samples = model, convolutions, samples
        self._calls: collections.Counter[str] = collections.Counter()
        self._pairs: collections.Counter[Fold] = collections.Counter()
        self._expected = self._run(set())
        always = [pair for pair, count in self._pairs.items() if count == self._calls[pair[0]] == self._calls[pair[1]]]
        self.folds = dict(self._exclusive(always))

    def _exclusive(self, folds: list[Fold]) -> list[Fold]:
        """Those whose convolution can show NaN to all but its norm, without any change to the model's results."""
        if not folds:
            return []
        try:
            harmless = self._run({convolution for convolution, _ in folds}) == self._expected
        except (ValueError, ArithmeticError):  # the NaN reached a check, or changed a grid
            harmless = False
        if harmless or len(folds) == 1:
            return folds if harmless else []
        return self._exclusive(folds[::2]) + self._exclusive(folds[1::2])

    def _run(self, hidden: set[str]) -> list[int]:
        """A digest of each of the model's results. With nothing hidden, it also takes the measurements."""
        trial: Any = local_copy(self._model)
        modules, results = named_modules(trial), dict[int, tuple[str, jax.Array, jax.Array]]()

        def convolve(name: str, features: jax.Array, plan: Plan) -> jax.Array:
            if not hidden:
                self._measure(name, features, plan)
            out = modules[name]._in_floating_point(features, plan)
            shown = jnp.full_like(out, jnp.nan) if name in hidden else out
            results[id(shown)] = name, out, shown  # holding it keeps its id its own
            return shown

        def normalise(name: str, call: Callable[..., Any], x: SparseTensor, use_running_average: Any = None) -> Any:
            source, out, _ = results.pop(id(x.features), (None, x.features, None))
            if not hidden:
                self._calls[name] += 1
                if source is not None and use_running_average in (None, True):
                    self._pairs[source, name] += 1
            return call(x.with_features(out), use_running_average)

        for name in self._convolutions:
            modules[name].int8 = functools.partial(convolve, name)
        for name, module in modules.items():
            if (
                isinstance(module, BatchNorm)
                and type(module).__call__ is BatchNorm.__call__
                and module.mean is not None
            ):
                watch(module, functools.partial(normalise, name))
        digests = []
        for arguments in self._samples:
            digests += [hash(np.asarray(leaf).tobytes()) for leaf in jax.tree.leaves(trial(*arguments))]
            results.clear()
        return digests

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
        self._calls[name] += 1
        if len(active):
            self.largest[name] = np.maximum(self.largest.get(name, 0), largest)
