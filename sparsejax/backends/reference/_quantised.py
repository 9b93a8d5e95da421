"""An int8 convolution between floats, as the layers of a quantised model run it."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends._backend import Call
from sparsejax.backends.reference._conv import integer_conv

LARGEST_CODE = 127
_NOT_FINITE = -128


def quantised_conv(
    call: Call,
    features: jax.Array,
    gains: jax.Array,
    kernel: jax.Array,
    epilogue: Epilogue,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    """`integer_conv` of the codes `rint(features * gains [I])`, which saturate at ±127, with a float32 epilogue.

    The result has the epilogue's dtype. An active input that is not finite counts as a fault.
    """
    return by_way_of(integer_conv, call, features, gains, kernel, epilogue, edges, groups=groups)


def by_way_of(
    integer_conv: Callable[..., jax.Array],
    call: Call,
    features: jax.Array,
    gains: jax.Array,
    kernel: jax.Array,
    epilogue: Epilogue,
    edges: Edges,
    *,
    groups: int,
) -> jax.Array:
    """`quantised_conv` around any backend's `integer_conv`."""
    values = jnp.where(edges.source.mask()[:, None], features.astype(jnp.float32), 0)
    codes = jnp.clip(jnp.rint(values * gains[None]), -LARGEST_CODE, LARGEST_CODE)
    # The spare code marks what is not finite, which is then found without reading the floats again.
    codes = jnp.where(jnp.isfinite(values), codes, _NOT_FINITE).astype(jnp.int8)
    fault = jnp.where(codes.min(initial=0) == _NOT_FINITE, 1, epilogue.fault)
    on_codes = call._replace(dtype=codes.dtype, results=jax.ShapeDtypeStruct(call.results.shape, np.int32))
    sums = integer_conv(on_codes, codes, kernel, Epilogue(epilogue.fault), edges, groups=groups)
    return dataclasses.replace(epilogue, fault=fault).finish(sums.astype(jnp.float32), edges.target.mask())
