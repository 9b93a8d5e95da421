"""Raises the faults that traced code has recorded."""

import functools
import warnings
from typing import TYPE_CHECKING

from sparsejax._core.faults import raise_first

if TYPE_CHECKING:
    from flax import nnx


def check(tree: object, *, model: "nnx.Module | None" = None) -> None:
    """Raises the first fault that is recorded in a pytree, and returns `None` if there is none.

    Traced code cannot raise an error that depends on the data, such as too many sites for a capacity. It records a
    fault on the grid or plan instead, and the float features computed from that are NaN. Return the grid from the
    jitted function, and call this outside it: it waits for the device. With several processes, each sees the faults of
    its own devices.

    A grid that is built anew from another's `coords` starts with no fault. `reindex` and `collapse` pass it on.

    Args:
        tree: any pytree. Its grids, plans and tensors are checked, also those that `vmap` has stacked. Other leaves are
            ignored, and a tree that holds nothing else gets a warning.
        model: the NNX model that made them. If one of its layers overflowed, the error names it, also as its `layer`.
            Layers with the same settings and capacity cannot be told apart: it names them all, and `layer` is `None`.

    Raises:
        CapacityError: a grid had more sites than rows, or a plan more edges than its capacity.
        GridError: any other fault.

    Example:
        >>> downsample = jax.jit(lambda grid: sj.conv_plan(grid, 2, stride=2, capacity=1).out_grid)
        >>> coarse = downsample(sj.make_grid([[7], [2], [3]]))  # the sites 1 and 3 need two rows
        >>> try:
        ...     sj.check(coarse)
        ... except sj.CapacityError as error:
        ...     print(error.needed)
        2
    """
    find_layers = None
    if model is not None:
        # Only here, since Flax is an extra.
        from sparsejax.nn._base import marked_layers  # isort: skip  (first, since it explains a missing Flax)
        from flax import nnx

        if not isinstance(model, nnx.Module):
            raise TypeError(f"model must be an NNX module; got {type(model).__name__}")
        find_layers = functools.partial(marked_layers, model)
    if not raise_first(tree, find_layers):
        warnings.warn(
            "check found no grid, plan or tensor in tree, so it has checked nothing. Arrays record no fault: return "
            "the grid beside them, and move a tensor's sites with reindex or collapse, which keep its fault.",
            stacklevel=2,
        )
