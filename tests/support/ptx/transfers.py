"""Instructions that move data between registers, memory and threads, and those that order such moves."""

import numpy as np

from support.ptx.block import WARP
from support.ptx.memory import UNSET
from support.ptx.program import TYPES, as_list

_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum, "or": np.bitwise_or}


def _space(instruction):
    return "shared" if any(each.startswith("shared") for each in instruction.modifiers) else "global"


def load(block, instruction):
    targets, address = as_list(instruction.operands[0]), instruction.operands[1]
    if instruction.modifiers[0].startswith("param"):
        return block.put(*targets, block.bits(address))
    dtype = TYPES[instruction.type]
    values = block.read(_space(instruction), address, dtype.itemsize * len(targets)).view(dtype)
    for target, column in zip(targets, values.T, strict=True):
        block.put(target, np.ascontiguousarray(column))
    return None


def store(block, instruction):
    address, sources = instruction.operands
    data = np.stack([block.get(each, instruction.type) for each in as_list(sources)], 1).view(np.uint8)
    block.write(_space(instruction), block.addresses(address), data)


def copy_asynchronously(block, instruction):
    """From global to shared memory. `wait_group n` lands all but the last `n` groups."""
    if "commit_group" in instruction.modifiers:
        block.copies.append([])
    elif "wait_group" in instruction.modifiers:
        while len(block.copies) - 1 > int(instruction.operands[0]):
            for addresses, data, threads in block.copies.pop(0):
                block.write("shared", addresses, data, threads)
    else:
        target, source, size, *to_read = instruction.operands
        size = int(size, 0)
        wanted = _bytes_to_read(block, size, *to_read)
        assert np.isin(wanted[block.running], (0, size)).all()
        data = block.read("global", source, size, block.running & (wanted > 0))
        block.copies[-1].append((block.addresses(target), data, block.running))
        block.write("shared", block.addresses(target), np.full_like(data, UNSET))


def _bytes_to_read(block, size, operand=None):
    """Zeros fill the rest. The operand is their number, or a predicate that says to read none."""
    if operand is None:
        return np.full(block.program.threads, size)
    return np.where(block.get(operand, "pred"), 0, size) if operand.startswith("%p") else block.get(operand, "u32")


def _oriented(matrices, instruction):
    return np.ascontiguousarray(matrices.swapaxes(2, 3) if "trans" in instruction.modifiers else matrices)


def load_matrices(block, instruction):
    """Each register gets an 8×8 matrix of 16-bit numbers, two to a lane. Eight lanes name the rows of each."""
    targets, address = as_list(instruction.operands[0]), instruction.operands[1]
    rows = block.read("shared", address, 16, block.running & (block.lanes < 8 * len(targets)))
    matrices = _oriented(rows.view(np.uint16).reshape(-1, 4, 8, 8), instruction)
    for number, target in enumerate(targets):
        block.put(target, matrices[:, number].reshape(-1, 2))


def store_matrices(block, instruction):
    address, sources = instruction.operands[0], as_list(instruction.operands[1])
    matrices = np.zeros((block.program.threads // WARP, 4, 8, 8), np.uint16)
    for number, source in enumerate(sources):
        matrices[:, number] = block.get(source, "b16x2").reshape(-1, 8, 8)
    rows = _oriented(matrices, instruction).reshape(-1, 8).view(np.uint8)
    block.write("shared", block.addresses(address), rows, block.running & (block.lanes < 8 * len(sources)))


def shuffle(block, instruction):
    """Reads another lane's register, in whole warps. A lane with no partner keeps its own."""
    target, source, operand, clamp, _ = instruction.operands
    mode, by = instruction.modifiers[1], block.get(operand, "u32").astype(int) % WARP
    assert (block.get(clamp, "u32") == (0 if mode == "up" else WARP - 1)).all()
    partners = {"idx": by, "bfly": block.lanes ^ by, "up": block.lanes - by}[mode]
    block.put(target, block.bits(source)[WARP * block.warps + np.where(partners < 0, block.lanes, partners)])


def reduce_in_warps(block, instruction):
    target, source, lanes = instruction.operands
    assert (block.get(lanes, "s32") == -1).all()
    values = block.get(source, instruction.type).reshape(-1, WARP)
    block.put(target, _REDUCTIONS[instruction.modifiers[1]].reduce(values, 1).repeat(WARP))


def barrier(block, instruction):
    if "warp" not in instruction.modifiers:  # a warp's threads are never out of step here
        block.shared.barrier()


INSTRUCTIONS = {
    "bar": barrier,
    "barrier": barrier,
    "cp": copy_asynchronously,
    "ld": load,
    "ldmatrix": load_matrices,
    "redux": reduce_in_warps,
    "shfl": shuffle,
    "st": store,
    "stmatrix": store_matrices,
    # Each thread's accesses already happen in order, and so do the launches.
    **dict.fromkeys(["fence", "griddepcontrol", "prefetch"], lambda block, instruction: None),
}
