"""How work is cut into tiles and chunks."""

import jax
import numpy as np
import pytest

from pallas_kernels.chunks import Chunks
from pallas_kernels.schedule import Segments
from pallas_kernels.tiles import conv_tiling, pair_tiling


@pytest.mark.parametrize(
    ("channels", "inputs", "outputs"),
    [
        (4, 16, (16, 0)),
        (20, 32, (32, 0)),
        (48, 64, (32, 16)),
        (96, 32, (64, 32)),
        (192, 64, (64, 32)),
        (256, 64, (128, 0)),
    ],
)
def test_widths_follow_the_layers(channels, inputs, outputs):
    tiling = conv_tiling(np.float16, (27, channels, channels), 1, 100_000, 90, {})
    assert (tiling.inputs, (tiling.outputs, tiling.more_outputs)) == (inputs, outputs)


def test_no_split_makes_more_chunks_than_a_launch_can_have():
    assert pair_tiling(np.float16, (125, 64, 64), 1, 10**6, 90, {"splits": 2048}).splits == 524  # 65,500 chunks


def test_tiles_are_tall_where_enough_remain():
    heights = [conv_tiling(np.float16, (27, 64, 64), 1, rows, 90, {}).rows for rows in (5_000, 20_000)]
    assert heights == [64, 128]


@pytest.mark.parametrize(
    ("counts", "spare", "longest"),
    [([1000, 10, 0, 10], 4, 210), ([0, 0, 0], 2, 0), ([11, 11, 11], 0, 11), ([11, 11, 11], 3, 11), ([95], 9, 10)],
)
def test_chunks_hold_each_entry_once_and_none_is_long(counts, spare, longest):
    starts = np.cumsum([7, *counts[:-1]], dtype=np.int32)
    chunks = Chunks(Segments(starts, np.int32(counts)), 10, spare)
    owners, firsts, sizes = jax.device_get(jax.vmap(chunks.entries_of)(np.arange(len(counts) + spare, dtype=np.int32)))
    for segment, (start, count) in enumerate(zip(starts, counts, strict=True)):
        first, number = map(int, chunks.chunks_of(np.int32(segment)))
        own = range(first, first + number)
        assert all(owners[each] == segment for each in own)
        assert [entry for each in own for entry in range(firsts[each], firsts[each] + sizes[each])] == [
            *range(start, start + count)
        ]
    assert (sizes.sum(), sizes.max()) == (sum(counts), longest)
