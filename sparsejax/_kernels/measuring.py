"""The convolution with the moments of its result, which a backend may take while it writes the rows."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax import ShapeDtypeStruct, lax

from sparsejax._core.affine import Statistics
from sparsejax._core.dtypes import accumulator_dtype
from sparsejax._core.sample_rows import SampleRows
from sparsejax._kernels import convolution
from sparsejax._kernels.convolution import Operands, Remake
from sparsejax._kernels.kernel import Example, Kernel
from sparsejax.backends import reference
from sparsejax.backends._backend import Call
from sparsejax.backends._settings import Settings

Measured = tuple[jax.Array, Statistics]


def _shapes(*operands: Any, groups: int) -> tuple[ShapeDtypeStruct, Statistics]:
    rows = convolution.conv_shapes(*operands[:-1], groups=groups)
    sums = ShapeDtypeStruct((1, rows.shape[1]), accumulator_dtype(rows.dtype))
    return rows, Statistics._make([sums] * len(Statistics._fields))


def _empty(results: tuple[Any, Any], *operands: Any, groups: int) -> Measured:
    *_, epilogue, _, mask = operands
    rows = convolution.empty_conv(results[0], *operands[:-1], groups=groups)
    call = Call("other", False, rows.dtype, None, (), results[1])
    return rows, reference.moments(call, rows, epilogue.fault, SampleRows(mask))


def _jvp(operands: Sequence[Any], tangents: Sequence[Any], **options: Any) -> tuple[Measured, object]:
    _, change = convolution.conv_jvp(operands[:-1], tangents[:-1], **options)
    return measured_conv(*operands, **options), (change, Statistics._make([None] * len(Statistics._fields)))


def _examples() -> Iterator[Example]:
    operands, parameters = next(iter(convolution.conv.examples()))
    edges: Any = operands[-1]
    yield (*operands, edges.target.mask()), parameters


measured_conv: Kernel[Measured] = Kernel(
    reference.measured_conv, shapes=_shapes, empty=_empty, examples=_examples, jvp=_jvp
)


def convolve_and_measure(
    operands: Operands, mask: jax.Array, remake: Remake | None, *, settings: Settings, groups: int
) -> Measured:
    """What `convolve` is to `conv`."""
    rows, statistics = convolution.with_backward_pass(measured_conv, (*operands, mask), remake, settings, groups)
    return rows, lax.stop_gradient(statistics)
