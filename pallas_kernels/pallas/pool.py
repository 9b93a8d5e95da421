"""Max pooling and its gradient in Pallas, on the convolution's schedule."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks
from pallas_kernels.schedule import Schedule
from pallas_kernels.tiles import Tiling


def gather_max(
    features: jax.Array,
    gain: jax.Array,
    schedule: Schedule,
    active: jax.Array,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    with_winners: bool,
    compiler: Compiler,
) -> tuple[jax.Array, jax.Array | None]:
    """Each output's maxima times `gain [1]`, and if asked the input rows that they came from, or -1."""

    def program(features_ref: Any, gain_ref: Any, plan: Any, active_ref: Any, *out_refs: Any) -> None:
        tile = _Tile(plan, tiling, out)

        def take(sources: blocks.Span, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            best, winner = state
            value = blocks.load(features_ref, sources, tile.columns).astype(best.dtype)
            # A tie keeps the earlier tap, and the first NaN wins.
            wins = sources.valid[:, None] & ((winner < 0) | (~(value <= best) & (best == best)))
            return jnp.where(wins, value, best), jnp.where(wins, sources.indices[:, None], winner)

        best, winner = tile.fold(take, len(features), (tile.zeros, jnp.full(tile.zeros.shape, -1, jnp.int32)))
        for ref, block in zip(out_refs, (tile.gained(best, gain_ref, active_ref), winner), strict=False):
            blocks.store(ref, tile.targets, tile.columns, block)

    outs = [out, jax.ShapeDtypeStruct(out.shape, jnp.int32)][: 1 + with_winners]
    run = blocks.call(program, "gather_max", outs, _grid(out, tiling), compiler, tiling.warps, tiling.stages)
    best, *winners = run(features, gain, schedule, active)
    return best, winners[0] if with_winners else None


def gather_won(
    values: jax.Array,
    winners: jax.Array,
    gain: jax.Array,
    schedule: Schedule,
    active: jax.Array,
    *,
    out: jax.ShapeDtypeStruct,
    tiling: Tiling,
    compiler: Compiler,
) -> jax.Array:
    """On the reversed edges: each output's sum of the `values` whose entry of `winners` names it."""

    def program(values_ref: Any, winners_ref: Any, gain_ref: Any, plan: Any, active_ref: Any, out_ref: Any) -> None:
        tile = _Tile(plan, tiling, out)

        def take(sources: blocks.Span, total: jax.Array) -> jax.Array:
            won = blocks.load(winners_ref, sources, tile.columns) == tile.targets.indices[:, None]
            return total + jnp.where(
                won, blocks.load(values_ref, sources, tile.columns).astype(total.dtype), tile.zeros
            )

        total = tile.fold(take, len(values), tile.zeros)
        blocks.store(out_ref, tile.targets, tile.columns, tile.gained(total, gain_ref, active_ref))

    run = blocks.call(program, "gather_won", out, _grid(out, tiling), compiler, tiling.warps, tiling.stages)
    return run(values, winners, gain, schedule, active)


def _grid(out: jax.ShapeDtypeStruct, tiling: Tiling) -> tuple[int, int]:
    return pl.cdiv(out.shape[0], tiling.rows), tiling.output_blocks


class _Tile:
    """A program's rows and channels."""

    def __init__(self, plan: Any, tiling: Tiling, out: jax.ShapeDtypeStruct) -> None:
        self.plan, self.number = plan, pl.program_id(0)
        self.lanes = self.number * tiling.rows + jnp.arange(tiling.rows, dtype=jnp.int32)
        self.columns = blocks.span(pl.program_id(1), tiling.outputs, out.shape[1])
        self.targets = blocks.row_span(plan.targets[self.lanes], out.shape[0])
        self.zeros = jnp.zeros((tiling.rows, tiling.outputs), out.dtype if out.dtype.itemsize > 2 else jnp.float32)

    def fold(self, take: Callable[[blocks.Span, Any], Any], source_rows: int, start: Any) -> Any:
        def step(number: jax.Array, state: Any) -> Any:
            return take(blocks.row_span(self.plan.sources[number, self.lanes], source_rows), state)

        return blocks.repeat(self.plan.tile_tap_counts[self.number], step, start)

    def gained(self, block: jax.Array, gain_ref: Any, active_ref: Any) -> jax.Array:
        active = blocks.span(self.number, len(block), active_ref[0]).valid
        return jnp.where(active[:, None], block * gain_ref[0].astype(block.dtype), self.zeros)
