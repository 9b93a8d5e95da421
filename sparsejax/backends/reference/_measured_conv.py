"""A convolution that also takes the first pass of the batch norm after it."""

from collections.abc import Callable

import jax
from jax import lax

from sparsejax._core.affine import Statistics
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax._core.sample_rows import SampleRows
from sparsejax.backends._backend import Call
from sparsejax.backends.reference._conv import conv
from sparsejax.backends.reference._norms import moments


def measured_conv(
    call: Call,
    features: jax.Array,
    kernel: jax.Array,
    weights: jax.Array | None,
    epilogue: Epilogue,
    edges: Edges,
    mask: jax.Array,
    *,
    groups: int,
) -> tuple[jax.Array, Statistics]:
    """`conv`, and the `moments` of its result, which carry no gradient. `mask [M]` marks the active targets."""
    return in_two_passes(conv, moments, call, features, kernel, weights, epilogue, edges, mask, groups=groups)


def in_two_passes(
    conv: Callable[..., jax.Array],
    moments: Callable[..., Statistics],
    call: Call,
    features: jax.Array,
    kernel: jax.Array,
    weights: jax.Array | None,
    epilogue: Epilogue,
    edges: Edges,
    mask: jax.Array,
    *,
    groups: int,
) -> tuple[jax.Array, Statistics]:
    """`measured_conv` from any backend's `conv` and `moments`."""
    first, second = (call._replace(results=each) for each in call.results)
    rows = conv(first, features, kernel, weights, epilogue, edges, groups=groups)
    return rows, moments(second, lax.stop_gradient(rows), epilogue.fault, SampleRows(mask))
