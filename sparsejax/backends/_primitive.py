"""Turns a kernel into a JAX primitive whose implementation is chosen while lowering."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from sparsejax._core.jax_compat import vary_together


class Target(NamedTuple):
    """What a program is being compiled for."""

    platform: str  # "cpu", "cuda" or "other"
    exporting: bool


class Implementation(NamedTuple):
    run: Callable[..., Any]
    # Whether `run` takes the leading axes that `vmap` adds, as `samples=`. Otherwise it is looped over them.
    batches: bool = False


class Kernel:
    """A function of array pytrees and hashable keyword parameters, with a tuple of arrays as its result.

    `shapes(*operands, **params)` describes the results, and `choose(target, *operands, **params)` returns the
    `Implementation`, which is called with the operands alone. Both see only the shapes of one sample.
    """

    def __init__(
        self,
        name: str,
        shapes: Callable[..., Sequence[jax.ShapeDtypeStruct]],
        choose: Callable[..., Implementation],
    ) -> None:
        self._shapes, self._choose = shapes, choose
        self._primitive = primitive = Primitive(f"sparsejax_{name}")
        primitive.multiple_results = True
        primitive.def_impl(self._run_eagerly)
        primitive.def_abstract_eval(self._abstract_eval)
        batching.primitive_batchers[primitive] = self._batch
        mlir.register_lowering(primitive, functools.partial(self._lower, "other"))
        for platform in ("cpu", "cuda"):
            mlir.register_lowering(primitive, functools.partial(self._lower, platform), platform=platform)

    def __call__(self, *operands: Any, **params: Any) -> Sequence[jax.Array]:
        leaves, tree = jax.tree.flatten(vary_together(operands))
        return self._primitive.bind(*leaves, tree=tree, mapped=0, params=tuple(params.items()))

    def _run_eagerly(self, *leaves: jax.Array, **static: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(self._primitive.bind, **static))(*leaves)

    def _batch(self, leaves: Sequence[jax.Array], axes: Sequence[int | None], mapped: int, **static: Any) -> Any:
        # A shared operand gets an axis of size 1, so it is never copied.
        stacked = [
            leaf[None] if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, axes, strict=True)
        ]
        results = self._primitive.bind(*stacked, mapped=mapped + 1, **static)
        return results, [0] * len(results)

    def _abstract_eval(self, *avals: Any, tree: Any, mapped: int, params: Any) -> Any:
        samples, operands = _split_samples(avals, tree, mapped)
        first = avals[0]
        return [
            jax.core.ShapedArray(
                samples + result.shape,
                result.dtype,
                sharding=jax.NamedSharding(first.sharding.mesh, jax.P()),
                manual_axis_type=first.manual_axis_type,
            )
            for result in self._shapes(*operands, **dict(params))
        ]

    def _lower(self, platform: str, ctx: Any, *values: Any, tree: Any, mapped: int, params: Any) -> Any:
        samples, operands = _split_samples(ctx.avals_in, tree, mapped)
        target = Target(platform, ctx.module_context.lowering_parameters.for_export)
        chosen = self._choose(target, *operands, **dict(params))

        def run(*leaves: jax.Array) -> Any:
            if 0 in samples:
                return [jnp.zeros(aval.shape, aval.dtype) for aval in ctx.avals_out]
            if chosen.batches:
                return chosen.run(*jax.tree.unflatten(tree, leaves), samples=samples)
            return _loop(lambda *one: chosen.run(*jax.tree.unflatten(tree, one)), leaves, samples)

        # Each device runs the kernel on its own arrays, so their mesh types would only get in the way.
        local = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in ctx.avals_in]
        with warnings.catch_warnings():
            # Users can do nothing about this one, and the supported versions of JAX all still have that backend.
            warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
            return mlir.lower_fun(run, multiple_results=True)(ctx.replace(avals_in=local), *values)


def _split_samples(avals: Sequence[Any], tree: Any, mapped: int) -> tuple[tuple[int, ...], Any]:
    samples = jnp.broadcast_shapes(*(aval.shape[:mapped] for aval in avals))
    one = [jax.ShapeDtypeStruct(aval.shape[mapped:], aval.dtype) for aval in avals]
    return samples, jax.tree.unflatten(tree, one)


def _loop(run: Callable[..., Any], leaves: Sequence[jax.Array], samples: tuple[int, ...]) -> Any:
    if not samples:
        return run(*leaves)

    def one(index: jax.Array) -> Any:
        return _loop(run, [leaf[0 if len(leaf) == 1 else index] for leaf in leaves], samples[1:])

    return lax.map(one, jnp.arange(samples[0], dtype=jnp.int32))
