"""Refuses running statistics that `vmap` would make differ from sample to sample."""

import jax
from jax.custom_batching import custom_vmap

from sparsejax._core.tracing import is_concrete
from sparsejax._values.grid import Grid


def refuse_unpooled_stack(grid: Grid, statistic: jax.Array) -> None:
    """Raises if a `vmap` maps the grid but not the running statistic, even from outside a `jit` or `grad`."""
    if not is_concrete(grid.count):
        _mapped_together(grid.count, jax.lax.stop_gradient(statistic))


@custom_vmap
def _mapped_together(count: jax.Array, statistic: jax.Array) -> jax.Array:
    return count


@_mapped_together.def_vmap
def _check_mapped(size: int, mapped: list[bool], count: jax.Array, statistic: jax.Array) -> tuple[jax.Array, bool]:
    if mapped == [True, False]:
        raise ValueError(
            "a BatchNorm is training under vmap with no axis_name, so each sample would have its own statistics. Give "
            "vmap and the norm the same axis_name, as nn.convert_sync_batchnorm(model, name) does for a whole model. "
            "Or run it in evaluation mode, or use GroupNorm."
        )
    return count, mapped[0]
