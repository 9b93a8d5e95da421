"""Lowers for a GPU or a TPU that is not here."""

import jax


def lower_for_cuda(function, *args, gpu="NVIDIA H100"):
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(gpu, 132, "gpu"))
    ):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()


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
