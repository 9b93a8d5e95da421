"""The kernels as primitives: those that run on edges, and those that build plans."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.edges import Edges
from sparsejax._core.window import Window
from sparsejax.backends import _portable_link, _portable_neighbors, _portable_sites, _reference, _xla
from sparsejax.backends._options import Options
from sparsejax.backends._primitive import Implementation, Kernel, Target
from sparsejax.backends._requantize import result_dtype
from sparsejax.backends._select import choose_backend, plans_natively
from sparsejax.backends.native import _calls


def _edge_kernel(kernel: str, shapes: Callable[..., list[ShapeDtypeStruct]]) -> Kernel:
    """Each backend has a function of this name, which takes the arrays, the edges and then `options=`."""

    def choose(target: Target, *operands: Any, options: Options, **params: Any) -> Implementation:
        name = choose_backend(options.backend, target, operands[0].dtype, options.precision)
        if name == "native":
            results = shapes(*operands, options=options, **params)
            run = functools.partial(_calls.edge_kernel, kernel, results, groups=options.groups, **params)
            return Implementation(run, batches=True)
        module = {"xla": _xla, "reference": _reference}.get(name) or gpu_module()
        chosen = options._replace(backend=name, platform=target.platform)
        return Implementation(lambda *arrays: jax.tree.leaves(getattr(module, kernel)(*arrays, chosen, **params)))

    return Kernel(kernel, shapes, choose)


def gpu_module() -> ModuleType:
    """Loaded on first use, so that a CPU program imports no GPU code."""
    return importlib.import_module("sparsejax.backends._gpu")


def _plan_kernel(portable: Callable[..., Any], shapes: Callable[..., list[ShapeDtypeStruct]]) -> Kernel:
    def choose(target: Target, *operands: Any, backend: str | None, **params: Any) -> Implementation:
        if not plans_natively(backend, target):
            if portable is _portable_link.link:
                params["at_once"] = target.platform == "cuda"
            return Implementation(functools.partial(portable, **params))
        results = shapes(*operands, **params)
        return Implementation(functools.partial(_calls.plan_kernel, portable.__name__, results, **params), True)

    return Kernel(portable.__name__, shapes, choose)


def _conv_shapes(features: Any, kernel: Any, bias: Any, edges: Edges, **_: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((edges.target.rows.shape[0], kernel.shape[2]), features.dtype)]


def _integer_conv_shapes(
    codes: Any, kernel: Any, bias: Any, factors: Any, edges: Edges, *, finish: str, **_: Any
) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((edges.target.rows.shape[0], kernel.shape[2]), result_dtype(finish))]


def _kernel_grad_shapes(features: Any, cotangent: Any, edges: Edges, *, options: Options) -> list[ShapeDtypeStruct]:
    shape = (edges.counts.shape[0], features.shape[1] // options.groups, cotangent.shape[1])
    return [ShapeDtypeStruct(shape, features.dtype)]


def _edge_dots_shapes(features: Any, kernel: Any, cotangent: Any, edges: Edges, **_: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct(edges.source.slots.shape, accumulator_dtype(features.dtype))]


def _pooled_shapes(values: Any, *others: Any, **_: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((others[-1].target.rows.shape[0], values.shape[1]), values.dtype)]


def _max_pool_shapes(*operands: Any, with_winners: bool, **_: Any) -> list[ShapeDtypeStruct]:
    (best,) = _pooled_shapes(*operands)
    return [best, _integers(best.shape[0] * with_winners, best.shape[1])]


def _integers(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)


def _sort_shapes(coords: Any, batch: Any, mask: Any, **_: Any) -> list[ShapeDtypeStruct]:
    rows, ndim = coords.shape
    keys = ShapeDtypeStruct((2, rows), jnp.uint32)
    return [keys, _integers(2, 1 + ndim), _integers(), _integers(rows), _integers(rows)]


def _reach_shapes(keys: Any, box: Any, *, capacity: int, **_: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((2, capacity), jnp.uint32), _integers(*box.shape), _integers(), _integers()]


def _link_shapes(
    fine_keys: Any, fine_box: Any, coarse_keys: Any, coarse_box: Any, *, window: Window, **_: Any
) -> list[ShapeDtypeStruct]:
    # A tap pairs each site with one other at most.
    slots = _integers(window.taps, min(fine_keys.shape[1], coarse_keys.shape[1]))
    return [slots, slots, _integers(window.taps)]


def _neighbor_shapes(
    keys: Any, points: Any, rows: Any, centres: Any, *_: Any, capacity: int, **__: Any
) -> list[ShapeDtypeStruct]:
    return [_integers(capacity), _integers(capacity), _integers(centres.shape[0] + 1)]


conv = _edge_kernel("conv", _conv_shapes)
integer_conv = _edge_kernel("integer_conv", _integer_conv_shapes)
kernel_grad = _edge_kernel("kernel_grad", _kernel_grad_shapes)
edge_dots = _edge_kernel("edge_dots", _edge_dots_shapes)
max_pool = _edge_kernel("max_pool", _max_pool_shapes)
unpool = _edge_kernel("unpool", _pooled_shapes)
sort_sites = _plan_kernel(_portable_sites.sort_sites, _sort_shapes)
reach_sites = _plan_kernel(_portable_sites.reach_sites, _reach_shapes)
link = _plan_kernel(_portable_link.link, _link_shapes)
find_neighbors = _plan_kernel(_portable_neighbors.find_neighbors, _neighbor_shapes)
