"""One call of a user's step, and how it is made to change nothing if it has a fault."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from sparsejax._core.faults import recorders
from sparsejax._core.jax_compat import explicit_mesh_axes
from sparsejax.nn._base import GeneratingModule, is_state

Shapes = tuple[tuple[int, ...], ...]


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

    def layers(self) -> list[tuple[str, GeneratingModule]]:
        """Each with its dotted path, after a number for its kind of model if there are several kinds.

        Like models share their names, and so grow together. A model and its moving average must stay the same pytree.
        """
        kinds: dict[object, int] = {}
        found = []
        for holder in self.state():
            held = [(path, node) for path, node in nnx.iter_graph(holder) if isinstance(node, GeneratingModule)]
            outline = type(holder), tuple((path, type(layer)) for path, layer in held)
            found += [((kinds.setdefault(outline, len(kinds)), *path), layer) for path, layer in held]
        return [(".".join(map(str, path if len(kinds) > 1 else path[1:])), layer) for path, layer in found]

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


def run_guarded(call: StepCall, *, accept_nan: bool) -> tuple[object, jax.Array]:
    """Runs a traced step. Returns its result, and whether it would have put NaN in the state.

    Its changes are kept only if it returns no fault and makes no such NaN, which is the sign of a fault that it does
    not return.
    """
    state = call.state()
    before = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(nnx.state(state))}
    result = call.run()
    sound = _is_sound(call, result)
    after = dict(nnx.to_flat_state(nnx.state(state)))
    _refuse_other_variables(before, {path: jax.tree.leaves(value) for path, value in after.items()})

    pairs = {path: list(zip(jax.tree.leaves(value), before[path], strict=True)) for path, value in after.items()}
    changed = {path: leaves for path, leaves in pairs.items() if any(new is not old for new, old in leaves)}
    spoiled = jnp.array([_gains_nan(*pair) for leaves in changed.values() for pair in leaves if not accept_nan]).any()
    keep = sound & ~spoiled
    chosen = {
        path: jax.tree.unflatten(jax.tree.structure(after[path]), [_chosen(keep, *pair) for pair in leaves])
        for path, leaves in changed.items()
    }
    nnx.update(state, nnx.from_flat_state(chosen))
    return result, spoiled


def _refuse_other_variables(*states: Mapping[Any, list[Any]]) -> None:
    before, after = ({(path, *map(jnp.shape, leaves)) for path, leaves in state.items()} for state in states)
    for path, *_ in before ^ after:
        raise ValueError(
            f"step adds, removes or reshapes the variable {'.'.join(map(str, path[1:]))}, which auto_jit could not "
            "undo after a fault. Return such a value from the step instead."
        )


def _gains_nan(new: Any, old: Any) -> jax.Array | bool:
    """One entry tells, since a fault spoils whole gradients. An array on an explicit mesh cannot be indexed."""
    if not jnp.issubdtype(jnp.asarray(new).dtype, jnp.floating) or not jnp.size(new):
        return False
    new, old = (each if any(explicit_mesh_axes(each)) else each.ravel()[0] for each in map(jnp.asarray, (new, old)))
    return jnp.isnan(new).any() & ~jnp.isnan(old).any()


def _chosen(keep: jax.Array, new: Any, old: Any) -> jax.Array:
    new, old = jnp.asarray(new), jnp.asarray(old)
    return jnp.where(keep, new, old if old.dtype == new.dtype else old.astype(new.dtype))


def _is_sound(call: StepCall, result: object) -> jax.Array:
    returned = [node._fault for _, node in recorders(result)]
    if not returned:
        raise ValueError(
            "step returns no grid or tensor, so auto_jit cannot see its faults. Return the model's output, or its "
            "grid, beside the loss."
        )
    given = {id(node._fault) for _, node in recorders((call.args, call.kwargs))}
    if given.issuperset(map(id, returned)) and any(layer.capacity is not None for _, layer in call.layers()):
        warnings.warn(
            "step returns only grids that it was given, so auto_jit cannot see a layer overflow. Return the grid "
            "of the model's last tensor.",
            stacklevel=2,
        )
    return ~jnp.array([jnp.any(fault) for fault in returned]).any()
