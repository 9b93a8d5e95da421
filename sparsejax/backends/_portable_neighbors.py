"""Finds the points within each query's window, in plain JAX.

All axes but the last are cut into cells a little wider than the window, and the points are sorted by their *line* of
cells and then their *depth* along the last axis. A window then covers one sorted run in each of 2^(D - 1) lines, and
only those candidates get the exact test. Cell numbers wrap, so positions of any size and spread are served alike.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sparsejax._core import site_keys
from sparsejax._core.rows import clipped_rows, owners

_MOST_EDGES = 2**31 - 1
_TILE = 8192  # its square fits in an int32


def search_keys(points: jax.Array, centres: jax.Array, rule: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The points' keys `[N, 2]`, and for each query its lines `[M, 2^(D - 1)]` and its least and greatest depth.

    All are below 2^30. A point `p` is in the window of `c` if `|(p - c) / rule[0] + rule[1]| <= rule[2]` on each axis.
    """
    step, offset, limit = rule[:, None]
    leading = points.shape[1] - 1
    cells = 1 << min(15, 30 // max(leading, 1))
    # The margins cover the rounding of that test, and of the arithmetic here.
    half = abs(step) * (limit + 2.0**-20 * (limit + abs(offset)))
    low, size = -offset * step - half, half * (2 + 2.0**-3)

    def wrapped(values: jax.Array) -> jax.Array:
        return (jnp.fmod(values, size * cells) / size)[:, :-1]  # a remainder is exact

    def line(numbers: jax.Array) -> jax.Array:
        weights = cells ** np.arange(leading, dtype=np.int32)[::-1]
        return ((numbers.astype(jnp.int32) & (cells - 1)) * weights.reshape(*[1] * (numbers.ndim - 1), -1)).sum(
            -1, jnp.int32
        )

    keys = jnp.stack([line(jnp.floor(wrapped(points))), _depth(points[:, -1])], 1)
    corners = np.array(list(itertools.product((0, 1), repeat=leading)), points.dtype)
    lines = line(jnp.floor(wrapped(centres) + wrapped(low) - 2.0**-6)[:, None] + corners[None])
    depths = jnp.stack([_depth((centres + end)[:, -1]) for end in (low, low + 2 * half)], 1)
    # A centre that is not finite gets an empty run.
    depths = jnp.where(
        jnp.isfinite(centres).all(1)[:, None], depths + np.array([[-1, 1]], np.int32), np.array([[1, 0]], np.int32)
    )
    return keys, lines, jnp.maximum(depths, 0)


def _depth(values: jax.Array) -> jax.Array:
    """An integer that never falls as the value rises."""
    bits = lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
    return (jnp.where(bits < 0, -(bits & 0x7FFFFFFF), bits) >> 2) + 2**29


def find_neighbors(
    keys: jax.Array,
    points: jax.Array,
    rows: jax.Array,
    centres: jax.Array,
    lines: jax.Array,
    depths: jax.Array,
    rule: jax.Array,
    *,
    kernel_size: tuple[int, ...],
    capacity: int,
) -> Sequence[jax.Array]:
    """The first `capacity` edges' rows and taps, and the row splits of all edges, from sorted `keys [2, N]`."""
    bounds = [
        jnp.stack(jnp.broadcast_arrays(lines, depth[:, None])).reshape(2, -1)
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
        queries = (run + owner) // lines.shape[1]
        difference = clipped_rows(points, slots) - clipped_rows(centres, queries)
        # Without the barrier XLA multiplies by the reciprocal, which moves points on a tap's border.
        difference, step = lax.optimization_barrier((difference, jnp.broadcast_to(rule[0], difference.shape)))
        place = difference / step + rule[1:2]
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
