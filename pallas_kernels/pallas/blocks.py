"""Masked block access and launching, for the Pallas kernels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from pallas_kernels.tiles import Tiling


class Span(NamedTuple):
    """Indices along one axis of a block, and which of them exist."""

    indices: jax.Array
    valid: jax.Array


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


def load_vector(ref: Any, entries: Span, other: int) -> jax.Array:
    return pltriton.load(ref.at[entries.indices], mask=entries.valid, other=other)


def store(ref: Any, rows: Span, columns: Span, block: jax.Array) -> None:
    # The interpreter writes old values back through masked indices, so those must not alias a live one.
    row_indices = jnp.where(rows.valid, rows.indices, ref.shape[0])
    view = ref.at[row_indices[:, None], columns.indices[None, :]]
    pltriton.store(view, block.astype(ref.dtype), mask=rows.valid[:, None] & columns.valid[None, :])


def dot(left: jax.Array, right: jax.Array, axis: int, precision: Any, dtype: Any) -> jax.Array:
    """Contracts `axis` of `left` with the rows of `right`."""
    return lax.dot_general(left, right, (((axis,), (0,)), ((), ())), precision, preferred_element_type=dtype)


def call(program: Any, name: str, out: Any, grid: tuple[int, ...], tiling: Tiling, interpret: bool) -> Any:
    # The kernels run on one device's arrays, but under shard_map Pallas wants that said.
    local = jax.sharding.ManualAxisType()
    out = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, manual_axis_type=local), out)
    params = pltriton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    return pl.pallas_call(
        program, out, grid=grid, compiler_params=params, interpret=interpret, name=f"sparsejax_{name}"
    )
