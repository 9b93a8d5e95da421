"""Lowers for a GPU or a TPU that is not here."""

import contextlib
from unittest import mock

import jax

from sparsejax.backends.gpu import _compilers
from sparsejax.backends.gpu.triton import _compiling, _kernel

HAS_OWN_LOWERING = _compilers._is_installed("jax.experimental.pallas.triton")
LOWERINGS = ["pallas", "triton"] if HAS_OWN_LOWERING else ["triton"]


def lower_for_gpu(function, *args, gpu="NVIDIA H100"):
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(gpu, 132, "gpu"))
    ):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


def lower_for_cuda(function, *args):
    """The same, where the backend `triton` needs nothing installed."""
    with stand_in_for_triton():
        return lower_for_gpu(function, *args)


@contextlib.contextmanager
def stand_in_for_triton():
    """All of our lowering runs but the compiler. Gives a list that gains each kernel that it would get."""
    kernels = []

    def compiled(kernel):
        marks = b"".join(map(_kernel._varint, _kernel.marks(kernel.arguments)))
        return _kernel.Compiled(f"triton_{kernel.name}", True, kernel.source.encode() + marks)

    with (
        mock.patch.multiple(_compiling, start=kernels.append, compiled=compiled),
        mock.patch.object(_compilers, "probe", lambda compiler: None),
        mock.patch.object(_compilers, "_is_installed", lambda module: HAS_OWN_LOWERING or "pallas" not in module),
    ):
        yield kernels


def unfit_for_tpu(function, *args):
    """Lowers for a TPU. Gives the custom calls, and the 64-bit dtypes, for which a TPU has no hardware."""
    module = jax.jit(function).trace(*args).lower(lowering_platforms=("tpu",)).compiler_ir()
    found = set()
    for operation in _operations(module.operation):
        if operation.name == "stablehlo.custom_call":
            found.add(operation.attributes["call_target_name"].value)
        found |= {dtype for dtype in ("f64", "i64") for result in operation.results if dtype in str(result.type)}
    return found


def assert_lowers_for_tpu(function, *args):
    """Directly, and by way of `jax.export`."""
    assert (found := unfit_for_tpu(function, *args)) == set(), found
    exported = jax.export.export(jax.jit(function), platforms=["tpu"])(*args)
    assert (found := unfit_for_tpu(exported.call, *args)) == set(), found


def _operations(operation):
    yield operation
    for region in operation.regions:
        for block in region:
            for inner in block:
                yield from _operations(inner.operation)
