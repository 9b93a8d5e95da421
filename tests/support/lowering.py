"""Lowers for a GPU that is not here."""

import jax


def lower_for_cuda(function, *args, gpu="NVIDIA H100"):
    with jax.sharding.use_abstract_mesh(
        jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(gpu, 132, "gpu"))
    ):
        return jax.jit(function).trace(*args).lower(lowering_platforms=("cuda",)).as_text()
