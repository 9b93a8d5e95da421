"""The initial weights that torch's layers have."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sparsejax.nn._base import Initializer


def uniform(fan_in: int) -> Initializer:
    """In ±1/√fan_in, which is torch's default for the weights and the bias of a convolution or a linear layer."""
    bound = 1 / math.sqrt(fan_in)
    return _cut_from(lambda key, size: jax.random.uniform(key, (size,), jnp.float32, -bound, bound))


def normal(deviation: float) -> Initializer:
    return _cut_from(lambda key, size: deviation * jax.random.normal(key, (size,), jnp.float32))


def _cut_from(draw: Callable[[jax.Array, int], jax.Array]) -> Initializer:
    """The generator takes seconds to compile for each shape, so all shapes are cut from a few flat sizes."""

    def initialise(key: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
        return _cut(draw(key, 4 ** max((math.prod(shape).bit_length() + 1) // 2, 8)), shape, dtype)

    return initialise


@functools.partial(jax.jit, static_argnums=(1, 2))
def _cut(flat: jax.Array, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    return flat[: math.prod(shape)].reshape(shape).astype(dtype)
