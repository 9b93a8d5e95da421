"""Attention a block at a time, as three passes along a band. The `xla` and `pallas` backends each walk them.

A pass takes one head of a block of slots, its *own*, and adds up what the blocks of *other* slots in their runs give
them. No score outlives its step.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct, lax

from sparsejax._core.band import Attended, Band, Heads, mean_slopes
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.epilogue import one_or_nan

Blocks = Sequence[jax.Array]  # each is `[slots, depth]` or `[slots]`
Shapes = Sequence[ShapeDtypeStruct]


class Scoring(NamedTuple):
    scale: jax.Array  # []
    precision: lax.PrecisionLike

    def dots(self, own: jax.Array, other: jax.Array) -> jax.Array:
        return lax.dot_general(own, other, (((1,), (1,)), ((), ())), self.precision, self.scale.dtype)

    def scores(self, own: jax.Array, other: jax.Array, seen: jax.Array) -> jax.Array:
        return jnp.where(seen, self.dots(own, other) * self.scale, self.scale.dtype.type(-np.inf))

    def mixed(self, weights: jax.Array, other: jax.Array, seen: jax.Array) -> jax.Array:
        """`weights @ other`, over the slots that are seen."""
        weights = jnp.where(seen, weights, jnp.zeros_like(weights)).astype(other.dtype)
        return lax.dot_general(weights, other, (((1,), (0,)), ((), ())), self.precision, self.scale.dtype)


def finite_part(rows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`[..., depth]` with zeros for what is not finite, and `[...]`: NaN for the rows that had any, or else 0."""
    wide = rows.astype(accumulator_dtype(rows.dtype))
    finite, zeros = abs(wide) < np.inf, jnp.zeros_like(wide)
    rest = jnp.where(finite, zeros, wide).sum(-1)
    return jnp.where(finite, rows, jnp.zeros_like(rows)), rest - rest


class Pass(NamedTuple):
    """A row that is not finite must spoil only the slots that see it, but a product reaches all of a block.

    So `prepare` makes the other rows finite, and moves their NaN into the scores. It treats each row alone, and a walk
    may apply it to whole arrays or to blocks.
    """

    prepare: Callable[[Blocks], Blocks]
    start: Callable[[jax.Array], Blocks]  # from zeros `[own, depth]` to the first sums
    step: Callable[[Scoring, Blocks, Blocks, Blocks, jax.Array], Blocks]  # sums, own, other, seen `[own, other]`
    finish: Callable[[Scoring, Blocks], Blocks]  # from the last sums to the results


class Walk(Protocol):
    """Runs a pass. Its arrays are `[capacity, heads, depth]` or `[capacity, heads]`, and results are 0 in padding."""

    def __call__(
        self, steps: Pass, band: Band, scale: jax.Array, own: Blocks, other: Blocks, out: Shapes, /
    ) -> Blocks: ...


def scale_or_nan(scale: float, fault: jax.Array, heads: Heads) -> jax.Array:
    """After a fault this spoils every score, and so every result and gradient."""
    return scale * one_or_nan(fault[0] != 0, accumulator_dtype(heads.query.dtype))


def attend_by(walk: Walk, results: Shapes, heads: Heads, fault: jax.Array, band: Band, scale: float) -> Attended:
    return Attended(*walk(_FORWARD, band, scale_or_nan(scale, fault, heads), heads[:1], heads[1:], results))


def slopes_by(
    walk: Walk,
    results: Shapes,
    cotangent: jax.Array,
    heads: Heads,
    attended: Attended,
    fault: jax.Array,
    band: Band,
    scale: float,
) -> Heads:
    """Each row gathers its own slopes, so nothing is added atomically."""
    factor = scale_or_nan(scale, fault, heads)
    queries = heads.query, cotangent, attended.log_total, mean_slopes(cotangent, attended)
    return Heads(
        *walk(_FOR_QUERIES, band, factor, queries, heads[1:], results[:1]),
        *walk(_FOR_KEYS, band.transpose(), factor, heads[1:], queries, results[1:]),
    )


def _exp(x: jax.Array) -> jax.Array:
    """On a GPU this is two instructions, and `jnp.exp` is nine. Those add digits only to weights that are tiny."""
    return jnp.exp2(x * math.log2(math.e))


def _spoil_keys(other: Blocks) -> Blocks:
    (key, key_spoiler), (value, value_spoiler) = map(finite_part, other)
    return key + (key_spoiler + value_spoiler)[..., None].astype(key.dtype), value


def _finite_keys(other: Blocks) -> Blocks:
    """Whoever sees a row that is not finite already has NaN for a total."""
    return [finite_part(each)[0] for each in other]


def _spoil_totals(other: Blocks) -> Blocks:
    (query, query_spoiler), (cotangent, cotangent_spoiler) = map(finite_part, other[:2])
    log_total, mean = other[2:]
    return query, cotangent, log_total + query_spoiler + cotangent_spoiler, mean


def _no_softmax(zeros: jax.Array) -> Blocks:
    total = jnp.zeros(len(zeros), zeros.dtype)
    return zeros, total, total + jnp.finfo(zeros.dtype).min  # finite, for the rows that see nothing in a block


def _grow_softmax(scoring: Scoring, sums: Blocks, own: Blocks, other: Blocks, seen: jax.Array) -> Blocks:
    (weighted, total, peak), (query,), (key, value) = sums, own, other
    scores = scoring.scores(query, key, seen)
    new_peak = jnp.maximum(peak, scores.max(1))
    weights, shrink = _exp(scores - new_peak[:, None]), _exp(peak - new_peak)
    weighted = weighted * shrink[:, None] + scoring.mixed(weights, value, seen)
    return weighted, total * shrink + weights.sum(1), new_peak


def _finish_softmax(scoring: Scoring, sums: Blocks) -> Blocks:
    weighted, total, peak = sums
    return weighted / total[:, None], peak + jnp.log(total)


def _add_for_queries(scoring: Scoring, sums: Blocks, own: Blocks, other: Blocks, seen: jax.Array) -> Blocks:
    (query, cotangent, log_total, mean), (key, value) = own, other
    weights = _exp(scoring.scores(query, key, seen) - log_total[:, None])
    for_scores = weights * (scoring.dots(cotangent, value) - mean[:, None])
    return (sums[0] + scoring.mixed(for_scores, key, seen),)


def _add_for_keys(scoring: Scoring, sums: Blocks, own: Blocks, other: Blocks, seen: jax.Array) -> Blocks:
    (key, value), (query, cotangent, log_total, mean) = own, other
    weights = _exp(scoring.scores(key, query, seen) - log_total[None])
    for_scores = weights * (scoring.dots(value, cotangent) - mean[None])
    return sums[0] + scoring.mixed(for_scores, query, seen), sums[1] + scoring.mixed(weights, cotangent, seen)


_FORWARD = Pass(_spoil_keys, _no_softmax, _grow_softmax, _finish_softmax)
_FOR_QUERIES = Pass(
    _finite_keys, lambda zeros: (zeros,), _add_for_queries, lambda scoring, sums: (sums[0] * scoring.scale,)
)
_FOR_KEYS = Pass(
    _spoil_totals, lambda zeros: (zeros, zeros), _add_for_keys, lambda scoring, sums: (sums[0] * scoring.scale, sums[1])
)
