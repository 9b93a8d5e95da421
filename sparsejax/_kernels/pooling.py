"""Max pooling. Once the winners are known it is the linear map `pick`, whose transpose is `unpool`."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from sparsejax._core import faults
from sparsejax._core.edges import Edges
from sparsejax._core.epilogue import Epilogue
from sparsejax._kernels import examples
from sparsejax._kernels.kernel import Example, Kernel
from sparsejax.backends import reference
from sparsejax.backends._settings import Settings

Maxima = tuple[jax.Array, jax.Array | None]


def _pooled_shape(values: jax.Array, *operands: Any) -> ShapeDtypeStruct:
    *_, edges = operands
    return ShapeDtypeStruct((edges.target.capacity, values.shape[1]), values.dtype)


def _empty_pooled(result: ShapeDtypeStruct, *operands: Any) -> jax.Array:
    *_, fault, edges = operands
    return Epilogue(fault).finish(jnp.zeros_like(result), edges.target.mask())


def _max_pool_shapes(*operands: Any, with_winners: bool) -> tuple[ShapeDtypeStruct, ShapeDtypeStruct | None]:
    best = _pooled_shape(*operands)
    return best, ShapeDtypeStruct(best.shape, jnp.int32) if with_winners else None


def _empty_max_pool(results: Sequence[ShapeDtypeStruct], *operands: Any, with_winners: bool) -> Maxima:
    return _empty_pooled(results[0], *operands), jnp.full_like(results[1], -1) if with_winners else None


def _max_pool_jvp(
    operands: Sequence[Any], tangents: Sequence[Any], *, settings: Settings, with_winners: bool
) -> tuple[Maxima, Maxima]:
    best, winners = max_pool(*operands, settings=settings, with_winners=True)
    change = pick(tangents[0], winners, *operands[1:], settings=settings)
    return (best, winners if with_winners else None), (change, None)


def _max_pool_examples() -> Iterator[Example]:
    edges = examples.lattice_edges()
    for with_winners in (False, True):
        yield (examples.Numbers()(edges.source.capacity, 5), faults.NONE, edges), {"with_winners": with_winners}


max_pool: Kernel[Maxima] = Kernel(
    reference.max_pool, shapes=_max_pool_shapes, empty=_empty_max_pool, examples=_max_pool_examples, jvp=_max_pool_jvp
)


def _transposed_pick(
    cotangent: jax.Array, _: object, winners: jax.Array, fault: jax.Array, edges: Edges, *, settings: Settings
) -> jax.Array:
    return unpool(cotangent, winners, fault, edges.transpose(), settings=settings)


def _transposed_unpool(
    cotangent: jax.Array, _: object, winners: jax.Array, fault: jax.Array, edges: Edges, *, settings: Settings
) -> jax.Array:
    return pick(cotangent, winners, fault, edges.transpose(), settings=settings)


def _winners(edges: Edges, features: jax.Array) -> jax.Array | None:
    return max_pool(features, faults.NONE, edges, settings=Settings(reference.BACKEND), with_winners=True)[1]


def _pick_examples() -> Iterator[Example]:
    draw, edges = examples.Numbers(), examples.lattice_edges()
    yield (draw(edges.source.capacity, 5), _winners(edges, draw(edges.source.capacity, 5)), faults.NONE, edges), {}


def _unpool_examples() -> Iterator[Example]:
    draw, edges = examples.Numbers(), examples.lattice_edges()
    winners = _winners(edges, draw(edges.source.capacity, 5))
    yield (draw(edges.target.capacity, 5), winners, faults.NONE, edges.transpose()), {}


pick: Kernel[jax.Array] = Kernel(
    reference.pick, shapes=_pooled_shape, empty=_empty_pooled, examples=_pick_examples, transposes={0: _transposed_pick}
)
unpool: Kernel[jax.Array] = Kernel(
    reference.unpool,
    shapes=_pooled_shape,
    empty=_empty_pooled,
    examples=_unpool_examples,
    transposes={0: _transposed_unpool},
)
