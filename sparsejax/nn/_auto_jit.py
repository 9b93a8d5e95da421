"""`nnx.jit` for a step whose layers' capacities look after themselves."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar, overload

import jax
from flax import nnx

from sparsejax._core.faults import CapacityError, raise_first
from sparsejax._core.tracing import is_concrete
from sparsejax.nn._base import GeneratingModule, is_state
from sparsejax.nn._blame import marked_layers
from sparsejax.nn._growth import capacities_for, grow
from sparsejax.nn._rehearsal import rehearse
from sparsejax.nn._step import Shapes, StepCall, run_guarded

P = ParamSpec("P")
R = TypeVar("R")


@overload
def auto_jit(step: Callable[P, R], **jit_options: Any) -> Callable[P, R]: ...
@overload
def auto_jit(step: None = None, **jit_options: Any) -> Callable[[Callable[P, R]], Callable[P, R]]: ...
def auto_jit(step: Callable[..., object] | None = None, **jit_options: Any) -> Callable[..., object]:
    """Compiles a step as `nnx.jit` does, and owns the capacities of the modules among its arguments.

    It fits those that are `None`, as shares of each layer's input. When a layer overflows, the step changes nothing:
    every level that needs it grows, and the step is compiled and run again. Any other fault raises, and changes nothing
    either. So parameters, statistics, optimisers and RNGs get each batch exactly once. Each call waits for its result.

    The capacities stay on the model, so save `get_capacities(model)` with its state.

    Args:
        step: a function of modules and data. It must return the grid or tensor that the model gave, anywhere in its
            result, since that is where faults are recorded. It may change the values of variables, but not add or
            remove any. If it is left out, the result is a decorator.
        **jit_options: those of `nnx.jit`. Only arguments that are wholly NNX state are donated, since a step that runs
            again needs its data again.

    Returns:
        A function with the arguments and result of `step`. Call it outside any transformation, in a single process.

    Raises:
        CapacityError: a capacity overflowed that is no layer's, such as that of a `voxelize` in the step.
        GridError: any other fault.

    Example:
        >>> pool = nn.MaxPool(3, stride=1)
        >>> forward = nn.auto_jit(lambda model, x: model(x))
        >>> for sites in ([[0], [1]], [[0], [9]]):
        ...     print(forward(pool, sj.sparse_tensor(np.ones((2, 1), "f"), sites)).grid.count)
        4
        6
    """
    if step is None:
        return functools.partial(auto_jit, **jit_options)
    if not callable(step):
        raise TypeError(f"step must be a function; got {type(step).__name__}")
    if isinstance(getattr(step, "__self__", step), nnx.Module):
        raise TypeError("step must take the model as an argument, as in auto_jit(lambda model, x: model(x))")
    runner = _Runner(step, jit_options)

    @functools.wraps(step)
    def run(*args: object, **kwargs: object) -> object:
        return runner.run(StepCall(step, args, kwargs))

    return run


class _Unfitted(Exception):
    """Stops the trace of a model that lacks a capacity. So a call that finds its program looks at no layer."""


class _Runner:
    def __init__(self, step: Callable[..., object], options: Mapping[str, Any]) -> None:
        self._step, self._options = step, dict(options)
        self._donated = _donated_places(
            step, *(self._options.pop(key, None) for key in ("donate_argnums", "donate_argnames"))
        )
        if options.get("out_shardings") is not None:
            self._options["out_shardings"] = options["out_shardings"], None  # for what `run_guarded` adds
        self._static = {key: value for key, value in options.items() if key in ("static_argnums", "static_argnames")}
        self._layers: weakref.WeakSet[GeneratingModule] = weakref.WeakSet()  # so that no call walks through the model
        self._compiled: set[Shapes] = set()
        self._has_grown = False
        self._measured = False  # in the current call
        self._jitted = functools.cache(self._jit)
        self._jitted((), False)  # refuses bad options at once

    def run(self, call: StepCall) -> object:
        if jax.process_count() > 1:
            raise NotImplementedError(
                "auto_jit runs in one process, or each would grow other capacities; use fit_capacities"
            )
        donated = tuple(place for place in self._donated if _is_all_state(call, place))
        shapes, self._measured = call.data_shapes(), False
        accept_nan = False
        if shapes not in self._compiled:
            self._layers.update(layer for _, layer in call.layers())
            if self._has_grown:  # to measure a new shape costs less than to compile it in vain
                self._grow(call, shapes)
        while True:
            try:
                with capacities_for(shapes, self._layers):
                    result, spoiled = self._jitted(donated, accept_nan)(*call.args, **call.kwargs)
                    self._compiled.add(shapes)
                    _check(call, result)
                if not spoiled:
                    return result
                # If no layer lacked room, the NaN is the step's own.
                accept_nan = not self._grow(call, shapes)
            except _Unfitted:
                self._grow(call, shapes)
            except CapacityError:
                if not self._grow(call, shapes):
                    raise

    def _grow(self, call: StepCall, shapes: Shapes) -> bool:
        """Makes room for this call on all levels at once. Returns whether any capacity has changed."""
        needs, self._measured = rehearse(call, self._static), True
        self._layers.update(needs)
        self._has_grown |= bool(needs)
        changes = [grow(layer, need, shapes, self._compiled) for layer, need in needs.items()]
        return any(changes)

    def _jit(self, donated: tuple[int | str, ...], accept_nan: bool) -> Callable[..., Any]:
        @functools.wraps(self._step)
        def guarded(*args: object, **kwargs: object) -> object:
            call = StepCall(self._step, args, kwargs)
            if not self._measured and any(layer.capacity is None for _, layer in call.layers()):
                raise _Unfitted
            return run_guarded(call, accept_nan=accept_nan)

        positions, names = ([place for place in donated if isinstance(place, kind)] for kind in (int, str))
        donation: dict[str, Any] = {"donate_argnums": positions, "donate_argnames": names} if donated else {}
        return nnx.jit(guarded, **self._options, **donation)


def _check(call: StepCall, result: object) -> None:
    if not is_concrete(result):
        raise TypeError("auto_jit reads the step's faults on the host, so call it outside jit, vmap and grad")
    raise_first(result, functools.partial(_marked_layers, call))


def _marked_layers(call: StepCall, mark: int, capacity: int) -> list[str]:
    models = [node for node in call.state() if isinstance(node, nnx.Module)]
    return [path for model in models for path in marked_layers(model, mark, capacity)]


def _donated_places(
    step: Callable[..., object], positions: int | Iterable[int] | None, names: str | Iterable[str] | None
) -> list[int | str]:
    """Both the position and the name of each donated argument, since a call may use either."""
    places: list[int | str] = []
    for given in (positions, names):
        places += [] if given is None else [given] if isinstance(given, int | str) else given
    for position, parameter in enumerate(inspect.signature(step).parameters.values() if places else ()):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and {position, parameter.name} & set(places):
            places += [position, parameter.name]
    return list(dict.fromkeys(places))


def _is_all_state(call: StepCall, place: int | str) -> bool:
    given = call.kwargs.get(place) if isinstance(place, str) else call.args[place:][:1]
    leaves = jax.tree.leaves(given, is_leaf=is_state)
    return bool(leaves) and all(map(is_state, leaves))
