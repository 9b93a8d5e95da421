"""The rule that lowers a `pallas_call` whose compiler parameters are ours.

It leaves a blank custom call, and has the kernel compiled in the background while JAX goes on to the next. When the
whole program is lowered, it fills in the blanks.
"""

import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.mlir import ir
from jax.extend.pallas import GridMapping, register_lowering_rule
from jax.interpreters.mlir import LoweringRuleContext

from pallas_kernels.compiler import Compiler
from sparsejax._core import lowering_end
from sparsejax._core.jax_compat import AbstractArray
from sparsejax.backends.gpu.triton import _compiling
from sparsejax.backends.gpu.triton._kernel import Kernel
from sparsejax.backends.gpu.triton._printer import print_program

_BLANK = "sparsejax_uncompiled_kernel"
_CONFIGURATION = "mhlo.backend_config"
_UNTYPED_API = 2


class Params(NamedTuple):
    capability: int
    warps: int
    stages: int


def compiler(capability: int) -> Compiler:
    return Compiler(capability, Params)


def _lower(
    ctx: LoweringRuleContext,
    *operands: ir.Value,
    jaxpr: object,
    grid_mapping: GridMapping,
    compiler_params: Params,
    name: str,
    **unused: object,
) -> Sequence[ir.Value]:
    source, arguments = print_program(jaxpr, name, len(operands))
    inputs, outputs = _dtypes(ctx.avals_in), _dtypes(ctx.avals_out)
    capability, warps, stages = compiler_params
    kernel = Kernel(name, source, inputs, len(arguments), outputs, warps, stages, capability)
    _compiling.start(kernel)
    # JAX copies operations as it goes, so a blank itself has to say what belongs in it.
    launch = json.dumps([kernel, grid_mapping.grid, arguments])
    blank = jax.ffi.build_ffi_lowering_function(_BLANK)(ctx, *operands, launch=launch)
    module = ctx.module_context.module
    if not lowering_end.put_off(module, functools.partial(_fill_blanks, module.operation)):
        _fill_blanks(blank.operation)
    return blank.results


def _dtypes(arrays: Sequence[object]) -> str:
    return " ".join(str(each.dtype) for each in arrays if isinstance(each, AbstractArray))


def _fill_blanks(within: ir.Operation) -> None:
    blanks = []

    def note(operation: ir.Operation) -> ir.WalkResult:
        if _is_blank(operation):
            blanks.append(operation)
        return ir.WalkResult.ADVANCE

    within.walk(note)
    for blank in blanks:
        with blank.context:
            _fill(blank.attributes)


def _is_blank(operation: ir.Operation) -> bool:
    is_call = operation.name == "stablehlo.custom_call"
    return is_call and ir.StringAttr(operation.attributes["call_target_name"]).value == _BLANK


def _fill(attributes: ir.OpAttributeMap) -> None:
    fields, grid, arguments = json.loads(ir.StringAttr(ir.DictAttr(attributes[_CONFIGURATION])["launch"]).value)
    compiled = _compiling.compiled(Kernel(*fields))
    configuration = ir.StringAttr.get(compiled.launch(grid, arguments))
    attributes["call_target_name"] = ir.StringAttr.get(compiled.target)
    if compiled.typed:
        attributes[_CONFIGURATION] = ir.DictAttr.get({"opaque": configuration})
    else:
        del attributes[_CONFIGURATION]
        attributes["backend_config"] = configuration
        attributes["api_version"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _UNTYPED_API)


register_lowering_rule(Params, _lower, "gpu")
