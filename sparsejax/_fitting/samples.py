"""Measures a model's layers on samples, for both `fit_capacities`."""

from collections.abc import Callable, Iterable, Iterator

import jax
import numpy as np

from sparsejax._core import arguments
from sparsejax._core.faults import Recorder, raise_first, recorders
from sparsejax._core.jax_compat import replicated
from sparsejax._core.ledger import Fit
from sparsejax._core.pytree import PyTree, static
from sparsejax._fitting.calls import Call
from sparsejax._fitting.measuring import measure
from sparsejax._fitting.report import Need, Report
from sparsejax._fitting.variant import Variant
from sparsejax._values.grid import StackError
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


def layer_capacities(
    apply: Callable[..., object], state: object, samples: Iterable[object], headroom: float, relative: bool
) -> dict[str, int | float]:
    """By owner, for each layer that `apply(state, *sample)` reaches."""
    headroom = arguments.number("headroom", headroom, 1)

    def apply_to_arrays(*given: object) -> None:
        apply(*jax.tree.map(lambda leaf: leaf.value if _is_setting(leaf) else leaf, given, is_leaf=_is_setting))

    variant = Variant(apply_to_arrays, {}, {}, is_trial=True)
    needs: dict[str, Need] = {}
    waiting: list[Arguments] = []
    for given in sample_arguments(samples):
        waiting.append(given)
        while waiting:
            sample = waiting.pop()
            call = Call(jax.tree.map(_traced_if_array, (state, *sample)), {})
            try:
                report, variant = measure(variant, call)
            except StackError:  # so it is the model's caller who will map over the stack
                if not (parts := _unstacked(sample)):
                    raise
                waiting += parts
                continue
            _refuse_following(variant, call, report, headroom)
            for owner, need in report.needs_of_layers().items():
                needs[owner] = Need.greatest([need, needs.get(owner, need)])
    return {owner: need.as_share(headroom) if relative else need.in_rows(headroom) for owner, need in needs.items()}


class _Setting(PyTree):
    """A number, flag or string among the arguments, which the model gets as it is."""

    value: object = static()


def _is_setting(node: object) -> bool:
    return isinstance(node, _Setting)


def _traced_if_array(leaf: object) -> object:
    return leaf if isinstance(leaf, jax.Array | np.ndarray) else _Setting(leaf)


def _refuse_following(variant: Variant, call: Call, report: Report, headroom: float) -> None:
    """Traces the model with other rows in each layer that is about to get other rows."""
    if not report.outline.choices:
        return
    fits = {}
    for request, need in zip(report.outline.requests, report.needs, strict=True):
        if request.owner is not None and request.own != need.in_rows(headroom):
            fits[request.key] = Fit((request.own or 0) + 1, need.in_rows(headroom))  # a need that sets `own` aside
    changed = variant.with_fits(fits)
    changed.refuse_following(call, changed.outline(call))


def _unstacked(sample: Arguments) -> list[Arguments]:
    """Takes apart the stacks, and each array that has their leading axis. Empty unless they all have one length."""
    sizes = {len(node._fault) for _, node in recorders(sample) if node._fault.ndim > 1}
    if len(sizes) != 1:
        return []
    (size,) = sizes

    def is_value(node: object) -> bool:
        return isinstance(node, SparseTensor | Plan | Recorder)

    def part(node: object, index: int) -> object:
        if is_value(node):
            stacked = recorders(node)[0][1]._fault.ndim > 1
        else:
            stacked = isinstance(node, jax.Array | np.ndarray) and node.shape[:1] == (size,)
        if not stacked:
            return node
        return jax.tree.map(lambda leaf: (replicated(leaf) if isinstance(leaf, jax.Array) else leaf)[index], node)

    return [jax.tree.map(lambda node, i=i: part(node, i), sample, is_leaf=is_value) for i in range(size)]
