"""Traces a jaxpr again, so that its notes become a result.

By now every `grad` and `vmap` has been applied, so only the primitives that hold other jaxprs are left to open. A call,
such as a `remat`, is replaced by its body. A loop, a `cond` or a `shard_map` is built again with one more result. All
other equations are bound as they are.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from sparsejax._core import jax_compat, ledger
from sparsejax._core.jax_compat import Equation, Program
from sparsejax._fitting import notes
from sparsejax._fitting.jaxprs import CALLBACKS, Contents, scan_counts

Arrays = Sequence[jax.Array]
Collected = tuple[list[jax.Array], jax.Array]  # results, and notes `[..., 5]`
Loop = tuple[jax.Array, Arrays, jax.Array]  # of a `while`: its test's result, its state, and all notes so far


class Collector:
    """An interpreter of jaxprs, to be called while tracing.

    Each method takes operands, and the `earlier` notes of the whole step. Only a `while` reads those.

    Args:
        requests: how many the jaxpr's trace has made.
        callbacks: whether to keep the step's own callbacks, such as `jax.debug.print`.
    """

    def __init__(self, requests: int, *, callbacks: bool) -> None:
        self._requests, self._contents = requests, Contents()
        self._dropped = frozenset() if callbacks else CALLBACKS
        self._rules: dict[str, Callable[[Equation, Arrays, Arrays], Collected]] = {
            **dict.fromkeys(("closed_call", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call"), self._call),
            **dict.fromkeys(("checkpoint", "remat2"), self._remat),
            "cond": self._cond,
            "custom_linear_solve": self._linear_solve,
            "jit": self._jit,
            "scan": self._scan,
            "shard_map": self._shard_map,
            "while": self._while,
        }

    def run(self, jaxpr: object, operands: Arrays, earlier: Arrays) -> Collected:
        program = jaxpr if isinstance(jaxpr, Program) else Program.of(jaxpr)
        variables = (*program.jaxpr.constvars, *program.jaxpr.invars)
        values = dict(zip(variables, (*program.constants, *operands), strict=True))

        def read(variable: jax_compat.Var) -> jax.Array:
            return variable.val if jax_compat.is_literal(variable) else values[variable]  # type: ignore[attr-defined]

        found = []
        for equation in program.jaxpr.eqns:
            name, given = equation.primitive.name, list(map(read, equation.invars))
            with jax_compat.as_when_traced(equation):
                if equation.primitive is ledger.NOTE:
                    found.append(given[0])
                elif name in self._dropped:
                    continue
                elif self._must_open(equation):
                    results, inner = self._rules[name](equation, given, [*earlier, *found])
                    values.update(zip(equation.outvars, results, strict=True))
                    found.append(inner)
                else:
                    values.update(zip(equation.outvars, jax_compat.bind(equation, given), strict=True))
        return list(map(read, program.jaxpr.outvars)), notes.joined(found)

    def condensed(self, *parts: jax.Array) -> jax.Array:
        """These notes, in one shape however many they are."""
        return notes.condensed(notes.joined(parts), self._requests)

    def _must_open(self, equation: Equation) -> bool:
        name, inside = equation.primitive.name, self._contents.of(equation)
        if ledger.NOTE.name in inside or inside & self._dropped:
            if name not in self._rules:
                raise NotImplementedError(f"auto_jit cannot see the faults inside `{name}`; build the grids outside it")
            return True
        return "while" in inside and name in self._rules and not equation.params.get("branches_platforms")

    def _call(self, equation: Equation, operands: Arrays, earlier: Arrays) -> Collected:
        """Its custom rules have done their work."""
        return self.run(equation.params.get("call_jaxpr") or equation.params["call"], operands, earlier)

    def _linear_solve(self, equation: Equation, operands: Arrays, earlier: Arrays) -> Collected:
        return self.run(*jax_compat.solver(equation.params, operands), earlier)

    def _remat(self, equation: Equation, operands: Arrays, earlier: Arrays) -> Collected:
        """After `grad`, it is only a barrier, which keeps XLA from reusing the forward pass's arrays."""
        barred = equation.params["prevent_cse"]
        barred = [barred] * len(operands) if isinstance(barred, bool) else barred
        behind = {i: each for i, each in enumerate(operands) if barred[i] and not isinstance(each, jax.Ref)}
        behind = lax.optimization_barrier(behind) if equation.params["differentiated"] else {}
        return self.run(equation.params["jaxpr"], [behind.get(i, each) for i, each in enumerate(operands)], earlier)

    def _jit(self, equation: Equation, operands: Arrays, earlier: Arrays) -> Collected:
        def body(*operands: jax.Array) -> Collected:
            return self.run(equation.params["jaxpr"], operands, earlier)

        inputs, outputs = (
            [each if isinstance(each, jax.sharding.Sharding) else None for each in equation.params[name]]
            for name in ("in_shardings", "out_shardings")
        )
        if not any([*inputs, *outputs]):
            with jax.named_scope(f"jit({equation.params['name']})"):
                return body(*operands)
        return jax.jit(body, in_shardings=tuple(inputs), out_shardings=(outputs, None))(*operands)

    def _cond(self, equation: Equation, operands: Arrays, earlier: Arrays) -> Collected:
        def branch(jaxpr: object) -> Collected:
            results, found = self.run(jaxpr, operands[1:], earlier)
            return results, self.condensed(found)

        return lax.switch(operands[0], [functools.partial(branch, each) for each in equation.params["branches"]])

    def _scan(self, equation: Equation, operands: Arrays, earlier: Arrays) -> Collected:
        fixed, carried = scan_counts(equation)

        def body(loop: Collected, rows: Arrays) -> tuple[Collected, Arrays]:
            state, so_far = loop
            results, found = self.run(equation.params["jaxpr"], [*operands[:fixed], *state, *rows], [*earlier, so_far])
            return (results[:carried], self.condensed(so_far, found)), results[carried:]

        start = list(operands[fixed : fixed + carried]), self.condensed()
        options = {name: equation.params[name] for name in ("length", "reverse", "unroll")}
        (last, found), stacks = lax.scan(body, start, operands[fixed + carried :], **options)
        return [*last, *stacks], found

    def _while(self, equation: Equation, operands: Arrays, earlier: Arrays) -> Collected:
        """It stops at a fault. Its test may read a count that cannot rise or a NaN, and so never stop by itself."""
        tests = equation.params["cond_nconsts"]
        fixed = tests + equation.params["body_nconsts"]

        def tested(state: Arrays, *so_far: jax.Array) -> Loop:
            (goes_on,), found = self.run(equation.params["cond_jaxpr"], [*operands[:tests], *state], so_far)
            return goes_on, state, self.condensed(*so_far, found)

        def goes_on(loop: Loop) -> jax.Array:
            fault = loop[2][0, ledger.Column.KIND]
            if axes := jax_compat.collective_axes(equation):  # devices that exchange values must leave together
                fault = lax.pmax(fault, axes)
            return jnp.any(loop[0]) & (fault == 0)

        def body(loop: Loop) -> Loop:
            running, state, so_far = loop
            new, found = self.run(equation.params["body_jaxpr"], [*operands[tests:fixed], *state], [so_far])
            if jnp.ndim(running):  # under `vmap`, samples that are done keep their state
                new = [
                    lax.select(lax.broadcast_in_dim(running, old.shape, range(running.ndim)), each, old)
                    for each, old in zip(new, state, strict=True)
                ]
            return tested(new, so_far, found)

        _, last, found = lax.while_loop(goes_on, body, tested(list(operands[fixed:]), *earlier))
        return list(last), found

    def _shard_map(self, equation: Equation, operands: Arrays, earlier: Arrays) -> Collected:
        parameters = equation.params
        axes = parameters["newly_manual_axes"]

        def body(so_far: jax.Array, *operands: jax.Array) -> Collected:
            # The devices' notes lie side by side, so that an overflow on one comes before what it spoils on another.
            results, found = self.run(parameters["jaxpr"], operands, [so_far])
            return results, found[:, None]

        each_device = jax.P(None, tuple(name for name in parameters["mesh"].axis_names if name in axes))
        return jax.shard_map(
            body,
            mesh=parameters["mesh"],
            in_specs=(jax.P(), *parameters["in_specs"]),
            out_specs=(list(parameters["out_specs"]), each_device),
            axis_names=axes,
            check_vma=parameters["check_vma"],
        )(self.condensed(*earlier), *operands)
