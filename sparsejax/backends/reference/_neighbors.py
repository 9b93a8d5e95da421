"""The kernel that finds the points within each query's window. `_core.search_keys` describes its operands."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import site_keys
from sparsejax._core.division import quotient
from sparsejax._core.rows import clipped_rows, owners
from sparsejax.backends._backend import Call

_MOST_EDGES = 2**31 - 1
_TILE = 8192  # its square fits in an int32


def find_neighbors(
    call: Call,
    keys: jax.Array,
    points: jax.Array,
    rows: jax.Array,
    centres: jax.Array,
    columns: jax.Array,
    depths: jax.Array,
    rule: jax.Array,
    *,
    kernel_size: tuple[int, ...],
    capacity: int,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The first `capacity` edges' rows and taps, and the row splits of all edges, from sorted `keys [2, N]`."""
    bounds = [
        jnp.stack(jnp.broadcast_arrays(columns, depth[:, None])).reshape(2, -1)
        for depth in (depths[:, 0], depths[:, 1] + 1)
    ]
    firsts, ends = (site_keys.lower_bound(keys, bound) for bound in bounds)
    runs, tile = len(firsts), min(_TILE, 4 * len(firsts))
    firsts, sizes = (jnp.pad(each, (0, tile)) for each in (firsts, jnp.maximum(ends - firsts, 0)))
    lanes, extents = jnp.arange(tile, dtype=jnp.int32), np.array([kernel_size], np.int32)
    strides = np.cumprod([1, *kernel_size[:0:-1]], dtype=np.int32)[None, ::-1]

    def test_tile(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        """Tests the next `tile` candidates, starting `done` into `run`."""
        run, done, edges, index, taps, counts = state
        skipped = jnp.where(lanes == 0, done, 0)
        left = lax.dynamic_slice(sizes, (run,), (tile,)) - skipped
        left = jnp.minimum(left, tile + 1)
        stops = jnp.cumsum(left, dtype=jnp.int32)
        owner = owners(stops, tile)
        begins = stops - left - skipped
        slots = clipped_rows(firsts, run + owner) + lanes - clipped_rows(begins, owner)
        queries = (run + owner) // columns.shape[1]
        difference = clipped_rows(points, slots) - clipped_rows(centres, queries)
        place = quotient(difference, jnp.broadcast_to(rule[0], difference.shape)) + rule[1:2]
        inside = (abs(place) <= rule[2:]).all(1) & (owner < tile)
        tap = jnp.clip(jnp.floor(place + (extents / 2).astype(place.dtype)).astype(jnp.int32), 0, extents - 1)
        seen = jnp.cumsum(inside, dtype=jnp.int32)
        places = jnp.where(inside & (seen <= capacity - edges), edges + seen - 1, capacity)
        finished = (stops <= tile).sum(dtype=jnp.int32)
        return (
            run + finished,
            jnp.where(finished < tile, tile - clipped_rows(begins, finished), 0),
            edges + jnp.minimum(seen[-1], _MOST_EDGES - edges),
            index.at[places].set(clipped_rows(rows, slots), mode="drop"),
            taps.at[places].set((tap * strides).sum(1, jnp.int32), mode="drop"),
            counts.at[queries + 1].add((inside & (seen <= _MOST_EDGES - edges)).astype(jnp.int32), mode="drop"),
        )

    start = tuple(jnp.zeros(shape, jnp.int32) for shape in ((), (), (), capacity, capacity, len(centres) + 1))
    *_, index, taps, counts = lax.while_loop(lambda state: state[0] < runs, test_tile, start)
    return index, taps, jnp.cumsum(counts, dtype=jnp.int32)
