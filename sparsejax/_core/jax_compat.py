"""Every call into a part of JAX that may change between releases. A new JAX should need changes here alone."""

import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

import jax
from jax import lax

T = TypeVar("T")


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    """Runs operations on concrete values at once, even while a function is being traced."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        if (mesh := jax.sharding.get_abstract_mesh()).manual_axes:
            # Inside shard_map, a concrete value belongs to no shard.
            whole = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Auto))
            stack.enter_context(jax.sharding.use_abstract_mesh(whole))
        yield


class Setting(Generic[T]):
    """A value that is local to the thread, and part of `jit`'s cache key."""

    def __init__(self, default: T) -> None:
        self._context = jax.make_user_context(default_value=default)

    @property
    def value(self) -> T:
        return self._context.value

    def set_to(self, value: T) -> contextlib.AbstractContextManager[None]:
        return self._context(value)


def vary_together(tree: T) -> T:
    """Under `shard_map`, marks every array as varying over each mesh axis that any of them varies over."""
    axes = [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)]
    every_axis = frozenset().union(*axes)

    def vary(leaf: jax.Array) -> jax.Array:
        missing = every_axis - jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(sorted(missing, key=str)), to="varying") if missing else leaf

    return jax.tree.map(vary, tree)


def abstract_device_kind() -> str | None:
    """The name of the absent device that a program is being compiled for, if there is one."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return None if device is None else device.device_kind


def default_matmul_precision() -> str | None:
    return jax.default_matmul_precision.value
