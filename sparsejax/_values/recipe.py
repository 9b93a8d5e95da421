"""How a norm's result was written, so that the layers after it can write it another way, or again.

Both uses lean on the compiler dropping a kernel whose result no one reads, so only traced tensors keep a recipe.
"""

from collections.abc import Callable

import jax

from sparsejax._core.pytree import PyTree, static
from sparsejax._values.grid import Grid

# Runs a kernel on `(grid, residual, activation)`. One that a tensor keeps is a pytree, and takes an array to wait for.
Finish = Callable[..., jax.Array]


class Recipe(PyTree):
    """A kernel that writes `activation(y + residual)` on a grid.

    If a sum or an activation follows an open one, the kernel is traced again with that. So a block that is written a
    step at a time still takes one pass over its rows. And a convolution need not keep its input for the backward pass
    if it can `run` the recipe then, since the norm keeps its own input in any case.
    """

    finish: Finish
    grid: Grid
    residual: jax.Array | None = None
    activation: str = static(default="identity")

    @property
    def is_open(self) -> bool:
        return self.activation == "identity"

    def run(self, *after: jax.Array) -> jax.Array:
        return self.finish(self.grid, self.residual, self.activation, *after)
