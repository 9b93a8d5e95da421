"""The residual and the activation that may end a norm, or a convolution with a norm folded into it."""

from collections.abc import Callable
from typing import TypeAlias

import jax

from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.epilogue import ACTIVATIONS, activation_name
from sparsejax._values.recipe import Finish, Recipe
from sparsejax._values.tensor import SparseTensor, common_grid, floating_tensor, from_recipe

Activation: TypeAlias = str | Callable[[jax.Array], jax.Array] | None
Residual: TypeAlias = SparseTensor | ArrayLike | None

_FUNCTIONS: dict[str, Callable[[jax.Array], jax.Array]] = {"relu": jax.nn.relu, "h_swish": jax.nn.hard_swish}


def ended(
    like: SparseTensor,
    finish: Finish,
    residual: Residual,
    activation: Activation,
    *,
    channels: int | None = None,
    repeatable: bool = True,
) -> SparseTensor:
    """`activation(y + residual)`, of which the kernel that writes `y` takes on as much as it can.

    Args:
        like: has the grid, plans and dtype of `y`.
        finish: runs the kernel.
        residual, activation: as the caller gave them.
        channels: those of `y`, by default those of `like`.
        repeatable: whether the kernel is cheap enough to run twice, so that the result may keep its `Recipe`.
    """
    function, shortcut = _function(activation), _shortcut(residual, like, channels or like.shape[1])
    if shortcut is not None and shortcut.dtype != like.dtype:
        return apart(like.with_features(finish(like.grid, None, "identity")), shortcut, function)
    if shortcut is not None:
        like = SparseTensor(like.features, *common_grid([like, shortcut], "x and residual"))
    name = activation_name(function)
    recipe = Recipe(finish, like.grid, None if shortcut is None else shortcut.features, activation=name or "identity")
    y = from_recipe(like, recipe) if repeatable else like.with_features(recipe.run())
    return apart(y, None, None if name else function)


def apart(y: SparseTensor, residual: Residual, activation: Activation) -> SparseTensor:
    """`activation(y + residual)`, a step at a time."""
    function, shortcut = _function(activation), _shortcut(residual, y, y.shape[1])
    y = y if shortcut is None else y + shortcut
    return y if function is None else y.map(function)


def _function(activation: Activation) -> Callable[[jax.Array], jax.Array] | None:
    if isinstance(activation, str):
        return _FUNCTIONS.get(arguments.choice("activation", activation, ACTIVATIONS))
    if activation is not None and not callable(activation):
        raise TypeError(f"activation must be a function, a name or None; got {activation!r}")
    return activation


def _shortcut(residual: Residual, sites: SparseTensor, channels: int) -> SparseTensor | None:
    shape = sites.shape[0], channels
    if not isinstance(residual, SparseTensor):
        return None if residual is None else sites.with_features(arguments.floats("residual", residual, shape))
    if floating_tensor("residual", residual).shape != shape:
        raise ValueError(f"residual must have features {list(shape)}; got {list(residual.shape)}")
    return residual
