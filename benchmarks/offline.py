"""Compiles for a GPU that is not here. Needs the packages of `.ci/gpu.txt`."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, SingleDeviceSharding, use_abstract_mesh


class Gpu(NamedTuple):
    name: str
    shared_memory: int  # the bytes that a block may use


GPUS = {
    80: Gpu("NVIDIA A100", 166_912),
    86: Gpu("NVIDIA A10", 101_376),
    89: Gpu("NVIDIA L4", 101_376),
    90: Gpu("NVIDIA H100 80GB HBM3", 232_448),
    100: Gpu("NVIDIA B200", 232_448),
    120: Gpu("NVIDIA RTX PRO 6000", 101_376),
}
_CORES = 132
# Those of an H100. For the other GPUs they change only XLA's estimates of cost.
_SIZES = {
    "threads_per_block_limit": 1024,
    "threads_per_warp": 32,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 49152,
    "registers_per_core_limit": 65536,
    "registers_per_block_limit": 65536,
    "core_count": _CORES,
    "fpus_per_core": 128,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 80 * 10**9,
}


def devices(gpu: Gpu, capability: int, count: int = 1, radix_sorts: bool = False) -> list[jax.Device]:
    jax.devices()  # discovers the plugin
    config = _target_config(gpu, capability, radix_sorts)
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=f"1x1x{count}").devices


def lower(gpu: Gpu, capability: int, function: Callable[..., Any], *arguments: Any, radix_sorts: bool = False) -> Any:
    """The arguments may be shapes. With `radix_sorts`, XLA chooses CUB's sorts as it does on the GPU itself."""
    there = SingleDeviceSharding(*devices(gpu, capability, radix_sorts=radix_sorts))
    shapes = jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape, each.dtype, sharding=there), arguments)
    with use_abstract_mesh(AbstractMesh((), (), abstract_device=AbstractDevice(gpu.name, _CORES, "gpu"))):
        return jax.jit(function).lower(*shapes)


def compile_into(folder: Path, lowered: Any, **options: object) -> Any:
    """Leaves the optimised program and its PTX in the folder."""
    # The pattern leaves out Triton's pass-by-pass dump, which takes minutes.
    return lowered.compile({"xla_dump_to": str(folder), "xla_dump_emitter_re": "ptx|^llvm", **options})


@contextlib.contextmanager
def ignoring_the_missing_gpu() -> Iterator[None]:
    """XLA asks the GPU how much scratch a radix sort needs, and so fails. That is its last step, after the dumps."""
    try:
        yield
    except jax.errors.JaxRuntimeError as error:
        if "cudaError" not in str(error):
            raise


def _target_config(gpu: Gpu, capability: int, radix_sorts: bool) -> str:
    fields = _SIZES | {
        "shared_memory_per_block_optin": gpu.shared_memory,
        "shared_memory_per_core": gpu.shared_memory + 1024,
    }
    device = " ".join(f"{key}: {value}" for key, value in fields.items())
    known = f'name: "{gpu.name}" cub_version: "3.1.2"' if radix_sorts else ""
    features = "feature_extension: ACCELERATED_FEATURES" if capability >= 90 else ""
    version = f"cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10} {features} }}"
    platform = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{gpu.name}"'
    return f"gpu_device_info {{ {device} {known} {version} }} {platform}"
