"""Compiles for GPUs that are not here, and inspects the machine code."""

import importlib.metadata
import re
import subprocess
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.experimental import topologies
from jax.sharding import AbstractDevice, AbstractMesh, SingleDeviceSharding, use_abstract_mesh
from jax_triton import triton_lib

import sparsejax as sj
from sparsejax import models, nn, quant
from support.operations import OPERATIONS, apply

# Each generation's name, and the shared memory that a block may use.
GPUS = {80: ("NVIDIA A100", 166_912), 86: ("NVIDIA A10", 101_376), 90: ("NVIDIA H100", 232_448)}
PTXAS = next(file.locate() for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas")
KERNELS = ("sparsejax_gather_matmul", "sparsejax_pair_products")


def describe(capability):
    name, shared = GPUS[capability]
    features = "feature_extension: ACCELERATED_FEATURES" if capability >= 90 else ""
    sizes = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 49152,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "core_count": 108,
        "fpus_per_core": 128,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "memory_bandwidth": 2 * 10**12,
        "l2_cache_size": 40 << 20,
        "clock_rate_ghz": 1.5,
        "device_memory_size": 80 * 10**9,
    }
    version = f"cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10} {features} }}"
    device = " ".join(f"{key}: {value}" for key, value in sizes.items())
    platform = f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} device_description_str: "{name}"'
    return f"gpu_device_info {{ {device} {version} }} {platform}"


@pytest.fixture
def compile_for(tmp_path, monkeypatch):
    """Gives the optimised program and every PTX module, once all have passed the checks."""
    monkeypatch.setattr(triton_lib, "_JAX_TRITON_DUMP_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(triton_lib, "_COMPILED_KERNEL_CACHE", {})
    jax.clear_caches()
    jax.devices()  # discovers the plugin

    def run(capability, function, *arguments):
        name, shared = GPUS[capability]
        (device,) = topologies.get_topology_desc(
            "", "cuda", target_config=describe(capability), topology="1x1x1"
        ).devices
        shapes = jax.tree.map(
            lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=SingleDeviceSharding(device)), arguments
        )
        mesh = AbstractMesh((), (), abstract_device=AbstractDevice(name, 108, "gpu"))
        with use_abstract_mesh(mesh), warnings.catch_warnings():
            warnings.simplefilter("error", DeprecationWarning)
            lowered = jax.jit(function).lower(*shapes)
        # XLA itself refuses a Pallas kernel that needs too much shared memory.
        # The pattern leaves out Triton's pass-by-pass dump, which takes minutes.
        program = lowered.compile({"xla_dump_to": str(tmp_path / "xla"), "xla_dump_emitter_re": "ptx|^llvm"}).as_text()
        for info in tmp_path.glob("triton/*/*.compile_info"):
            assert int(info.read_text().split()[-1]) <= shared
        modules = {path: path.read_text() for path in tmp_path.rglob("*.ptx")}
        for path, ptx in modules.items():
            # XLA emulates the float atomics that a GPU lacks with compare-and-swap.
            assert not re.search(r"\b(atom|red)\.\S*(\.b?f(16|32|64)|\.cas)", ptx), f"a float atomic in {path.name}"
            if ".entry sparsejax_" in ptx:
                arch = re.search(r"\.target (\w+)", ptx)[1]
                assert arch.rstrip("a") == f"sm_{capability}"
                command = [PTXAS, "-v", f"-arch={arch}", path, "-o", path.with_suffix(".cubin")]
                report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
                assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}, report
        return program, list(modules.values())

    # Compile as users do, not as the rest of the suite does.
    jax.config.update("jax_disable_most_optimizations", False)
    with jax.default_matmul_precision(None):
        yield run


def entries(modules, kernel):
    return [body for ptx in modules for body in ptx.split(".entry ")[1:] if body.startswith(kernel)]


def compile_layer(compile_for, backend, capability, dtype, inputs, outputs, groups=1, size=3):
    rows = 100_000
    plan = jax.eval_shape(lambda c: sj.submanifold_plan(sj.make_grid(c), size), np.zeros((rows, 3), np.int32))
    shapes = [(rows, inputs), (size, size, size, inputs // groups, outputs), (rows, outputs)]

    def passes(plan, x, kernel, cotangent):
        options = {"groups": groups, "backend": backend}
        return sj.conv(x, kernel, plan, **options), sj.conv_kernel_grad(x, cotangent, plan, **options)

    _, modules = compile_for(capability, passes, plan, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    bodies = [entries(modules, kernel) for kernel in KERNELS]
    assert all(bodies)
    return [body for each in bodies for body in each]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("capability", GPUS)
@pytest.mark.parametrize("backend", ["pallas", "triton"])
def test_the_widest_tiles(compile_for, backend, capability, dtype):
    for body in compile_layer(compile_for, backend, capability, dtype, 128, 256):
        assert ("wgmma.mma_async" if capability == 90 and dtype != "float32" else "mma") in body


@pytest.mark.parametrize(("inputs", "outputs", "groups", "size"), [(3, 48, 1, 5), (48, 96, 2, 3), (96, 96, 96, 3)])
@pytest.mark.parametrize("backend", ["pallas", "triton"])
def test_odd_layers(compile_for, backend, inputs, outputs, groups, size):
    for body in compile_layer(compile_for, backend, 90, "bfloat16", inputs, outputs, groups, size):
        assert ("mma" in body) == (groups < inputs)


@pytest.mark.parametrize(
    ("capability", "inputs", "outputs", "groups", "activation"),
    [
        (80, 128, 256, 1, "relu"),
        (86, 128, 256, 1, None),
        (90, 128, 256, 1, "h_swish"),
        (90, 6, 10, 2, "relu"),
        (90, 48, 48, 48, "relu"),
    ],
)
def test_int8(compile_for, capability, inputs, outputs, groups, activation):
    plan = jax.eval_shape(lambda c: sj.submanifold_plan(sj.make_grid(c), 3), np.zeros((100_000, 3), np.int32))
    shapes = [(100_000, inputs), (3, 3, 3, inputs // groups, outputs)]
    scales = {"in_scale": 1, "kernel_scale": 1, "out_scale": activation and 9, "activation": activation or "identity"}

    def run(plan, codes, kernel):
        return quant.conv_bias_activation(codes, kernel, np.ones(outputs, np.int32), plan, **scales, groups=groups)

    _, modules = compile_for(capability, run, plan, *(jax.ShapeDtypeStruct(shape, np.int8) for shape in shapes))
    (body,) = entries(modules, KERNELS[0])
    assert bool(re.search(r"mma\S*\.s32\.s8\.s8", body)) == (groups < inputs)


def test_int8_with_a_kernel_for_each_sample(compile_for):
    def run(coords, codes, kernel):
        plan = sj.conv_transpose_plan(sj.make_grid(coords, coords[:, 0], batch_size=3), 2, capacity=64)
        return quant.batch_conv_bias_activation(codes, kernel, None, plan, in_scale=1, kernel_scale=1, out_scale=9)

    _, modules = compile_for(90, run, np.ones((32, 1), np.int32), np.ones((32, 8), "i1"), np.ones((3, 2, 8, 8), "i1"))
    assert ".s32.s8.s8" in entries(modules, KERNELS[0])[0]


@pytest.mark.parametrize("name", OPERATIONS)
def test_pools_norms_and_structure_with_their_gradients(compile_for, name):
    def loss(features, sites, mask):
        return jnp.sin(apply(OPERATIONS[name], features, sites, mask)[0]).sum()

    _, modules = compile_for(90, jax.grad(loss), np.ones((8, 2), "f"), np.ones((8, 1), np.int32), np.ones(8, bool))
    assert modules


@pytest.mark.parametrize(("capability", "dtype"), [(80, "bfloat16"), (90, "float32")])
def test_a_wide_max_pool(compile_for, capability, dtype):
    plan = jax.eval_shape(lambda c: sj.conv_plan(sj.make_grid(c), 2, stride=2), np.zeros((100_000, 3), np.int32))
    gradient = jax.grad(lambda x, plan: jnp.sin(sj.max_pool(x, plan)).sum())
    _, modules = compile_for(capability, gradient, jax.ShapeDtypeStruct((100_000, 200), dtype), plan)
    assert entries(modules, "sparsejax_gather_max") and entries(modules, "sparsejax_gather_won")


@pytest.mark.parametrize(
    ("capability", "dtype", "backend"),
    [
        (80, "float32", None),
        (86, "float16", None),
        (90, "bfloat16", None),
        (90, "float32", None),
        (90, "float32", "xla"),
    ],
)
def test_neighbour_lists_with_every_gradient(compile_for, capability, dtype, backend):
    lists = (np.zeros(size, np.int32) for size in (5000, 5000, 1001))
    plan = jax.eval_shape(lambda *lists: sj.neighbor_plan(*lists, num_inputs=900, kernel_volume=27), *lists)

    def loss(arrays, plan):
        x, kernel, edges, inputs, outputs = arrays
        weights = {"edge_importance": edges, "in_importance": inputs, "out_importance": outputs}
        return jnp.sin(sj.neighbor_conv(x, kernel, plan, **weights, normalize="output", backend=backend)).sum()

    arrays = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(900, 128), (27, 128, 256), (5000,), (900,), (1000,)]]
    _, modules = compile_for(capability, jax.grad(loss), arrays, plan)
    for kernel in (*KERNELS, "sparsejax_pair_dots"):
        assert any("mma" in body for body in entries(modules, kernel)) == (backend is None)


def test_a_point_layer_with_its_search(compile_for):
    layer = nn.PointConvTranspose(4, 8, normalize=True, capacity=128, rngs=nnx.Rngs(0))
    gradient = jax.grad(lambda layer, x, points: jnp.sin(layer(x, points, points, 0.5)).sum())
    program, modules = compile_for(90, gradient, layer, np.ones((32, 4), "f"), np.ones((32, 3), "f"))
    assert all(entries(modules, kernel) for kernel in KERNELS) and "callback" not in program


def test_the_checks_see_a_float_atomic(compile_for):
    with pytest.raises(AssertionError, match="a float atomic"):
        compile_for(90, lambda x, rows: x.at[rows].add(x), np.ones(999, "f"), np.ones(999, np.int32))


def test_a_unet_training_step(compile_for):
    model = nnx.eval_shape(lambda: models.UNet(4, 20, widths=(32, 64), blocks=1, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def step(params, rest, points, features):
        def loss(params):
            model = nnx.merge(graph, params, rest, copy=True)
            x, rows = sj.voxelize(points, features, 0.05)
            return jnp.square(model(x).gather(rows).astype(jnp.float32)).mean(), nnx.state(model, nnx.BatchStat)

        slopes, statistics = jax.grad(loss, has_aux=True)(params)
        return jax.tree.map(lambda value, slope: value - slope, params, slopes), statistics

    # Few rows, since XLA takes long to compile each large sort.
    program, modules = compile_for(90, step, params, rest, np.ones((64, 3), "f"), np.ones((64, 4), "f"))
    assert all(entries(modules, kernel) for kernel in KERNELS)
    assert not re.search(r" (while|conditional)\(|callback", program)  # nothing for the host to wait on
    # Eleven layers share five plans. Each plan has a schedule for each direction, sorted by a 32-bit mask.
    assert 0 < len(re.findall(r"= \(u32\[64\]\S*, s32\[64\]\S*\) sort\(", program)) <= 2 * 5
