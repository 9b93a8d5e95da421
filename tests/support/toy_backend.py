"""A backend from outside the library, which runs one kernel its own way and leaves the rest to `xla`."""

import jax.numpy as jnp

from sparsejax._core.rows import gather_rows
from sparsejax.backends import reference, xla
from sparsejax.backends._backend import Backend, Declined, always_available


def conv_by_matrices(call, features, kernel, weights, epilogue, edges, *, groups):
    """Spells each tap's pairs out as a matrix from sources to targets."""
    if groups > 1:
        raise Declined
    taps = edges.pair_taps()
    sources, targets = (side.rows_in(side.slots, taps < edges.taps) for side in (edges.source, edges.target))
    matrices = jnp.zeros((edges.taps, edges.target.capacity, edges.source.capacity), features.dtype)
    matrices = matrices.at[taps, targets, sources].add(1 if weights is None else weights, mode="drop")
    rows = jnp.arange(len(features), dtype=jnp.int32)
    inputs = gather_rows(features, jnp.where(edges.source.mask(), rows, len(rows)))
    return epilogue.finish(jnp.einsum("tmn,ni,tio->mo", matrices, inputs, kernel), edges.target.mask())


TOY = Backend("toy", always_available, lambda: {reference.conv: conv_by_matrices}, fallback=xla.BACKEND)
