"""A step with one set of capacities."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from sparsejax._core import faults, ledger
from sparsejax._core.jax_compat import Program
from sparsejax._core.ledger import Fits
from sparsejax._core.tracing import is_concrete
from sparsejax._fitting import jaxprs
from sparsejax._fitting.calls import Call
from sparsejax._fitting.collecting import Collector
from sparsejax._fitting.narrowing import refuse_narrowing
from sparsejax._fitting.report import Outline, Report

Options = Mapping[str, Any]  # of `jax.jit`


@jax.tree_util.register_static
class _Traced:
    """Brings a ledger out of `jit`, also when the trace comes from the cache."""

    def __init__(self, written: ledger.Ledger) -> None:
        self.requests, self.choices = tuple(written.requests), tuple(written.choices)


class Variant:
    """The function is traced once with these `fits`, and two programs are made of that trace.

    `run` is the step itself. `count` computes only what the notes depend on, which is usually just the grids, and has
    no side effect.

    Args:
        function: the step.
        fits: the rows of its requests.
        options: for `jax.jit`.
        is_trial: whether the step will only ever be counted, and so must leave out what a real run does to its state.
    """

    def __init__(self, function: Callable[..., object], fits: Fits, options: Options, is_trial: bool = False) -> None:
        self.fits, self._function, self._options, self._is_trial = fits, function, options, is_trial

        @functools.wraps(function)
        def with_notes(*args: object, **kwargs: object) -> tuple[object, _Traced]:
            with ledger.opened(fits, is_trial) as written:
                _hand_over_records((args, kwargs))
                result = function(*args, **kwargs)
                _hand_over_records(result)
            return result, _Traced(written)

        # Both programs call the one jitted function, and so share its trace.
        shared = {
            name: options[name] for name in ("static_argnums", "static_argnames", "in_shardings") if name in options
        }
        traced = jax.jit(with_notes, **shared)

        @functools.wraps(function)
        def run(*args: object, **kwargs: object) -> tuple[object, tuple[jax.Array, Outline]]:
            program, structure, outline = _trace(traced, args, kwargs)
            collector = Collector(len(outline.requests), callbacks=True)
            results, notes = collector.run(program, [], [])
            return jax.tree.unflatten(structure, results), (collector.condensed(notes), outline)

        @functools.wraps(function, assigned=())
        def count_sites(*args: object, **kwargs: object) -> tuple[jax.Array, Outline]:
            program, _, outline = _trace(traced, args, kwargs)
            copies = [jax.new_ref(each[...]) if isinstance(each, jax.Ref) else each for each in program.constants]
            program = program.without_results()._replace(constants=copies)
            collector = Collector(len(outline.requests), callbacks=False)
            return collector.condensed(collector.run(program, [], [])[1]), outline

        if options.get("out_shardings") is not None:
            options = {**options, "out_shardings": (options["out_shardings"], None)}
        self._run, self._count = jax.jit(run, **options), jax.jit(count_sites, **shared)

    def with_fits(self, fits: Fits) -> "Variant":
        return Variant(self._function, fits, self._options, self._is_trial)

    def outline(self, call: Call) -> Outline:
        """Traces the step, and compiles nothing."""
        with self._explaining_shapes():
            return self._count.eval_shape(*call.args, **call.kwargs)[1]

    def run(self, call: Call) -> tuple[object, Report]:
        result, (notes, outline) = self._run(*call.args, **call.kwargs)
        return result, _report(call, notes, outline, result)

    def count(self, call: Call) -> Report:
        with self._explaining_shapes():
            notes, outline = self._count(*call.args, **call.kwargs)
        return _report(call, notes, outline)

    def refuse_following(self, call: Call, outline: Outline) -> None:
        """Raises if a capacity that decides the result has changed with these fits."""
        if not self.fits or not outline.choices:
            return
        for ours, unfitted in zip(outline.choices, self.with_fits({}).outline(call).choices, strict=True):
            if ours.rows != unfitted.rows and not (ours.keeps_all and unfitted.keeps_all):
                who = f"layer {ours.owner!r}" if ours.owner else "prune"
                raise ValueError(
                    f"{who} has a score, so its capacity chooses how many rows stay. But that follows from a capacity "
                    "that is being fitted, as a share does, and the result would change with it. Pass a fixed number "
                    "of rows as capacity=, or use top=."
                )

    @contextlib.contextmanager
    def _explaining_shapes(self) -> Iterator[None]:
        try:
            yield
        except (TypeError, ValueError) as error:
            if self.fits:
                error.add_note(
                    "The step was traced with fitted capacities, so each generated tensor has rows of its own. Where "
                    "shapes must agree, as in a stack, pass the same integer as capacity=."
                )
            raise


def _report(call: Call, notes: jax.Array, outline: Outline, result: object = None) -> Report:
    if not is_concrete(notes, result):
        raise TypeError("auto_jit reads the step's faults on the host, so call it outside jit, vmap and grad")
    refuse_narrowing(call, outline)  # first, since that may be the cause of a fault
    return Report(notes, outline)


def _hand_over_records(tree: object) -> None:
    """For grids that left no note, since they were built before the step or by an exported function."""
    for _, node in faults.recorders(tree):
        if getattr(node._fault, "dtype", None) == np.int32:  # not in a gradient
            faults.hand_over(node._fault)


def _trace(
    traced: Callable[..., tuple[object, _Traced]], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> tuple[Program, jax.tree_util.PyTreeDef, Outline]:
    """The arguments are tracers, which become the program's constants. So no data is compiled into it."""
    jaxpr, (shapes, written) = jax.make_jaxpr(lambda: traced(*args, **kwargs), return_shape=True)()
    program, leaves = Program.of(jaxpr), jax.tree.leaves((args, kwargs))

    def leaves_among(constants: list[object]) -> frozenset[int]:
        ids = set(map(id, constants))
        return frozenset(place for place, leaf in enumerate(leaves) if id(leaf) in ids)

    outline = Outline(
        written.requests,
        written.choices,
        jaxprs.pinned(program.jaxpr, written.requests),
        jaxprs.ties(program.jaxpr, written.requests),
        has_effects=jaxprs.has_callbacks(program.jaxpr) or any(isinstance(each, jax.Ref) for each in program.constants),
        read=leaves_among(program.read_constants()),
        decide_sites=leaves_among(program.without_results().read_constants()),
    )
    return program, jax.tree.structure(shapes), outline
