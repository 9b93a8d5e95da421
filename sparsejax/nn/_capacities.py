"""Measures, reads and sets the capacities of the layers that generate grids."""

from collections.abc import Callable, Iterable, Mapping

from flax import nnx

from sparsejax._core import arguments
from sparsejax._core.capacities import Capacity, checked
from sparsejax.nn._base import Model, generating_layers
from sparsejax.nn._fitter import Fitter
from sparsejax.nn._observer import Observer, watched_copy
from sparsejax.nn._samples import Arguments, run_whole_or_unstacked, sample_arguments


def fit_capacities(model: Model, samples: Iterable[object], *, headroom: float = 1.25, relative: bool = False) -> Model:
    """Sets each generating layer's `capacity` to the most rows it needs on `samples`, times `headroom`.

    The model runs eagerly, and its norms pool over no axis. Layers that it calls inside `jit`, `remat`, `vmap` or
    `scan` are fitted too. Parameters, statistics and RNGs stay as they were. So does the capacity of a layer that these
    samples do not reach, or of a `Prune` called with `score` and no `top`. No capacity is set to 0. A subclass whose
    `__call__` passes `self.capacity` to a function such as `conv_plan` is fitted in rows, if its sites are concrete.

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
    layers = generating_layers(model)
    fitted = fitted_capacities(
        lambda observer, sample: watched_copy(model, observer)(*sample), samples, headroom, relative
    )
    for name, capacity in fitted.items():
        layers[name].capacity = capacity
    return model


def fitted_capacities(
    run: Callable[[Observer, Arguments], object],
    samples: Iterable[object],
    headroom: float,
    relative: bool,
    *,
    pure: bool = False,
) -> dict[str, int | float]:
    """By name, for each layer that `run` lets the observer see."""
    headroom, fitter = arguments.number("headroom", headroom, 1), Fitter(pure=pure)

    def measure(sample: Arguments) -> None:
        fitter.measure(lambda observer: run(observer, sample))

    for sample in sample_arguments(samples):
        run_whole_or_unstacked(measure, sample)
    return {
        name: need.as_share(headroom) if relative else need.in_rows(headroom) for name, need in fitter.needs.items()
    }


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
