"""Wrote `version_2/`. Run it only with a built checkout of commit 98c198e on `PYTHONPATH`."""

import json
import lzma
import pickle
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import flax.serialization
import jax
import numpy as np
import released_2 as released
from flax import nnx
from released_2 import RECORDED, table, tensor

import sparsejax as sj
from sparsejax import cli, data, interop, linen, models, nn, quant
from sparsejax.cli._segment import starting
from sparsejax.cli._segment.checkpoints import Checkpoints
from sparsejax.cli._segment.scene import simulate_scene

RNG = np.random.default_rng(0)
CAPACITIES = {}


def save_pickle(name, value):
    (RECORDED / f"{name}.pickle.xz").write_bytes(lzma.compress(pickle.dumps(value)))


def repeating(path, array):
    """Numbers for a variable. They repeat, so the backbone's 2.7 million compress to a few kilobytes."""
    noise, name = np.resize(RNG.standard_normal(101), array.shape), jax.tree_util.keystr(path)
    if "kernel" in name:
        return np.float32(noise / np.sqrt(np.prod(array.shape[:-1])))
    return np.float32(0.1 * noise + ("scale" in name or "var" in name))


def filled(model):
    nnx.update(model, jax.device_put(jax.tree.map_with_path(repeating, nnx.state(model, (nnx.Param, nnx.BatchStat)))))
    model.eval()
    return model


def record_networks(outputs):
    sizes = {"enc_depths": (1, 1), "enc_channels": (4, 4), "enc_num_head": (1, 2), "enc_patch_size": (8, 8)}
    sizes |= {"dec_depths": (1,), "dec_channels": (4,), "dec_num_head": (1,), "dec_patch_size": (8,)}
    networks = {
        "UNet": models.UNet(2, 3, widths=(2, 2, 2), blocks=1, rngs=nnx.Rngs(0)),
        "SpUNet": models.SpUNet(2, 3, base_channels=2, channels=(2, 2), layers=(1, 1), rngs=nnx.Rngs(0)),
        "PointTransformerV3": models.PointTransformerV3(2, stride=(2,), **sizes, rngs=nnx.Rngs(0)),
        "VoxelResBackbone": models.VoxelResBackbone(2, rngs=nnx.Rngs(0)),
    }
    rooms = {"UNet": [48, 0.75], "SpUNet": [40], "PointTransformerV3": [0.75], "VoxelResBackbone": [1.0, 24, 1.0, 32]}
    for name, model in networks.items():
        nn.set_capacities(filled(model), dict(zip(nn.get_capacities(model), rooms[name], strict=True)))
        models.save(model, RECORDED / name)
        sj.check(result := released.forward(model, tensor(3)))
        outputs[name], CAPACITIES[name] = table(result), nn.get_capacities(model)
    save_pickle("networks", networks)


def record_layers(outputs):
    rngs = nnx.Rngs(0)
    layers = [
        nn.SubMConv2d(2, 2, dilation=2, rngs=rngs),
        nn.SparseConv2d(2, 2, stride=2, padding=1, indice_key="down", capacity=64, rngs=rngs),
        nn.SparseConvTranspose2d(2, 2, 2, stride=2, capacity=4.0, rngs=rngs),
        nn.SparseInverseConv2d(2, 2, 3, indice_key="down", rngs=rngs),
        nn.BatchNorm(2, rngs=rngs),
        nn.SyncBatchNorm(2, axis_name="devices", rngs=rngs),
        nn.GroupNorm(2, 1, rngs=rngs),
        nn.MaxPool(2),
        nn.AvgPool(2, count_inactive=True, capacity=0.75),
        nn.UpsamplingNearest(2, capacity=256),
        nn.GlobalPool("max"),
        nn.Prune(capacity=40),
        nn.UnionAdd(),
        nn.PointConv(2, 2, (3, 3), capacity=200, rngs=rngs),
        nn.PointConvTranspose(2, 2, (3, 3), capacity=200, rngs=rngs),
        nn.Attention(2, 1, rngs=rngs),
    ]
    layers = {type(layer).__name__: filled(layer) for layer in layers}
    save_pickle("layers", layers)
    outputs |= {f"layer_{name}": each for name, each in released.run_layers(layers, tensor(2)).items()}


def record_fitted_models(outputs):
    rngs, x = nnx.Rngs(0), tensor(2)
    convolution = nn.SparseConv2d(2, 4, stride=2, padding=1, rngs=rngs)
    model = filled(nn.Sequential(convolution, nn.BatchNorm(4, rngs=rngs), nn.MaxPool(2)))
    step = nn.auto_jit(lambda model, x: model(x))
    step(model, x)
    fitted = {"auto_jit": model, "int8": quant.quantize(model, [x])}
    save_pickle("fitted", fitted)
    for name, each in fitted.items():
        outputs[name], CAPACITIES[name] = table(released.forward(each, x)), nn.get_capacities(each)
    outputs["auto_jit_grown"] = table(step(model, tensor(2, spacing=7)))
    assert nn.get_capacities(model) != CAPACITIES["auto_jit"]


def record_values(outputs):
    x = tensor(2)
    plans = {
        "submanifold": sj.submanifold_plan(x.grid, 3),
        "down": sj.conv_plan(x.grid, 3, stride=2, padding=1),
        "up": sj.conv_transpose_plan(x.grid, 3),
    }
    points = np.float32(x.coords)
    values = {
        "tensor": x.with_plans(plans),
        "inverse": plans["down"].inverse(),
        "lists": {
            "points": sj.point_plan(points, points[:20] + 0.3, 1, 3),
            "given": sj.neighbor_plan([5, 9, 2], [0, 8, 4], [0, 2, 3], num_inputs=64, kernel_volume=9),
        },
        "groups": {
            "patches": sj.patch_groups(x.grid, 8, order="hilbert"),
            "windows": sj.window_groups(x.grid, 4, shift=1),
            "samples": sj.sample_groups(x.grid),
        },
    }
    save_pickle("values", values)
    outputs |= {f"value_{name}": each for name, each in released.run_values(values).items()}
    modules = (sj, data, nn, linen, models, quant, interop)
    save_pickle("names", {f"{each.__name__}:{name}": getattr(each, name) for each in modules for name in each.__all__})


def record_faults(outputs):
    model = nn.Sequential(nn.MaxPool(1), nn.MaxPool(2, capacity=5))
    faults = {"model": model, "overflowed": released.forward(model, tensor(2))}
    faults["repeated"] = jax.jit(sj.make_grid)(np.int32([[3], [1], [3]]))
    for name in ("overflowed", "repeated"):
        try:
            sj.check(faults[name], model=model)
        except ValueError as error:
            faults[f"{name} error"] = error
    save_pickle("faults", faults)


def record_linen(outputs):
    x = tensor(2)
    for name, module in released.linen_modules().items():
        variables = jax.tree.map_with_path(repeating, module.init(jax.random.key(0), x, train=False))
        variables = linen.fit_capacities(module, variables, [x], relative=name == "wrapped", train=False)
        (RECORDED / f"{name}.msgpack").write_bytes(flax.serialization.to_bytes(variables))
        sj.check(result := released.apply(module, variables, x))
        outputs[name], outputs[f"{name}_rows"] = table(result), result.grid.capacity


def record_segmenter(outputs):
    """The checkpoint is that of step 80, and the model that of step 100."""
    points, labels = simulate_scene(0, size=25, density=3.2)
    np.savez_compressed(scan := RECORDED / "scan.npz", points=np.float32(points), labels=np.int8(labels))
    save = Checkpoints.save

    def save_and_keep_the_first(checkpoints, progress):
        save(checkpoints, progress)
        if not (kept := RECORDED / "training.checkpoint").exists():
            shutil.copy(checkpoints.path, kept)

    with (
        tempfile.TemporaryDirectory() as out,
        mock.patch.object(starting, "_WIDTHS", (4, 8)),
        mock.patch.object(Checkpoints, "save", save_and_keep_the_first),
    ):
        cli.main(["segment", "--train", str(scan), *released.TRAINING, "--out", out])
        shutil.copytree(Path(out, "model"), RECORDED / "model")
        cli.main(["segment", "--load", str(RECORDED / "model"), "--test", str(scan), "--confidence", "--out", out])
        outputs["segmenter_codes"] = np.load(Path(out, "scan.npy"))
        outputs["segmenter_confidence"] = np.load(Path(out, "scan_confidence.npy"))


if __name__ == "__main__":
    RECORDED.mkdir()
    outputs = {}
    for record in (record_networks, record_layers, record_fitted_models, record_values, record_faults, record_linen):
        record(outputs)
    record_segmenter(outputs)
    assert all(np.isfinite(each).all() and np.any(each) for each in outputs.values())
    np.savez_compressed(RECORDED / "outputs.npz", **outputs)
    (RECORDED / "capacities.json").write_text(json.dumps(CAPACITIES, indent=1) + "\n")
