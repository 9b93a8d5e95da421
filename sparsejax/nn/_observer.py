"""The one way to watch a model run, which serves fitting, profiling and calibration.

A tool subclasses `Observer` and calls `watched_copy(model, observer)`. Layers report through `generate`,
`plan_ready` and `convolve`, which in any other model just do the work.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeVar, cast

import jax
from flax import nnx
from jax.typing import ArrayLike

from sparsejax._core import arguments
from sparsejax._core.capacities import Capacity
from sparsejax._core.faults import marking
from sparsejax._values.grid import Grid
from sparsejax._values.neighbor_plan import NeighborPlan
from sparsejax._values.plan import Plan
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._base import GeneratingModule, SparseModule, is_state, named_modules
from sparsejax.nn._blame import mark_of
from sparsejax.nn._norms import batch_norms
from sparsejax.nn._samples import Arguments

Arithmetic = Callable[[jax.Array, Plan], jax.Array]
Generated = TypeVar("Generated", bound=Grid | Plan | NeighborPlan | SparseTensor)


class Call(NamedTuple):
    """A call of a module that has yet to run."""

    module: Callable[..., object]
    args: Arguments
    kwargs: Mapping[str, object]

    def run(self) -> object:
        return self.module(*self.args, **self.kwargs)


class Source(NamedTuple):
    """What a layer generates its sites or edges from."""

    rows: int  # of which a float capacity is a share
    active: Callable[[], Sequence[ArrayLike]]  # counts that add up to those rows less their padding
    reach: float  # the most that one of them can generate


def source_of(*grids: Grid, reach: float) -> Source:
    return Source(sum(grid.capacity for grid in grids), lambda: [grid.count for grid in grids], reach)


class Observer:
    """Stands between a model's layers and their work. Each hook gets the layer's dotted path, and here just works."""

    def follows(self, module: nnx.Module) -> bool:
        """Whether this callable module's calls are to go through `call`."""
        return False

    def call(self, name: str, call: Call) -> object:
        """The result of a module that is followed."""
        return call.run()

    def generate(
        self, name: str, build: Callable[[Capacity], Generated], capacity: Capacity, source: Source
    ) -> Generated:
        """The sites or edges that a layer generates. `build` takes any capacity; the layer's own is `capacity`."""
        return build(capacity)

    def plan_ready(self, name: str, plan: Plan | NeighborPlan) -> None:
        """A layer has its plan, and is about to run it."""

    def convolve(self, name: str, arithmetic: Arithmetic, features: jax.Array, plan: Plan) -> jax.Array:
        """The features that a lattice convolution gives."""
        return arithmetic(features, plan)


_Watch = tuple[Observer, str]  # and the path by which it knows a module


def generate(layer: GeneratingModule, build: Callable[[Capacity], Generated], source: Source) -> Generated:
    observer, name = _watching(layer)
    with marking(lambda: mark_of(layer)):
        return observer.generate(name, build, layer.capacity, source)


def plan_ready(layer: nnx.Module, plan: Plan | NeighborPlan) -> None:
    observer, name = _watching(layer)
    observer.plan_ready(name, plan)


def convolve(layer: nnx.Module, arithmetic: Arithmetic, features: jax.Array, plan: Plan) -> jax.Array:
    observer, name = _watching(layer)
    return observer.convolve(name, arithmetic, features, plan)


def is_watched(layer: nnx.Module) -> bool:
    return "_watch" in vars(layer)


def _watching(layer: nnx.Module) -> _Watch:
    return vars(layer).get("_watch") or (Observer(), "")


def watch(module: nnx.Module, observer: Observer, name: str) -> None:
    """Makes one layer report to `observer`, in place."""
    if isinstance(module, SparseModule | GeneratingModule):
        vars(module)["_watch"] = observer, name


def watched_copy(model: nnx.Module, observer: Observer, prefix: str = "") -> Callable[..., object]:
    """A copy of the model that reports to `observer`, and whose norms pool over no axis and keep their statistics.

    The observer is a static attribute of the layers. So it follows them into `jit` and the other transformations,
    where no trace that was cached for another observer, or for none, can hide them. It knows each by `prefix` and
    then its dotted path.
    """
    copy = nnx.clone(arguments.instance("model", model, nnx.Module))
    for norm in batch_norms(copy):
        vars(norm).update(axis_name=None, axis_index_groups=None, _is_trial=True)
    followed = {}
    for name, module in named_modules(copy).items():
        watch(module, observer, prefix + name)
        if callable(module) and observer.follows(module):
            followed[id(module)] = _Followed(module, type(module), (observer, prefix + name))
    return cast(Callable[..., object], _replaced(copy, followed))


@jax.tree_util.register_pytree_node_class
class _Followed:
    """Takes the place of a module of any class and passes for it, but hands its calls to an observer."""

    def __init__(self, module: nnx.Module, kind: type, watch: _Watch) -> None:
        vars(self).update(_module=module, _kind=kind, _watch=watch)

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        observer, name = self._watch
        return observer.call(name, Call(self._module, args, kwargs))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._module, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """What `isinstance` sees. It is kept apart, since transformations put other things in the module's place."""
        return self._kind

    def tree_flatten(self) -> tuple[tuple[nnx.Module], tuple[type, _Watch]]:
        return (self._module,), (self._kind, self._watch)

    @classmethod
    def tree_unflatten(cls, static: tuple[type, _Watch], children: tuple[nnx.Module]) -> Self:
        return cls(children[0], *static)


def _replaced(model: nnx.Module, replacements: Mapping[int, object]) -> object:
    """The model with these modules, given by `id`, replaced wherever they are held. It is changed in place."""
    holders = [node for _, node in nnx.iter_graph(model) if isinstance(node, nnx.Pytree)]
    for attributes in map(vars, holders):
        for key, value in attributes.items():
            held, structure = jax.tree.flatten(value, is_state)
            if any(id(each) in replacements for each in held):
                attributes[key] = jax.tree.unflatten(structure, [replacements.get(id(each), each) for each in held])
    return replacements.get(id(model), model)
