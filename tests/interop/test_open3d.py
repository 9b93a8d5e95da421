"""Open3D's recorded operations and layers, values and gradients."""

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import interop, nn
from support.checks import by_definition
from support.oracle import assert_close
from support.peer_cases import cases, load

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.slow
@cases("open3d", "op_*")
def test_open3d_ops(path):
    spec, case = load(path)
    lists = [case[f"neighbors_{name}"] for name in ("index", "kernel_index", "row_splits")]
    plan = sj.neighbor_plan(*lists, num_inputs=len(case["features"]), kernel_volume=int(np.prod(spec["kernel_shape"])))
    names = {
        "edge_importance": "neighbors_importance",
        "in_importance": "inp_importance",
        "out_importance": "out_importance",
    }
    options = {ours: case.get(theirs) for ours, theirs in names.items()}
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
    layer = (nn.PointConvTranspose if spec["op"].endswith("transpose") else nn.PointConv)(
        *case["weight"].shape[-2:],
        spec["kernel_size"][0],
        offset=None if spec["default_offset"] else case["offset"],
        normalize=spec["normalize"],
        use_bias=spec["bias"],
        activation=spec["activation"] and getattr(nnx, spec["activation"]),
        rngs=nnx.Rngs(0),
    )
    state = {"kernel": case["weight"], "offset": case["offset"]} | ({"bias": case["bias"]} if spec["bias"] else {})
    interop.load_state_dict(layer, state, source="open3d")

    @jax.jit
    def run(layer, features):
        importance = case.get("inp_importance", case.get("out_importance"))
        positions = case["inp_positions"], case["out_positions"], spec["voxel_size"]
        out, pullback = jax.vjp(lambda layer, x: layer(x, *positions, importance=importance), layer, features)
        return out, *pullback(case["cotangent"])

    out, gradients, d_features = run(layer, case["features"])
    assert_close(out, case["out"])
    assert_close(d_features, case["grad_features"])
    assert_close(gradients.kernel[...], case["grad_weight"].transpose(2, 1, 0, 3, 4))
    if spec["bias"]:
        assert_close(gradients.bias[...], case["grad_bias"])
