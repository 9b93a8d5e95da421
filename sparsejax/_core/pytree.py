"""The base class of the library's pytrees."""

import dataclasses
import typing
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp

from sparsejax._core.tracing import eagerly_if_concrete

T = TypeVar("T")
State = dict[str, Any]  # a pickle's fields, by name
STATE_UPGRADES: dict[type, Callable[[State], State]] = {}  # `_migrate` adds one for each class that has changed


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Declares a field that belongs to the tree's structure, and is no leaf."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class PyTree:
    """A subclass is a frozen dataclass, registered with JAX. Unflattening runs no constructor, and so no check."""

    _child_names: ClassVar[tuple[str, ...]]
    _static_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        if PyTree in cls.__bases__:
            fields = dataclasses.fields(
                dataclasses.dataclass(init="__init__" not in vars(cls), frozen=True, eq=False, repr=False)(cls)  # type: ignore[arg-type]
            )
            cls._static_names = tuple(field.name for field in fields if field.metadata.get("static"))
            cls._child_names = tuple(field.name for field in fields if not field.metadata.get("static"))
        jax.tree_util.register_pytree_with_keys(cls, cls._flatten_with_keys, cls._unflatten, cls._flatten)

    def _set_shared_fields(self, **fields: object) -> None:
        """For a constructor whose fields may hold one array twice, as a tensor and its plans hold their grid.

        The attributes keep the objects that were given, but flattening gives a copy of any array met a second time.
        That lets the tree be donated, and keeps its structure independent of which parts happen to be shared.
        """
        vars(self).update(fields, _children=_unshared(tuple(fields[name] for name in self._child_names)))

    def __getstate__(self) -> State:
        """A pickle holds each private part as a dict of its fields, and so names no private class."""
        return {name: _as_plain(vars(self)[name]) for name in self._child_names + self._static_names}

    def __setstate__(self, state: State) -> None:
        state = STATE_UPGRADES.get(type(self), dict)(state)
        self._set_shared_fields(**_from_plain(type(self), state))

    def _flatten(self) -> tuple[tuple[object, ...], tuple[Hashable, ...]]:
        fields = vars(self)
        children = fields.get("_children") or tuple(fields[name] for name in self._child_names)
        return children, tuple(fields[name] for name in self._static_names)

    def _flatten_with_keys(self) -> tuple[list[tuple[Hashable, object]], tuple[Hashable, ...]]:
        children, statics = self._flatten()
        return list(zip(map(jax.tree_util.GetAttrKey, self._child_names), children, strict=True)), statics

    @classmethod
    def _unflatten(cls, statics: tuple[Hashable, ...], children: Iterable[object]) -> Self:
        self = object.__new__(cls)
        vars(self).update(zip(cls._child_names + cls._static_names, (*children, *statics), strict=True))
        return self


def _as_plain(value: object) -> object:
    if isinstance(value, PyTree) and "._" in type(value).__module__:
        return value.__getstate__()
    return {name: _as_plain(field) for name, field in value._asdict().items()} if hasattr(value, "_asdict") else value


def _from_plain(owner: type, state: State) -> State:
    """The fields of `owner`, with each dict turned back into the class that its annotation names."""
    fields = {}
    for name, kind in typing.get_type_hints(owner).items():
        if name in state:
            is_part = isinstance(kind, type) and isinstance(state[name], dict)
            fields[name] = kind(**_from_plain(kind, state[name])) if is_part else state[name]
    return fields


def _unshared(tree: T) -> T:
    leaves, structure = jax.tree.flatten(tree)
    seen: set[int] = set()
    for index, leaf in enumerate(list(leaves)):
        if id(leaf) in seen and isinstance(leaf, jax.Array):
            with eagerly_if_concrete(leaf):
                leaves[index] = jnp.copy(leaf)
        seen.add(id(leaf))
    return tree if len(seen) == len(leaves) else jax.tree.unflatten(structure, leaves)
