"""How a problem is cut into programs. The Pallas and Triton kernels share it."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels.schedule import TILE_ROWS

_SMALLEST_DOT = 16  # Triton multiplies nothing narrower, and its sizes are powers of two
_SMALLEST_INT8_DEPTH = 32
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor
_MOST_TAP_SPLITS = 8
_MOST_PAIR_SPLITS = 64
_LEAST_SPLIT_PAIRS = 512


class _Limits(NamedTuple):
    inputs: int
    outputs: int
    stages: int


# The widest tiles, by bytes a number and compute capability. Each fits the registers and shared memory of its
# generation, which is all that has been checked: none has been timed.
_WIDEST = {
    (1, 80): _Limits(128, 128, 4),
    (1, 86): _Limits(128, 128, 3),
    (1, 90): _Limits(128, 128, 4),
    (2, 80): _Limits(64, 128, 4),
    (2, 86): _Limits(64, 128, 3),
    (2, 90): _Limits(64, 128, 4),
    (4, 80): _Limits(32, 64, 4),
    (4, 86): _Limits(32, 64, 3),
    (4, 90): _Limits(32, 64, 4),
}


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A program takes `rows` rows or pairs, by `inputs` and `outputs` channels of one group."""

    groups: int  # depthwise channels count as one group
    group_inputs: int
    group_outputs: int
    depthwise: bool
    rows: int
    inputs: int
    outputs: int
    warps: int
    stages: int
    splits: int  # partial results, which the caller adds in order

    @property
    def input_blocks(self) -> int:
        return -(-self.group_inputs // self.inputs)

    @property
    def output_blocks(self) -> int:
        return -(-self.group_outputs // self.outputs)


def conv_tiling(
    dtype: Any, kernel_shape: tuple[int, ...], groups: int, rows: int, capability: int, given: dict[str, int]
) -> Tiling:
    """Small grids split each tile's taps, to fill the chip. `given` overrides any size."""
    tiling = _tiling(dtype, kernel_shape, groups, capability, given)
    programs = -(-rows // tiling.rows) * tiling.groups * tiling.output_blocks
    splits = max(1, min(_ENOUGH_PROGRAMS // programs, kernel_shape[0] // 4, _MOST_TAP_SPLITS))
    return dataclasses.replace(tiling, splits=given.get("splits", splits))


def kernel_grad_tiling(
    dtype: Any, kernel_shape: tuple[int, ...], groups: int, pairs: int, capability: int, given: dict[str, int]
) -> Tiling:
    """Each tap's `pairs` are split as far as the partial results stay smaller than the features."""
    tiling, (taps, group_inputs, outputs) = _tiling(dtype, kernel_shape, groups, capability, given), kernel_shape
    affordable = pairs * (groups * group_inputs + outputs) // (2 * taps * group_inputs * outputs)
    splits = max(1, min(_MOST_PAIR_SPLITS, affordable, pairs // _LEAST_SPLIT_PAIRS))
    return dataclasses.replace(tiling, splits=given.get("splits", splits))


def _tiling(dtype: Any, kernel_shape: tuple[int, ...], groups: int, capability: int, given: dict[str, int]) -> Tiling:
    _, group_inputs, outputs = kernel_shape
    depthwise = group_inputs == 1 and outputs == groups
    groups = 1 if depthwise else groups
    # Other generations get sm_86's row, whose shared memory is the smallest.
    widest = _WIDEST[min(np.dtype(dtype).itemsize, 4), capability if capability in (80, 90) else 86]
    inputs, columns = (
        _cover(group_inputs, widest.inputs),
        _cover(outputs // groups, 64 if depthwise else widest.outputs),
    )
    tiling = Tiling(groups, group_inputs, outputs // groups, depthwise, TILE_ROWS, inputs, columns, 4, widest.stages, 1)
    tiling = dataclasses.replace(tiling, **given)  # type: ignore[arg-type]
    return dataclasses.replace(tiling, inputs=max(tiling.inputs, _SMALLEST_INT8_DEPTH)) if dtype == np.int8 else tiling


def _cover(channels: int, most: int) -> int:
    return min(max(1 << (channels - 1).bit_length(), _SMALLEST_DOT), most)
