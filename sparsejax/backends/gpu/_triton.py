"""The kernels that have a Triton version: the floating ones of a lattice plan. The rest run in Pallas."""

import functools
from typing import Any

import jax

from pallas_kernels.triton import conv as programs
from sparsejax._core.affine import Statistics
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends import reference
from sparsejax.backends._backend import Call, Declined, Table
from sparsejax.backends.gpu import _launch, _norms, _schedule, _tiled
from sparsejax.backends.reference._conv import transposed_kernel
from sparsejax.backends.reference._measured_conv import in_two_passes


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
    if edges.is_list or not epilogue.only_shifts:
        raise Declined
    shift = epilogue.with_fault_in_shift(kernel.shape[2], accumulator_dtype(features.dtype)).shift
    assert shift is not None
    program = functools.partial(programs.gather_matmul, capability=_launch.capability())
    return _tiled.gather_matmul(_is_interpreted(call), program, call, features, kernel, edges, groups, shift)[0]


def measured_conv(call: Call, *operands: Any, groups: int) -> tuple[jax.Array, Statistics]:
    moments = functools.partial(_norms.moments, _is_interpreted(call))
    return in_two_passes(conv, moments, call, *operands, groups=groups)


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
    (back, flipped), kernel = _schedule.backward(edges), transposed_kernel(kernel, groups)
    return conv(call, cotangent, kernel[::-1] if flipped else kernel, weights, Epilogue(fault), back, groups=groups)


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
    if edges.is_list:
        raise Declined
    program = functools.partial(programs.pair_products, capability=_launch.capability())
    return _tiled.pair_products(_is_interpreted(call), program, call, features, cotangent, fault, edges, groups)


def _is_interpreted(call: Call) -> bool:
    """The schedule and the last sums are Pallas's, and must run wherever Triton's own interpreter does."""
    return call.platform != "cuda"


TABLE: Table = {
    reference.conv: conv,
    reference.measured_conv: measured_conv,
    reference.feature_grad: feature_grad,
    reference.kernel_grad: kernel_grad,
}
