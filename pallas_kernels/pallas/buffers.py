"""How a program reads and writes its arrays, which is all that differs between the ways to compile it.

Pallas has masked access only as a part of its own Triton lowering. Here it is also four small jitted functions, whose
bodies the interpreter runs, and which sparsejax's lowering knows by their names.

An array has one or two axes. The rows of a *matrix* hold channels, and their length is compiled in. A *table* is a
few vectors, whose length may be a `row_count`.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Indices = tuple[jax.Array, ...]  # int32, one for each axis; they broadcast together


class Buffer:
    """An operand or a result of a program. An index may be out of range only where its mask is false."""

    def __init__(self, ref: jax.Ref) -> None:
        self.ref, self.shape, self.dtype = ref, ref.shape, ref.dtype

    @staticmethod
    def can_index(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
        return True

    def __getitem__(self, indices: ArrayLike | tuple[ArrayLike, ...]) -> jax.Array:
        """Entries of a table, with no mask."""
        return self.load(indices if isinstance(indices, tuple) else (indices,), np.True_, 0, matrix=False)

    def load(self, indices: Sequence[ArrayLike], mask: ArrayLike, other: ArrayLike, *, matrix: bool) -> jax.Array:
        load = load_from_matrix if matrix else load_from_table
        return load(self.ref, _as_int32(indices), mask, np.asarray(other, self.dtype))

    def store(self, indices: Sequence[ArrayLike], mask: jax.Array, values: jax.Array, *, matrix: bool) -> None:
        store = store_in_matrix if matrix else store_in_table
        store(self.ref, _as_int32(indices), mask, values)


def row_count(count: int) -> jax.Array:
    """A number that follows from the sizes of the grids. Launches that differ only in those share their kernel."""
    return launch_argument(np.int32(count))


@jax.jit
def launch_argument(count: jax.Array) -> jax.Array:
    return count + 0  # JAX would drop a function that does nothing


@jax.jit
def load_from_matrix(ref: jax.Ref, indices: Indices, mask: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(mask, ref[indices], other)


@jax.jit
def load_from_table(ref: jax.Ref, indices: Indices, mask: jax.Array, other: jax.Array) -> jax.Array:
    return jnp.where(mask, ref[indices], other)


@jax.jit
def store_in_matrix(ref: jax.Ref, indices: Indices, mask: jax.Array, values: jax.Array) -> None:
    _store(ref, indices, mask, values)


@jax.jit
def store_in_table(ref: jax.Ref, indices: Indices, mask: jax.Array, values: jax.Array) -> None:
    _store(ref, indices, mask, values)


def _store(ref: jax.Ref, indices: Indices, mask: jax.Array, values: jax.Array) -> None:
    *leading, last = indices
    ref[(*leading, jnp.where(mask, last, np.int32(ref.shape[-1])))] = values  # a write past the end is dropped


def _as_int32(indices: Sequence[ArrayLike]) -> tuple[ArrayLike, ...]:
    return tuple(np.int32(each) if isinstance(each, int) else each for each in indices)
