"""The kernels as primitives: two that convolve and three that build plans."""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from sparsejax.backends import _native, _portable_link, _portable_sites, _xla
from sparsejax.backends._edges import Edges
from sparsejax.backends._primitive import Implementation, Kernel, Target
from sparsejax.backends._select import choose_backend, plans_natively
from sparsejax.backends._window import Window


def _backend_kernel(kernel: str) -> Callable[..., Implementation]:
    def choose(
        target: Target, features: Any, *_: Any, backend: str | None, centre: int | None, tiles: Any, **params: Any
    ) -> Implementation:
        name = choose_backend(backend, target, features.dtype, params["precision"])
        module = {"native": _native, "xla": _xla}.get(name)
        if module is None:
            module, params = gpu_module(), params | {"backend": name, "tiles": tiles}
        elif (name, kernel) == ("xla", "conv"):
            params["centre"] = centre
        run = functools.partial(getattr(module, kernel), **params)
        return Implementation(lambda *operands, **mapped: [run(*operands, **mapped)], batches=name == "native")

    return choose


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
        return Implementation(functools.partial(_native.plan_kernel, portable.__name__, results, **params), True)

    return Kernel(portable.__name__, shapes, choose)


def _conv_shapes(features: Any, kernel: Any, bias: Any, edges: Edges, **_: Any) -> list[ShapeDtypeStruct]:
    return [ShapeDtypeStruct((edges.target.rows.shape[0], kernel.shape[2]), features.dtype)]


def _kernel_grad_shapes(
    features: Any, cotangent: Any, edges: Edges, *, groups: int, **_: Any
) -> list[ShapeDtypeStruct]:
    shape = (edges.counts.shape[0], features.shape[1] // groups, cotangent.shape[1])
    return [ShapeDtypeStruct(shape, features.dtype)]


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


conv = Kernel("conv", _conv_shapes, _backend_kernel("conv"))
kernel_grad = Kernel("kernel_grad", _kernel_grad_shapes, _backend_kernel("kernel_grad"))
sort_sites = _plan_kernel(_portable_sites.sort_sites, _sort_shapes)
reach_sites = _plan_kernel(_portable_sites.reach_sites, _reach_shapes)
link = _plan_kernel(_portable_link.link, _link_shapes)
