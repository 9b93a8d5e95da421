"""Moves the state of an NNX model to and from the collections of the Linen module that wraps it."""

import functools
from collections.abc import Callable, Hashable, Mapping

import jax
import jax.numpy as jnp
import numpy as np
from flax import core, linen, nnx, traverse_util

from sparsejax._core.arguments import Array
from sparsejax.nn._base import is_state

Path = tuple[Hashable, ...]
Variables = dict[Path, nnx.Variable]
_CONSTANTS = "constants"


def collections_of(model: nnx.Module) -> dict[str, Variables]:
    """Its variables, by Linen's name for their type. Keys are left out, since Linen has its own."""
    collections: dict[str, Variables] = {}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
            kind = next((base for base in (nnx.Param, nnx.BatchStat) if isinstance(node, base)), type(node))
            collections.setdefault(nnx.variable_name_from_type(kind, allow_register=True), {})[path] = node
    return collections


def constants_of(model: nnx.Module) -> dict[Path, Array]:
    """Its arrays that are in no variable."""
    found: dict[Path, Array] = {}
    _replace_constants(model, found.setdefault)
    return found


def _replace_constants(model: nnx.Module, new: Callable[[Path, Array], object]) -> None:
    """`nnx.state` would not do: an attribute that is set to a traced array may count as static."""

    def replaced(path: Path, keys: jax.tree_util.KeyPath, leaf: object) -> object:
        names = (jax.tree_util.keystr((key,), simple=True) for key in keys)
        return new((*path, *names), leaf) if isinstance(leaf, Array) else leaf

    for path, node in list(nnx.iter_graph(model)):
        for name, value in vars(node).items() if isinstance(node, nnx.Pytree) else ():
            if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value, is_state)):
                vars(node)[name] = jax.tree.map_with_path(
                    functools.partial(replaced, (*path, name)), value, is_leaf=is_state
                )


def sync_constants(module: linen.Module, model: nnx.Module, random_paths: Callable[[], set[Path]]) -> None:
    """Gives the model the constants that `init` stores. One that is not random may be missing, and stays as built."""
    if module.is_initializing() and not module.variables.get(_CONSTANTS):
        # A NumPy array that is stored comes back traced, so the model could no longer use it in Python.
        built = constants_of(model).items()
        _put(
            module,
            _CONSTANTS,
            {path: each for path, each in built if isinstance(each, jax.Array) or path in random_paths()},
        )
    stored = _stored(module, _CONSTANTS)

    def loaded(path: Path, array: Array) -> object:
        is_needed = _at(stored, path) is not None or path in random_paths()
        return _checked(module, _CONSTANTS, stored, path, array) if is_needed else array

    _replace_constants(model, loaded)


def store(module: linen.Module, collection: str, variables: Variables) -> None:
    _put(module, collection, {path: variable.get_value() for path, variable in variables.items()})


def load(module: linen.Module, collection: str, variables: Variables) -> None:
    stored = _stored(module, collection)
    for path, variable in variables.items():
        variable.set_value(_checked(module, collection, stored, path, variable.get_value()))


def _put(module: linen.Module, collection: str, values: Mapping[Path, object]) -> None:
    for name, value in traverse_util.unflatten_dict(dict(values)).items():
        module.put_variable(collection, name, value)


def _stored(module: linen.Module, collection: str) -> object:
    return core.unfreeze(linen.meta.unbox(module.variables.get(collection, {})))


def _at(tree: object, path: Path) -> object:
    for key in path:  # checkpoints turn a list's indices into strings
        tree = tree.get(key, tree.get(str(key))) if isinstance(tree, Mapping) else None
    return tree


def _checked(module: linen.Module, collection: str, stored: object, path: Path, built: object) -> object:
    """The stored value at `path`, which must have the shapes of the one that was `built`."""
    value, name = _at(stored, path), "/".join(map(str, (*module.path, *path)))
    if value is None and built is not None:
        raise ValueError(f"variables[{collection!r}] has no {name}")
    got, wanted = (jax.tree.map(lambda leaf: list(np.shape(leaf)), each) for each in (value, built))
    if got != wanted:
        raise ValueError(f"{name} in variables[{collection!r}] must have shape {wanted}; got {got}")
    return jax.tree.map(jnp.asarray, value)
