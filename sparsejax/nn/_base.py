"""The bases of the layers, and the ways into a model."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
from flax import nnx

from sparsejax._core import arguments
from sparsejax._core.capacities import Capacity
from sparsejax._core.tracing import Function
from sparsejax._values.tensor import SparseTensor, single_tensor

Initializer = Callable[..., jax.Array]
Model = TypeVar("Model", bound=nnx.Module)
_OWN_CALLS: set[Callable[..., object]] = set()


class SparseModule(nnx.Module):
    """A module that takes a whole `SparseTensor`. Subclass it so that `Sequential` hands you the tensor."""


class GeneratingModule(nnx.Module):
    """A layer that generates a grid of `capacity` rows, or a list of that many edges."""

    capacity: Capacity

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name == "capacity":  # 2 == 2.0, so `jit` would take a model with one for a model with the other
            super().__setattr__("_capacity_is_share", isinstance(value, float))


def named_modules(model: nnx.Module) -> dict[str, nnx.Module]:
    """Each module once, by dotted path."""
    modules = nnx.iter_modules(arguments.instance("model", model, nnx.Module))
    return {".".join(map(str, path)): module for path, module in modules}


def generating_layers(model: nnx.Module) -> dict[str, GeneratingModule]:
    return {name: module for name, module in named_modules(model).items() if isinstance(module, GeneratingModule)}


def is_state(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def is_users(module: nnx.Module) -> bool:
    """Whether its class is neither ours nor Flax's, so that nothing is known of what it does."""
    return type(module).__module__.partition(".")[0] not in ("sparsejax", "flax")


def change_class(module: nnx.Module, kind: type[nnx.Module]) -> None:
    """Converts a layer in place, so that every holder of it sees the change."""
    object.__setattr__(module, "__class__", kind)


def scoped(call: Function) -> Function:
    """Runs a layer's `__call__` under its class's name, which profilers show."""

    @functools.wraps(call)
    def run(self: nnx.Module, *args: object, **kwargs: object) -> object:
        with jax.named_scope(type(self).__name__):
            return call(self, *args, **kwargs)

    return cast(Function, run)


def own_call(call: Function) -> Function:
    """Marks a `__call__` of the library's, whose work a container may do another way."""
    _OWN_CALLS.add(call)
    return call


def has_own_call(layer: object) -> bool:
    """False if a subclass, a patch or an observer has put something else in its place."""
    return type(layer).__call__ in _OWN_CALLS


def tensor_argument(x: object, channels: int | None = None, argument: str = "") -> SparseTensor:
    """Checks a layer's input, and its channels against the layer's `argument`."""
    x = single_tensor("x", x)
    if channels is not None and x.features.shape[1] != channels:
        raise ValueError(f"x has {x.features.shape[1]} channels, but the layer has {argument}={channels}")
    return x
