"""A kernel before and after it is compiled, and a launch of it."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

GRID_AXES = 3
_FIRST_MARK = 0x7A5C3E00


class Kernel(NamedTuple):
    """All that decides its code. Its parameters are the operands, the int32 launch arguments and the results."""

    name: str
    source: str  # a module that defines it
    operands: str  # their dtypes, with spaces between
    arguments: int
    results: str
    warps: int
    stages: int
    capability: int


class Compiled(NamedTuple):
    """The custom call that jax-triton writes for a kernel, if it is given `marks` for its grid and arguments.

    That call is described by a protocol buffer, which holds the PTX and those numbers. Each mark takes five bytes in
    it, and any other number can be written in as many, so one description serves every launch.
    """

    target: str
    typed: bool  # whether the target has the calling convention of XLA's FFI, and not the older one
    description: bytes

    def launch(self, grid: Sequence[int], arguments: Sequence[int]) -> bytes:
        """The custom call's configuration."""
        numbers, description = [*grid, *[1] * (GRID_AXES - len(grid)), *arguments], self.description
        for mark, number in zip(map(_varint, marks(len(arguments))), numbers, strict=True):
            if self.description.count(mark) != 1:
                raise RuntimeError("this jax-triton describes a launch in a way that sparsejax does not know")
            place = self.description.index(mark)
            description = description[:place] + _varint(number) + description[place + len(mark) :]
        return zlib.compress(description, level=1)


def marks(arguments: int) -> list[int]:
    """Stand-ins for the grid's axes and for so many arguments. Their bytes cannot occur in text."""
    return [_FIRST_MARK + index for index in range(GRID_AXES + arguments)]


def _varint(number: int) -> bytes:
    """Seven bits in each of five bytes, the lowest first. A byte's top bit says that another follows."""
    assert 0 <= number < 2**31
    return bytes([*(number >> shift & 0x7F | 0x80 for shift in (0, 7, 14, 21)), number >> 28])
