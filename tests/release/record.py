"""Wrote `version_1/`. Run it only in a checkout of that release, with its `examples` folder on `PYTHONPATH`."""

import functools
import json
import pickle
from pathlib import Path

import jax
import numpy as np
import released
import segment
from checkpoint import save_model
from flax import nnx
from released import RECORDED
from scans import make_scan
from scene import simulate_scene
from windows import Cutter

import sparsejax as sj
from sparsejax import nn, quant


def save_state(name, model):
    flat = nnx.to_flat_state(nnx.state(model))
    np.savez(RECORDED / f"{name}.npz", **{".".join(map(str, path)): leaf[...] for path, leaf in flat})


def record_models(outputs):
    x, model = released.tensor(), released.build_model(0)
    nn.fit_capacities(model, [x])
    for _ in range(5):
        model(x)  # moves the running statistics
    model.eval()
    small = quant.quantize(model, [x], skip=["layers.5"])
    (RECORDED / "capacities.json").write_text(json.dumps(nn.get_capacities(model), indent=1) + "\n")
    for name, each in [("float", model), ("int8", small)]:
        save_state(f"{name}_state", each)
        (RECORDED / f"{name}_model.pickle").write_bytes(pickle.dumps(each))
        outputs[name] = each(x).features


def record_values(outputs):
    x, (_, coords, _) = released.tensor(), released.inputs()
    down = sj.conv_plan(x.grid, 3, stride=2, padding=1, capacity=64)
    plans = {
        "submanifold": sj.submanifold_plan(x.grid, 3),
        "down": down,
        "inverse": down.inverse(),
        "pool": sj.conv_plan(x.grid, 2, stride=2, capacity=64),
        "overflowed": jax.jit(lambda grid: sj.conv_plan(grid, 2, stride=2, capacity=5))(x.grid),
        "points": sj.point_plan(np.float32(coords), np.float32(coords[:20] + 0.3), 1, 3, capacity=200),
    }
    outputs |= {f"plan_{name}": released.run_plan(plan) for name, plan in plans.items()}
    outputs["plan_points_gradient"] = jax.grad(
        lambda x: (sj.neighbor_conv(x, np.arange(18, dtype="f").reshape(9, 2, 1), plans["points"]) ** 2).sum()
    )(x.features[:60])
    stacked = jax.vmap(lambda coords: sj.submanifold_plan(sj.make_grid(coords), 3))(np.int32([[[0], [1]], [[7], [3]]]))
    outputs["plan_stacked"] = jax.vmap(released.run_plan)(stacked)
    values = {
        "tensor": x.with_plans({"down": down}),
        "plans": plans,
        "stacked": stacked,
        "functions": [getattr(sj, name) for name in sj.__all__] + [quant.quantize, functools.partial(sj.global_pool)],
        "error": sj.CapacityError("9 rows are needed", 9),
        "status": sj.backend_status()["xla"],
        "profile": nn.profile(nn.MaxPool(2), x),
    }
    (RECORDED / "values.pickle").write_bytes(pickle.dumps(values))


def record_segmenter(outputs):
    points, labels = simulate_scene(0, size=25, density=3.2)
    scan = make_scan(Path("simulated"), points, labels=labels)
    settings = {"classes": [2, 5, 6], "voxel_size": 0.5, "widths": [4, 8], "seed": 0}
    model = segment.train([scan], settings, 150)
    save_model(RECORDED / "model", model, settings | {"voxels": model.voxels})
    model.eval()
    outputs["segmenter_points"], outputs["segmenter_codes"] = points, segment.predict(model, scan)
    window = Cutter(scan, np.array(model.classes), model.voxel_size).around(0)[1]
    outputs["segmenter_probabilities"] = segment.predict_step(model, window)[0][:2000]


if __name__ == "__main__":
    RECORDED.mkdir()
    outputs = {}
    for record in (record_models, record_values, record_segmenter):
        record(outputs)
    np.savez_compressed(RECORDED / "outputs.npz", **outputs)
