"""Looks on while a copy of a model runs."""

import contextvars
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from flax import nnx

from sparsejax._core import arguments
from sparsejax._core.faults import check
from sparsejax._values.tensor import SparseTensor

plan_listener: contextvars.ContextVar[Callable[[Any], None] | None] = contextvars.ContextVar("plans", default=None)


def plan_ready(plan: Any) -> None:
    """A layer calls this between finding its plan and running it."""
    if (listener := plan_listener.get()) is not None:
        listener(plan)


def named_modules(model: nnx.Module) -> dict[str, Any]:
    """Each module once, by dotted path."""
    modules = nnx.iter_modules(arguments.instance("model", model, nnx.Module))
    return {".".join(map(str, path)): module for path, module in modules}


def watch(module: nnx.Module, watcher: Callable[..., Any]) -> None:
    """Turns the module's calls into `watcher(call, *args, **kwargs)`, for good: pass it part of a copy."""
    kind: Any = type(module)

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        return watcher(functools.partial(kind.__call__, self), *args, **kwargs)

    change_class(module, type(kind)(kind.__name__, (kind,), {"__call__": __call__}))


def change_class(module: nnx.Module, kind: type) -> None:
    """In place, so that every holder of the module sees it."""
    object.__setattr__(module, "__class__", kind)


def sample_arguments(samples: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    """The model's arguments for each of at least one sample."""
    if isinstance(samples, SparseTensor) or not isinstance(samples, Iterable):
        raise TypeError(
            f"samples must be a sequence of tensors or of tuples of arguments; got {type(samples).__name__}"
        )
    empty = True
    for sample in samples:
        check(sample)
        empty = False
        yield sample if isinstance(sample, tuple) else (sample,)
    if empty:
        raise ValueError("samples must hold at least one sample; got none")
