"""The convolution, and its three companions.

All four are slopes of one sum over the pairs: `weight * (features[source] @ kernel[tap]) . cotangent[target]`.
`N` and `M` are the rows of the source and the target, `I` and `O` their channels, and `P` the pairs.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.products import apply_tap, tap_gradient
from sparsejax._core.rows import gather_rows
from sparsejax.backends._backend import Call
from sparsejax.backends.reference._taps import TapPairs, each_tap, pairs_of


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
    """`features [N, I]` and `kernel [taps, I // groups, O]`, of one dtype, give `[M, O]`, by default in that dtype too.

    A neighbour list, and nothing else, has `weights [P]`. They and the epilogue's vectors have the accumulator's dtype.
    """

    def add_tap(total: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        pairs = pairs_of(edges, tap)
        products = apply_tap(_inputs(features, weights, pairs), kernel[tap], groups, call.precision)
        return total.at[pairs.targets].add(products, mode="drop"), None

    start = jnp.zeros((edges.target.capacity, kernel.shape[2]), accumulator_dtype(features.dtype))
    sums = lax.scan(add_tap, start, each_tap(edges))[0]
    return epilogue.finish(sums, edges.target.mask()).astype(call.results.dtype)


def feature_grad(
    call: Call,
    cotangent: jax.Array,
    kernel: jax.Array,
    weights: jax.Array | None,
    fault: jax.Array,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    """`cotangent [M, O]` and the kernel give `[N, I]`."""
    return transposed(conv, call, cotangent, kernel, weights, fault, edges, groups=groups)


def transposed(
    conv: Callable[..., jax.Array],
    call: Call,
    cotangent: jax.Array,
    kernel: jax.Array,
    weights: jax.Array | None,
    fault: jax.Array,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    """`feature_grad` by any backend's `conv`: on the transposed edges, with each tap's matrix transposed."""
    kernel, weights = transposed_kernel(kernel, groups), None if weights is None else edges.in_transposed_order(weights)
    return conv(call, cotangent, kernel, weights, Epilogue(fault), edges.transpose(), groups=groups)


def transposed_kernel(kernel: jax.Array, groups: int) -> jax.Array:
    """`[taps, I // groups, O]` to `[taps, O // groups, I]`."""
    taps, group_inputs, outputs = kernel.shape
    by_group = kernel.reshape(taps, group_inputs, groups, outputs // groups)
    return by_group.transpose(0, 3, 2, 1).reshape(taps, outputs // groups, groups * group_inputs)


def integer_conv(
    call: Call, codes: jax.Array, kernel: jax.Array, epilogue: Epilogue, edges: Edges, *, groups: int
) -> jax.Array:
    """`conv` of int8 `codes` and `kernel`, on a lattice. It gives int8 if the epilogue has a scale, and else int32."""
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
    """`features [N, I]` and `cotangent [M, O]` give `[taps, I // groups, O]`."""

    def one_tap(tap: jax.Array) -> jax.Array:
        pairs = pairs_of(edges, tap)
        slopes = gather_rows(cotangent, pairs.targets)
        return tap_gradient(_inputs(features, weights, pairs), slopes, groups, call.precision)

    return Epilogue(fault, dtype=features.dtype).finish(lax.map(one_tap, each_tap(edges)))


def edge_dots(
    call: Call, features: jax.Array, kernel: jax.Array, cotangent: jax.Array, fault: jax.Array, edges: Edges
) -> jax.Array:
    """`[P]`: each pair's `(features[source] @ kernel[tap]) . cotangent[target]`, then zeros. For a neighbour list."""

    def add_tap(dots: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        pairs = pairs_of(edges, tap)
        products = apply_tap(gather_rows(features, pairs.sources), kernel[tap], 1, call.precision)
        slopes = gather_rows(cotangent, pairs.targets).astype(dots.dtype)
        return dots.at[pairs.numbers].set((products * slopes).sum(1), mode="drop"), None

    start = jnp.zeros(edges.capacity, accumulator_dtype(features.dtype))
    return Epilogue(fault).finish(lax.scan(add_tap, start, each_tap(edges))[0])


def _inputs(features: jax.Array, weights: jax.Array | None, pairs: TapPairs) -> jax.Array:
    inputs = gather_rows(features, pairs.sources).astype(accumulator_dtype(features.dtype))
    return inputs if weights is None else inputs * gather_rows(weights, pairs.numbers)[:, None]
