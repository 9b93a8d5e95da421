"""Taking rows that may repeat, and summing rows into fewer. Each is the other's transpose."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from sparsejax._kernels import examples
from sparsejax._kernels.kernel import Example, Kernel
from sparsejax._kernels.results import zeros
from sparsejax.backends import reference
from sparsejax.backends._settings import Settings

_COUNT = 9
_ROWS = np.random.default_rng(0).integers(2, _COUNT + 2, 30, np.int32)  # some rows get none, and some are past the end


def _taken_shape(array: jax.Array, rows: jax.Array, *, rising: bool) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((len(rows), array.shape[1]), array.dtype)


def _transposed_take(
    cotangent: jax.Array, array: ShapeDtypeStruct, rows: jax.Array, *, settings: Settings, rising: bool
) -> jax.Array:
    return sum_rows(cotangent, rows, settings=settings, count=len(array), rising=rising)


def _take_examples() -> Iterator[Example]:
    yield (examples.Numbers()(_COUNT, 3), _ROWS), {"rising": False}


take_rows: Kernel[jax.Array] = Kernel(
    reference.take_rows, shapes=_taken_shape, empty=zeros, examples=_take_examples, transposes={0: _transposed_take}
)


def _summed_shape(values: jax.Array, rows: jax.Array, *, count: int, rising: bool) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((count, values.shape[1]), values.dtype)


def _transposed_sum(
    cotangent: jax.Array, _: object, rows: jax.Array, *, settings: Settings, count: int, rising: bool
) -> jax.Array:
    return take_rows(cotangent, rows, settings=settings, rising=rising)


def _sum_examples() -> Iterator[Example]:
    for rising, rows in ((False, _ROWS), (True, np.sort(_ROWS))):
        yield (examples.Numbers()(len(rows), 3), rows), {"count": _COUNT, "rising": rising}


sum_rows: Kernel[jax.Array] = Kernel(
    reference.sum_rows, shapes=_summed_shape, empty=zeros, examples=_sum_examples, transposes={0: _transposed_sum}
)


def _best_shape(values: jax.Array, runs: jax.Array, *, count: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct((count, values.shape[1]), jnp.int32)


def _best_examples() -> Iterator[Example]:
    yield (examples.Numbers()(len(_ROWS), 3), np.sort(_ROWS)), {"count": _COUNT}


best_rows: Kernel[jax.Array] = Kernel(reference.best_rows, shapes=_best_shape, empty=zeros, examples=_best_examples)
