"""Point layers and neighbour lists, beside Open3D."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import sparsejax as sj
from benchmarks.clouds import load_scans
from benchmarks.measure import in_fresh_process, peak_memory, take_turns
from benchmarks.workloads import Figures, normal, verify
from sparsejax import nn

POINTS = 100_000


def points(folder: Path | None) -> Figures:
    for name, (scan, size) in load_scans(folder, 72).items():
        # Raw points, so several may share a voxel.
        positions = (scan[:POINTS] - scan[:POINTS].mean(0)).astype(np.float32)
        for width in (32, 64):
            yield from _against_open3d(f"{name}, {width} channels", positions, size, width)
        step = np.array([np.ptp(positions[:, 0]) + 1, 0, 0], np.float32)
        one, ten = take_turns(
            *(_layer(np.concatenate([positions + i * step for i in range(n)]), size, 32)[1] for n in (1, 10)), rounds=3
        )
        yield "ten times the points, search and layer: time", name, ten / one
        share = in_fresh_process(_measure_memory, positions, size)
        yield "neighbor_conv with its gradients: scratch over edges × 64 channels", name, share


def _layer(positions: np.ndarray, size: float, width: int) -> tuple[nn.PointConv, functools.partial[Any]]:
    layer, features = nn.PointConv(width, width, use_bias=False, rngs=nnx.Rngs(0)), normal(len(positions), width)
    nn.fit_capacities(layer, [(features, positions, positions, size)])
    run = jax.jit(lambda layer, features, inputs, outputs: layer(features, inputs, outputs, size))
    return layer, functools.partial(run, layer, features, *[jnp.asarray(positions)] * 2)


def _against_open3d(case: str, positions: np.ndarray, size: float, width: int) -> Figures:
    import open3d.ml.torch as ml3d
    import torch

    def tensor(array: Any, dtype: Any = None) -> Any:
        return torch.tensor(np.array(array, dtype))

    layer, ours = _layer(positions, size, width)
    features, kernel, plan = ours.args[1], layer.kernel[...], layer.make_plan(positions, positions, size)
    twin = ml3d.layers.SparseConv(width, width, [3, 3, 3], use_bias=False).requires_grad_(False)
    twin.kernel.copy_(tensor(kernel.transpose(2, 1, 0, 3, 4)))
    peer = functools.partial(twin, tensor(features), tensor(positions), tensor(positions), size)
    # Rounding decides the pairs that lie on a tap's border, and scans have quantised coordinates.
    agreeing = (abs(ours() - peer().numpy()).max(1) < 1e-4).mean()
    if not agreeing > 0.999:
        raise SystemExit(f"error: only {agreeing:.1%} of the rows agree with Open3D's")
    native, theirs = take_turns(ours, peer, rounds=3)
    edges = int(plan.row_splits[-1])
    print(f"  {edges} edges, {agreeing:.2%} of rows agree; ms: native {1e3 * native:.0f}, Open3D {1e3 * theirs:.0f}")
    yield "point layer with its search: speed over Open3D", case, theirs / native

    none = torch.empty(0)
    lists = (
        tensor(plan.index[:edges]),
        tensor(plan.kernel_index[:edges], np.uint8),
        none,
        tensor(plan.row_splits, np.int64),
    )
    weights, rows = tensor(kernel), tensor(features)
    sides: list[Any] = [
        lambda: sj.neighbor_conv(features, kernel, plan),
        lambda: ml3d.ops.sparse_conv(weights, rows, none, *lists),
    ]
    verify(sides[0](), sides[1]().numpy())
    native, theirs = take_turns(*sides, rounds=3)
    yield "neighbor_conv: speed over Open3D", case, theirs / native

    # Open3D offers its gradients only together. That of the kernel is wrong where an output repeats a tap.
    @functools.partial(jax.jit, static_argnums=0)
    def gradients(backend: str | None, features: jax.Array, kernel: jax.Array, plan: sj.NeighborPlan) -> Any:
        return jax.vjp(lambda x, k: sj.neighbor_conv(x, k, plan, backend=backend), features, kernel)[1](features)

    inputs = rows.requires_grad_(), weights.requires_grad_()
    out, cotangent = ml3d.ops.sparse_conv(weights, rows, none, *lists), tensor(features)
    sides = [lambda: gradients(None, features, kernel, plan), lambda: torch.autograd.grad(out, inputs, cotangent, True)]
    verify(sides[0](), (sides[1]()[0].numpy(), gradients("xla", features, kernel, plan)[1]))
    native, theirs = take_turns(*sides, rounds=3)
    yield "neighbor_conv, both gradients: speed over Open3D", case, theirs / native


def _measure_memory(positions: np.ndarray, size: float) -> float:
    plan = sj.point_plan(positions, positions, size, 3)
    arrays = normal(len(positions), 64), normal(27, 64, 64), normal(plan.capacity)

    def loss(arrays: Any, plan: sj.NeighborPlan) -> jax.Array:
        return jnp.square(
            sj.neighbor_conv(arrays[0], arrays[1], plan, edge_importance=arrays[2], normalize="output")
        ).sum()

    peak, result = peak_memory(functools.partial(jax.jit(jax.grad(loss)), arrays, plan))
    return (peak - result) / (plan.capacity * 64 * 4)
