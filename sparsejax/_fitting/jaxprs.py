"""What can be read off a step's jaxpr: its side effects, and the requests whose rows a loop or a branch pins down."""

from collections.abc import Iterable, Iterator, Sequence

from sparsejax._core import jax_compat, ledger
from sparsejax._core.jax_compat import Equation, Jaxpr
from sparsejax._core.ledger import Request

CALLBACKS = frozenset({"debug_callback", "debug_print", "io_callback"})  # which run whether or not anything needs them


class Contents:
    """Which primitives an equation holds, at any depth. It looks at each jaxpr once."""

    def __init__(self) -> None:
        self._known: dict[Jaxpr, frozenset[str]] = {}

    def of(self, equation: Equation) -> frozenset[str]:
        """Their names, with its own."""
        return frozenset({equation.primitive.name}).union(*map(self.of_jaxpr, jax_compat.inner_jaxprs(equation)))

    def of_jaxpr(self, jaxpr: Jaxpr) -> frozenset[str]:
        if jaxpr not in self._known:
            self._known[jaxpr] = frozenset[str]().union(*map(self.of, jaxpr.eqns))
        return self._known[jaxpr]


def scan_counts(scan: Equation) -> tuple[int, int]:
    """How many of its operands are fixed, and how many are carried."""
    operands, results = ([each.aval for each in variables] for variables in (scan.invars, scan.outvars))
    return jax_compat.scan_counts(scan.params["jaxpr"], operands, results)


def has_callbacks(jaxpr: Jaxpr) -> bool:
    """A pure one counts too, since it may raise at a NaN, as Equinox's `error_if` does."""
    if any(each.outvars and each.primitive.name in CALLBACKS for each in _with_effects(jaxpr.eqns)):
        raise ValueError(
            "the step has an io_callback with a result, which auto_jit would have to call twice to measure the step. "
            "Call it outside, and pass the result as an argument."
        )
    return bool(Contents().of_jaxpr(jaxpr) & {*CALLBACKS, "pure_callback"})


def pinned(jaxpr: Jaxpr, requests: Sequence[Request]) -> frozenset[int]:
    """The requests that keep the rows which a plain `jit` gives them, for as long as those are enough.

    They are the ones that JAX traced and threw away, and the ones inside a loop or a `cond` whose rows the loop carries
    on or the `cond` returns. No other shape would match the rest of the program.
    """
    kept = set(range(len(requests))) - _requests_in(jaxpr.eqns)
    for equation in _with_effects(jaxpr.eqns):
        kept |= {number for number in _leaving(equation, requests) if requests[number].has_plain_rows}
    return frozenset(kept)


def ties(jaxpr: Jaxpr, requests: Sequence[Request]) -> tuple[tuple[int, ...], ...]:
    """Groups of requests that must get the same rows, since the branches of a `cond` return them."""
    groups = set()
    for equation in _with_effects(jaxpr.eqns):
        leaving = sorted(_leaving(equation, requests)) if equation.primitive.name == "cond" else []
        groups |= {tuple(other for other in leaving if requests[other].rows == requests[one].rows) for one in leaving}
    tied = [group for group in groups if len(group) > 1]
    return tuple(sorted(tied, key=len))  # an inner `cond` before the one around it


def _with_effects(equations: Iterable[Equation]) -> Iterator[Equation]:
    """Those that have an effect, as notes and callbacks do, at any depth."""
    for equation in equations:
        if equation.effects:
            yield equation
            for jaxpr in jax_compat.inner_jaxprs(equation):
                yield from _with_effects(jaxpr.eqns)


def _requests_in(equations: Iterable[Equation]) -> set[int]:
    labels = {each.params["label"] for each in _with_effects(equations) if each.primitive is ledger.NOTE}
    return labels - {ledger.NO_REQUEST}


def _leaving(equation: Equation, requests: Sequence[Request]) -> set[int]:
    """The requests inside whose rows are the length of an axis that must match. Some may be so by chance."""
    name = equation.primitive.name
    if name not in ("cond", "scan", "while"):
        return set()
    matching = equation.outvars[: scan_counts(equation)[1]] if name == "scan" else equation.outvars
    lengths = {length for variable in matching for length in variable.aval.shape}
    return {number for number in _requests_in([equation]) if requests[number].rows in lengths}
