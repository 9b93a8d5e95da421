"""Masked block access and launching, for the Pallas kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas.buffers import Buffer, row_count

State = TypeVar("State")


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


def block_of_rows(block: jax.Array | int, size: int, rows: int) -> Span:
    """The same for an axis whose length is a `row_count`."""
    return span(block, size, row_count(rows))


def row_span(rows: jax.Array, limit: int) -> Span:
    """One comparison is enough, since a negative row is a large one without its sign."""
    return Span(rows, lax.lt(*(lax.bitcast_convert_type(each, jnp.uint32) for each in (rows, row_count(limit)))))


def load(ref: Buffer, rows: Span, columns: Span) -> jax.Array:
    """A block of a matrix, with zeros where it does not exist."""
    return ref.load(*_crossed(rows, columns), 0, matrix=True)


def load_vector(ref: Buffer, entries: Span, other: Any, *leading: Any) -> jax.Array:
    """Entries of a vector, or of the one at the `leading` index of a table. `entries` may have any shape."""
    return ref.load((*leading, entries.indices), entries.valid, other, matrix=False)


def store(ref: Buffer, rows: Span, columns: Span, block: jax.Array, *, matrix: bool = True) -> None:
    ref.store(*_crossed(rows, columns), block.astype(ref.dtype), matrix=matrix)


def store_vector(ref: Buffer, entries: Span, values: Any, *leading: Any) -> None:
    values = jnp.broadcast_to(values, entries.indices.shape).astype(ref.dtype)
    ref.store((*leading, entries.indices), entries.valid, values, matrix=False)


def store_number(ref: Buffer, index: Any, value: Any, *leading: Any, when: Any = True) -> None:
    store_vector(ref, span(0, 1, 1, index).only(when), value, *leading)


def dot(left: jax.Array, right: jax.Array, axes: tuple[int, int], precision: Any, dtype: Any) -> jax.Array:
    """Contracts one axis of each."""
    return lax.dot_general(left, right, (((axes[0],), (axes[1],)), ((), ())), precision, preferred_element_type=dtype)


def repeat(times: Any, step: Callable[[jax.Array, State], State], start: State) -> State:
    """`lax.fori_loop` from 0, with a counter of 32 bits even where x64 is on. A single step needs no loop."""
    if isinstance(times, int) and times == 1:
        return step(jnp.int32(0), start)
    return lax.fori_loop(jnp.int32(0), jnp.int32(times), step, start)


def divide(count: jax.Array, size: jax.Array | int) -> tuple[Any, Any]:
    """`divmod` for a count that is not negative, which spares the instructions that would round one down."""
    if isinstance(size, int) and size == 1:
        return count, 0
    return lax.div(count, jnp.int32(size)), lax.rem(count, jnp.int32(size))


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
    program: Any, name: str, out: Any, grid: tuple[int, ...], compiler: Compiler, warps: int = 4, stages: int = 1
) -> Any:
    """A function of the operands, which launches `program(*operands, *results)` on their buffers."""
    # The kernels run on one device's arrays, but under shard_map Pallas wants that said.
    local = jax.sharding.ManualAxisType()
    out = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, manual_axis_type=local), out)
    return pl.pallas_call(
        lambda *refs: program(*jax.tree.map(compiler.buffer, refs)),
        out,
        grid=grid,
        compiler_params=compiler.params and compiler.params(compiler.capability, warps, stages),  # type: ignore[arg-type]
        interpret=compiler.params is None,
        name=f"sparsejax_{name}",
    )


def _crossed(rows: Span, columns: Span) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """A block's indices and mask."""
    return (rows.indices[:, None], columns.indices[None, :]), rows.valid[:, None] & columns.valid[None, :]
