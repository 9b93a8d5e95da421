"""The grouped matrix products of one tap, in plain JAX."""

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core.dtypes import accumulator_dtype

_EXACT_PRODUCTS = 2**24 // 128**2  # float32 holds any sum of this many products of int8 codes


def apply_tap(features: jax.Array, weights: jax.Array, groups: int, precision: lax.PrecisionLike) -> jax.Array:
    """`[P, I]` and `[I // groups, O]` give `[P, O]`, in the accumulator's dtype."""
    dtype = accumulator_dtype(features.dtype)
    features, weights = features.astype(dtype), weights.astype(dtype)
    if weights.shape == (1, groups):
        return features * weights
    if dtype == jnp.int32 and len(weights) <= _EXACT_PRODUCTS:
        # XLA's float products are much faster than its integer ones.
        return apply_tap(features.astype(jnp.float32), weights, groups, lax.Precision.HIGHEST).astype(dtype)
    if groups == 1:
        return jnp.matmul(features, weights, precision=precision)
    products = jnp.einsum("pgi,igo->pgo", _grouped(features, groups), _grouped(weights, groups), precision=precision)
    return products.reshape(len(features), weights.shape[1])


def tap_gradient(features: jax.Array, cotangent: jax.Array, groups: int, precision: lax.PrecisionLike) -> jax.Array:
    """`[P, I]` and `[P, O]` give `[I // groups, O]`, in the accumulator's dtype."""
    dtype = accumulator_dtype(features.dtype)
    features, cotangent = features.astype(dtype), cotangent.astype(dtype)
    products = jnp.einsum("pgi,pgo->igo", _grouped(features, groups), _grouped(cotangent, groups), precision=precision)
    return products.reshape(len(products), cotangent.shape[1])


def _grouped(array: jax.Array, groups: int) -> jax.Array:
    return array.reshape(len(array), groups, array.shape[1] // groups)
