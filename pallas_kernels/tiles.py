"""How a problem is cut into programs. The Pallas and Triton kernels share it."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

_SMALLEST_DOT = 16  # Triton multiplies nothing narrower, and its sizes are powers of two
_SMALLEST_INT8_DEPTH = 32
_ENOUGH_PROGRAMS = 256  # about two for each multiprocessor
_SHORT_TILE, _TALL_TILE = 64, 128
_SUMS_FOR_FOUR_WARPS = 64 * 128  # 64 registers in each thread
_MOST_TAP_SPLITS = 8
_MOST_CHUNKS, _CHUNKS_FACTOR = 1024, 45
_LONGEST_GRID_AXIS = 65_535  # but for the first
_USUAL_NEIGHBOURS = 5  # a scan is made of surfaces, with gaps
_LEAST_CHUNK_PAIRS = 256
# What one more block costs, in channels: along the outputs a second gather, and along the inputs one more step.
_OUTPUT_BLOCK_COST, _INPUT_BLOCK_COST = 32, 8


class _Limits(NamedTuple):
    inputs: int
    outputs: int
    stages: int


# The widest tiles, by bytes a number and compute capability. Each fits the registers and shared memory of its
# generation, which is all that has been checked: none has been timed.
# Triton shares the stages out between a gather and the load of its indices, so five keep two blocks in flight.
_WIDEST = {
    (1, 80): _Limits(128, 128, 5),
    (1, 86): _Limits(64, 128, 5),
    (1, 90): _Limits(128, 128, 5),
    (2, 80): _Limits(64, 128, 5),
    (2, 86): _Limits(32, 128, 5),
    (2, 90): _Limits(64, 128, 5),
    (4, 80): _Limits(32, 64, 5),
    (4, 86): _Limits(32, 64, 5),
    (4, 90): _Limits(32, 64, 5),
}


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A program takes `rows` rows or pairs, by `inputs` and `width` channels of one group."""

    groups: int  # depthwise channels count as one group
    group_inputs: int
    group_outputs: int
    depthwise: bool
    rows: int
    inputs: int
    outputs: int
    more_outputs: int  # a second product from the same gather, or 0; so 96 channels take 64 and 32, and not 128
    warps: int
    stages: int
    splits: int = 1  # partial results, which are added in order: for each tile, or on average for each tap

    @property
    def width(self) -> int:
        return self.outputs + self.more_outputs

    @property
    def input_blocks(self) -> int:
        return -(-self.group_inputs // self.inputs)

    @property
    def output_blocks(self) -> int:
        return -(-self.group_outputs // self.width)


def conv_tiling(
    dtype: Any, kernel_shape: tuple[int, ...], groups: int, rows: int, capability: int, given: dict[str, int]
) -> Tiling:
    """Small grids split each tile's taps, to fill the chip. `given` overrides any size.

    Each tile reads the weights again, so tall tiles halve that traffic wherever enough of them remain. The height
    follows from the `rows` alone, so that all the layers of a plan share its schedule.
    """
    tile_rows = _TALL_TILE if rows >= _TALL_TILE * _ENOUGH_PROGRAMS // 2 else _SHORT_TILE
    tiling = _tiling(dtype, kernel_shape, groups, capability, {"rows": tile_rows} | given)
    programs = -(-rows // tiling.rows) * tiling.groups * tiling.output_blocks
    splits = max(1, min(_ENOUGH_PROGRAMS // programs, kernel_shape[0] // 4, _MOST_TAP_SPLITS))
    sums = tiling.rows * tiling.width * (2 if tiling.depthwise else 1)  # a pool keeps each maximum's row too
    warps = 4 if sums <= _SUMS_FOR_FOUR_WARPS else 8
    return dataclasses.replace(tiling, splits=given.get("splits", splits), warps=given.get("warps", warps))


def pair_tiling(
    dtype: Any, kernel_shape: tuple[int, ...], groups: int, pairs: int, capability: int, given: dict[str, int]
) -> Tiling:
    """For the kernels that go through the pairs, of which a tap has room for `pairs`.

    More chunks shorten each program, and each writes a matrix of partial sums. The two costs meet at a square root.
    Each tap has one more, for the pairs that are left over.
    """
    taps, group_inputs, outputs = kernel_shape
    tiling = _tiling(dtype, kernel_shape, groups, capability, {"rows": _SHORT_TILE} | given)
    chunks = min(
        _CHUNKS_FACTOR * math.sqrt(pairs * min(taps, _USUAL_NEIGHBOURS) / (group_inputs * outputs)), _MOST_CHUNKS
    )
    splits = max(1, min(1 + round(chunks / taps), pairs // _LEAST_CHUNK_PAIRS))
    return dataclasses.replace(tiling, splits=min(given.get("splits", splits), max(_LONGEST_GRID_AXIS // taps, 1)))


def block_width(channels: int, most: int) -> int:
    """A power of two that leaves little of the last block empty."""
    return _cheapest(channels, _powers_of_two(most), _INPUT_BLOCK_COST)


def _tiling(dtype: Any, kernel_shape: tuple[int, ...], groups: int, capability: int, given: dict[str, int]) -> Tiling:
    _, group_inputs, outputs = kernel_shape
    depthwise = group_inputs == 1 and outputs == groups
    groups = 1 if depthwise else groups
    # Other generations get sm_86's row, whose shared memory is the smallest.
    widest = _WIDEST[min(np.dtype(dtype).itemsize, 4), capability if capability in (80, 90) else 86]
    inputs = given.get("inputs", block_width(group_inputs, widest.inputs))
    if "outputs" in given or depthwise:
        width = given.get("outputs", block_width(outputs, 64))
    else:
        powers = _powers_of_two(widest.outputs)
        width = _cheapest(outputs // groups, [*powers, *(3 * each // 2 for each in powers[1:-1])], _OUTPUT_BLOCK_COST)
    first_product = 1 << (width.bit_length() - 1)
    return Tiling(
        *(groups, group_inputs, outputs // groups, depthwise, given["rows"]),
        inputs=max(inputs, _SMALLEST_INT8_DEPTH) if dtype == np.int8 else inputs,
        outputs=first_product,
        more_outputs=0 if depthwise else width - first_product,
        warps=given.get("warps", 4),
        stages=given.get("stages", widest.stages),
    )


def _powers_of_two(most: int) -> list[int]:
    return [_SMALLEST_DOT << shift for shift in range((most // _SMALLEST_DOT).bit_length())]


def _cheapest(channels: int, widths: list[int], block_cost: int) -> int:
    return min(widths, key=lambda width: (-(-channels // width) * (width + block_cost), -width))
