"""The residual and the activation that may end a norm, a linear layer, or a convolution with a norm folded into it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp

from sparsejax import _kernels
from sparsejax._core import arguments
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.epilogue import ACTIVATIONS, FUNCTIONS, ROW_ACTIVATIONS, activation_name
from sparsejax._core.tracing import mesh_jit
from sparsejax._values.grid import Grid
from sparsejax._values.recipe import Finish, Recipe
from sparsejax._values.tensor import SparseTensor, common_grid, floating_tensor, from_recipe, mapped
from sparsejax.backends._settings import Settings, requested_settings

Activation: TypeAlias = str | Callable[[jax.Array], jax.Array] | None
Residual: TypeAlias = SparseTensor | ArrayLike | None


def ended(
    like: SparseTensor,
    finish: Finish,
    residual: Residual,
    activation: Activation,
    *,
    channels: int | None = None,
    repeatable: bool = True,
    takes: Sequence[str] = ACTIVATIONS,
    backend: str | None = None,
) -> SparseTensor:
    """`activation(y + residual)`, of which the kernel that writes `y` takes on as much as it can.

    Args:
        like: has the grid, plans and dtype of `y`.
        finish: runs the kernel.
        residual, activation: as the caller gave them.
        channels: those of `y`, by default those of `like`.
        repeatable: whether the kernel is cheap enough to run twice, so that the result may keep its `Recipe`.
        takes: the activations that the kernel can apply.
        backend: the caller's, for an activation that has a kernel of its own.
    """
    function, shortcut = (
        _function(activation),
        _shortcut(residual, like, like.shape[1] if channels is None else channels),
    )
    if shortcut is not None and shortcut.dtype != like.dtype:
        return apart(like.with_features(finish(like.grid, None, "identity")), shortcut, function, backend)
    if shortcut is not None:
        like = SparseTensor(like.features, *common_grid([like, shortcut], "x and residual"))
    name = activation_name(function, takes)
    recipe = Recipe(finish, like.grid, None if shortcut is None else shortcut.features, activation=name or "identity")
    y = from_recipe(like, recipe) if repeatable else like.with_features(recipe.run())
    return apart(y, None, None if name else function, backend)


def apart(y: SparseTensor, residual: Residual, activation: Activation, backend: str | None = None) -> SparseTensor:
    """`activation(y + residual)`, a step at a time."""
    function, shortcut = _function(activation), _shortcut(residual, y, y.shape[1])
    y = y if shortcut is None else y + shortcut
    name = activation_name(function, ROW_ACTIVATIONS)
    if name and name not in ACTIVATIONS and jnp.issubdtype(y.dtype, jnp.floating):  # `map` fuses the others
        return y.with_features(_activated(y.features, y.grid, name, requested_settings(backend)))
    return y if function is None else mapped(y, function, "activation")


@mesh_jit("name", "settings")
def _activated(features: jax.Array, grid: Grid, name: str, settings: Settings) -> jax.Array:
    return _kernels.activate(features, grid._fault, grid.mask, settings=settings, activation=name)


def _function(activation: Activation) -> Callable[[jax.Array], jax.Array] | None:
    if isinstance(activation, str):
        return FUNCTIONS.get(arguments.choice("activation", activation, ROW_ACTIVATIONS))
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
