"""Keeps concrete values concrete, even while a function that closes over them is being traced."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core import jax_compat, ledger

Function = TypeVar("Function", bound=Callable[..., Any])


def is_concrete(*trees: object) -> bool:
    return not any(map(jax_compat.is_tracer, jax.tree.leaves(trees)))


def eagerly_if_concrete(*trees: object) -> contextlib.AbstractContextManager[object]:
    return jax_compat.outside_any_trace() if is_concrete(trees) else jax_compat.on_mesh_of(trees)


def mesh_jit(*static: str) -> Callable[[Function], Function]:
    """`jax.jit` with these static arguments, traced on the mesh of the others.

    The function may return a fault's record, but must leave it to its caller to `report` that.
    """
    return _jit_within(jax_compat.on_mesh_of, static)


def eager_jit(*static: str) -> Callable[[Function], Function]:
    """The same, but it runs at once if no argument is traced."""
    return _jit_within(eagerly_if_concrete, static)


def _jit_within(
    context: Callable[..., contextlib.AbstractContextManager[object]], static: tuple[str, ...]
) -> Callable[[Function], Function]:
    def decorate(function: Function) -> Function:
        jitted = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def call(*args: object, **kwargs: object) -> object:
            with ledger.set_aside(), context(args, kwargs):
                return jitted(*args, **kwargs)

        return cast(Function, call)

    return decorate


def numpy_for(*trees: object) -> ModuleType:
    """NumPy for concrete values, which keeps their 64 bits and compiles nothing; otherwise `jax.numpy`."""
    return np if is_concrete(trees) else jnp
