"""Hands a plan's edges to the GPU kernels, in Pallas or Triton."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import tiles as tilings
from pallas_kernels.pallas import conv as pallas_conv
from pallas_kernels.pallas import pool as pallas_pool
from pallas_kernels.schedule import Runs, Schedule, make_schedule, retiled
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges, pair_rows, pair_taps
from sparsejax.backends._gpu_options import compute_capability
from sparsejax.backends._options import Options
from sparsejax.backends._requantize import requantize, result_dtype


def conv(features: jax.Array, kernel: jax.Array, bias: jax.Array, edges: Edges, options: Options) -> jax.Array:
    rows, outputs = len(edges.target.rows), kernel.shape[2]
    tiling, plan = _tiled(features.dtype, kernel.shape, edges, options)
    out = jax.ShapeDtypeStruct((tiling.splits * rows, outputs), features.dtype if tiling.splits == 1 else bias.dtype)
    operands = features, kernel.reshape(-1, outputs), bias, plan, edges.target.active[None]
    extras = {} if edges.weights is None else {"runs": _runs(edges)}
    parts = _kernel("gather_matmul", options, **extras)(*operands, out=out, tiling=tiling)
    return parts if tiling.splits == 1 else parts.reshape(-1, rows, outputs).sum(0).astype(features.dtype)


def integer_conv(
    codes: jax.Array,
    kernel: jax.Array,
    bias: jax.Array,
    factors: jax.Array,
    edges: Edges,
    options: Options,
    finish: str,
) -> jax.Array:
    tiling, plan = _tiled(codes.dtype, kernel.shape, edges, options, splits=1)
    out = jax.ShapeDtypeStruct((len(edges.target.rows), kernel.shape[2]), result_dtype(finish))
    run = _kernel("gather_matmul", options, finish=functools.partial(requantize, finish=finish), factors=tuple(factors))
    return run(
        codes, kernel.reshape(-1, kernel.shape[2]), bias, plan, edges.target.active[None], out=out, tiling=tiling
    )


def kernel_grad(features: jax.Array, cotangent: jax.Array, edges: Edges, options: Options) -> jax.Array:
    taps = len(edges.counts)
    shape = (taps, features.shape[1] // options.groups, cotangent.shape[1])
    pairs = edges.source.slots.size // taps
    tiling = tilings.kernel_grad_tiling(
        features.dtype, shape, options.groups, pairs, _capability(), dict(options.tiles)
    )
    out = jax.ShapeDtypeStruct((tiling.splits * taps * shape[1], shape[2]), accumulator_dtype(features.dtype))
    extras = {} if edges.weights is None else {"starts": edges.starts, "weights": edges.weights.ravel()}
    operands = features, cotangent, *_rows(edges), edges.counts
    parts = _kernel("pair_products", options, **extras)(*operands, out=out, tiling=tiling)
    return parts.reshape(-1, *shape).sum(0).astype(features.dtype)


def edge_dots(
    features: jax.Array, kernel: jax.Array, cotangent: jax.Array, edges: Edges, options: Options
) -> jax.Array:
    pairs = edges.source.slots.size
    tiling = tilings.conv_tiling(features.dtype, kernel.shape, 1, pairs, _capability(), dict(options.tiles))
    out = jax.ShapeDtypeStruct((pairs, 1), accumulator_dtype(features.dtype))
    operands = features, kernel.reshape(-1, kernel.shape[2]), cotangent, *_rows(edges), edges.counts
    dots = _kernel("pair_dots", options, starts=edges.starts)(*operands, out=out, tiling=tiling)
    return jnp.where(_exists(edges), dots.T, 0)


def max_pool(
    features: jax.Array, gain: jax.Array, edges: Edges, options: Options, with_winners: bool
) -> tuple[jax.Array, jax.Array]:
    run = _pool(functools.partial(pallas_pool.gather_max, with_winners=with_winners), features, edges, options)
    best, *winners = run(features, gain[None])
    return best, winners[0] if with_winners else jnp.zeros((0, features.shape[1]), jnp.int32)


def unpool(values: jax.Array, winners: jax.Array, gain: jax.Array, edges: Edges, options: Options) -> jax.Array:
    return _pool(pallas_pool.gather_won, values, edges, options)(values, winners, gain[None])


def schedule(edges: Edges) -> Schedule:
    """It depends on the pairs alone, so where a plan does not hold it, XLA still builds it once for a program."""
    source, target = edges.source, edges.target
    taps, capacity, wanted = len(edges.counts), len(target.rows), _exists(edges)
    if edges.weights is None:
        entries = pair_rows(source, source.slots, wanted)
    else:
        entries, wanted = lax.broadcasted_iota(jnp.int32, wanted.shape, 1), wanted & _starts_a_run(edges)
    places = pair_taps(edges), jnp.where(wanted, target.slots, capacity)
    table = jnp.full((taps, capacity), -1, jnp.int32).at[places].set(entries, mode="drop", unique_indices=True)
    return make_schedule(table, target.rows)


def _starts_a_run(edges: Edges) -> jax.Array:
    taps, targets = pair_taps(edges), edges.target.slots
    return ((taps != jnp.roll(taps, 1, 1)) | (targets != jnp.roll(targets, 1, 1))).at[:, 0].set(True)


def _runs(edges: Edges) -> Runs:
    assert edges.weights is not None
    places = jnp.arange(edges.weights.size, dtype=jnp.int32)
    last = jnp.roll(_starts_a_run(edges)[0], -1)
    lengths = lax.cummin(jnp.where(last, places, len(places)), reverse=True) + 1 - places
    return Runs(_rows(edges)[0], edges.weights[0], lengths)


def _exists(edges: Edges) -> jax.Array:
    return pair_taps(edges) < len(edges.counts)


def _rows(edges: Edges) -> list[jax.Array]:
    return [pair_rows(side, side.slots, _exists(edges)).ravel() for side in (edges.source, edges.target)]


def _tiled(
    dtype: Any, kernel_shape: tuple[int, ...], edges: Edges, options: Options, **fixed: int
) -> tuple[tilings.Tiling, Schedule]:
    given, rows = dict(options.tiles) | fixed, len(edges.target.rows)
    tiling = tilings.conv_tiling(dtype, kernel_shape, options.groups, rows, _capability(), given)
    return tiling, retiled(edges.target.schedule or schedule(edges), tiling.rows)


def _pool(kernel: Any, values: jax.Array, edges: Edges, options: Options) -> Any:
    channels = values.shape[1]
    shape = (len(edges.counts), 1, channels)
    tiling, plan = _tiled(values.dtype, shape, edges, options._replace(groups=channels), splits=1)
    out = jax.ShapeDtypeStruct((len(edges.target.rows), channels), values.dtype)
    interpret, active = options.backend == "pallas-interpret", edges.target.active[None]
    return lambda *operands: kernel(*operands, plan, active, out=out, tiling=tiling, interpret=interpret)


def _capability() -> int:
    return compute_capability() or 80


def _kernel(name: str, options: Options, **extras: Any) -> Any:
    """Triton has the two floating kernels of a lattice plan. Whatever needs `extras` runs in Pallas."""
    if options.backend == "triton" and not extras:
        from pallas_kernels.triton import conv as triton_conv

        return functools.partial(getattr(triton_conv, name), precision=options.precision, capability=_capability())
    interpret = options.backend == "pallas-interpret"
    return functools.partial(getattr(pallas_conv, name), precision=options.precision, interpret=interpret, **extras)
