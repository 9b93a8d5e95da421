"""The two kernels in Triton. `pallas.conv` has their arguments, but `taps`, `starts` and `counts` are the chunks'."""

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
def _columns(
    group: tl.tensor, first: tl.tensor, SIZE: tl.constexpr, GROUP_OUTPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    own = first + tl.arange(0, SIZE)
    return group * GROUP_OUTPUTS + own, own < GROUP_OUTPUTS


@triton.jit
def sparsejax_gather_matmul(
    features: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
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
    MORE_OUTPUTS: tl.constexpr,
    INPUT_BLOCKS: tl.constexpr,
    OUTPUT_BLOCKS: tl.constexpr,
    SPLITS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    tile, group, split = tl.program_id(0), tl.program_id(1) // OUTPUT_BLOCKS, tl.program_id(2)
    lanes = tile * TILE_ROWS + tl.arange(0, TILE_ROWS)
    first_column = tl.program_id(1) % OUTPUT_BLOCKS * (TILE_OUTPUTS + MORE_OUTPUTS)
    columns, has_column = _columns(group, first_column, TILE_OUTPUTS, GROUP_OUTPUTS)
    total = tl.zeros((TILE_ROWS, TILE_OUTPUTS), tl.float32)
    if MORE_OUTPUTS:
        more_columns, has_more = _columns(group, first_column + TILE_OUTPUTS, MORE_OUTPUTS, GROUP_OUTPUTS)
        more = tl.zeros((TILE_ROWS, MORE_OUTPUTS), tl.float32)

    steps = tl.load(tile_tap_counts + tile)
    for count in range(steps * split // SPLITS * INPUT_BLOCKS, steps * (split + 1) // SPLITS * INPUT_BLOCKS):
        step = count // INPUT_BLOCKS
        tap = tl.load(tile_taps + tile * TAPS + step)
        rows = tl.load(sources + tl.cast(step, tl.int64) * LANES + lanes)
        has_row = (rows >= 0) & (rows < SOURCE_ROWS)
        if DEPTHWISE:
            factors = tl.load(weights + tap * OUTPUTS + columns, mask=has_column, other=0.0).to(tl.float32)
            total += _load(features, rows, has_row, columns, has_column, INPUTS).to(tl.float32) * factors[None, :]
        else:
            channels = count % INPUT_BLOCKS * TILE_INPUTS + tl.arange(0, TILE_INPUTS)
            has_channel = channels < GROUP_INPUTS
            left = _load(features, rows, has_row, group * GROUP_INPUTS + channels, has_channel, INPUTS)
            right = _load(weights, tap * GROUP_INPUTS + channels, has_channel, columns, has_column, OUTPUTS)
            total = tl.dot(left, right, total, input_precision=PRECISION)
            if MORE_OUTPUTS:
                rest = _load(weights, tap * GROUP_INPUTS + channels, has_channel, more_columns, has_more, OUTPUTS)
                more = tl.dot(left, rest, more, input_precision=PRECISION)

    is_active = (lanes < tl.load(active))[:, None]
    target_rows = tl.load(targets + lanes)
    out_rows, has_out_row = split * TARGET_ROWS + target_rows, (target_rows >= 0) & (target_rows < TARGET_ROWS)
    total += tl.load(bias + columns, mask=has_column & (split == 0), other=0.0)[None, :]
    _store(out, out_rows, has_out_row, columns, has_column, OUTPUTS, tl.where(is_active, total, 0.0))
    if MORE_OUTPUTS:
        more += tl.load(bias + more_columns, mask=has_more & (split == 0), other=0.0)[None, :]
        _store(out, out_rows, has_out_row, more_columns, has_more, OUTPUTS, tl.where(is_active, more, 0.0))


@triton.jit
def sparsejax_pair_products(
    features: tl.tensor,
    cotangent: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    taps: tl.tensor,
    starts: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    SOURCE_ROWS: tl.constexpr,
    TARGET_ROWS: tl.constexpr,
    FORWARD_TAPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP_INPUTS: tl.constexpr,
    GROUP_OUTPUTS: tl.constexpr,
    DEPTHWISE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_INPUTS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    MORE_OUTPUTS: tl.constexpr,
    INPUT_BLOCKS: tl.constexpr,
    OUTPUT_BLOCKS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = OUTPUTS // GROUP_OUTPUTS * INPUT_BLOCKS * OUTPUT_BLOCKS
    block, chunk = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS
    group = block // (INPUT_BLOCKS * OUTPUT_BLOCKS)
    HEIGHT: tl.constexpr = 1 if DEPTHWISE else TILE_INPUTS
    channels = block // OUTPUT_BLOCKS % INPUT_BLOCKS * HEIGHT + tl.arange(0, HEIGHT)
    has_channel = channels < GROUP_INPUTS
    first_column = block % OUTPUT_BLOCKS * (TILE_OUTPUTS + MORE_OUTPUTS)
    columns, has_column = _columns(group, first_column, TILE_OUTPUTS, GROUP_OUTPUTS)
    total = tl.zeros((HEIGHT, TILE_OUTPUTS), tl.float32)
    if MORE_OUTPUTS:
        more_columns, has_more = _columns(group, first_column + TILE_OUTPUTS, MORE_OUTPUTS, GROUP_OUTPUTS)
        more = tl.zeros((HEIGHT, MORE_OUTPUTS), tl.float32)

    start, count = tl.load(starts + chunk), tl.load(counts + chunk)
    is_forward = tl.load(taps + chunk) < FORWARD_TAPS
    for first in range(0, count, TILE_ROWS):
        pairs = first + tl.arange(0, TILE_ROWS)
        tails = tl.load(sources + start + pairs, mask=pairs < count, other=-1)
        heads = tl.load(targets + start + pairs, mask=pairs < count, other=-1)
        source_rows, target_rows = tl.where(is_forward, tails, heads), tl.where(is_forward, heads, tails)
        has_source = (source_rows >= 0) & (source_rows < SOURCE_ROWS)
        has_target = (target_rows >= 0) & (target_rows < TARGET_ROWS)
        right = _load(cotangent, target_rows, has_target, columns, has_column, OUTPUTS)
        if DEPTHWISE:
            left = _load(features, source_rows, has_source, columns, has_column, INPUTS)
            total += tl.sum(left.to(tl.float32) * right.to(tl.float32), 0, keep_dims=True)
        else:
            left = _load(features, source_rows, has_source, group * GROUP_INPUTS + channels, has_channel, INPUTS)
            total = tl.dot(tl.trans(left), right, total, input_precision=PRECISION)
            if MORE_OUTPUTS:
                rest = _load(cotangent, target_rows, has_target, more_columns, has_more, OUTPUTS)
                more = tl.dot(tl.trans(left), rest, more, input_precision=PRECISION)

    _store(out, chunk * GROUP_INPUTS + channels, has_channel, columns, has_column, OUTPUTS, total)
    if MORE_OUTPUTS:
        _store(out, chunk * GROUP_INPUTS + channels, has_channel, more_columns, has_more, OUTPUTS, more)
