"""What every launch of a GPU program goes through."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_batching import sequential_vmap

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas.rows import Measure, Operands, Total
from sparsejax._core.epilogue import Epilogue
from sparsejax.backends._backend import Declined

Program = Callable[..., Any]  # a function of `pallas_kernels`


def launch(compiler: Compiler, program: Program, *operands: object, **parameters: object) -> Any:
    """Under `vmap` only this is looped over the samples, so that the layers can still share their schedules."""
    if not all(map(compiler.buffer.can_index, jax.tree.leaves((operands, parameters.get("out"))))):
        raise Declined("an array is too large for it to index")
    return sequential_vmap(functools.partial(program, compiler=compiler, **parameters))(*operands)


@functools.cache  # so that it can be a static argument
def plain_sums(arrays: int) -> Measure:
    """Joins the chunks of a list of so many arrays by adding them. The one whole operand is a fault."""

    def measure(total: Total, fixed: Operands) -> Sequence[jax.Array]:
        return [Epilogue(fixed.whole).finish(each) for each in total(lambda block, _: block.by_row, arrays)]

    return measure
