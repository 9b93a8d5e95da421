"""ONNX files in the reference evaluator."""

import jax
import numpy as np
import onnx
import pytest
from flax import nnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from sparsejax import nn
from sparsejax.interop import to_onnx
from support import oracle
from support.oracle import assert_close, normal
from support.peer_cases import cases, load


def node(target, transposed, features, points, centres, kernel, offset):
    """How each runtime reads the node."""
    assert all(np.isfinite(each).all() for each in (features, points, centres)), "OpenVINO may crash"
    kernel = kernel.transpose(2, 1, 0, 3, 4)
    if target == "openvino":
        points = points[: np.argmax(np.append(points[:, 0], -1) < 0)]
        kernel, transposed = kernel[::-1, ::-1, ::-1] if transposed else kernel, False
    sources, targets, taps = oracle.point_edges(points, centres, 1, kernel.shape[:3], offset, transposed).T
    out = np.zeros((len(centres), kernel.shape[-1]), "f")
    np.add.at(out, targets, np.einsum("ei,eio->eo", features[sources], kernel.reshape(-1, *kernel.shape[3:])[taps]))
    return out


def evaluate(model, target, *arrays):
    def operator(name, transposed):
        return type(name, (OpRun,), {"op_domain": "", "_run": lambda _, *inputs: (node(target, transposed, *inputs),)})

    operators = [operator("SparseConv", False), operator("SparseConvTranspose", True)]
    evaluator = ReferenceEvaluator(onnx.load_from_string(model.SerializeToString()), new_ops=operators)
    with np.errstate(all="ignore"):
        return evaluator.run(None, dict(zip(evaluator.input_names, arrays, strict=True)))[0]


@cases("openvino", "*")
def test_the_node_is_openvinos(path):
    spec, case = load(path)
    inputs = (case[name] for name in ("features", "inp_positions", "out_positions", "weight", "offset"))
    # The defect is the offset's sign, which a file for OpenVINO has to allow for.
    assert_close(node("openvino", spec["op"].endswith("transpose"), *inputs), case.get("out", case.get("wrong_out")))


@pytest.mark.parametrize("kind", [nn.PointConv, nn.PointConvTranspose])
@pytest.mark.parametrize(
    ("target", "size", "options"),
    [
        ("openvino", 3, {"activation": nnx.relu}),
        ("openvino", 2, {"use_bias": False}),
        ("openvino", (4, 1, 3), {"offset": (0.2, 0, -1)}),
        ("open3d", 2, {}),
    ],
)
def test_a_file_gives_the_layers_output(rng, kind, target, size, options):
    layer, voxel_size = kind(2, 3, size, **options, capacity=999, rngs=nnx.Rngs(0)), (0.5, 0.3, 0.7)
    model = to_onnx(layer, voxel_size, target=target)
    (custom,) = (each for each in model.graph.node if not onnx.defs.has(each.op_type))
    assert (len(custom.input), custom.domain, len(custom.attribute)) == (5, "", 0)
    for inputs, outputs in [(40, 30), (0, 30)]:
        features, points, centres = normal(rng, inputs, 2), normal(rng, inputs, 3) - 9, normal(rng, outputs, 3) - 9
        points[1:2, 0], points[2:3], centres[3] = -np.inf, np.nan, np.nan
        assert_close(evaluate(model, target, features, points, centres), layer(features, points, centres, voxel_size))


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_positions_that_are_not_finite_never_reach_the_node(bad):
    layer = nn.PointConv(1, 9, 1, rngs=nnx.Rngs(0))
    kernel, bias = np.asarray(layer.kernel[...]).ravel(), np.asarray(layer.bias[...])
    points = np.float32([[0, 0, 0], [bad, 0, 0], [bad] * 3])
    # The fourth overflows when it is divided by the voxel size, and the last lies where the padding is put.
    centres = np.float32([*points, [3e38, 0, 0], [2**19] * 3])
    out = evaluate(to_onnx(layer, 0.5), "openvino", np.float32([[5], [np.nan], [7]]), points, centres)
    assert_close(out, np.stack([5 * kernel + bias, 0 * bias, 0 * bias, bias, bias]))


@pytest.mark.parametrize("name", ["leaky_relu", "elu", "selu", "sigmoid", "tanh", "softplus", "hard_swish"])
def test_activations(rng, name):
    layer = nn.PointConv(1, 9, 1, activation=getattr(jax.nn, name), rngs=nnx.Rngs(0))
    arrays = np.full((1, 1), 5, "f"), *np.zeros((2, 1, 3), "f")
    assert_close(evaluate(to_onnx(layer, 1), "openvino", *arrays), layer(*arrays, 1))


@pytest.mark.parametrize(
    ("name", "options", "arguments"),
    [
        ("normalize", {"normalize": True}, {}),
        ("activation", {"activation": lambda x: x}, {}),
        ("kernel_size", {"kernel_size": (3, 3)}, {}),
        ("kernel_size", {"kernel_size": (3, 3, 1)}, {"target": "open3d"}),
        ("target", {}, {"target": "tensorrt"}),
        ("voxel_size", {}, {"voxel_size": 0}),
        ("layer", {}, {"layer": nn.MaxPool(2)}),
    ],
)
def test_what_the_node_cannot_express_is_refused(name, options, arguments):
    with pytest.raises((TypeError, ValueError), match=name):
        to_onnx(**{"layer": nn.PointConv(1, 1, **options, rngs=nnx.Rngs(0)), "voxel_size": 1} | arguments)
