"""Keeps concrete values concrete, even while a function that closes over them is being traced."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def eagerly_if_concrete(*trees: Any) -> contextlib.AbstractContextManager[Any]:
    return jax.core.eval_context() if is_concrete(trees) else contextlib.nullcontext()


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


def numpy_for(*trees: Any) -> Any:
    """NumPy for concrete values, which keeps their 64 bits and compiles nothing; otherwise `jax.numpy`."""
    return np if is_concrete(trees) else jnp
