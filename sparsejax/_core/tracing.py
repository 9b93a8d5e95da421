"""Keeps concrete values concrete, even while a function that closes over them is being traced."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core import jax_compat

Function = TypeVar("Function", bound=Callable[..., Any])


def is_concrete(*trees: object) -> bool:
    return not any(map(jax_compat.is_tracer, jax.tree.leaves(trees)))


def eagerly_if_concrete(*trees: object) -> contextlib.AbstractContextManager[None]:
    return jax_compat.outside_any_trace() if is_concrete(trees) else contextlib.nullcontext()


def eager_jit(*static: str) -> Callable[[Function], Function]:
    """`jax.jit` with these static arguments, which runs at once if no argument is traced."""

    def decorate(function: Function) -> Function:
        jitted = jax.jit(function, static_argnames=static)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with eagerly_if_concrete(args, kwargs):
                return jitted(*args, **kwargs)

        return cast(Function, call)

    return decorate


def numpy_for(*trees: object) -> ModuleType:
    """NumPy for concrete values, which keeps their 64 bits and compiles nothing; otherwise `jax.numpy`."""
    return np if is_concrete(trees) else jnp
