"""Keeps concrete values concrete, even while a function that closes over them is being traced."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

Function = TypeVar("Function", bound=Callable[..., Any])


def is_concrete(*trees: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


@contextlib.contextmanager
def eagerly_if_concrete(*trees: Any) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if is_concrete(trees):
            stack.enter_context(jax.core.eval_context())
            if (mesh := jax.sharding.get_abstract_mesh()).manual_axes:
                # Inside shard_map, a concrete value belongs to no shard.
                whole = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Auto))
                stack.enter_context(jax.sharding.use_abstract_mesh(whole))
        yield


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
