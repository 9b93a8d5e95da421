"""A process that compiles kernels with jax-triton. It reads one on each line, and answers with a line, in JSON."""

import base64
import gc
import json
import linecache
import os
import sys
import threading
import time
import traceback
import zlib

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.interpreters import mlir

from sparsejax._core import jax_compat
from sparsejax.backends.gpu.triton._kernel import GRID_AXES, Compiled, Kernel, marks

# Triton would write the newest PTX that its own ptxas knows, but it is JAX's that has to read it.
_PTX_VERSIONS = {80: 87, 86: 87, 87: 87, 89: 87, 90: 87, 100: 87, 103: 88, 120: 87, 121: 88}


def compile_kernel(kernel: Kernel) -> Compiled:
    module = lowered_launch(kernel).compiler_ir()
    assert isinstance(module, ir.Module)
    (main,) = module.body.operations
    (body,) = main.regions[0].blocks
    (call,) = (each.attributes for each in body if each.operation.name == "stablehlo.custom_call")
    typed = "mhlo.backend_config" in call
    configuration = ir.DictAttr(call["mhlo.backend_config"])["opaque"] if typed else call["backend_config"]
    return Compiled(call["call_target_name"].value, typed, zlib.decompress(ir.StringAttr(configuration).value_bytes))


def lowered_launch(kernel: Kernel) -> jax.stages.Lowered:
    """A program of one launch. jax-triton compiles the kernel as it lowers that."""
    import jax_triton

    numbers = marks(kernel.arguments)
    operands, results = _arrays(kernel.operands), _arrays(kernel.results)
    options: dict[str, object] = {"out_shape": results}
    if jax_triton.__version_info__ >= (0, 4):
        settings = {"ptx_version": _PTX_VERSIONS.get(kernel.capability), "enable_fp_fusion": True}
        options = {"out_type": results, "backend_options": settings}

    def launch(*arrays: jax.Array) -> list[jax.Array]:
        return jax_triton.triton_call(
            *arrays,
            *numbers[GRID_AXES:],
            kernel=_defined(kernel),
            grid=tuple(numbers[:GRID_AXES]),
            name=kernel.name,
            num_warps=kernel.warps,
            num_stages=kernel.stages,
            compute_capability=kernel.capability,
            **options,
        )

    # jax-triton's rule for dead code raises on JAX 0.12, and a launch inside a lowering rule never meets it.
    primitive = jax_compat.opaque_primitive("launch")
    mlir.register_lowering(primitive, mlir.lower_fun(lambda *arrays, results: launch(*arrays), multiple_results=True))
    program = jax.jit(lambda *arrays: primitive.bind(*arrays, results=tuple(results)))
    return program.trace(*operands).lower(lowering_platforms=("cuda",))


def _arrays(dtypes: str) -> list[jax.ShapeDtypeStruct]:
    """A kernel sees only pointers, so any shape will do."""
    return [jax.ShapeDtypeStruct((1,), np.dtype(each)) for each in dtypes.split()]


def _defined(kernel: Kernel) -> object:
    path, scope = f"<{kernel.name} {zlib.crc32(kernel.source.encode())}>", {"__name__": kernel.name}
    linecache.cache[path] = len(kernel.source), None, kernel.source.splitlines(True), path  # Triton reads the source
    exec(compile(kernel.source, path, "exec"), scope)
    return scope[kernel.name]


def _end_with(parent: int) -> None:
    """A compilation may be long, and its input's end is seen only afterwards."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def serve() -> None:
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a compiler prints is no reply
    for line in sys.stdin:
        gc.freeze()  # what is alive now is modules and caches, which no collection need go through again
        try:
            target, typed, description = compile_kernel(Kernel(*json.loads(line)))
            reply = {"target": target, "typed": typed, "description": base64.b64encode(description).decode()}
        except Exception as error:
            reply = {"error": "".join(traceback.format_exception_only(error))}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    serve()
