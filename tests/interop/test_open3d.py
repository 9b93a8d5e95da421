"""Open3D's recorded operations and layers, values and gradients."""

import functools

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import interop, nn
from support.checks import by_definition
from support.oracle import assert_close
from support.peer_cases import cases, load, padded

POINTS, EDGES = 112, 4096  # enough for every recorded layer


@pytest.mark.slow
@cases("open3d", "op_*")
def test_open3d_ops(path):
    spec, case = load(path)
    lists = [case[f"neighbors_{name}"] for name in ("index", "kernel_index", "row_splits")]
    plan = sj.neighbor_plan(
        padded(lists[0]),
        padded(lists[1]),
        lists[2],
        num_inputs=len(case["features"]),
        kernel_volume=int(np.prod(spec["kernel_shape"])),
    )
    names = {
        "edge_importance": "neighbors_importance",
        "in_importance": "inp_importance",
        "out_importance": "out_importance",
    }
    options = {ours: case.get(theirs) for ours, theirs in names.items()}
    if options["edge_importance"] is not None:
        options["edge_importance"] = padded(options["edge_importance"])
    options["normalize"] = ("input" if spec["op"].endswith("transpose") else "output") if spec["normalize"] else None
    out, pullback = jax.vjp(lambda x, k: sj.neighbor_conv(x, k, plan, **options), case["features"], case["weight"])
    if spec["peer_wrong"]:
        true = jax.vjp(lambda kernel: by_definition(lists, None, case["features"], kernel, {}), case["weight"])[1]
        (case["grad_weight"],) = true(case["cotangent"])
        assert abs(case["grad_weight"] - case["wrong_grad_weight"]).max() > 0.1
    for result, name in zip((out, *pullback(case["cotangent"])), ("out", "grad_features", "grad_weight"), strict=True):
        assert_close(result, case[name])


@pytest.mark.slow
@cases("open3d", "layer_*")
def test_open3d_layers(path):
    spec, case = load(path)
    build = functools.partial(
        nn.PointConvTranspose if spec["op"].endswith("transpose") else nn.PointConv,
        *case["weight"].shape[-2:],
        spec["kernel_size"][0],
        offset=None if spec["default_offset"] else case["offset"],
        normalize=spec["normalize"],
        use_bias=spec["bias"],
        activation=spec["activation"] and getattr(nnx, spec["activation"]),
        capacity=EDGES,
    )
    state = {"kernel": case["weight"], "offset": case["offset"]} | ({"bias": case["bias"]} if spec["bias"] else {})
    layer = interop.load_state_dict(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))), state, source="open3d")
    positions = *(padded(case[f"{side}_positions"], POINTS, np.nan) for side in ("inp", "out")), spec["voxel_size"]
    importance = case.get("inp_importance", case.get("out_importance"))
    importance = None if importance is None else padded(importance, POINTS)

    @jax.jit
    def run(layer, features):
        out, pullback = jax.vjp(lambda layer, x: layer(x, *positions, importance=importance), layer, features)
        return out, *pullback(padded(case["cotangent"], POINTS))

    out, gradients, d_features = run(layer, padded(case["features"], POINTS))
    assert_close(out, padded(case["out"], POINTS))
    assert_close(d_features, padded(case["grad_features"], POINTS))
    assert_close(gradients.kernel[...], case["grad_weight"].transpose(2, 1, 0, 3, 4))
    if spec["bias"]:
        assert_close(gradients.bias[...], case["grad_bias"])
