"""How a kernel's operands hold the samples of the `vmap`s around it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

T = TypeVar("T")
OnLeaves = Callable[..., Sequence[jax.Array]]


class Mapped(NamedTuple):
    """For each `vmap`, outermost first, which leaves it maps.

    A leaf has a leading axis for each level that maps it, so one that is shared is never copied. A result has them all.
    """

    levels: tuple[tuple[bool, ...], ...] = ()

    def with_outer(self, axes: Sequence[int | None]) -> Self:
        """With a new outermost level, which maps the leaves that have an axis here."""
        return self._replace(levels=(tuple(axis is not None for axis in axes), *self.levels))

    def levels_of(self, leaf: int) -> list[int]:
        return [level for level, flags in enumerate(self.levels) if flags[leaf]]

    def for_each_level(self, shapes: Sequence[Sequence[T]]) -> list[list[T]]:
        """Given one entry for each axis of each leaf, the entries of the axes that each level maps."""
        found: list[list[T]] = [[] for _ in self.levels]
        for leaf, shape in enumerate(shapes):
            for level, entry in zip(self.levels_of(leaf), shape, strict=False):
                found[level].append(entry)
        return found

    def sizes(self, shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        return tuple(sizes[0] for sizes in self.for_each_level(shapes))

    def one_sample(self, leaf: int, array: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(array.shape[len(self.levels_of(leaf)) :], array.dtype)

    def vectorised(self, function: Callable[..., T]) -> Callable[..., T]:
        """Turns a function of one sample's leaves into one of all. An argument may also be a tuple of like leaves."""
        for flags in reversed(self.levels):
            function = jax.vmap(function, tuple(0 if flag else None for flag in flags))
        return function

    def looped(self, function: OnLeaves) -> OnLeaves:
        """The same by a loop."""
        for flags in reversed(self.levels):
            function = _looped(function, flags)
        return function


def _looped(function: OnLeaves, flags: tuple[bool, ...]) -> OnLeaves:
    def run(*leaves: jax.Array) -> Sequence[jax.Array]:
        def one(index: jax.Array) -> Sequence[jax.Array]:
            return function(*(leaf[index] if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)))

        return lax.map(one, jnp.arange(len(leaves[flags.index(True)]), dtype=jnp.int32))

    return run
