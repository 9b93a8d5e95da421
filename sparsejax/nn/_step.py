"""One call of a user's step, and how it is made to change nothing if it has a fault."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from sparsejax._core.faults import recorders
from sparsejax.nn._module import GeneratingModule

Shapes = tuple[tuple[int, ...], ...]


def is_state(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


class StepCall(NamedTuple):
    """The arguments hold state, which is modules, optimisers and other NNX objects. All else in them is data."""

    step: Callable[..., object]
    args: Sequence[object]
    kwargs: Mapping[str, object]

    def run(self) -> object:
        return self.step(*self.args, **self.kwargs)

    def state(self) -> list[Any]:
        return list(filter(is_state, self._leaves()))

    def data_shapes(self) -> Shapes:
        return tuple(getattr(leaf, "shape", ()) for leaf in self._leaves() if not is_state(leaf))

    def layers(self) -> dict[str, GeneratingModule]:
        """By dotted path. If several of the call's objects hold layers, a path starts with its object's number."""
        found = [(path, node) for path, node in nnx.iter_graph(self.state()) if isinstance(node, GeneratingModule)]
        start = 0 if len({path[0] for path, _ in found}) > 1 else 1
        return {".".join(map(str, path[start:])): layer for path, layer in found}

    def replaced(self, state: Sequence[object], convert_data: Callable[[object], object]) -> Self:
        others = iter(state)
        args, kwargs = jax.tree.map(
            lambda leaf: next(others) if is_state(leaf) else convert_data(leaf),
            (self.args, self.kwargs),
            is_leaf=is_state,
        )
        return self._replace(args=args, kwargs=kwargs)

    def _leaves(self) -> list[object]:
        return jax.tree.leaves((self.args, self.kwargs), is_leaf=is_state)


def run_guarded(call: StepCall) -> object:
    """Runs a traced step, and keeps its changes to the state only if its result records no fault."""
    state = call.state()
    before = dict(jax.tree.leaves_with_path(nnx.state(state)))
    result = call.run()
    sound = _is_sound(call, result)
    after = nnx.state(state)

    shapes = [
        {path: jnp.shape(leaf) for path, leaf in leaves}
        for leaves in (before.items(), jax.tree.leaves_with_path(after))
    ]
    for path, _ in shapes[0].items() ^ shapes[1].items():
        name = jax.tree_util.keystr(path[1:], simple=True, separator=".")
        raise ValueError(
            f"step adds, removes or reshapes the variable {name}, which auto_jit could not undo after a fault. "
            "Return such a value from the step instead."
        )
    nnx.update(state, jax.tree.map_with_path(lambda path, new: _chosen(sound, new, before[path]), after))
    return result


def _chosen(sound: jax.Array, new: Any, old: Any) -> Any:
    if new is old:
        return new
    new, old = jnp.asarray(new), jnp.asarray(old)
    return jnp.where(sound, new, old if old.dtype == new.dtype else old.astype(new.dtype))


def _is_sound(call: StepCall, result: object) -> jax.Array:
    returned = [node._fault for _, node in recorders(result)]
    if not returned:
        raise ValueError(
            "step returns no grid or tensor, so auto_jit cannot see its faults. Return the model's output, or its "
            "grid, beside the loss."
        )
    given = {id(node._fault) for _, node in recorders((call.args, call.kwargs))}
    if given.issuperset(map(id, returned)) and any(layer.capacity is not None for layer in call.layers().values()):
        warnings.warn(
            "step returns only grids that it was given, so auto_jit cannot see a layer overflow. Return the grid "
            "of the model's last tensor.",
            stacklevel=2,
        )
    return ~jnp.array([jnp.any(fault) for fault in returned]).any()
