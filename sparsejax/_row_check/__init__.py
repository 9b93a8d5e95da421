"""Refuses a function of the features that does not treat each row alone, since it would count the padding.

The function runs as it would have, and each of its operations is looked at first: `axes.py` says where a primitive puts
each axis, and `flow.py` follows the rows with that. Only shapes are read, so nothing is added to a compiled program.
"""

import weakref
from collections.abc import Callable, Sequence

import jax
import numpy as np

from sparsejax._core.jax_watching import Operation, watched
from sparsejax._core.tracing import is_concrete
from sparsejax._row_check.flow import Flow, for_each
from sparsejax._row_check.layouts import Digit, Layout, Mixed


def call_on_rows(name: str, function: Callable[[jax.Array], jax.Array], rows: jax.Array) -> jax.Array:
    """`function(rows)`, or a `ValueError` that calls it `name`."""
    if len(rows) < 2 or not rows.size:
        return function(rows)
    follower = _Follower(name, rows)
    with watched(follower, eagerly=is_concrete(rows)):
        result = function(rows)
    follower.check_result(result)
    return result


class _Follower:
    """The layout of each array that has been computed from the rows, for as long as that array lives."""

    def __init__(self, name: str, rows: jax.Array) -> None:
        self._name, self._count = name, len(rows)
        self._layouts: dict[int, tuple[weakref.ref[object], Layout]] = {}
        self._remember(rows, (Digit(0, 1, self._count),))

    def __call__(self, operation: Operation, operands: Sequence[object]) -> Callable[[Sequence[object]], None]:
        layouts = Flow(self._layout_of).through(operation, list(map(self._layout_of, operands)))
        # At once, before a norm has stored its statistics. A test such as `isnan(rows).any()` may yet come to nothing.
        mixed = [each for each in layouts if isinstance(each, Mixed)]
        if mixed and any(each.dtype != np.bool_ for each in operation.results()):
            raise ValueError(self._message(mixed[0]))

        def record(results: Sequence[object]) -> None:
            for result, layout in zip(results, for_each(layouts, len(results)), strict=True):
                self._remember(result, layout)

        return record

    def check_result(self, result: object) -> None:
        layout = self._layout_of(result)
        if isinstance(layout, Mixed):
            raise ValueError(self._message(layout))
        if layout not in (None, (Digit(0, 1, self._count),)):
            raise ValueError(
                f"{self._name} must keep each row in its place, but it moves the rows to another axis or order"
            )

    def _remember(self, array: object, layout: Layout) -> None:
        if layout is not None:
            self._layouts[id(array)] = weakref.ref(array), layout

    def _layout_of(self, array: object) -> Layout:
        known = self._layouts.get(id(array))
        return known[1] if known and known[0]() is array else None

    def _message(self, mixed: Mixed) -> str:
        if not mixed.is_known:
            cause = f"sparsejax cannot tell whether `{mixed.primitive}` does."
        elif mixed.primitive.startswith(("gather", "scatter")):
            cause = f"it mixes rows in `{mixed.primitive}`. To pick channels for each row, use jnp.take_along_axis."
        else:
            cause = (
                f"it mixes rows in `{mixed.primitive}`, and so would count the padding. For statistics of the active "
                "rows, use sparsejax.nn.BatchNorm, sparsejax.nn.GroupNorm or sparsejax.global_pool."
            )
        return (
            f"{self._name} must treat each row alone, but {cause} To run a function that allows for the padding "
            "itself, write x.with_features(function(x.features))."
        )
