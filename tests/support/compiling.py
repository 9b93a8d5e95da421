"""Makes compiling cheap, since it is most of the suite's time and the programs are tiny. Counts it, too."""

import contextlib
import functools
import gc
import os

import jax
import jaxlib
from jax._src.interpreters import mlir


def compile_quickly():
    """Call before JAX first computes. Subprocesses inherit the settings."""
    flags = ["--xla_cpu_parallel_codegen_split_count=1"]
    # XLA's older emitters compile three times as fast. A jaxlib that has dropped them aborts on the flag.
    if jaxlib.__version__.startswith("0.10."):
        flags.append("--xla_cpu_use_fusion_emitters=false")
    os.environ["XLA_FLAGS"] = " ".join([*flags, os.environ.get("XLA_FLAGS", "")])
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    jax.config.update("jax_disable_most_optimizations", True)
    # JAX keeps an MLIR context of over 1 MiB for each program, and each one that lives makes the next slower to set up.
    mlir.make_ir_context = functools.cache(mlir.make_ir_context)
    # Tracing makes millions of objects that the caches keep alive, so most collections find nothing.
    gc.set_threshold(100_000, 20, 100)


@contextlib.contextmanager
def compilations():
    """Gives a list that gains the name of each program that XLA compiles."""
    names = []

    def note(event, duration, fun_name="", **details):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(note)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(note)
