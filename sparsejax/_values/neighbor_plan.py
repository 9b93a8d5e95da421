"""Plans from neighbour lists, in which an output may use a tap many times."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparsejax._core import arguments, faults
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.faults import Kind, Recorder
from sparsejax._core.pytree import PyTree, static
from sparsejax._core.site_keys import COORDINATE_LIMIT
from sparsejax._core.tracing import eager_jit, numpy_for
from sparsejax._values.make_grid import sort_sites


class NeighborPlan(PyTree, Recorder):
    """Edges listed by output. Build one with `neighbor_plan` or `point_plan`.

    Attributes:
        index: int32 `[capacity]`, each edge's input row. Edges past `row_splits[-1]` are padding, and hold 0.
        kernel_index: int32 `[capacity]`, each edge's tap.
        row_splits: int32 `[num_outputs + 1]`; output `o` has the edges from `row_splits[o]` up to `row_splits[o + 1]`.
        num_inputs, kernel_volume: the numbers of input rows and of taps.
    """

    index: jax.Array
    kernel_index: jax.Array
    row_splits: jax.Array
    _owners: jax.Array  # [capacity]; each edge's output, or `num_outputs`
    # The edges in order of tap and output, and of tap and input. XLA drops one that a program never reads.
    _by_output: jax.Array
    _by_input: jax.Array
    _counts: jax.Array  # [kernel_volume]
    _fault: jax.Array
    num_inputs: int = static()
    kernel_volume: int = static()

    @property
    def capacity(self) -> int:
        """The number of edges, padding included."""
        return self.index.shape[-1]

    @property
    def num_outputs(self) -> int:
        """The number of output rows."""
        return self.row_splits.shape[-1] - 1

    def __repr__(self) -> str:
        shown = ("index", "kernel_index", "row_splits", "num_inputs", "kernel_volume")
        return f"NeighborPlan({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def neighbor_plan(
    index: ArrayLike, kernel_index: ArrayLike, row_splits: ArrayLike, *, num_inputs: int, kernel_volume: int
) -> NeighborPlan:
    """A plan from lists of edges, by output.

    Args:
        index: integers `[E]`, each edge's input row, below `num_inputs`.
        kernel_index: integers `[E]`, each edge's tap, below `kernel_volume`.
        row_splits: integers `[M + 1]` that start at 0 and never fall. Edges past the last are padding, and may
            hold anything.

    Raises:
        GridError: an index, tap or split is out of range. With traced values the plan records it instead.
    """
    index = arguments.integers("index", index, ("E",))
    taps = arguments.integers("kernel_index", kernel_index, (len(index),))
    splits = arguments.integers("row_splits", row_splits, ("M + 1",))
    if not len(splits):
        raise ValueError("row_splits must have one entry more than there are outputs; got none")
    num_inputs = arguments.integer("num_inputs", num_inputs, 0, COORDINATE_LIMIT)
    kernel_volume = arguments.integer("kernel_volume", kernel_volume, 1, COORDINATE_LIMIT)

    index, taps, splits = (numpy_for(each).asarray(each) for each in (index, taps, splits))
    earlier = numpy_for(splits).concatenate([np.zeros(1, np.int32), splits[:-1]])
    bad_splits = (splits < earlier) | (splits > len(index)) | ((np.arange(len(splits)) == 0) & (splits != 0))
    listed = np.arange(len(index), dtype=np.int32) < splits[-1]
    fault = faults.report(
        faults.record_row(Kind.SPLITS, bad_splits, len(index)),
        faults.record_row(Kind.NEIGHBOR, listed & ((index < 0) | (index >= num_inputs)), num_inputs),
        faults.record_row(Kind.TAP, listed & ((taps < 0) | (taps >= kernel_volume)), kernel_volume),
    )
    return sorted_plan(index, taps, splits, fault, num_inputs, kernel_volume)


@eager_jit("num_inputs", "kernel_volume")
def sorted_plan(index: Any, taps: Any, splits: Any, fault: Any, num_inputs: int, kernel_volume: int) -> NeighborPlan:
    """Moves whatever is out of range, which `fault` records, to the border."""
    splits = jnp.clip(splits, 0, len(index))
    listed = jnp.arange(len(index), dtype=jnp.int32) < splits[-1]
    index = jnp.where(listed, jnp.clip(index, 0, max(num_inputs - 1, 0)), 0)
    taps = jnp.where(listed, jnp.clip(taps, 0, kernel_volume - 1), 0)
    owners = jnp.cumsum(jnp.zeros_like(index).at[splits[1:]].add(1, mode="drop"), dtype=jnp.int32)
    # The sort is stable, and the edges come in order of output.
    by_output, by_input = (sort_sites(jnp.stack(keys, 1), 0 * taps, listed, 1)[1] for keys in ([taps], [taps, index]))
    counts = jnp.zeros(kernel_volume, jnp.int32).at[taps].add(listed.astype(jnp.int32))
    return NeighborPlan(
        index, taps, splits, owners, by_output, by_input, counts, jnp.array(fault), num_inputs, kernel_volume
    )
