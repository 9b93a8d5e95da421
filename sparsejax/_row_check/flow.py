"""Follows the rows through an operation, and through any jaxprs that it holds."""

from collections.abc import Callable, Sequence

from sparsejax._core import jax_compat
from sparsejax._core.jax_compat import Program
from sparsejax._core.jax_watching import Operation
from sparsejax._row_check.axes import moves_of
from sparsejax._row_check.layouts import Layout, Mixed, joined, moved, reshaped, shifted

Layouts = list[Layout]
# These only call the one jaxpr that they hold.
_CALLS = (
    *("call", "closed_call", "composite", "eval_jaxpr", "jit", "remat2", "xla_metadata_call"),
    *("custom_jvp_call", "custom_vjp_call", "custom_vmap_call"),
)


class Flow:
    """An interpreter of jaxprs, whose values are layouts.

    Args:
        layout_of: gives that of an array which a jaxpr closes over.
    """

    def __init__(self, layout_of: Callable[[object], Layout]) -> None:
        self._layout_of = layout_of
        self._rules: dict[str, Callable[[Operation, Layouts], Layouts]] = {
            **dict.fromkeys(_CALLS, lambda each, given: self._run(_body(each), given)),
            **dict.fromkeys(("device_put", "optimization_barrier"), lambda _, given: given),
            "cond": self._cond,
            "custom_linear_solve": lambda each, given: self._run(*jax_compat.solver(each.parameters, given)),
            "scan": self._scan,
            "while": self._while,
        }

    def through(self, operation: Operation, given: Layouts) -> Layouts:
        """The layout of each result, or one that they all have."""
        if rule := self._rules.get(operation.name):
            return rule(operation, given)
        if all(each is None for each in given):
            return [None]
        if operation.name == "reshape":
            return [_reshape(operation, given[0])]
        if (moves := moves_of(operation)) is None:
            return [joined([*given, Mixed(operation.name, is_known=False)], operation.name)]
        return [joined((moved(*pair, operation.name) for pair in zip(given, moves, strict=True)), operation.name)]

    def _run(self, jaxpr: object, given: Sequence[Layout]) -> Layouts:
        program = Program.of(jaxpr)
        variables = (*program.jaxpr.constvars, *program.jaxpr.invars)
        layouts = dict(zip(variables, (*map(self._layout_of, program.constants), *given), strict=True))

        def read(variable: jax_compat.Var) -> Layout:
            return self._layout_of(variable.val) if jax_compat.is_literal(variable) else layouts[variable]  # type: ignore[attr-defined]

        for equation in program.jaxpr.eqns:
            operation = Operation.of(equation.primitive, equation.params, [each.aval for each in equation.invars])
            results = self.through(operation, list(map(read, equation.invars)))
            layouts.update(zip(equation.outvars, for_each(results, len(equation.outvars)), strict=True))
        return list(map(read, program.jaxpr.outvars))

    def _cond(self, operation: Operation, given: Layouts) -> Layouts:
        branches = [self._run(each, given[1:]) for each in operation.parameters["branches"]]
        return [joined([given[0], *results], "cond") for results in zip(*branches, strict=True)]

    def _while(self, operation: Operation, given: Layouts) -> Layouts:
        tests = operation.parameters["cond_nconsts"]
        fixed = tests + operation.parameters["body_nconsts"]

        def step(state: Layouts) -> Layouts:
            (goes_on,) = self._run(operation.parameters["cond_jaxpr"], [*given[:tests], *state])
            results = self._run(operation.parameters["body_jaxpr"], [*given[tests:fixed], *state])
            return [joined([each, goes_on], "while") for each in results]  # under `vmap`, their leading axes agree

        return _settled(step, given[fixed:], "while")

    def _scan(self, operation: Operation, given: Layouts) -> Layouts:
        body = operation.parameters["jaxpr"]
        fixed, carried = jax_compat.scan_counts(body, operation.operands, operation.results())
        whole = [shifted(each, -1, only_counters=True) for each in given[: fixed + carried]]
        steps = [shifted(each, -1) for each in given[fixed + carried :]]

        def run(state: Layouts) -> Layouts:
            return self._run(body, [*whole[:fixed], *state, *steps])

        state = _settled(lambda state: list(map(_carried_on, run(state)[:carried])), whole[fixed:], "scan")
        stacks = [shifted(each, 1) for each in run(state)[carried:]]
        return [*(shifted(each, 1, only_counters=True) for each in state), *stacks]


def for_each(layouts: Layouts, results: int) -> Layouts:
    return layouts * results if len(layouts) == 1 else layouts


def _body(call: Operation) -> object:
    return next(call.parameters[name] for name in ("jaxpr", "call_jaxpr", "call") if name in call.parameters)


def _reshape(operation: Operation, layout: Layout) -> Layout:
    shape = operation.operands[0].shape
    order = operation.parameters["dimensions"] or range(len(shape))
    layout = moved(layout, {axis: place for place, axis in enumerate(order)}, "reshape")
    return reshaped(layout, [shape[axis] for axis in order], operation.parameters["new_sizes"])


def _carried_on(layout: Layout) -> Layout:
    """What one row's step hands to the next reaches another row."""
    return (
        Mixed("scan")
        if layout and not isinstance(layout, Mixed) and any(each.axis == -1 for each in layout)
        else layout
    )


def _settled(step: Callable[[Layouts], Layouts], state: Layouts, primitive: str) -> Layouts:
    """A loop's state after any number of steps. A layout can only go from `None` to rows to `Mixed`, so this ends."""
    while (after := [joined(pair, primitive) for pair in zip(state, step(state), strict=True)]) != state:
        state = after
    return state
