"""How a Linen module computes: in each call it makes the NNX layer that is its twin, around its own variables."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
from flax import linen, nnx
from jax.typing import DTypeLike

from sparsejax._core import ledger
from sparsejax._core.capacities import Capacity
from sparsejax._core.claims import Claim
from sparsejax.nn._base import Initializer, generating_layers, hold_claim
from sparsejax.nn._observer import trial_copy

COLLECTION = "capacities"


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
    running = ledger.current()
    return module.is_initializing() or (running is not None and running.is_trial)


def run_twin(module: linen.Module, twin: nnx.Module, *args: object, **kwargs: object) -> Any:
    """Calls the twin, with the module's fitted capacities. Each layer is known by its scopes and its path."""
    stored: Mapping[str, object] = module.variables.get(COLLECTION, {})
    fitted = {
        name: json.loads(text) for name, _, text in (key.rpartition("=") for key in stored if stored[key] is None)
    }
    twin = trial_copy(twin) if is_trial(module) else twin
    for path, layer in generating_layers(twin).items():
        capacity = fitted.get(path or "capacity", layer.capacity)
        owner = "/".join((*module.path, path))
        # No variable depends on a capacity, so `init` need not stop for the lack of one.
        hold_claim(layer, Claim(capacity, capacity, is_for_shapes=module.is_initializing(), owner=owner))
    return cast(Callable[..., object], twin)(*args, **kwargs)
