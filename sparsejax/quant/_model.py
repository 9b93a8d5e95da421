"""From a trained model to an int8 one."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax import nn  # isort: skip  (first, since it explains a missing Flax)
from flax import nnx

from sparsejax._core import arguments
from sparsejax._core.publish import publish
from sparsejax.nn._conv import _Conv
from sparsejax.nn._module import Model
from sparsejax.nn._watch import named_modules, sample_arguments
from sparsejax.quant._calibrate import Calibration
from sparsejax.quant._conv import MOST_PRODUCTS
from sparsejax.quant._layers import Weights, install, quantize_weights, retire


def quantize(model: Model, samples: Iterable[Any], *, skip: Iterable[str] = ()) -> Model:
    """A copy of a trained model, in evaluation mode, whose convolutions run in int8.

    It takes and returns the same things. Each `BatchNorm` that is the only user of a convolution's result is folded
    into it. A warning names any layer left in floating point that is not in `skip`; `float_layers` lists them all.

    Args:
        model: is left as it was.
        samples: typical tensors, or tuples of the model's arguments. The model runs on them eagerly, and each
            layer's input saturates a little beyond what they give it.
        skip: dotted paths of modules to leave in floating point, with all that they hold.
    """
    result = _evaluating_copy(model)
    modules = named_modules(result)
    skipped = _skipped(modules, skip)
    wanted = [name for name, module in modules.items() if name not in skipped and _can_quantize(module)]
    calibration = Calibration(result, wanted, list(sample_arguments(samples)))
    for name, largest in calibration.largest.items():
        layer, norm = modules[name], None
        if name in calibration.folds and calibration.folds[name] not in skipped:
            norm = modules[calibration.folds[name]]
        kernel, bias = _folded(layer, norm)
        if not (np.isfinite(kernel).all() and np.isfinite(bias).all()):
            raise ValueError(f"model must have finite parameters and statistics, but those of {name!r} are not")
        install(layer, quantize_weights(kernel, bias, largest, layer.groups))
        if norm is not None:
            retire(norm)
    if left := [name for name in float_layers(result) if name not in skipped]:
        described = ", ".join(f"{name} ({type(modules[name]).__name__})" for name in left)
        warnings.warn(f"quantize left these layers in floating point: {described}", stacklevel=2)
    return result


def float_layers(model: nnx.Module) -> list[str]:
    """The dotted paths of the modules that have parameters or statistics of their own in floating point."""
    return [
        name
        for name, module in named_modules(model).items()
        if any(isinstance(value, nnx.Param | nnx.BatchStat) for value in vars(module).values())
    ]


def restore(model: Model, state: Mapping[Any, Any]) -> Model:
    """The int8 model that was saved as `state`, with no need for samples.

    Args:
        model: a float model of the same architecture and capacities, trained or not. It is left as it was.
        state: `nnx.state` of what `quantize` returned, or the nested dict that `nnx.to_pure_dict` makes of it.
    """
    if not isinstance(state, Mapping):
        raise TypeError(f"state must be a mapping; got {type(state).__name__}")
    result, saved = _evaluating_copy(model), _flattened(state)
    for name, module in named_modules(result).items():
        prefix = name and f"{name}."
        if _can_quantize(module) and f"{prefix}int8.kernel" in saved:
            vectors = (np.zeros(size, np.float32) for size in (module.in_features, *[module.out_features] * 2))
            install(module, Weights(np.zeros(module.kernel.shape, np.int8), *vectors))
        elif isinstance(module, nn.BatchNorm) and f"{prefix}folded" in saved:
            retire(module)
    leaves = {".".join(map(str, path)): (path, leaf) for path, leaf in nnx.to_flat_state(nnx.state(result))}
    if set(leaves) != set(saved):
        missing, unknown = sorted(set(leaves) - set(saved)), sorted(set(saved) - set(leaves))
        raise ValueError(f"state does not fit the model: missing {missing}, unknown {unknown}")
    values: dict[Any, Any] = {}
    for name, (path, leaf) in leaves.items():
        old, new = jax.tree.leaves(leaf)[0], arguments.array(f"state[{name!r}]", saved[name], leaf.shape)
        if new.dtype != old.dtype:
            raise TypeError(f"state[{name!r}] must be {old.dtype}; got {new.dtype}")
        values[path] = jnp.asarray(new)
    nnx.update(result, nnx.from_flat_state(values))
    return result


def _flattened(state: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        ".".join(map(str, path)): value.get_value() if isinstance(value, nnx.Variable) else value
        for path, value in nnx.traversals.flatten_mapping(state).items()
    }


def _evaluating_copy(model: Model) -> Model:
    result: Any = nnx.clone(arguments.instance("model", model, nnx.Module))
    result.eval()
    return result


def _skipped(modules: dict[str, Any], skip: Iterable[str]) -> set[str]:
    if isinstance(skip, str) or not isinstance(skip, Iterable):
        raise TypeError(f"skip must be a sequence of dotted paths; got {skip!r}")
    inside = set()
    for name in skip:
        if name not in modules:
            raise ValueError(f"skip names {name!r}, but the model's modules are {list(filter(None, modules))}")
        inside |= set(map(id, named_modules(modules[name]).values()))
    return {name for name, module in modules.items() if id(module) in inside}


def _can_quantize(module: Any) -> bool:
    return isinstance(module, _Conv) and module.int8 is None and math.prod(module.kernel.shape[:-1]) <= MOST_PRODUCTS


def _folded(layer: Any, norm: Any) -> tuple[np.ndarray, np.ndarray]:
    def read(variable: Any, absent: float = 0) -> np.ndarray:
        return (
            np.full(layer.out_features, absent, np.float64)
            if variable is None
            else np.asarray(variable[...], np.float64)
        )

    kernel, bias = read(layer.kernel), read(layer.bias)
    if norm is None:
        return kernel, bias
    with np.errstate(all="ignore"):
        gain = read(norm.scale, 1) / np.sqrt(read(norm.var) + norm.epsilon)
        return kernel * gain, (bias - read(norm.mean)) * gain + read(norm.bias)


publish("sparsejax.quant", float_layers, quantize, restore)
