"""The bases of the layers, their container, and the ways into a model."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
from flax import linen, nnx

from sparsejax._core import arguments
from sparsejax._core.capacities import Capacity
from sparsejax._core.tracing import Function
from sparsejax._values.tensor import SparseTensor, single_tensor

Initializer = Callable[..., jax.Array]
Model = TypeVar("Model", bound=nnx.Module)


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


def tensor_argument(x: object, channels: int | None = None, argument: str = "") -> SparseTensor:
    """Checks a layer's input, and its channels against the layer's `argument`."""
    x = single_tensor("x", x)
    if channels is not None and x.features.shape[1] != channels:
        raise ValueError(f"x has {x.features.shape[1]} channels, but the layer has {argument}={channels}")
    return x


class Sequential(SparseModule):
    """Runs layers in turn.

    Args:
        *layers: modules or functions. A `SparseModule` gets the tensor. Anything else (`nnx.relu`, `nnx.Linear`,
            `nnx.Dropout`) runs through `SparseTensor.map`: it gets the features `[capacity, C]`, and must treat each
            row alone. After a layer that returns an array, such as `GlobalPool`, it gets that array.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> rngs = nnx.Rngs(0)
        >>> model = nn.Sequential(nn.SubMConv1d(1, 8, rngs=rngs), nn.BatchNorm(8, rngs=rngs), nnx.relu)
        >>> model(x).features.shape
        (3, 8)
    """

    def __init__(self, *layers: Callable[..., Any]) -> None:
        for position, layer in enumerate(layers):
            if not callable(layer) or isinstance(layer, type):
                raise TypeError(f"layers[{position}] must be a module or a function; got {layer!r}")
            if _counts_padding(layer):
                raise TypeError(
                    f"layers[{position}] is or holds Flax's BatchNorm, which would count padding rows; "
                    "use sparsejax.nn.BatchNorm"
                )
        self.layers = nnx.List(layers)

    @scoped
    def __call__(self, x: SparseTensor, **options: object) -> Any:
        """What the last layer gives: a `SparseTensor`, or an array if some layer made one.

        Args:
            x: has features `[capacity, C]`, with the channels that the first layer takes.
            **options: each goes to the layers whose call takes it, as `use_running_average` goes to the norms and
                `deterministic` to `nnx.Dropout`. One that no layer takes is an error.
        """
        for name in options:
            if not any(_takes(layer, name) for layer in self.layers):
                raise TypeError(f"no layer of this Sequential takes the argument {name!r}")
        for position, layer in enumerate(self.layers):
            call = functools.partial(layer, **{name: value for name, value in options.items() if _takes(layer, name)})
            if isinstance(layer, SparseModule) or (position and not isinstance(x, SparseTensor)):
                x = call(x)
            else:
                x = tensor_argument(x).map(call)
        return x


def _takes(layer: Callable[..., Any], name: str) -> bool:
    """Whether `layer(x, name=...)` is a call that the layer has a use for."""
    call = layer.__call__ if isinstance(layer, nnx.Module) else layer
    if getattr(call, "__func__", None) is Sequential.__call__:
        return any(_takes(inner, name) for inner in cast(Sequential, layer).layers)
    try:
        inspect.signature(call).bind_partial(None, **{name: None})
    except (TypeError, ValueError):  # the latter if it has no signature
        return False
    return True


def _counts_padding(layer: object) -> bool:
    if isinstance(layer, SparseModule):
        return False
    inner: list[object] = [*named_modules(layer).values()] if isinstance(layer, nnx.Module) else [layer]
    inner += [value for module in inner if isinstance(module, nnx.bridge.ToNNX) for value in vars(module).values()]
    return any(isinstance(module, nnx.BatchNorm | linen.BatchNorm) for module in inner)
