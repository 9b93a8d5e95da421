"""The primitives that hold other jaxprs. They are opened here, since kernels may be inside."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from sparsejax._core.jax_compat import AbstractArray, Program, scan_counts
from sparsejax.backends.onnx._graph import Graph, Value

Values = Sequence[Value]
Run = Callable[[Program, Values], list[Value]]
Types = Sequence[AbstractArray]


def _call(run: Run, graph: Graph, operands: Values, types: Types, **parameters: Any) -> Values:
    return run(Program.of(parameters.get("call_jaxpr") or parameters["jaxpr"]), operands)


def _cond(
    run: Run, graph: Graph, operands: Values, types: Types, *, branches: Any, branches_platforms: Any = None
) -> Values:
    """Of the branches of `lax.platform_dependent`, only that for a CPU is written."""
    index, *operands = operands
    if branches_platforms is not None:
        chosen = next(i for i, names in enumerate(branches_platforms) if names is None or "cpu" in names)
        return run(Program.of(branches[chosen]), operands)

    def starting_at(first: int, operands: Values) -> Values:
        this = functools.partial(run, Program.of(branches[first]))
        if first == len(branches) - 1:
            return this(operands)
        return graph.choose(index.combined("Equal", first), this, functools.partial(starting_at, first + 1), operands)

    return starting_at(0, operands)


def _platform_index(run: Run, graph: Graph, operands: Values, types: Types, **_: object) -> Values:
    return [graph.constant(np.int32(0))]  # `_cond` does not read it


def _scan(
    run: Run, graph: Graph, operands: Values, types: Types, *, jaxpr: Any, length: int, reverse: bool, **_: object
) -> Values:
    program = Program.of(jaxpr)
    fixed, carried = scan_counts(jaxpr, operands, types)
    start = operands[fixed : fixed + carried]
    if not length:
        return [*start, *(graph.constant(np.zeros(each.shape, each.dtype)) for each in types[carried:])]

    def body(turn: Value, *state: Value) -> tuple[None, Values, Values]:
        index = graph.constant(length - 1) - turn if reverse else turn
        rows = [each[index].shaped(*each.shape[1:]) for each in operands[fixed + carried :]]
        results = run(program, [*operands[:fixed], *state, *rows])
        return None, results[:carried], results[carried:]

    last, stacks = graph.loop(body, graph.constant(length), start)
    return [*last, *(each[graph.constant(np.arange(length)[::-1])] if reverse else each for each in stacks)]


def _while(
    run: Run,
    graph: Graph,
    operands: Values,
    types: Types,
    *,
    cond_jaxpr: Any,
    body_jaxpr: Any,
    cond_nconsts: int,
    body_nconsts: int,
) -> Values:
    first = cond_nconsts + body_nconsts

    def goes_on(state: Values) -> Value:
        """Under `vmap`, for each sample."""
        return run(Program.of(cond_jaxpr), [*operands[:cond_nconsts], *state])[0]

    def body(turn: Value, *state: Value) -> tuple[Value, Values, Values]:
        new = run(Program.of(body_jaxpr), [*operands[cond_nconsts:first], *state])
        if Program.of(cond_jaxpr).jaxpr.outvars[0].aval.ndim:
            new = [graph.call(_unless_done, goes_on(state), *pair) for pair in zip(state, new, strict=True)]
        return graph.call(lambda go: go.any(), goes_on(new)), new, []

    return graph.loop(body, None, operands[first:], graph.call(lambda go: go.any(), goes_on(operands[first:])))[0]


def _unless_done(go: Any, old: Any, new: Any) -> Any:
    return lax.select(lax.broadcast_in_dim(go, old.shape, range(go.ndim)), new, old)


WRITERS: dict[str, Callable[..., Values]] = {
    **dict.fromkeys(("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2"), _call),
    "cond": _cond,
    "platform_index": _platform_index,
    "scan": _scan,
    "while": _while,
}
