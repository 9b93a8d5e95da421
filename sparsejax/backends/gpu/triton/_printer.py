"""Writes the jaxpr of a Pallas program as Triton source. It refuses, by name, whatever is not in `PRIMITIVES`.

Each variable of the jaxpr becomes a Triton value of the same shape and dtype.
"""

import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax

from sparsejax._core import jax_compat
from sparsejax._core.jax_compat import AbstractArray, Equation, Program
from sparsejax.backends.gpu.triton import _arithmetic
from sparsejax.backends.gpu.triton._arithmetic import DTYPES, FLOAT32, FLOATS, INTEGERS, NUMBERS, WORDS, type_of

Value = str | np.generic  # the name of a variable, or a number that is known now

_HEADER = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice
"""
_LONGEST_SHORT_OFFSET = 2**31


class Printed(NamedTuple):
    source: str
    arguments: list[int]  # the values of its launch arguments


def print_program(jaxpr: object, name: str, operands: int) -> Printed:
    """The kernel takes the program's first so many references, then the launch arguments, and then the rest."""
    printer, program = _Printer(name), Program.of(jaxpr)
    refs = [f"array{number}" for number in range(len(program.jaxpr.invars))]
    printer.run(program, refs)
    arguments = [f"argument{number}" for number in range(len(printer.arguments))]
    signature = ", ".join([*refs[:operands], *arguments, *refs[operands:]])
    kernel = "\n".join([f"@triton.jit\ndef {name}({signature}):", *printer.lines, ""])
    return Printed("\n\n".join([_HEADER, *printer.helpers.values(), kernel]), printer.arguments)


class _Printer:
    def __init__(self, kernel: str) -> None:
        self.lines: list[str] = []
        self.arguments: list[int] = []
        self.helpers: dict[str, str] = {}  # the functions that the kernel calls, by name
        self._kernel, self._numbers = kernel, itertools.count()
        self._variables: ChainMap[str, str] = ChainMap()  # by their expression, with a map for each open loop
        self._table_widths: dict[str, str] = {}

    def run(self, program: Program, operands: Sequence[Value]) -> list[Value]:
        if program.constants:
            raise self.refusal("a constant array")
        values = dict(zip(program.jaxpr.invars, operands, strict=True))

        def read(atom: Equation) -> Value:
            return atom.aval.dtype.type(atom.val) if jax_compat.is_literal(atom) else values[atom]

        for equation in program.jaxpr.eqns:
            values.update(zip(equation.outvars, self._apply(equation, list(map(read, equation.invars))), strict=True))
        return list(map(read, program.jaxpr.outvars))

    def _apply(self, equation: Equation, values: list[Value]) -> Sequence[Value]:
        name = equation.primitive.name
        if name in _STRUCTURES:
            return _STRUCTURES[name](self, equation, values)
        if name not in PRIMITIVES:
            raise self.refusal(f"the primitive {name}")
        if name == "convert_element_type" and _is_exact_number(values[0], dtype := _result(equation).dtype):
            return [dtype.type(values[0])]  # as from Python's own numbers, which have 64 bits under x64
        dtypes = [each.aval.dtype for each in equation.invars]
        if refused := set(dtypes) - set(PRIMITIVES[name]) | {_result(equation).dtype} - set(DTYPES):
            raise self.refusal(f"the primitive {name} in {refused.pop()}")
        names = map(self.name, values)
        if name in _BLOCKS:
            return [self.let(_BLOCKS[name].write(self, equation, *names))]
        if len(set(dtypes)) > 1 or equation.params.get("out_dtype") not in (None, dtypes[0]):
            raise self.refusal(f"the primitive {name} with several dtypes")
        return [self.let(_arithmetic.RULES[name].write(dtypes[0], *names))]

    def refusal(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{self._kernel} cannot be lowered to Triton: it uses {what}")

    def line(self, text: str) -> None:
        self.lines.append("    " * len(self._variables.maps) + text)

    def new_variable(self, expression: str) -> str:
        self.line(f"{(name := f'v{next(self._numbers)}')} = {expression}")
        return name

    def let(self, expression: str) -> str:
        """The name of an expression that has no effect. Triton takes time for each line, so none is repeated."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = self.new_variable(expression)
        return self._variables[expression]

    def name(self, value: Value) -> str:
        return value if isinstance(value, str) else self.let(_arithmetic.constant(value.item(), value.dtype))

    def argument(self, number: int) -> str:
        self.arguments.append(number)
        return f"argument{len(self.arguments) - 1}"

    def combiner(self, primitive: str, dtype: np.dtype) -> str:
        """A function of two numbers, for a reduction or a scan."""
        name, expression = f"{primitive}_{dtype}", _arithmetic.RULES[primitive].write(dtype, "left", "right")
        self.helpers[name] = f"@triton.jit\ndef {name}(left, right):\n    return {expression}\n"
        return name

    def address(self, ref: Value, array: AbstractArray, indices: Sequence[Value], is_matrix: bool) -> str:
        assert isinstance(ref, str)
        wide = ".to(tl.int64)" if math.prod(array.shape) > _LONGEST_SHORT_OFFSET else ""
        *rows, offset = (f"{self.name(index)}{wide}" for index in indices)
        if rows:
            (row,), width = rows, array.shape[1]
            if not is_matrix and ref not in self._table_widths:
                self._table_widths[ref] = self.argument(width)
            start = self.let(
                f"tl.mul({row}, {width if is_matrix else self._table_widths[ref]}, sanitize_overflow=False)"
            )
            offset = self.let(f"tl.add({start}, {offset}, sanitize_overflow=False)")
        return f"{ref} + {offset}"

    def loop(self, equation: Equation, values: list[Value]) -> list[Value]:
        body, fixed = Program.of(equation.params["body_jaxpr"]), equation.params["body_nconsts"]
        if not _counts_up(equation):
            raise self.refusal("a while loop that is no fori_loop")
        first, end, *start = map(self.name, values[fixed:])
        # Triton tells what a loop carries by the identity of values, so those that start alike need a copy each.
        carried = [self.new_variable(f"tl.where(True, {each}, {each})") for each in start]
        counter = f"step{next(self._numbers)}"
        self.line(f"for {counter} in range({first}, {end}):")
        self._variables = self._variables.new_child()
        _, _, *results = self.run(body, [*values[:fixed], counter, end, *carried])
        if carried:  # all at once, since one may be the old value of another
            self.line(f"{', '.join(carried)} = {', '.join(map(self.name, results))}")
        self._variables = self._variables.parents
        return [f"tl.maximum({first}, {end})", end, *carried]

    def call(self, equation: Equation, values: list[Value]) -> list[Value]:
        """A jitted function is written out in place, unless it is one of `pallas_kernels.pallas.buffers`."""
        name, array = equation.params["name"], equation.invars[0].aval if values else None
        if name == "launch_argument" and not isinstance(values[0], str):
            return [self.argument(int(values[0]))]
        if name not in _ACCESSES:
            return self.run(Program.of(equation.params["jaxpr"]), values)
        ref, *indices, mask, entries = values
        access, is_matrix = _ACCESSES[name]
        assert array is not None
        if array.dtype not in DTYPES:
            raise self.refusal(f"an array of {array.dtype}")
        address, mask, entries = self.address(ref, array, indices, is_matrix), self.name(mask), self.name(entries)
        if access == "load":
            return [self.new_variable(f"tl.load({address}, {mask}, {entries})")]
        self.line(f"tl.store({address}, {entries}, {mask})")
        return []


def _result(equation: Equation) -> AbstractArray:
    return equation.outvars[0].aval


def _is_exact_number(value: Value, dtype: np.dtype) -> bool:
    """Whether NumPy converts it as JAX does."""
    if isinstance(value, str):
        return False
    return dtype in FLOATS or (dtype in INTEGERS and value.dtype.kind in "biu" and value == value.astype(dtype))


def _counts_up(equation: Equation) -> bool:
    """Whether a `while` carries a counter and its end first, and adds 1 to the counter until it gets there."""
    condition, body = (Program.of(equation.params[each]).jaxpr for each in ("cond_jaxpr", "body_jaxpr"))
    carried = body.invars[equation.params["body_nconsts"] :]
    tests = [(each.primitive.name, each.invars, each.outvars) for each in condition.eqns]
    if equation.params["cond_nconsts"] or tests != [("lt", condition.invars[:2], condition.outvars)]:
        return False
    steps = [each for each in body.eqns if each.outvars == body.outvars[:1] and each.primitive.name == "add"]
    operands = [each.val if jax_compat.is_literal(each) else each for step in steps for each in step.invars]
    return carried[0].aval.dtype == np.int32 and operands == [carried[0], 1] and body.outvars[1] is carried[1]


def _spread(value: str, sizes: tuple[int, ...], axes: Sequence[int], shape: tuple[int, ...]) -> str:
    """Broadcasts a value whose axes have those `sizes`, and are the `axes` of `shape`."""
    if 0 < len(axes) < len(shape):
        value += f"[{', '.join(':' if axis in axes else 'None' for axis in range(len(shape)))}]"
    grows = math.prod(sizes) < math.prod(shape) or (shape and not sizes)
    return f"tl.broadcast_to({value}, {shape})" if grows else value


def _iota(printer: _Printer, equation: Equation) -> str:
    out, axis = _result(equation), equation.params["dimension"]
    return _spread(f"tl.arange(0, {out.shape[axis]}).to({type_of(out.dtype)})", (out.shape[axis],), [axis], out.shape)


def _broadcast(printer: _Printer, equation: Equation, value: str) -> str:
    sizes, axes = equation.invars[0].aval.shape, equation.params["broadcast_dimensions"]
    return _spread(value, sizes, axes, _result(equation).shape)


def _convert(printer: _Printer, equation: Equation, value: str) -> str:
    dtype, to = equation.invars[0].aval.dtype, _result(equation).dtype
    if dtype in WORDS and to.name == "bfloat16":  # XLA rounds twice, and Triton once or twice, by the GPU
        raise printer.refusal(f"the primitive convert_element_type from {dtype} to bfloat16")
    return _arithmetic.convert(value, dtype, to)


def _bitcast(printer: _Printer, equation: Equation, value: str) -> str:
    if equation.invars[0].aval.dtype.itemsize != (to := _result(equation).dtype).itemsize:
        raise printer.refusal("the primitive bitcast_convert_type between two widths")
    return _arithmetic.bitcast(value, to)


def _select(printer: _Printer, equation: Equation, which: str, *cases: str) -> str:
    if equation.invars[0].aval.dtype != bool or len(cases) != 2:
        raise printer.refusal("the primitive select_n with no choice of two")
    return f"tl.where({which}, {cases[1]}, {cases[0]})"


def _reduction(primitive: str) -> Callable[[_Printer, Equation, str], str]:
    def write(printer: _Printer, equation: Equation, value: str) -> str:
        for axis in sorted(equation.params["axes"], reverse=True):
            value = f"tl.reduce({value}, {axis}, {printer.combiner(primitive, _result(equation).dtype)})"
        return value

    return write


def _cumsum(printer: _Printer, equation: Equation, value: str) -> str:
    if equation.params["reverse"]:
        raise printer.refusal("the primitive cumsum in reverse")
    return (
        f"tl.associative_scan({value}, {equation.params['axis']}, {printer.combiner('add', _result(equation).dtype)})"
    )


def _dot(printer: _Printer, equation: Equation, left: str, right: str) -> str:
    (left_axes, right_axes), (batch, _) = equation.params["dimension_numbers"]
    first, second = (each.aval for each in equation.invars)
    if batch or len(left_axes) != 1 or (first.ndim, second.ndim) != (2, 2) or first.dtype != second.dtype:
        raise printer.refusal("the primitive dot_general for no product of two matrices of one dtype")
    if (sums := _result(equation).dtype) != (np.int32 if first.dtype == np.int8 else np.float32):
        raise printer.refusal(f"the primitive dot_general with sums in {sums}")
    if isinstance(precisions := equation.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        raise printer.refusal("the primitive dot_general with an algorithm")
    left, right = left if left_axes[0] else f"tl.trans({left})", f"tl.trans({right})" if right_axes[0] else right
    precision = "ieee" if lax.Precision.HIGHEST in (precisions or ()) else "tf32"
    return f"tl.dot({left}, {right}, input_precision={precision!r}, out_dtype={type_of(sums)})"


class _BlockRule(NamedTuple):
    dtypes: tuple[np.dtype, ...]
    write: Callable[..., str]  # from the printer, the equation and its operands' names to an expression


_BLOCKS = {
    "program_id": _BlockRule((), lambda printer, equation: f"tl.program_id({equation.params['axis']})"),
    "iota": _BlockRule((), _iota),
    "broadcast_in_dim": _BlockRule(DTYPES, _broadcast),
    "transpose": _BlockRule(DTYPES, lambda printer, equation, x: f"tl.permute({x}, {equation.params['permutation']})"),
    "stop_gradient": _BlockRule(DTYPES, lambda printer, equation, value: value),
    "convert_element_type": _BlockRule(DTYPES, _convert),
    "bitcast_convert_type": _BlockRule(NUMBERS, _bitcast),
    "select_n": _BlockRule(DTYPES, _select),
    "reduce_sum": _BlockRule((FLOAT32, *WORDS), _reduction("add")),
    "reduce_max": _BlockRule(NUMBERS, _reduction("max")),
    "reduce_min": _BlockRule(NUMBERS, _reduction("min")),
    "cumsum": _BlockRule(WORDS, _cumsum),
    "dot_general": _BlockRule((*FLOATS, np.dtype(np.int8)), _dot),
}
_STRUCTURES: dict[str, Callable[[_Printer, Equation, list[Value]], list[Value]]] = {
    "jit": _Printer.call,
    "while": _Printer.loop,
    "custom_jvp_call": lambda printer, equation, values: printer.run(Program.of(equation.params["call_jaxpr"]), values),
}
_ACCESSES = {
    "load_from_matrix": ("load", True),
    "load_from_table": ("load", False),
    "store_in_matrix": ("store", True),
    "store_in_table": ("store", False),
}
# Each with the dtypes that its operands may have. A program may also hold `jit`, `custom_jvp` and `fori_loop`.
PRIMITIVES = {name: rule.dtypes for rules in (_arithmetic.RULES, _BLOCKS) for name, rule in rules.items()}
