"""Instructions in which each thread computes from its own registers."""

import numpy as np

from support.ptx.program import TYPES

_RELATIONS = {
    **dict.fromkeys(["lt", "lo"], np.less),
    **dict.fromkeys(["le", "ls"], np.less_equal),
    **dict.fromkeys(["gt", "hi"], np.greater),
    **dict.fromkeys(["ge", "hs"], np.greater_equal),
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
}
_ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_U = np.uint64


def _sources(block, instruction):
    return [block.get(each, instruction.type) for each in instruction.operands[1:]]


def _elementwise(function):
    """For an instruction whose result and sources all have its one type."""

    def run(block, instruction):
        assert not {"rm", "rp", "rz", "sat"} & set(instruction.modifiers), "only rounding to nearest is simulated"
        sources = _sources(block, instruction)
        block.put(instruction.operands[0], function(*sources).astype(sources[0].dtype))

    return run


def _extreme(keeping_nan, dropping_nan):
    def run(block, instruction):
        value = (keeping_nan if "NaN" in instruction.modifiers else dropping_nan)(*_sources(block, instruction))
        block.put(instruction.operands[0], np.maximum(value, 0) if "relu" in instruction.modifiers else value)

    return run


def _fused(a, b, c):
    return a.astype(np.float64) * b.astype(np.float64) + c.astype(np.float64)


def _divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b  # integers round toward zero


def _wide(values):
    return values.astype(np.int64 if values.dtype.kind == "i" else _U)


def multiply(block, instruction):
    """`mul`, and `mad`, which adds a third source. Integers keep the low half of the product, the high one, or both."""
    target, *sources = instruction.operands
    a, b = (block.get(each, instruction.type) for each in sources[:2])
    if a.dtype.kind not in "iu":
        return block.put(target, a * b)
    product = _wide(a) * _wide(b)
    if "hi" in instruction.modifiers:
        assert a.itemsize < 8
        product >>= 8 * a.itemsize
    return block.put(target, product.astype(_U) + sum(map(block.bits, sources[2:])))


def shift(block, instruction):
    """Both NumPy and PTX shift everything out if the count is too large."""
    target, value, count = instruction.operands
    wide = _wide(block.get(value, instruction.type))
    direction = np.left_shift if instruction.name == "shl" else np.right_shift
    block.put(target, direction(wide, block.get(count, "u32").astype(wide.dtype)))


def funnel_shift(block, instruction):
    low, high, count = map(_wide, _sources(block, instruction))
    count = count % 32 if "wrap" in instruction.modifiers else np.minimum(count, 32)
    both = high << 32 | low
    block.put(instruction.operands[0], both << count >> 32 if "l" in instruction.modifiers else both >> count)


def extract_bits(block, instruction):
    target, source, *field = instruction.operands
    start, length = (block.get(each, "u8").astype(np.int64) for each in field)
    value = block.get(source, instruction.type).astype(np.int64) >> start & (1 << length) - 1
    block.put(target, value - (value >> length - 1 << length) if instruction.type[0] == "s" else value)


def insert_bits(block, instruction):
    target, new, old, *field = instruction.operands
    start, length = (block.get(each, "u8").astype(_U) for each in field)
    mask = (_U(1) << length) - _U(1) << start
    block.put(target, block.bits(old) & ~mask | block.bits(new) << start & mask)


def permute_bytes(block, instruction):
    """Each nibble of the selector picks one of eight bytes, or with its top bit that byte's sign."""
    assert instruction.modifiers == ["b32"]
    low, high, selector = _sources(block, instruction)
    nibbles = selector[:, None] >> 4 * np.arange(4) & 15
    chosen = np.take_along_axis(np.stack([low, high], 1).view(np.uint8), nibbles & 7, 1)
    block.put(instruction.operands[0], np.where(nibbles & 8, (chosen >> 7) * 255, chosen).astype(np.uint8))


def move(block, instruction):
    """With a vector on either side, it splits a register into equal parts or joins them."""
    target, source = instruction.operands
    if not isinstance(target, list) and not isinstance(source, list):
        return block.put(target, block.bits(source))
    parts = target if isinstance(target, list) else source
    width = 8 * TYPES[instruction.type].itemsize // len(parts)
    if parts is source:
        return block.put(target, sum(block.bits(each) % 2**width << place * width for place, each in enumerate(parts)))
    whole = block.bits(source)
    for place, part in enumerate(parts):
        block.put(part, (whole >> place * width) % 2**width)
    return None


def select(block, instruction):
    target, if_true, if_false, predicate = instruction.operands
    block.put(target, np.where(block.get(predicate, "pred"), block.bits(if_true), block.bits(if_false)))


def compare(block, instruction):
    """A relation that ends in "u" also holds if a source is NaN. A pair of numbers sets a pair of predicates.

    A third source is a predicate, which the second modifier joins to the result.
    """
    a, b = (block.get(each, instruction.type) for each in instruction.operands[1:3])
    relation = instruction.modifiers[0]
    unordered = (a != a) | (b != b)
    if relation in ("nan", "num"):
        holds = unordered == (relation == "nan")
    else:
        holds = _RELATIONS[relation[:2]](a, b) | (unordered & relation.endswith("u"))
    for predicate in instruction.operands[3:]:
        join = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}[instruction.modifiers[1]]
        holds = join(holds.T, block.get(predicate, "pred")).T
    for target, each in zip(instruction.operands[0].split("|"), holds.reshape(len(a), -1).T, strict=True):
        block.put(target, each)


def convert(block, instruction):
    (to, source), (target, *operands) = instruction.types, instruction.operands
    values = [block.get(each, source) for each in operands]
    if to.endswith("x2"):  # the first source is the high half
        return block.put(target, np.stack(values[::-1], 1).astype(TYPES[to[:-2]]))
    assert not ("f" in to and "sat" in instruction.modifiers), "saturating a float is not simulated"
    (value,) = values
    if to == "tf32":
        return block.put(target, value.view(np.uint32) + 0x1000 & 0xFFFFE000)
    for mode in set(instruction.modifiers) & set(_ROUNDINGS):
        value = _ROUNDINGS[mode](value)
    if "f" not in to and ("f" in source or "sat" in instruction.modifiers):
        limits = np.iinfo(TYPES[to])
        value = np.clip(np.nan_to_num(value.astype(np.float64)), limits.min, limits.max)
    return block.put(target, value.astype(TYPES[to]))


INSTRUCTIONS = {
    "abs": _elementwise(np.abs),
    "add": _elementwise(np.add),
    "and": _elementwise(np.bitwise_and),
    "bfe": extract_bits,
    "bfi": insert_bits,
    "clz": _elementwise(lambda word: 32 - np.frexp(word.astype(np.float64))[1]),
    "cvt": convert,
    "cvta": move,
    "div": _elementwise(_divide),
    "ex2": _elementwise(np.exp2),
    "fma": _elementwise(_fused),
    "lg2": _elementwise(np.log2),
    "mad": multiply,
    "max": _extreme(np.maximum, np.fmax),
    "min": _extreme(np.minimum, np.fmin),
    "mov": move,
    "mul": multiply,
    "neg": _elementwise(np.negative),
    "not": _elementwise(np.invert),
    "or": _elementwise(np.bitwise_or),
    "popc": _elementwise(np.bitwise_count),
    "prmt": permute_bytes,
    "rcp": _elementwise(np.reciprocal),
    "rem": _elementwise(np.fmod),
    "rsqrt": _elementwise(lambda value: 1 / np.sqrt(value)),
    "selp": select,
    "setp": compare,
    "shf": funnel_shift,
    "shl": shift,
    "shr": shift,
    "sub": _elementwise(np.subtract),
    "xor": _elementwise(np.bitwise_xor),
}
