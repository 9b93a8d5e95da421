"""Where a model's time and capacity go."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from sparsejax._core.tracing import is_concrete
from sparsejax._values.neighbor_plan import NeighborPlan
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._capacities import local_copy
from sparsejax.nn._module import SparseModule
from sparsejax.nn._watch import named_modules, plan_listener, sample_arguments, watch

_RUNS = 4  # the first one compiles


@dataclasses.dataclass(frozen=True)
class LayerProfile:
    """One call of one layer.

    Attributes:
        name: the layer's dotted path in the model.
        rows_in, rows_out: the active rows of its first argument and of its result.
        capacity: the result's rows, padding included.
        pairs: the edges of its plan, or 0 if it has none.
        plan_time, kernel_time: the seconds until it has its plan, and from then on.
    """

    name: str
    rows_in: int
    rows_out: int
    capacity: int
    pairs: int
    plan_time: float
    kernel_time: float


class Profile(list[LayerProfile]):
    """The records in order of execution, which print as a table."""

    def __repr__(self) -> str:
        def times(plan: float, kernel: float) -> list[str]:
            return [f"{1e3 * plan:.2f} ms", f"{1e3 * kernel:.2f} ms"]

        lines = [[field.name for field in dataclasses.fields(LayerProfile)]]
        lines += [[*map(str, dataclasses.astuple(r)[:5]), *times(r.plan_time, r.kernel_time)] for r in self]
        totals = times(sum(r.plan_time for r in self), sum(r.kernel_time for r in self))
        lines.append(["total", "", "", "", str(sum(r.pairs for r in self)), *totals])
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join([name.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) for name, *rest in lines)


def profile(model: nnx.Module, sample: Any) -> Profile:
    """A record for each call of a module that holds no other, on a tensor or a tuple of the model's arguments.

    A copy of the model runs eagerly, with its norms off their axis. Times are the least of a few runs, without
    compilation. Under `jit` the whole is faster than their sum, since XLA fuses and drops work.
    """
    trial: Any = local_copy(model)
    (arguments,) = sample_arguments([sample])
    profiler = _Profiler(arguments)
    for name, module in named_modules(trial).items():
        if callable(module) and len(named_modules(module)) == 1:
            watch(module, functools.partial(profiler.measure, name or type(module).__name__, module))
    trial(*arguments)
    return profiler.records


class _Profiler:
    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self.records = Profile()
        self._latest = arguments[0] if arguments else None

    def measure(self, name: str, module: nnx.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = jax.block_until_ready([*args, *kwargs.values()])
        times = []
        for _ in range(_RUNS):
            *seconds, plan, result = _timed(name, functools.partial(call, *args, **kwargs))
            times.append(seconds)
        plan_time, kernel_time = np.min(times[1:], axis=0).tolist()

        if given and isinstance(given[0], SparseTensor):
            self._latest = given[0]
        rows_in = self._rows(given[:1] and given[0])[0]
        if isinstance(module, SparseModule):
            self._latest = result
        self.records.append(LayerProfile(name, rows_in, *self._rows(result), _pairs(plan), plan_time, kernel_time))
        return result

    def _rows(self, value: Any) -> tuple[int, int]:
        """Active rows and all rows. An array as long as the latest tensor is taken to lie on its grid."""
        if isinstance(value, SparseTensor):
            return int(value.grid.count), value.grid.capacity
        rows = next((len(leaf) for leaf in jax.tree.leaves(value) if np.ndim(leaf)), 0)
        on_grid = isinstance(self._latest, SparseTensor) and self._latest.grid.capacity == rows
        return self._rows(self._latest) if on_grid else (rows, rows)


def _timed(name: str, call: Callable[[], Any]) -> tuple[float, float, Any, Any]:
    start = planned = time.perf_counter()
    plan = None

    def note(found: Any) -> None:
        nonlocal plan, planned
        plan = jax.block_until_ready(found)
        planned = time.perf_counter()

    token = plan_listener.set(note)
    try:
        result = jax.block_until_ready(call())
    finally:
        plan_listener.reset(token)
    end = time.perf_counter()
    if not is_concrete(result):
        raise ValueError(f"profile cannot time {name}, which runs inside a transformation (jit, vmap, scan, remat)")
    return planned - start, end - planned, plan, result


def _pairs(plan: Any) -> int:
    if plan is None:
        return 0
    return int(
        np.sum(np.asarray(plan._counts if isinstance(plan, NeighborPlan) else plan._pairs.counts), dtype=np.int64)
    )
