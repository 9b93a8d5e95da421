"""The convolution, its kernel's gradient and its edge weights' gradient, each written in terms of the others.

All three are slopes of one sum over the edges, `weight * (features[source] @ kernel[tap]) . cotangent[target]`.
A lattice plan has no weights, so it needs only the first two.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core import faults
from sparsejax._core.dtypes import accumulator_dtype, promoted
from sparsejax._core.edges import Edges
from sparsejax._core.jax_compat import vary_together
from sparsejax._core.rows import gather_rows
from sparsejax.backends import _kernels, _reference
from sparsejax.backends._options import Options

Weights = jax.Array | None  # [edges], in the caller's order and the accumulator's dtype


class Way(NamedTuple):
    """The edges in one direction."""

    edges: Edges
    target_mask: jax.Array
    order: jax.Array | None = None  # a neighbour list's: the caller's edge in each place

    def weighted(self, weights: Weights) -> Edges:
        if self.order is None:
            return self.edges
        assert weights is not None
        return self.edges._replace(weights=gather_rows(weights, self.order, unique=True)[None])


class Route(NamedTuple):
    """What the kernels and their derivatives need of a plan."""

    ahead: Way
    back: Way
    fault: jax.Array

    def reversed(self) -> "Route":
        return Route(self.back, self.ahead, self.fault)

    def is_trivial(self, *arrays: jax.Array) -> bool:
        """Whether some size is 0, which no kernel accepts."""
        sizes = (self.ahead.edges.source.slots, self.ahead.target_mask, self.back.target_mask, *arrays)
        return any(array.size == 0 for array in sizes)

    def spoiled(self, array: jax.Array, way: Way | None = None) -> jax.Array:
        """The array, or its rows that are active at the end of `way`, times NaN if the plan has a fault."""
        poison = faults.poison(self.fault, array.dtype)
        return array * (poison if way is None else jnp.where(way.target_mask, poison, 1)[:, None])


def convolve(
    options: Options, features: jax.Array, kernel: jax.Array, bias: jax.Array | None, weights: Weights, route: Route
) -> jax.Array:
    """`features [N, I]` and `kernel [taps, I // groups, O]` give `[M, O]`."""
    features, kernel = promoted(features, kernel)
    wide = accumulator_dtype(features.dtype)
    bias = jnp.zeros(kernel.shape[-1], wide) if bias is None else bias.astype(wide)
    features, kernel, bias, weights, route = vary_together((features, kernel, bias, weights, route))
    if route.is_trivial(features, kernel):
        return jnp.where(route.ahead.target_mask[:, None], route.spoiled(bias)[None], 0).astype(features.dtype)
    if options.backend != "reference":
        return _conv(options, features, kernel, bias, weights, route)
    gain, edges = faults.poison(route.fault, kernel.dtype), route.ahead.weighted(weights)
    sums = _reference.conv(route.spoiled(features, route.back), kernel, route.spoiled(bias), edges, gain, options)
    return sums.astype(features.dtype)


def kernel_gradient(
    options: Options, features: jax.Array, cotangent: jax.Array, weights: Weights, route: Route
) -> jax.Array:
    """`features [N, I]` and `cotangent [M, O]` give `[taps, I // groups, O]`."""
    features, cotangent, weights, route = vary_together((*promoted(features, cotangent), weights, route))
    if route.is_trivial(features, cotangent):
        shape = (len(route.ahead.edges.counts), features.shape[1] // options.groups, cotangent.shape[1])
        return route.spoiled(jnp.zeros(shape, features.dtype))
    if options.backend != "reference":
        return _kernel_grad(options, features, cotangent, weights, route)
    features, cotangent = route.spoiled(features, route.back), route.spoiled(cotangent, route.ahead)
    return route.spoiled(_reference.kernel_grad(features, cotangent, route.ahead.weighted(weights), options))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _conv(
    options: Options, features: jax.Array, kernel: jax.Array, bias: jax.Array, weights: Weights, route: Route
) -> jax.Array:
    # The bias reaches every active row, so it alone carries a fault's NaN.
    return _kernels.conv(features, kernel, route.spoiled(bias), route.ahead.weighted(weights), options=options)[0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _kernel_grad(
    options: Options, features: jax.Array, cotangent: jax.Array, weights: Weights, route: Route
) -> jax.Array:
    return route.spoiled(_kernels.kernel_grad(features, cotangent, route.ahead.weighted(weights), options=options)[0])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _edge_dots(
    options: Options, features: jax.Array, kernel: jax.Array, cotangent: jax.Array, route: Route
) -> jax.Array:
    dots = _kernels.edge_dots(features, kernel, cotangent, route.ahead.edges, options=options)[0][0]
    return route.spoiled(jnp.zeros_like(dots).at[route.ahead.order].set(dots, unique_indices=True))


def _unbiased_conv(
    options: Options, features: jax.Array, kernel: jax.Array, weights: Weights, route: Route
) -> jax.Array:
    bias = np.zeros(kernel.shape[2], accumulator_dtype(features.dtype))
    return _conv(options, *vary_together((features, kernel, bias, weights, route)))


def _features_grad(
    options: Options, cotangent: jax.Array, kernel: jax.Array, weights: Weights, route: Route
) -> jax.Array:
    taps, group_inputs, outputs = kernel.shape
    by_group = kernel.reshape(taps, group_inputs, options.groups, outputs // options.groups)
    transposed = by_group.transpose(0, 3, 2, 1).reshape(taps, outputs // options.groups, -1)
    return _unbiased_conv(options, cotangent, transposed, weights, route.reversed())


def _conv_backward(options: Options, saved: Any, cotangent: jax.Array) -> Any:
    features, kernel, weights, route = saved
    active = jnp.where(route.ahead.target_mask[:, None], cotangent, 0).astype(accumulator_dtype(cotangent.dtype))
    return (
        _features_grad(options, cotangent, kernel, weights, route),
        _kernel_grad(options, features, cotangent, weights, route),
        route.spoiled(active.sum(0)),
        None if weights is None else _edge_dots(options, features, kernel, cotangent, route),
        None,
    )


def _kernel_grad_backward(options: Options, saved: Any, kernel: jax.Array) -> Any:
    features, cotangent, weights, route = saved
    return (
        _features_grad(options, cotangent, kernel, weights, route),
        _unbiased_conv(options, features, kernel, weights, route),
        None if weights is None else _edge_dots(options, features, kernel, cotangent, route),
        None,
    )


def _edge_dots_backward(options: Options, saved: Any, weights: jax.Array) -> Any:
    features, kernel, cotangent, route = saved
    return (
        _features_grad(options, cotangent, kernel, weights, route),
        _kernel_grad(options, features, cotangent, weights, route),
        _unbiased_conv(options, features, kernel, weights, route),
        None,
    )


_conv.defvjp(lambda options, *inputs: (_conv(options, *inputs), inputs[:2] + inputs[3:]), _conv_backward)
_kernel_grad.defvjp(lambda options, *inputs: (_kernel_grad(options, *inputs), inputs), _kernel_grad_backward)
_edge_dots.defvjp(lambda options, *inputs: (_edge_dots(options, *inputs), inputs), _edge_dots_backward)
