"""The convolution over a neighbour list, and its kernel's gradient."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.dtypes import accumulator_dtype, promoted
from sparsejax._core.edges import Edges, Side
from sparsejax._core.segments import reduce_runs, sum_rows, take_rows
from sparsejax._ops.conv import checked_precision
from sparsejax._ops.derivatives import Route, Way, convolve, kernel_gradient
from sparsejax._values.neighbor_plan import NeighborPlan
from sparsejax.backends._options import Options, requested_options


class _Importances(NamedTuple):
    edges: Any
    inputs: Any
    outputs: Any
    input_sums: Any


def neighbor_conv(
    features: ArrayLike,
    kernel: ArrayLike,
    plan: NeighborPlan,
    *,
    edge_importance: ArrayLike | None = None,
    in_importance: ArrayLike | None = None,
    out_importance: ArrayLike | None = None,
    normalize: str | ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: str | None = None,
) -> jax.Array:
    """`out[o] = sum of weight * features[i] @ kernel[tap]` over the edges from `i` to `o`.

    An edge's weight is `edge_importance * in_importance[i] * out_importance[o] / Z`. Gradients reach all of them.

    Args:
        features: `[plan.num_inputs, I]`.
        kernel: `[..., I, O]`, whose leading axes flatten row-major into `plan.kernel_volume`.
        edge_importance, in_importance, out_importance: `[plan.capacity]`, `[num_inputs]` and `[num_outputs]`.
        normalize: `Z` is 1 for `None`. For `"output"` or `"input"` it is the sum of `edge_importance` over the edges of
            `o` or of `i`. An array `[num_inputs]` gives each input's `Z`. A `Z` of 0 counts as 1.
        precision, backend: as in `conv`.

    Returns:
        `[plan.num_outputs, O]` in the promoted dtype of `features` and `kernel`; NaN if the plan has a fault.
    """
    features = arguments.floats("features", features, (_single_plan(plan).num_inputs, "I"))
    kernel = arguments.floats("kernel", kernel)
    if kernel.ndim < 2 or (math.prod(kernel.shape[:-2]), kernel.shape[-2]) != (plan.kernel_volume, features.shape[1]):
        raise ValueError(
            f"kernel must have shape [..., {features.shape[1]}, O], with {plan.kernel_volume} taps in its leading "
            f"axes; got {list(kernel.shape)}"
        )
    weighing = _weighing(plan, edge_importance, in_importance, out_importance, normalize)
    return _run_conv(
        features, kernel, plan, *weighing, requested_options(backend, precision=checked_precision(precision))
    )


def neighbor_kernel_grad(
    features: ArrayLike,
    cotangent: ArrayLike,
    plan: NeighborPlan,
    *,
    edge_importance: ArrayLike | None = None,
    in_importance: ArrayLike | None = None,
    out_importance: ArrayLike | None = None,
    normalize: str | ArrayLike | None = None,
    precision: lax.PrecisionLike = None,
    backend: str | None = None,
) -> jax.Array:
    """The gradient `[kernel_volume, I, O]` of `sum(neighbor_conv(features, kernel, plan) * cotangent)` for `kernel`.

    `cotangent` is `[plan.num_outputs, O]`. The other arguments are those of `neighbor_conv`.
    """
    features = arguments.floats("features", features, (_single_plan(plan).num_inputs, "I"))
    cotangent = arguments.floats("cotangent", cotangent, (plan.num_outputs, "O"))
    weighing = _weighing(plan, edge_importance, in_importance, out_importance, normalize)
    options = requested_options(backend, precision=checked_precision(precision))
    return _run_kernel_grad(features, cotangent, plan, *weighing, options)


def _single_plan(plan: Any) -> NeighborPlan:
    if arguments.instance("plan", plan, NeighborPlan).index.ndim != 1:
        raise ValueError(f"plan is a stack of plans, with index {list(plan.index.shape)}; use it under vmap")
    return plan


def _weighing(
    plan: NeighborPlan, edges: Any, inputs: Any, outputs: Any, normalize: Any
) -> tuple[_Importances, str | None]:
    if isinstance(normalize, bool):
        raise TypeError(f"normalize must be None, 'output', 'input' or an array of sums; got {normalize}")
    side = arguments.choice("normalize", normalize, ("output", "input")) if isinstance(normalize, str) else None
    given = [
        ("edge_importance", edges, plan.capacity),
        ("in_importance", inputs, plan.num_inputs),
        ("out_importance", outputs, plan.num_outputs),
        ("normalize", None if side else normalize, plan.num_inputs),
    ]
    arrays = (None if value is None else arguments.reals(name, value, (size,)) for name, value, size in given)
    return _Importances(*arrays), side


@functools.partial(jax.jit, static_argnames=("side", "options"))
def _run_conv(
    features: jax.Array, kernel: jax.Array, plan: NeighborPlan, given: _Importances, side: str | None, options: Options
) -> jax.Array:
    features, kernel = promoted(features, kernel.reshape(plan.kernel_volume, *kernel.shape[-2:]))
    return convolve(options, features, kernel, None, _weights(plan, given, side, features.dtype), _route(plan))


@functools.partial(jax.jit, static_argnames=("side", "options"))
def _run_kernel_grad(
    features: jax.Array,
    cotangent: jax.Array,
    plan: NeighborPlan,
    given: _Importances,
    side: str | None,
    options: Options,
) -> jax.Array:
    features, cotangent = promoted(features, cotangent)
    return kernel_gradient(options, features, cotangent, _weights(plan, given, side, features.dtype), _route(plan))


def _weights(plan: NeighborPlan, given: _Importances, side: str | None, dtype: Any) -> jax.Array:
    """Each edge's weight, `[capacity]`. That of padding is finite, and never read."""
    dtype = accumulator_dtype(dtype)
    given = jax.tree.map(lambda each: each.astype(dtype)[:, None], given)
    listed = jnp.arange(plan.capacity, dtype=jnp.int32) < plan.row_splits[-1]
    weights = jnp.ones((plan.capacity, 1), dtype) if given.edges is None else jnp.where(listed[:, None], given.edges, 0)
    if not (plan.capacity and plan.num_inputs and plan.num_outputs):
        return weights[:, 0]
    sources, targets = jnp.where(listed, plan.index, plan.num_inputs), plan._owners
    sums, owners = given.input_sums, sources
    if side == "output":
        sums, owners = reduce_runs(weights, targets, plan.num_outputs, "sum"), targets
    elif side == "input":
        sums = sum_rows(weights, sources, plan.num_inputs)
    if sums is not None:
        divisors = take_rows(sums, owners)
        weights = weights / jnp.where(divisors == 0, 1, divisors)
    for factors, rows in ((given.inputs, sources), (given.outputs, targets)):
        if factors is not None:
            weights = weights * take_rows(factors, rows)
    return weights[:, 0]


def _route(plan: NeighborPlan) -> Route:
    starts = jnp.cumsum(plan._counts, dtype=jnp.int32) - plan._counts

    def way(order: jax.Array, *ends: tuple[jax.Array, int]) -> Way:
        source, target = (
            Side(rows[order][None], jnp.arange(size, dtype=jnp.int32), jnp.int32(size)) for rows, size in ends
        )
        return Way(Edges(source, target, plan._counts, starts), jnp.ones(len(target.rows), bool), order)

    inputs, outputs = (plan.index, plan.num_inputs), (plan._owners, plan.num_outputs)
    return Route(way(plan._by_output, inputs, outputs), way(plan._by_input, outputs, inputs), plan._fault)
