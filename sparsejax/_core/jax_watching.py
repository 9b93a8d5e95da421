"""Shows a caller each operation that a function runs. Like `jax_compat.py`, this leans on unstable parts of JAX.

`jax.make_jaxpr` would show the same, but a function with state cannot be traced on the side: Flax forbids a dropout to
draw a key, or a Linen module to make a parameter, under any trace but its own. Here the function runs once, on the
arrays that it would have had anyway, and each operation is handed on to the trace that was current.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from sparsejax._core.jax_compat import AbstractArray, Setting, is_high_level

Parameters = Mapping[str, Any]  # each primitive has its own, of any type


class Operation(NamedTuple):
    """A primitive, as one equation uses it."""

    name: str
    parameters: Parameters
    operands: Sequence[AbstractArray]
    results: Callable[[], Sequence[AbstractArray]]

    @classmethod
    def of(cls, primitive: core.Primitive, parameters: Parameters, operands: Sequence[AbstractArray]) -> "Operation":
        if is_high_level(primitive):
            return cls.call_of(jax.make_jaxpr(functools.partial(primitive.to_lojax, **parameters))(*operands))

        def results() -> Sequence[AbstractArray]:
            types = primitive.abstract_eval(*operands, **parameters)[0]
            return types if primitive.multiple_results else [types]

        return cls(primitive.name, parameters, operands, results)

    @classmethod
    def call_of(cls, jaxpr: core.ClosedJaxpr) -> "Operation":
        return cls("closed_call", {"call_jaxpr": jaxpr}, jaxpr.in_avals, lambda: jaxpr.out_avals)


# Gets an operation and its operands before it runs, and returns the function that is to get its results.
Watcher = Callable[[Operation, Sequence[object]], Callable[[Sequence[object]], None]]

# Outside any trace, `jit` runs a function that it has seen before straight from C++. This changes its cache's key.
_IS_WATCHED_EAGERLY = Setting(False)


@contextlib.contextmanager
def watched(watcher: Watcher, *, eagerly: bool) -> Iterator[None]:
    """Tells the watcher of each operation in here. `eagerly` says whether it must see those on concrete arrays."""
    with (
        core.take_current_trace() as parent,
        core.set_current_trace(_WatchingTrace(parent, watcher)),
        _IS_WATCHED_EAGERLY.set_to(True) if eagerly else contextlib.nullcontext(),
    ):
        yield


class _WatchingTrace(jax.core.Trace):
    """It has no tracers of its own, so whatever the function keeps stays valid."""

    def __init__(self, parent: Any, watcher: Watcher) -> None:
        super().__init__()
        self.parent_trace, self.requires_low, self._watcher = parent, parent.requires_low, watcher
        self._weakref = parent._weakref  # by which Flax tells whether it is still at the level where its state is

    def process_primitive(
        self, primitive: core.Primitive, operands: Sequence[object], parameters: Parameters
    ) -> object:
        record = self._watcher(Operation.of(primitive, parameters, _types(operands)), operands)
        results = self.parent_trace.process_primitive(primitive, operands, parameters)
        record(results if primitive.multiple_results else [results])
        return results

    def stage_value(self, value: object) -> object:
        record = self._watcher(_like_a_copy("copy", [value]), [value])
        result = self.parent_trace.stage_value(value)
        record([result])
        return result

    def process_shard_map(
        self, primitive: object, function: object, operands: Sequence[object], **options: object
    ) -> object:
        self._watcher(_like_a_copy("shard_map", operands), operands)
        return self.parent_trace.process_shard_map(primitive, function, operands, **options)

    def cur_qdd(self, value: object) -> object:
        return self.parent_trace.cur_qdd(value)

    def process_call(self, primitive: object, body: Any, operands: Sequence[object], parameters: object) -> object:
        return self._call(body, operands, lambda: self.parent_trace.process_call(primitive, body, operands, parameters))

    def process_custom_jvp_call(self, *given: Any, **options: object) -> object:
        return self._call(given[1], given[-1], lambda: self.parent_trace.process_custom_jvp_call(*given, **options))

    def process_custom_vjp_call(self, *given: Any, **options: object) -> object:
        return self._call(given[1], given[-1], lambda: self.parent_trace.process_custom_vjp_call(*given, **options))

    def _call(self, body: Any, operands: Sequence[object], run: Callable[[], Sequence[object]]) -> object:
        """For a primitive whose body is still a Python function. That is pure, so it can be traced on the side."""
        jaxpr = jax.make_jaxpr(body.call_wrapped)(*operands)
        for store in (each for each in body.stores if each is not None):
            store.reset()  # JAX lets a body run once
        record = self._watcher(Operation.call_of(jaxpr), operands)
        record(results := run())
        return results


def _types(operands: Sequence[object]) -> list[AbstractArray]:
    return [jax.typeof(each) for each in operands]


def _like_a_copy(name: str, operands: Sequence[object]) -> Operation:
    """For one whose results' types are not known before it has run."""
    return Operation(name, {}, _types(operands), lambda: _types(operands))
