"""The samples that a model is fitted, profiled or calibrated on."""

from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from sparsejax._core.faults import CapacityError, Recorder, raise_first, recorders
from sparsejax._core.jax_compat import replicated
from sparsejax._values.plan import Plan
from sparsejax._values.tensor import SparseTensor

Arguments = tuple[object, ...]


def sample_arguments(samples: Iterable[object]) -> Iterator[Arguments]:
    """The model's arguments for each of at least one sample."""
    if isinstance(samples, SparseTensor) or not isinstance(samples, Iterable):
        raise TypeError(
            f"samples must be a sequence of tensors or of tuples of arguments; got {type(samples).__name__}"
        )
    empty = True
    for sample in samples:
        raise_first(sample)
        empty = False
        yield sample if isinstance(sample, tuple) else (sample,)
    if empty:
        raise ValueError("samples must hold at least one sample; got none")


def run_whole_or_unstacked(run: Callable[[Arguments], object], arguments: Arguments) -> None:
    """A stack is for a model that maps over it, or else for one that its caller will map. Only a try can tell."""
    try:
        run(arguments)
    except (TypeError, ValueError) as error:
        sizes = {len(node._fault) for _, node in recorders(arguments) if node._fault.ndim > 1}
        if len(sizes) != 1 or isinstance(error, CapacityError):
            raise
        (size,) = sizes
        for index in range(size):
            run_whole_or_unstacked(run, _part(arguments, index, size))


def _part(arguments: Arguments, index: int, size: int) -> Arguments:
    """One of each stack, and of each array that has the stacks' leading axis."""

    def is_value(node: object) -> bool:
        return isinstance(node, SparseTensor | Plan | Recorder)

    def part(node: object) -> object:
        if is_value(node):
            stacked = recorders(node)[0][1]._fault.ndim > 1
        else:
            stacked = isinstance(node, jax.Array | np.ndarray) and node.shape[:1] == (size,)
        return (
            jax.tree.map(lambda leaf: (replicated(leaf) if isinstance(leaf, jax.Array) else leaf)[index], node)
            if stacked
            else node
        )

    return jax.tree.map(part, arguments, is_leaf=is_value)
