"""The convolution and its companions, tile by tile. `backends.reference` defines them."""

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.products import apply_tap, tap_gradient
from sparsejax._core.rows import clipped_rows, gather_rows
from sparsejax._core.runs import combine_runs
from sparsejax.backends._backend import Call
from sparsejax.backends.xla._tiles import Tile, add_to_rows, fold_tiles, set_rows


def conv(
    call: Call,
    features: jax.Array,
    kernel: jax.Array,
    weights: jax.Array | None,
    epilogue: Epilogue,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    def add_tile(total: jax.Array, tile: Tile) -> jax.Array:
        products = apply_tap(clipped_rows(features, tile.sources), kernel[tile.tap], groups, call.precision)
        if tile.weights is None:
            return add_to_rows(total, tile.targets, products)
        products, targets = products * tile.weights, tile.targets
        if call.platform == "cpu":
            return total.at[targets].add(products, mode="drop", wrap_negative_indices=False)
        # A list's targets repeat, and elsewhere such a scatter would use atomics.
        lanes = jnp.arange(len(targets), dtype=jnp.int32)
        first = (lanes == 0) | (targets != jnp.roll(targets, 1))
        return add_to_rows(
            total, jnp.where(first, targets, len(total) + lanes), combine_runs(products, targets, jnp.add)
        )

    if edges.centre is None:
        start = jnp.zeros((edges.target.capacity, kernel.shape[2]), accumulator_dtype(features.dtype))
    else:  # it needs no gather or scatter
        start = apply_tap(features, kernel[edges.centre], groups, call.precision)
    sums = fold_tiles(add_tile, start, edges, weights, edges.centre)
    return epilogue.finish(sums, edges.target.mask()).astype(call.results.dtype)


def integer_conv(
    call: Call, codes: jax.Array, kernel: jax.Array, epilogue: Epilogue, edges: Edges, *, groups: int
) -> jax.Array:
    return conv(call, codes, kernel, None, epilogue, edges, groups=groups)


def kernel_grad(
    call: Call,
    features: jax.Array,
    cotangent: jax.Array,
    weights: jax.Array | None,
    fault: jax.Array,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    wide = accumulator_dtype(features.dtype)

    def add_tile(total: jax.Array, tile: Tile) -> jax.Array:
        left, right = gather_rows(features, tile.sources).astype(wide), gather_rows(cotangent, tile.targets)
        left = left if tile.weights is None else left * tile.weights
        part = tap_gradient(left, right, groups, call.precision)
        return lax.dynamic_update_index_in_dim(total, total[tile.tap] + part, tile.tap, 0)

    total = fold_tiles(add_tile, jnp.zeros(call.results.shape, wide), edges, weights)
    return Epilogue(fault, dtype=features.dtype).finish(total)


def edge_dots(
    call: Call, features: jax.Array, kernel: jax.Array, cotangent: jax.Array, fault: jax.Array, edges: Edges
) -> jax.Array:
    def add_tile(dots: jax.Array, tile: Tile) -> jax.Array:
        products = apply_tap(clipped_rows(features, tile.sources), kernel[tile.tap], 1, call.precision)
        slopes = clipped_rows(cotangent, tile.targets).astype(dots.dtype)
        return set_rows(dots, tile.numbers, (products * slopes).sum(1))

    return Epilogue(fault).finish(fold_tiles(add_tile, jnp.zeros_like(call.results), edges))
