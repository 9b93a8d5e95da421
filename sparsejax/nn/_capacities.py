"""Measures, reads and sets the capacities of the layers that generate grids."""

import math
from collections.abc import Callable, Iterable, Mapping

import numpy as np
from flax import nnx

from sparsejax._core import arguments
from sparsejax._core.capacities import Capacity, checked
from sparsejax._core.faults import CapacityError
from sparsejax._core.tracing import is_concrete
from sparsejax._values.grid import Grid
from sparsejax._values.neighbor_plan import NeighborPlan
from sparsejax._values.plan import Plan
from sparsejax.nn._module import GeneratingModule, Model, generating_layers, is_users
from sparsejax.nn._observer import Call, Generated, Observer, sample_arguments, watched_copy
from sparsejax.nn._plans import edge_counts

_FIRST_TRY = 64


def fit_capacities(model: Model, samples: Iterable[object], *, headroom: float = 1.25) -> Model:
    """Sets each generating layer's `capacity` to the most rows it needs on `samples`, times `headroom`.

    The model runs eagerly, and its norms pool over no device axis. Parameters, statistics and RNGs stay as they were.
    So does the capacity of a layer that these samples do not reach, or of a `Prune` called with `score`. No capacity
    is set to 0. A subclass whose `__call__` passes `self.capacity` to a function such as `conv_plan` is fitted too.

    Args:
        model: changed in place, and returned.
        samples: tensors, or tuples of the model's arguments. They should include the largest that will come.
        headroom: the factor of room to spare, at least 1.

    Raises:
        ValueError: a layer generates sites inside `jit` or another transformation, where they cannot be counted.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> model = nn.Sequential(nn.MaxPool(2), nn.UpsamplingNearest(2))
        >>> nn.get_capacities(nn.fit_capacities(model, [x], headroom=1.5))
        {'layers.0': 3, 'layers.1': 6}
    """
    headroom = arguments.number("headroom", headroom, 1)
    fitter = _Fitter()
    trial = watched_copy(model, fitter)
    for sample in sample_arguments(samples):
        trial(*sample)
    layers = generating_layers(model)
    for name, need in fitter.most.items():
        layers[name].capacity = max(math.ceil(need * headroom), 1)  # a fault needs a row to carry its NaN
    return model


def get_capacities(model: nnx.Module) -> dict[str, Capacity]:
    """Each generating layer's capacity, by dotted path. They are not in `nnx.state`, so save this beside it.

    Args:
        model: any NNX module.
    """
    return {name: layer.capacity for name, layer in generating_layers(model).items()}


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


class _Fitter(Observer):
    """Gives each layer room for whatever comes, and keeps in `most` the most that it needed.

    The room is a power of two that only grows, so a few shapes serve all samples and little is compiled.
    """

    def __init__(self) -> None:
        self.most: dict[str, int] = {}
        self._room: dict[str, int] = {}
        self._overflowed: set[str] = set()

    def follows(self, module: nnx.Module) -> bool:
        return isinstance(module, GeneratingModule) and is_users(module)

    def call(self, name: str, call: Call) -> object:
        """A user's subclass may read its `capacity` without calling `generate`. Then only overflows show its need."""
        layer = call.module
        assert isinstance(layer, GeneratingModule)
        own, room = layer.capacity, max(self.most.get(name, 0), 1)
        while True:
            vars(layer)["capacity"] = room  # Flax refuses `setattr` inside a transformation
            try:
                result = call.run()
            except CapacityError as error:
                if error.needed is None or error.needed <= room:
                    raise
                room = error.needed
                self._overflowed.add(name)
                continue
            except (TypeError, ValueError):  # the capacity may decide a shape, and the run below will tell
                if name in self._overflowed:
                    raise
            finally:
                vars(layer)["capacity"] = own
            if name not in self._overflowed:  # so the capacity is unused, or is a choice, as with a `score`
                return call.run()
            self.most[name] = max(self.most.get(name, 0), room)
            return result

    def generate(self, name: str, build: Callable[[Capacity], Generated], capacity: Capacity) -> Generated:
        while True:
            room = self._room.get(name, _FIRST_TRY)
            try:
                result = build(room)
            except CapacityError as error:
                if error.needed is None or error.needed <= room:
                    raise
                need = error.needed
            else:
                # After an earlier fault an overflow does not raise, so only a row to spare proves that all fit.
                if (need := _filled(result)) < room:
                    self.most[name] = max(self.most.get(name, 0), need)
                    return result
            self._room[name] = 1 << need.bit_length()


def _filled(result: Generated) -> int:
    """How much of its capacity is used."""
    if isinstance(result, NeighborPlan):
        counts = edge_counts(result)
    elif isinstance(result, Grid):
        counts = result.count
    else:
        counts = (result.out_grid if isinstance(result, Plan) else result.grid).count
    if not is_concrete(counts):
        raise ValueError(
            "fit_capacities cannot fit a layer that runs inside a transformation (jit, vmap, scan, remat); "
            "fit the model without it, or set capacity= by hand"
        )
    return int(np.asarray(counts).sum())
