"""Matrix products: `mma` by each warp, from registers, and `wgmma` by each four warps, from shared memory too.

A warp holds 16 rows of the left matrix and of the sums. Each of its registers is a *fragment*: 8 rows, with four lanes
side by side in each.
"""

import numpy as np

from support.ptx.block import WARP
from support.ptx.memory import Fault
from support.ptx.program import TYPES

_DEPTH_BYTES = 32  # of a row of either matrix, in one instruction
_WARPGROUP = 4
_SWIZZLE_BYTES = {0: 16, 1: 128, 2: 64, 3: 32}


def multiply_in_warps(block, instruction):
    sums, left, right, addends = instruction.operands
    sums_type, kind = instruction.types[:2]
    columns = np.concatenate(_fragments(block, right, kind), 2)
    _accumulate(block, sums, _left_matrix(block, left, kind) @ columns.swapaxes(1, 2), addends, sums_type)


def multiply_in_warpgroups(block, instruction):
    """The product is made at once. Its operands are read again when it is waited for, and must not have changed."""
    action = instruction.modifiers[0]
    if action == "commit_group":
        block.products.append([])
    elif action == "wait_group":
        while len(block.products) - 1 > int(instruction.operands[0]):
            for places, data in block.products.pop(0):
                if (block.shared.data[places] != data).any():
                    raise Fault("shared memory changed under a wgmma")
    elif action == "mma_async":
        _start_product(block, instruction)


def _start_product(block, instruction):
    (sums, left, right, adds, *flags), (sums_type, kind) = instruction.operands, instruction.types[:2]
    # After two signs come the flags for a transposed left matrix, unless that is in registers, and right one.
    assert flags[:2] in ([], ["1", "1"])
    left_transposed, right_transposed = (int(each) for each in ["0", "0", *flags[2:]][-2:])
    groups = range(block.program.threads // (WARP * _WARPGROUP))

    def from_shared(descriptor, group, rows, transposed):
        places = _described(int(block.bits(descriptor)[group * WARP * _WARPGROUP]), rows, kind, transposed)
        block.shared.check_settled(places)
        block.products[-1].append((places, block.shared.data[places]))
        return _numbers(block.shared.data[places].reshape(rows, -1), kind)

    if isinstance(left, list):
        rows = _left_matrix(block, left, kind)
    else:
        rows = np.concatenate(
            [from_shared(left, each, 64, left_transposed).reshape(_WARPGROUP, 16, -1) for each in groups]
        )
    columns = np.stack([from_shared(right, each, 2 * len(sums), right_transposed) for each in groups]).repeat(
        _WARPGROUP, 0
    )
    _accumulate(block, sums, rows @ columns.swapaxes(1, 2), sums if block.get(adds, "pred")[0] else None, sums_type)


def _described(descriptor, rows, kind, transposed):
    """The places `[rows, depth, bytes]` in shared memory of the matrix that a descriptor names."""
    start, leading, stride = ((descriptor >> shift & 0x3FFF) << 4 for shift in (0, 16, 32))
    width, size = _SWIZZLE_BYTES[descriptor >> 62], TYPES[kind].itemsize
    row, depth = np.arange(rows)[:, None], np.arange(_DEPTH_BYTES // size)[None]
    # The matrix is made of atoms of eight lines, each `width` bytes long.
    line, byte = (depth, row * size) if transposed else (row, depth * size)
    next_lines, next_bytes = (leading, stride) if transposed and width == 16 else (stride, leading)
    places = start + line % 8 * width + byte % width + line // 8 * next_lines + byte // width * next_bytes
    swizzled = places ^ (places >> 7 & width // 16 - 1) << 4
    return swizzled[..., None] + np.arange(size)


def _numbers(data, kind):
    if kind == "tf32":  # the hardware ignores the last 13 bits
        data = data.view(np.uint32) & 0xFFFFE000
    return data.view(TYPES[kind]).astype(np.float64)


def _fragments(block, registers, kind):
    """Each as `[warps, 8, depth]`."""
    return [_numbers(block.get(each, "b32"), kind).reshape(block.program.threads // WARP, 8, -1) for each in registers]


def _left_matrix(block, registers, kind):
    """`[warps, 16, depth]`, from fragments that go down and then across."""
    fragments = _fragments(block, registers, kind)
    return np.concatenate([np.concatenate(fragments[half::2], 2) for half in range(2)], 1)


def _accumulate(block, registers, products, addends, kind):
    """A lane holds two adjacent columns of each 8×8 block of the `products [warps, 16, columns]`, going down first."""
    by_register = (
        products.reshape(len(products), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4).reshape(len(registers), -1)
    )
    if addends is not None:
        by_register = by_register + np.stack([block.get(each, kind) for each in addends])
    for register, values in zip(registers, by_register.astype(TYPES[kind]), strict=True):
        block.put(register, values)


INSTRUCTIONS = {"mma": multiply_in_warps, "wgmma": multiply_in_warpgroups}
