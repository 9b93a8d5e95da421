"""How `auto_jit` measures and grows capacities, and spares the programs that were compiled before."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from sparsejax._core.capacities import Capacity
from sparsejax._core.faults import CapacityError, GridError
from sparsejax._core.jax_compat import outside_any_trace
from sparsejax.nn._fitter import Fitter, Need
from sparsejax.nn._module import GeneratingModule
from sparsejax.nn._observer import watch
from sparsejax.nn._step import StepCall

_HEADROOM = 1.25
# What each layer last grew to. A layer that has another capacity got it from its user.
_GROWN: MutableMapping[GeneratingModule, Capacity] = weakref.WeakKeyDictionary()


def grow(call: StepCall, static: Mapping[str, Any]) -> bool:
    """Gives each layer room for this call, all levels at once. Returns whether any capacity has changed.

    `static` has the options of `nnx.jit` that name the step's static arguments.
    """
    try:
        needs = _measured(call)
    except (CapacityError, GridError):
        raise
    except Exception:  # the step may count on what only traced data has, such as `voxelize`'s row for each point
        needs = _measured(call._replace(step=nnx.jit(call.step, **static)))
    changed = False
    for path, layer in call.layers().items():
        if (need := needs.get(path)) and (capacity := _grown(layer.capacity, need)) != layer.capacity:
            layer.capacity = _GROWN[layer] = capacity
            changed = True
    return changed


def _grown(capacity: Capacity, need: Need) -> Capacity:
    if isinstance(capacity, int):
        return capacity if need.rows <= capacity else need.in_rows(_HEADROOM)
    return max(capacity or 0, need.as_share(_HEADROOM))


def _measured(call: StepCall) -> dict[str, Need]:
    """Traces the step on a copy of its state, but with concrete data.

    So its grids are built at once, each in the rows that it needs, while its arithmetic is only traced.
    """
    structure, variables = nnx.split(call.state())
    fitter = Fitter(keep_shapes=True)

    def run(observer: Fitter) -> None:
        def count_sites(variables: nnx.State) -> None:
            trial = call.replaced(nnx.merge(structure, variables, copy=True), _as_in_jit)
            for path, layer in trial.layers().items():
                watch(layer, observer, path)
            trial.run()

        program = jax.jit(count_sites).trace(variables)
        if fitter.traced:  # it has no result, so only what decides those sites is compiled
            program.lower().compile()(variables)

    fitter.measure(run)
    return fitter.needs


def _as_in_jit(leaf: object) -> object:
    with outside_any_trace():
        return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf


class CompiledSizes:
    """The capacities that a step was compiled with, for each shape of its data.

    A program stays in use until it overflows itself. Otherwise one growth would compile every bucket again.
    """

    def __init__(self) -> None:
        self._capacities: MutableMapping[GeneratingModule, dict[object, Capacity]] = weakref.WeakKeyDictionary()

    def remember(self, shapes: object, layers: Iterable[GeneratingModule]) -> None:
        for layer in layers:
            self._capacities.setdefault(layer, {})[shapes] = layer.capacity

    def forget(self, shapes: object) -> bool:
        """Returns whether some layer has grown since."""
        outgrown = self._outgrown(shapes)
        for by_shapes in self._capacities.values():
            by_shapes.pop(shapes, None)
        return bool(outgrown)

    @contextlib.contextmanager
    def restored(self, shapes: object) -> Iterator[None]:
        """In here, layers that have grown since have their old capacities."""
        outgrown = self._outgrown(shapes)
        for layer, earlier in outgrown:
            layer.capacity = earlier
        try:
            yield
        finally:
            for layer, _ in outgrown:
                layer.capacity = _GROWN[layer]

    def _outgrown(self, shapes: object) -> list[tuple[GeneratingModule, Capacity]]:
        return [
            (layer, earlier)
            for layer, by_shapes in self._capacities.items()
            if (earlier := by_shapes.get(shapes)) is not None and earlier != layer.capacity == _GROWN.get(layer)
        ]
