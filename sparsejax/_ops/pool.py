"""Pooling over a plan's windows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core import arguments, faults
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.jax_compat import vary_together
from sparsejax._ops.conv import lattice_options, lattice_route
from sparsejax._ops.derivatives import Route, convolve
from sparsejax._values.grid import finish_rows
from sparsejax._values.plan import Plan, single_plan
from sparsejax.backends import _kernels, _reference
from sparsejax.backends._options import Options


def max_pool(features: ArrayLike, plan: Plan) -> jax.Array:
    """The maximum of each window's active inputs, or 0 if it has none. A tie sends the gradient to the first tap.

    `features [plan.in_grid.capacity, C]` give `[plan.out_grid.capacity, C]`, in the same dtype.
    """
    return _max_pool(_checked(features, plan), plan, lattice_options(plan))


def sum_pool(features: ArrayLike, plan: Plan) -> jax.Array:
    """The sum of each window's active inputs, with the shapes of `max_pool`. On a transposed plan it upsamples."""
    return _sum_pool(_checked(features, plan), plan, lattice_options(plan))


def avg_pool(features: ArrayLike, plan: Plan, *, count_inactive: bool = False) -> jax.Array:
    """The mean of each window's active inputs, or 0 if it has none, with the shapes of `max_pool`.

    With `count_inactive` the sum is divided by the whole window's volume instead, padding included.
    """
    return _avg_pool(_checked(features, plan), plan, lattice_options(plan), bool(count_inactive))


def _checked(features: ArrayLike, plan: Plan) -> Any:
    return arguments.floats("features", features, (single_plan("plan", plan).in_grid.capacity, "C"))


@functools.partial(jax.jit, static_argnames="options")
def _sum_pool(features: jax.Array, plan: Plan, options: Options) -> jax.Array:
    """A depthwise convolution with ones."""
    channels = features.shape[1]
    ones = jnp.ones((plan._window.taps, 1, channels), features.dtype)
    return convolve(options._replace(groups=channels), features, ones, None, None, lattice_route(plan))


@functools.partial(jax.jit, static_argnames=("options", "count_inactive"))
def _avg_pool(features: jax.Array, plan: Plan, options: Options, count_inactive: bool) -> jax.Array:
    wide = features.astype(accumulator_dtype(features.dtype))
    total = _sum_pool(wide, plan, options)
    if count_inactive:
        return (total / plan._window.taps).astype(features.dtype)
    counts = _sum_pool(jnp.ones((len(wide), 1), wide.dtype), plan, options)
    return (total / jnp.maximum(counts, 1)).astype(features.dtype)


@functools.partial(jax.jit, static_argnames="options")
def _max_pool(features: jax.Array, plan: Plan, options: Options) -> jax.Array:
    features, route = vary_together((features, lattice_route(plan)))
    if route.is_trivial(features):
        return finish_rows(jnp.zeros((plan.out_grid.capacity, features.shape[1]), features.dtype), plan.out_grid)
    if options.backend != "reference":
        return _maxima(options, features, route)
    winners = _reference.winners(lax.stop_gradient(features), route.ahead.edges)
    wide = route.spoiled(features, route.back).astype(accumulator_dtype(features.dtype))
    return route.spoiled(_reference.take_channels(wide, winners), route.ahead).astype(features.dtype)


def _gain(route: Route) -> jax.Array:
    return faults.poison(route.fault, jnp.float32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _maxima(options: Options, features: jax.Array, route: Route) -> jax.Array:
    return _kernels.max_pool(features, _gain(route), route.ahead.edges, options=options, with_winners=False)[0]


def _maxima_forward(options: Options, features: jax.Array, route: Route) -> Any:
    plain = lax.stop_gradient(features)
    best, winners = _kernels.max_pool(plain, _gain(route), route.ahead.edges, options=options, with_winners=True)
    return _picked(options, features, best, winners, route), (winners, route)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _picked(
    options: Options, features: jax.Array, best: jax.Array | None, winners: jax.Array, route: Route
) -> jax.Array:
    """The winners' features, which are `best` if that is known. It is linear, and `_unpool` is its transpose."""
    return route.spoiled(_reference.take_channels(features, winners), route.ahead) if best is None else best


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _unpool(options: Options, values: jax.Array, winners: jax.Array, route: Route) -> jax.Array:
    return _kernels.unpool(values, winners, _gain(route), route.back.edges, options=options)[0]


_maxima.defvjp(_maxima_forward, lambda options, saved, cotangent: (_unpool(options, cotangent, *saved), None))
_picked.defvjp(
    lambda options, *inputs: (_picked(options, *inputs), inputs[2:]),
    lambda options, saved, cotangent: (_unpool(options, cotangent, *saved), None, None, None),
)
_unpool.defvjp(
    lambda options, *inputs: (_unpool(options, *inputs), inputs[1:]),
    lambda options, saved, cotangent: (_picked(options, cotangent, None, *saved), None, None),
)
