"""Masked block access and launching, for the Pallas kernels."""

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

State = TypeVar("State")

# MLIR tries to import a module for Triton's dialect whenever it meets one of its types, and never remembers that there
# is none. Those searches would take a quarter of the time to lower a network.
_DIALECT = "jaxlib.mlir.dialects.tt"
if _DIALECT not in sys.modules and importlib.util.find_spec(_DIALECT) is None:
    sys.modules[_DIALECT] = ModuleType(_DIALECT)


class Span(NamedTuple):
    """Indices along one axis of a block, and which of them exist."""

    indices: jax.Array
    valid: jax.Array

    def moved(self, offset: Any) -> Self:
        return self._replace(indices=self.indices + offset)

    def only(self, wanted: Any) -> Self:
        return self._replace(valid=self.valid & wanted)


def span(block: Any, size: int, limit: Any, offset: Any = 0) -> Span:
    """Block number `block` of an axis that has `limit` entries from `offset` on."""
    indices = block * size + jnp.arange(size, dtype=jnp.int32)
    return Span(indices + offset, indices < limit)


def row_span(rows: jax.Array, limit: int) -> Span:
    return Span(rows, (rows >= 0) & (rows < limit))


def load(ref: Any, rows: Span, columns: Span) -> jax.Array:
    """A block of a matrix, with zeros where it does not exist."""
    view = ref.at[rows.indices[:, None], columns.indices[None, :]]
    return pltriton.load(view, mask=rows.valid[:, None] & columns.valid[None, :], other=0)


def load_vector(ref: Any, entries: Span, other: Any, *leading: Any) -> jax.Array:
    """Entries of a vector, or of the one at the `leading` indices. `entries` may have any shape."""
    return pltriton.load(ref.at[(*leading, entries.indices)], mask=entries.valid, other=other)


def store(ref: Any, rows: Span, columns: Span, block: jax.Array) -> None:
    # The interpreter writes old values back through masked indices, so those must not alias a live one.
    row_indices = jnp.where(rows.valid, rows.indices, ref.shape[0])
    view = ref.at[row_indices[:, None], columns.indices[None, :]]
    pltriton.store(view, block.astype(ref.dtype), mask=rows.valid[:, None] & columns.valid[None, :])


def store_vector(ref: Any, entries: Span, values: Any, *leading: Any) -> None:
    indices = jnp.where(entries.valid, entries.indices, ref.shape[-1])
    values = jnp.broadcast_to(values, indices.shape).astype(ref.dtype)
    pltriton.store(ref.at[(*leading, indices)], values, mask=entries.valid)


def store_number(ref: Any, index: Any, value: Any, *leading: Any, when: Any = True) -> None:
    store_vector(ref, span(0, 1, 1, index).only(when), value, *leading)


def dot(left: jax.Array, right: jax.Array, axes: tuple[int, int], precision: Any, dtype: Any) -> jax.Array:
    """Contracts one axis of each."""
    return lax.dot_general(left, right, (((axes[0],), (axes[1],)), ((), ())), precision, preferred_element_type=dtype)


def repeat(times: Any, step: Callable[[jax.Array, State], State], start: State) -> State:
    """`lax.fori_loop` from 0, with a counter of 32 bits even where x64 is on. A single step needs no loop."""
    if isinstance(times, int) and times == 1:
        return step(jnp.int32(0), start)
    return lax.fori_loop(jnp.int32(0), jnp.int32(times), step, start)


def divide(count: jax.Array, size: int) -> tuple[Any, Any]:
    """`divmod` for a count that is not negative, which spares the instructions that would round one down."""
    return (count, 0) if size == 1 else (lax.div(count, jnp.int32(size)), lax.rem(count, jnp.int32(size)))


def bit_length(values: jax.Array) -> jax.Array:
    return 32 - lax.clz(values)


def lower_bound(is_before: Callable[[Span], jax.Array], sizes: jax.Array, bits: Any) -> jax.Array:
    """A binary search in each lane: for how many of its `sizes` indices `is_before` holds. `bits` hold any size."""

    def narrow(step: jax.Array, below: jax.Array) -> jax.Array:
        trial = below + (1 << (bits - 1 - step))
        inside = trial <= sizes
        return jnp.where(inside & is_before(Span(trial - 1, inside)), trial, below)

    return repeat(bits, narrow, jnp.zeros_like(sizes))


def integers(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, jnp.int32)


def call(
    program: Any, name: str, out: Any, grid: tuple[int, ...], interpret: bool, warps: int = 4, stages: int = 1
) -> Any:
    # The kernels run on one device's arrays, but under shard_map Pallas wants that said.
    local = jax.sharding.ManualAxisType()
    out = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, manual_axis_type=local), out)
    params = pltriton.CompilerParams(num_warps=warps, num_stages=stages)
    return pl.pallas_call(
        program, out, grid=grid, compiler_params=params, interpret=interpret, name=f"sparsejax_{name}"
    )


def copy(vector: jax.Array) -> jax.Array:
    """The smallest of kernels, to find out whether any can be lowered."""

    def program(vector_ref: Any, out_ref: Any) -> None:
        out_ref[...] = vector_ref[...]

    return call(program, "copy", vector, (1,), interpret=False)(vector)
