"""Attention beside torch's, and Point Transformer V3, with patches of 1,024."""

import functools
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

import sparsejax as sj
from benchmarks.clouds import load_clouds
from benchmarks.measure import in_fresh_process, process_peak, take_turns
from benchmarks.networks import INPUTS
from benchmarks.workloads import Figures, from_coordinates, normal, verify
from sparsejax import nn
from sparsejax.models import PointTransformerV3

PATCH = 1024
HEADS = ((2, 16), (8, 16), (4, 32), (2, 64))  # how many, and their depth
ORDERS = ("z", "z-trans", "hilbert", "hilbert-trans")


def attention(folder: Path | None) -> Figures:
    """On the first cloud, which is the sweep if there is one."""
    cloud, coords = next(iter(load_clouds(folder).items()))
    for heads, depth in HEADS:
        forward, theirs, both, their_both = _beside_torch(coords[: len(coords) // PATCH * PATCH], heads, depth)
        yield "attention, forward: speed over torch", f"{heads} heads of {depth}", theirs / forward
        yield "attention, forward and backward: speed over torch", f"{heads} heads of {depth}", their_both / both

    seconds, peak = in_fresh_process(_whole_sweep, coords)
    tenth = coords[np.argsort(np.square(coords - np.median(coords, 0)).sum(1), kind="stable")[: len(coords) // 10]]
    step = (np.ptp(tenth, axis=0).max() // 16 + 2) * 16  # so that no stage has a site or a neighbour in two copies
    ten = np.concatenate([tenth + step * np.array([i % 4, i // 4, 0], np.int32) for i in range(10)])
    small, large = take_turns(*map(_forward_pass, (tenth, ten)), rounds=3)
    print(f"  PointTransformerV3 on {cloud}, {len(coords)} voxels: {seconds:.1f} s")
    yield "PointTransformerV3, forward: the whole process's peak in GB", "", peak / 1e9
    yield "PointTransformerV3, ten times the rows: time", "", large / small


def transformer(coords: np.ndarray) -> Figures:
    sides = [_forward_pass(coords, dtype) for dtype in (None, jnp.bfloat16)]
    wide, half = take_turns(*sides, rounds=3, patience=40)
    print(f"  PointTransformerV3: float32 {wide:.2f} s, bfloat16 {half:.2f} s")
    yield "PointTransformerV3, forward in bfloat16: speed over float32", "", wide / half


def _beside_torch(coords: np.ndarray, heads: int, depth: int) -> list[float]:
    """Torch gets its patches ready, in the layout that it likes best. Ours gathers them by itself."""
    import torch

    grid = sj.make_grid(coords)
    groups, order = sj.patch_groups(grid, PATCH), np.asarray(sj.serialize(grid))
    *inputs, cotangent = (normal(len(coords), heads, depth) for _ in range(4))
    query, key, value = inputs

    def as_patches(rows: jax.Array) -> np.ndarray:
        return np.ascontiguousarray(np.asarray(rows)[order].reshape(-1, PATCH, heads, depth).swapaxes(1, 2))

    *patches, patch_cotangent = (torch.tensor(as_patches(each), requires_grad=True) for each in (*inputs, cotangent))
    torch_forward = functools.partial(torch.nn.functional.scaled_dot_product_attention, *patches)

    def torch_both() -> Any:
        out = torch_forward()
        return out.detach(), torch.autograd.grad(out, patches, patch_cotangent)

    verify(jax.tree.map(as_patches, _both_passes(inputs, cotangent, groups)), jax.tree.map(np.asarray, torch_both()))
    return take_turns(
        lambda: sj.attention(query, key, value, groups),
        torch.no_grad()(torch_forward),
        functools.partial(_both_passes, inputs, cotangent, groups),
        torch_both,
    )


@jax.jit
def _both_passes(inputs: list[jax.Array], cotangent: jax.Array, groups: sj.Groups) -> Any:
    out, pullback = jax.vjp(functools.partial(sj.attention, groups=groups), *inputs)
    return out, pullback(cotangent)


def scannet_model(dtype: DTypeLike | None = None) -> PointTransformerV3:
    """Upstream's for ScanNet."""
    down, up = (PATCH,) * 5, (PATCH,) * 4
    model = PointTransformerV3(
        INPUTS, order=ORDERS, enc_patch_size=down, dec_patch_size=up, dtype=dtype, rngs=nnx.Rngs(0)
    )
    model.eval()
    return model


def with_exact_capacities(model: PointTransformerV3, coords: np.ndarray) -> PointTransformerV3:
    rows = {f"enc.enc{s}.down.pool": len(np.unique(coords >> s, axis=0)) for s in range(1, 5)}
    return nn.set_capacities(model, rows)


def _forward_pass(coords: np.ndarray, dtype: DTypeLike | None = None) -> functools.partial[Any]:
    return from_coordinates(with_exact_capacities(scannet_model(dtype), coords), normal(len(coords), INPUTS), coords)


def _whole_sweep(coords: np.ndarray) -> tuple[float, int]:
    """The seconds of a forward pass, and the peak of a process that also fits and compiles the model."""
    features = normal(len(coords), INPUTS)
    run = from_coordinates(nn.fit_capacities(scannet_model(), [sj.sparse_tensor(features, coords)]), features, coords)
    if not np.isfinite(run()).all():
        raise SystemExit("error: PointTransformerV3 gives a number that is not finite")
    start = time.perf_counter()
    run().block_until_ready()
    return time.perf_counter() - start, process_peak()
