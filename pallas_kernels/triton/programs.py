"""The two kernels in Triton. `pallas.conv` describes their arguments."""

import triton
import triton.language as tl


@triton.jit
def _load(
    matrix: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    columns: tl.tensor,
    has_column: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    return tl.load(matrix + offsets, mask=has_row[:, None] & has_column[None, :], other=0.0)


@triton.jit
def _store(
    matrix: tl.tensor,
    rows: tl.tensor,
    has_row: tl.tensor,
    columns: tl.tensor,
    has_column: tl.tensor,
    WIDTH: tl.constexpr,
    block: tl.tensor,
) -> None:
    offsets = rows.to(tl.int64)[:, None] * WIDTH + columns[None, :]
    tl.store(matrix + offsets, block.to(matrix.dtype.element_ty), mask=has_row[:, None] & has_column[None, :])


@triton.jit
def sparsejax_gather_matmul(
    features: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    slots: tl.tensor,
    tile_taps: tl.tensor,
    tile_tap_counts: tl.tensor,
    active: tl.tensor,
    out: tl.tensor,
    LANES: tl.constexpr,
    SOURCE_ROWS: tl.constexpr,
    TARGET_ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP_INPUTS: tl.constexpr,
    GROUP_OUTPUTS: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    INPUT_BLOCKS: tl.constexpr,
    OUTPUT_BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tile, group, split = tl.program_id(0), tl.program_id(1) // OUTPUT_BLOCKS, tl.program_id(2)
    lanes = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    own_columns = tl.program_id(1) % OUTPUT_BLOCKS * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    columns, has_column = group * GROUP_OUTPUTS + own_columns, own_columns < GROUP_OUTPUTS

    count = tl.load(tile_tap_counts + tile)
    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    for step in range(count * split // SPLITS * INPUT_BLOCKS, count * (split + 1) // SPLITS * INPUT_BLOCKS):
        tap = tl.load(tile_taps + tile * TAPS + step // INPUT_BLOCKS)
        rows = tl.load(sources + tap.to(tl.int64) * LANES + lanes)
        has_row = (rows >= 0) & (rows < SOURCE_ROWS)
        if DEPTHWISE:
            factors = tl.load(weights + tap * OUTPUTS + columns, mask=has_column, other=0.0).to(tl.float32)
            total += _load(features, rows, has_row, columns, has_column, INPUTS).to(tl.float32) * factors[None, :]
        else:
            channels = step % INPUT_BLOCKS * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
            has_channel = channels < GROUP_INPUTS
            left = _load(features, rows, has_row, group * GROUP_INPUTS + channels, has_channel, INPUTS)
            right = _load(weights, tap * GROUP_INPUTS + channels, has_channel, columns, has_column, OUTPUTS)
            total = tl.dot(left, right, total, input_precision=PRECISION)

    total += tl.load(bias + columns, mask=has_column & (split == 0), other=0.0)[None, :]
    total = tl.where((tl.load(slots + lanes) < tl.load(active))[:, None], total, 0.0)
    out_rows = tl.load(targets + lanes)
    has_out_row = (out_rows >= 0) & (out_rows < TARGET_ROWS)
    _store(out, split * TARGET_ROWS + out_rows, has_out_row, columns, has_column, OUTPUTS, total)


@triton.jit
def sparsejax_pair_products(
    features: tl.tensor,
    cotangent: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    TARGET_ROWS: tl.constexpr,
    TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP_INPUTS: tl.constexpr,
    GROUP_OUTPUTS: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    INPUT_BLOCKS: tl.constexpr,
    OUTPUT_BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    block, tap, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    group = block // (INPUT_BLOCKS * OUTPUT_BLOCKS)
    own_columns = block % OUTPUT_BLOCKS * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    columns, has_column = group * GROUP_OUTPUTS + own_columns, own_columns < GROUP_OUTPUTS
    HEIGHT: tl.constexpr = 1 if DEPTHWISE else TILE_INPUTS
    channels = block // OUTPUT_BLOCKS % INPUT_BLOCKS * HEIGHT + tl.arange(0, HEIGHT)
    has_channel = channels < GROUP_INPUTS

    start, count = tl.load(starts + tap), tl.load(counts + tap)
    total = tl.zeros((HEIGHT, TILE_OUTPUTS), tl.float32)
    for first in range(split * TILE_ROWS, count, SPLITS * TILE_ROWS):
        pairs = first + tl.arange(0, TILE_ROWS)
        source_rows = tl.load(sources + start + pairs, mask=pairs < count, other=-1)
        target_rows = tl.load(targets + start + pairs, mask=pairs < count, other=-1)
        has_source = (source_rows >= 0) & (source_rows < SOURCE_ROWS)
        has_target = (target_rows >= 0) & (target_rows < TARGET_ROWS)
        right = _load(cotangent, target_rows, has_target, columns, has_column, OUTPUTS)
        if DEPTHWISE:
            left = _load(features, source_rows, has_source, columns, has_column, INPUTS)
            total += tl.sum(left.to(tl.float32) * right.to(tl.float32), 0, keep_dims=True)
        else:
            left = _load(features, source_rows, has_source, group * GROUP_INPUTS + channels, has_channel, INPUTS)
            total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)

    _store(out, (split * TAPS + tap) * GROUP_INPUTS + channels, has_channel, columns, has_column, OUTPUTS, total)
