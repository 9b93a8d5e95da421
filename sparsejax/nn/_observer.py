"""The one way to watch a model run, which serves profiling and calibration.

A tool subclasses `Observer` and calls `watched_copy(model, observer)`. Layers report through `plan_ready` and
`convolve`, which in any other model just do the work.
"""

import functools
import types
from collections.abc import Callable, Mapping
from typing import NamedTuple, cast

import jax
from flax import nnx

from sparsejax._core import arguments
from sparsejax._values.neighbor_plan import NeighborPlan
from sparsejax._values.plan import Plan
from sparsejax.nn._base import GeneratingModule, Model, SparseModule, change_class, named_modules
from sparsejax.nn._norms import batch_norms

Arithmetic = Callable[[jax.Array, Plan], jax.Array]


class Call(NamedTuple):
    """A call of a module that has yet to run."""

    module: nnx.Module
    method: Callable[..., object]  # its own `__call__`, which does not come back to the observer
    args: tuple[object, ...]
    kwargs: Mapping[str, object]

    def run(self) -> object:
        return self.method(*self.args, **self.kwargs)


class Observer:
    """Stands between a model's layers and their work. Each hook gets the layer's dotted path, and here just works."""

    def follows(self, module: nnx.Module) -> bool:
        """Whether this callable module's calls are to go through `call`."""
        return False

    def call(self, name: str, call: Call) -> object:
        """The result of a module that is followed."""
        return call.run()

    def plan_ready(self, name: str, plan: Plan | NeighborPlan) -> None:
        """A layer has its plan, and is about to run it."""

    def convolve(self, name: str, arithmetic: Arithmetic, features: jax.Array, plan: Plan) -> jax.Array:
        """The features that a lattice convolution gives."""
        return arithmetic(features, plan)


def plan_ready(layer: nnx.Module, plan: Plan | NeighborPlan) -> None:
    observer, name = _watching(layer)
    observer.plan_ready(name, plan)


def convolve(layer: nnx.Module, arithmetic: Arithmetic, features: jax.Array, plan: Plan) -> jax.Array:
    observer, name = _watching(layer)
    return observer.convolve(name, arithmetic, features, plan)


def is_watched(layer: nnx.Module) -> bool:
    return "_watch" in vars(layer)


def _watching(layer: nnx.Module) -> tuple[Observer, str]:
    """The observer, and the path by which it knows the layer."""
    return vars(layer).get("_watch") or (Observer(), "")


def trial_copy(model: Model) -> Model:
    """A copy that can run outside the model's `vmap` or `shard_map`: its norms pool over no axis, and learn nothing."""
    copy = nnx.clone(arguments.instance("model", model, nnx.Module))
    for norm in batch_norms(copy):
        vars(norm).update(axis_name=None, axis_index_groups=None, _is_trial=True)
    return cast(Model, copy)


def watched_copy(model: nnx.Module, observer: Observer) -> Callable[..., object]:
    """A `trial_copy` that reports to `observer`.

    The observer is a static attribute of the layers. So it follows them into `jit` and the other transformations,
    where no trace that was cached for another observer, or for none, can hide them.
    """
    copy = trial_copy(model)
    for name, module in named_modules(copy).items():
        is_followed = callable(module) and observer.follows(module)
        if is_followed or isinstance(module, SparseModule | GeneratingModule):
            vars(module)["_watch"] = observer, name
        if is_followed:
            change_class(module, _reporting_subclass(type(module)))
    return cast(Callable[..., object], copy)


@functools.cache
def _reporting_subclass(kind: type[nnx.Module]) -> type[nnx.Module]:
    """Of a module of any class. It overrides `__call__`, and nothing else."""

    @functools.wraps(kind.__call__)  # for the signature, which `Sequential` reads
    def call(self: nnx.Module, /, *args: object, **kwargs: object) -> object:
        observer, name = _watching(self)
        return observer.call(name, Call(self, functools.partial(kind.__call__, self), args, kwargs))

    members = {"__call__": call, "__module__": kind.__module__}
    return types.new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(members))
