"""Measures, reads and sets the capacities of the layers that generate grids."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from flax import nnx

from sparsejax._core import arguments
from sparsejax._core.arguments import Tally
from sparsejax.nn._module import Model
from sparsejax.nn._norms import batch_norms
from sparsejax.nn._watch import named_modules, sample_arguments


class GeneratingModule(nnx.Module):
    """A layer that generates a grid of `capacity` rows, or a list of that many edges."""

    capacity: Any  # an int or None, and a Tally in the copy that is being fitted


def fit_capacities(model: Model, samples: Iterable[Any], *, headroom: float = 1.25) -> Model:
    """Sets each generating layer's `capacity` to the most rows it needs on `samples`, times `headroom`.

    The model runs eagerly, with its norms off their axis. Parameters, statistics and RNGs stay as they were, and
    so does the capacity of a layer that generates nothing on these samples, or of a `Prune` called with `score`.

    Args:
        model: changed in place, and returned.
        samples: tensors, or tuples of the model's arguments.
        headroom: at least 1.
    """
    headroom = arguments.number("headroom", headroom, 1)
    trial: Any = local_copy(model)
    tallies = {}
    for name, layer in _generating_layers(trial).items():
        layer.capacity = tallies[name] = Tally(layer.capacity)
    for sample in sample_arguments(samples):
        trial(*sample)
    for name, layer in _generating_layers(model).items():
        if (need := tallies[name].most) is not None:
            layer.capacity = math.ceil(need * headroom)
    return model


def get_capacities(model: nnx.Module) -> dict[str, int | None]:
    """Each generating layer's capacity, by dotted path. They are not in `nnx.state`, so save this beside it."""
    return {name: layer.capacity for name, layer in _generating_layers(model).items()}


def set_capacities(model: Model, capacities: Mapping[str, int | None]) -> Model:
    """Restores what `get_capacities` gave, in place, and returns the model. Every layer needs an entry."""
    layers = _generating_layers(model)
    if not isinstance(capacities, Mapping):
        raise TypeError(f"capacities must be a mapping; got {type(capacities).__name__}")
    if set(capacities) != set(layers):
        missing, unknown = sorted(set(layers) - set(capacities)), sorted(set(capacities) - set(layers))
        raise ValueError(f"capacities does not fit the model: missing {missing}, unknown {unknown}")
    checked = {name: arguments.optional_capacity(value) for name, value in capacities.items()}
    for name, layer in layers.items():
        layer.capacity = checked[name]
    return model


def local_copy(model: Model) -> Model:
    """A copy to try things on, whose norms pool over no axis."""
    trial = nnx.clone(arguments.instance("model", model, nnx.Module))
    for norm in batch_norms(trial):
        norm.axis_name = None
    return trial  # type: ignore[return-value]


def _generating_layers(model: nnx.Module) -> dict[str, GeneratingModule]:
    return {name: module for name, module in named_modules(model).items() if isinstance(module, GeneratingModule)}
