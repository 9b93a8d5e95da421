"""From PTX text to a list of instructions."""

import functools
import re
from typing import NamedTuple

import ml_dtypes
import numpy as np

TYPES = {
    "pred": np.dtype(np.uint8),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype(np.float32),
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{
        f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
        for letter, kind in zip("bus", "uui", strict=True)
        for size in (1, 2, 4, 8)
    },
}
_LABEL = re.compile(r"[\s{}]*([$\w]+):(?!:)")
_STATEMENT = re.compile(r"(?:@(\S+)\s+)?([\w.:]+)\s*(.*)", re.DOTALL)
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*")


class Instruction(NamedTuple):
    """Such as `@%p1 ld.global.v2.b32 {%r1, %r2}, [%rd1]`."""

    guard: str | None  # "%p1"
    name: str  # "ld"
    modifiers: list[str]  # ["global", "v2", "b32"]
    types: list[str]  # ["b32"]; one that ends in "x2" is two numbers in a register
    operands: list  # [["%r1", "%r2"], "[%rd1]"]
    text: str

    @property
    def type(self):
        return self.types[-1]


class Program(NamedTuple):
    instructions: list[Instruction]
    labels: dict[str, int]  # the index of the instruction after each
    parameters: list[str]
    threads: int


@functools.cache
def parse(ptx):
    """The module's one kernel."""
    header, body = re.sub(r"//.*", "", ptx[ptx.index(".entry ") :]).split("{", 1)
    body = re.split(r"\.section|\.file", re.sub(r"\.loc\s.*", "", body))[0]
    instructions, labels = [], {}
    for statement in body.split(";"):
        while label := _LABEL.match(statement):
            labels[label[1]], statement = len(instructions), statement[label.end() :]
        statement = statement.lstrip("{} \t\n").rstrip()
        if statement and not statement.startswith("."):  # those are declarations
            instructions.append(_instruction(statement))
    threads = int(re.search(r"\.(?:reqntid|maxntid)\s+(\d+)", header)[1])
    return Program(instructions, labels, re.findall(r"\w+_param_\d+", header), threads)


def as_list(operand):
    """The registers of a vector operand, whose braces are optional if it has only one."""
    return operand if isinstance(operand, list) else [operand]


def _instruction(text):
    guard, opcode, rest = _STATEMENT.match(text).groups()
    name, *modifiers = opcode.split(".")
    operands = [
        [register.strip() for register in each[1:-1].split(",")] if each[0] == "{" else each.strip()
        for each in _OPERAND.findall(rest)
    ]
    types = [each for each in modifiers if each.removesuffix("x2") in TYPES]
    return Instruction(guard, name, modifiers, types, operands, " ".join(text.split()))
