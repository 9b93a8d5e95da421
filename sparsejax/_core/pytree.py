"""An immutable pytree whose parts may share arrays, though its leaves never do."""

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from sparsejax._core.tracing import eagerly_if_concrete


class Container:
    """Attributes keep the objects that were given. Flattening gives a copy of any array met a second time.

    That lets the tree be donated, and keeps its structure independent of which parts happen to be shared.
    """

    _child_names: ClassVar[tuple[str, ...]]
    _static_names: ClassVar[tuple[str, ...]] = ()
    _children: tuple[Any, ...]

    def __init_subclass__(cls) -> None:
        keys = [jax.tree_util.GetAttrKey(name) for name in cls._child_names]
        jax.tree_util.register_pytree_with_keys(
            cls,
            lambda self: (list(zip(keys, self._children, strict=True)), self._static()),
            cls._unflatten,
            lambda self: (self._children, self._static()),
        )

    def _initialise(self, **fields: Any) -> None:
        vars(self).update(fields, _children=_unshared(tuple(fields[name] for name in self._child_names)))

    def _static(self) -> tuple[Any, ...]:
        return tuple(getattr(self, name) for name in self._static_names)

    @classmethod
    def _unflatten(cls, static: tuple[Any, ...], children: Any) -> Self:
        self, children = object.__new__(cls), tuple(children)
        names = cls._child_names + cls._static_names
        vars(self).update(zip(names, children + tuple(static), strict=True), _children=children)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable, so {name!r} cannot be set")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable, so {name!r} cannot be deleted")


def _unshared(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree)
    seen: set[int] = set()
    for index, leaf in enumerate(list(leaves)):
        if id(leaf) in seen and isinstance(leaf, jax.Array):
            with eagerly_if_concrete(leaf):
                leaves[index] = jnp.copy(leaf)
        seen.add(id(leaf))
    return tree if len(seen) == len(leaves) else jax.tree.unflatten(structure, leaves)
