"""Measures what the layers of a step need, without compiling the step or changing its state."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from sparsejax._core.faults import CapacityError, GridError
from sparsejax._core.jax_compat import outside_any_trace
from sparsejax.nn._base import GeneratingModule
from sparsejax.nn._fitter import Fitter, Need
from sparsejax.nn._observer import watch
from sparsejax.nn._step import StepCall


def rehearse(call: StepCall, static: Mapping[str, Any]) -> dict[GeneratingModule, Need]:
    """For each layer that the call reaches. `static` has the options of `nnx.jit` that name static arguments."""
    try:
        needs = _needs(call)
    except (CapacityError, GridError):
        raise
    except Exception:  # the step may count on what only traced data has, such as `voxelize`'s row for each point
        needs = _needs(call._replace(step=nnx.jit(call.step, **static)))
    return {layer: needs[path] for path, layer in call.layers() if path in needs}


def _needs(call: StepCall) -> dict[str, Need]:
    """Traces the step on a copy of its state, but with concrete data.

    So its grids are built at once, each in the rows that it needs, while its arithmetic is only traced.
    """
    structure, variables = nnx.split(call.state())
    fitter = Fitter(keep_shapes=True)

    def run(observer: Fitter) -> None:
        def count_sites(variables: nnx.State) -> None:
            trial = call.replaced(nnx.merge(structure, variables, copy=True), _as_in_jit)
            for path, layer in trial.layers():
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
