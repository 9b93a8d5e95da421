"""How a Linen module computes: in each call it makes the NNX layer that is its twin, around its own variables."""

import contextvars
import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
from flax import linen, nnx
from jax.typing import DTypeLike

from sparsejax._core.capacities import Capacity
from sparsejax._core.faults import CapacityError, GridError
from sparsejax.nn._base import Initializer, generating_layers
from sparsejax.nn._observer import Generated, Observer, Source, watched_copy

COLLECTION = "capacities"
FITTER: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("fitter", default=None)


class _NoKeys:
    def params(self) -> None:
        """A twin's initialisers ask Linen for the parameter, and Linen has the key."""


NO_RNGS = cast(nnx.Rngs, _NoKeys())


def parameter(module: linen.Module, name: str, initialise: Initializer) -> Initializer:
    """An initialiser for the twin, which gives the module's parameter."""

    def fetch(key: None, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return module.param(name, initialise, shape, dtype)

    return fetch


def fields_of(module: linen.Module, kind: type, *left_out: str) -> dict[str, Any]:
    """The fields that the module has from the class `kind`. They are named as the twin's arguments are."""
    names = {field.name for field in dataclasses.fields(kind)} - {"parent", "name", *left_out}
    return {name: getattr(module, name) for name in names}


def capacity_entry(path: str, capacity: Capacity) -> str:
    """The key that holds the capacity of the layer at `path` in a twin. Its value is `None`.

    Keys are part of a pytree's structure, so they are static under `jit`, and any checkpoint format keeps them.
    """
    return f"{path or 'capacity'}={json.dumps(capacity)}"


def is_trial(module: linen.Module) -> bool:
    """Whether it runs only to make variables or to be measured, and so must change no statistic."""
    return module.is_initializing() or FITTER.get() is not None


def run_twin(module: linen.Module, twin: nnx.Module, *args: object, **kwargs: object) -> Any:
    """Calls the twin, with the module's fitted capacities."""
    stored: Mapping[str, object] = module.variables.get(COLLECTION, {})
    fitted = {
        name: json.loads(text) for name, _, text in (key.rpartition("=") for key in stored if stored[key] is None)
    }
    for path, layer in generating_layers(twin).items():
        layer.capacity = fitted.get(path or "capacity", layer.capacity)
    call = cast(Callable[..., object], twin)
    if is_trial(module):
        call = watched_copy(twin, FITTER.get() or _AnyCapacity(), prefix="".join(f"{name}/" for name in module.path))
    return call(*args, **kwargs)


class _AnyCapacity(Observer):
    """No variable depends on a capacity, so `init` need not stop for the lack of one where the sites are traced."""

    def generate(
        self, name: str, build: Callable[[Capacity], Generated], capacity: Capacity, source: Source
    ) -> Generated:
        try:
            return build(capacity)
        except (CapacityError, GridError):
            raise
        except ValueError:
            return build(capacity or source.rows)
