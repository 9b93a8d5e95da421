"""SpUNet and VoxelResBackbone at upstream's default widths, with the weights of their twins in spconv."""

from pathlib import Path
from typing import Any

import numpy as np
from flax import nnx

import sparsejax as sj
from benchmarks.clouds import load_clouds
from benchmarks.measure import take_turns
from benchmarks.networks import CLASSES, INPUTS
from benchmarks.workloads import Figures, from_coordinates, normal, verify
from sparsejax import interop, nn
from sparsejax.models import SpUNet, VoxelResBackbone


def models(folder: Path | None) -> Figures:
    """On the first cloud, which is the sweep if there is one."""
    import torch

    from benchmarks import spconv_models

    torch.manual_seed(0)
    cloud, coords = next(iter(load_clouds(folder).items()))
    zyx = np.ascontiguousarray(coords[:, ::-1])
    cases = [
        # Each has the extents that upstream would give it.
        (SpUNet(INPUTS, CLASSES, rngs=nnx.Rngs(0)), spconv_models.SpUNet(INPUTS, CLASSES), coords, coords.max(0) + 96),
        (
            VoxelResBackbone(INPUTS, rngs=nnx.Rngs(0)),
            spconv_models.voxel_res_backbone(INPUTS),
            zyx,
            np.add(zyx.max(0), [2, 1, 1]),
        ),
    ]
    for model, twin, sites, shape in cases:
        name, (native, theirs) = type(model).__name__, _times(model, twin, sites, shape.tolist())
        print(f"  {name} on {cloud}, {len(coords)} voxels: native {native:.2f} s, spconv {theirs:.2f} s")
        yield f"{name} forward from coordinates: speed over spconv", "", theirs / native


def _times(model: Any, twin: Any, coords: np.ndarray, shape: list[int]) -> list[float]:
    import spconv.pytorch as spconv
    import torch

    from benchmarks.spconv_peer import on_one_thread

    features = normal(len(coords), INPUTS)
    x = sj.sparse_tensor(features, coords, spatial_shape=shape)
    interop.load_state_dict(model, twin.state_dict(), source="spconv").eval()
    for norm in twin.modules():  # In evaluation mode, spconv's CPU convolutions refuse a bias.
        if isinstance(norm, torch.nn.BatchNorm1d):
            norm.eval()
    ours = from_coordinates(nn.fit_capacities(model, [x]), features, coords, spatial_shape=shape)
    rows, sites = torch.tensor(np.array(features)), torch.tensor(np.pad(coords, ((0, 0), (1, 0))))

    @torch.no_grad()
    def peer() -> Any:
        return twin(spconv.SparseConvTensor(rows, sites, shape, 1))

    def peers_table() -> Any:
        out = peer()
        return torch.cat([out.indices[:, 1:], out.features], 1)  # float32 holds these coordinates exactly

    table, grid = on_one_thread(peers_table), nnx.jit(lambda model, x: model(x).grid)(model, x)
    found = np.asarray(grid.lookup(table[:, :3].astype(np.int32)))
    if len(found) != grid.count or (found < 0).any():
        raise SystemExit(f"error: {type(model).__name__} has other output sites than spconv's")
    verify(np.asarray(ours())[found], table[:, 3:])
    return take_turns(ours, peer, rounds=3)
