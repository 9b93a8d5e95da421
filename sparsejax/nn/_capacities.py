"""Measures, reads and sets the capacities of the layers that generate grids."""

import dataclasses
from collections.abc import Iterable, Mapping

from flax import nnx

from sparsejax._core.capacities import Capacity, checked
from sparsejax._fitting.samples import layer_capacities
from sparsejax.nn._base import Model, claim_of_layer, generating_layers, hold_claim
from sparsejax.nn._observer import trial_copy


def fit_capacities(model: Model, samples: Iterable[object], *, headroom: float = 1.25, relative: bool = False) -> Model:
    """Sets each generating layer's `capacity` to the most rows it needs on `samples`, times `headroom`.

    The model is traced as under `jit`, and only what decides its sites is computed. Its norms pool over no axis. Layers
    that it calls inside `jit`, `remat`, `vmap` or `scan` are fitted too, and so is a subclass that passes
    `self.capacity` to a function such as `conv_plan`. Parameters, statistics and RNGs stay as they were. So does the
    capacity of a layer that these samples do not reach, or of a `Prune` called with `score` and no `top`. No capacity
    is set to 0.

    Args:
        model: changed in place, and returned.
        samples: tensors, or tuples of the model's arguments. They should include the largest that will come. A stack
            is run as it is if the model takes one, and otherwise one tensor at a time.
        headroom: the factor of room to spare, at least 1.
        relative: fits floats, so that one model serves inputs of any capacity. Each is the most rows that the layer
            generated for each active row of its input, times `headroom`, which thus compounds from level to level.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> model = nn.Sequential(nn.MaxPool(2), nn.UpsamplingNearest(2))
        >>> nn.get_capacities(nn.fit_capacities(model, [x], headroom=1.5))
        {'layers.0': 3, 'layers.1': 6}
    """
    trial = trial_copy(model)
    for name, layer in generating_layers(trial).items():
        hold_claim(layer, dataclasses.replace(claim_of_layer(layer), owner=name))
    structure, state = nnx.split(trial)

    def apply(state: nnx.State, *sample: object) -> object:
        return nnx.merge(structure, state, copy=True)(*sample)

    layers = generating_layers(model)
    for name, capacity in layer_capacities(apply, state, samples, headroom, relative).items():
        layers[name].capacity = capacity
    return model


def get_capacities(model: nnx.Module) -> dict[str, Capacity]:
    """Each generating layer's capacity, by dotted path. They are not in `nnx.state`, so save this beside it.

    Args:
        model: any NNX module.
    """
    return {name: checked(layer.capacity) for name, layer in generating_layers(model).items()}


def set_capacities(model: Model, capacities: Mapping[str, Capacity]) -> Model:
    """Restores what `get_capacities` gave, in place, and returns the model.

    Args:
        model: any NNX module.
        capacities: an int, a float or `None` for every generating layer, by dotted path.

    Example:
        >>> nn.set_capacities(nn.Sequential(nn.MaxPool(2)), {"layers.0": 100}).layers[0].capacity
        100
    """
    layers = generating_layers(model)
    if not isinstance(capacities, Mapping):
        raise TypeError(f"capacities must be a mapping; got {type(capacities).__name__}")
    if set(capacities) != set(layers):
        missing, unknown = sorted(set(layers) - set(capacities)), sorted(set(capacities) - set(layers))
        raise ValueError(f"capacities does not fit the model: missing {missing}, unknown {unknown}")
    values = {name: checked(value) for name, value in capacities.items()}
    for name, layer in layers.items():
        layer.capacity = values[name]
    return model
