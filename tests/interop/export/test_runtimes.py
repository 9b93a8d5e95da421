"""A file is right in every onnxruntime from 1.24 on, and gives no plausible numbers in a runtime that narrows int64."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx
from jax import lax
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import sparsejax as sj
from sparsejax import interop, nn
from support.exporting import assert_same, check_against_jax, running_in_both
from support.oracle import normal, random_sites
from support.runtimes import Failure, elsewhere, in_openvino, onnxruntime_version, session_of

pytestmark = pytest.mark.usefixtures("standard_promotion")
X = np.float32([1, 2, 3])
LAYER = nn.SubMConv3d(3, 2, rngs=nnx.Rngs(0))


def test_the_other_onnxruntime_is_the_oldest_that_the_extra_allows():
    assert elsewhere(onnxruntime_version).startswith("1.24.")


@pytest.mark.parametrize(
    ("function", "operand", "expected"),
    [
        (lambda a: a**21, np.int32([3, -7]), [3**21 % 2**32, (-7) ** 21 % 2**32 - 2**32]),
        (lambda x: jnp.log(jax.nn.sigmoid(x)), np.float32([-20, -80]), [-20, -80]),
        (lax.erfc, np.float32([4, 9]), [1.541725790028002e-08, 4.13703174651381e-37]),
        (lax.erf, np.float64([0.25, -2]), [0.2763263901682369, -0.9953222650189527]),
        (lambda a: jnp.maximum(a, a[::-1]), np.uint32([2**31, 1, 2**32 - 1, 5]), [2**31, 2**32 - 1, 2**32 - 1, 2**31]),
        (lambda x: jnp.sqrt(1 - jnp.tanh(x)) >= 0, np.linspace(7, 10, 9999, dtype="f4"), [True] * 9999),
        (lambda x: 1 / jnp.where(x < 1, -x, x), np.float32([0, 2]), [-np.inf, 0.5]),
        (lambda x: jnp.broadcast_to(x, (10**6, 2)).sum(0), np.float32([0.1, 0.7]), [1e5, 7e5]),
        (lambda x: jnp.broadcast_to(x, (10**6, 2)).cumsum(0)[-1], np.float32([0.1, 0.7]), [1e5, 7e5]),
    ],
    ids=["power", "sigmoid", "erfc", "float64 erf", "uint32 max", "tanh", "-0", "long sum", "long running sum"],
)
def test_what_the_plain_operator_gets_wrong(function, operand, expected):
    with jax.enable_x64(operand.dtype == np.float64):
        file = interop.export_onnx(function, operand)
    for (result,) in running_in_both(file)(operand).values():
        if result.dtype.kind == "f":
            np.testing.assert_allclose(result, expected, 20 * np.finfo(result.dtype).eps)
        else:
            assert result.tolist() == expected


def test_a_branch_reads_a_cast_that_undoes_another():
    def function(x):
        same = x.astype(np.int32).astype(x.dtype)
        return lax.cond(x[0] > 0, lambda: same[::-1], lambda: same), lax.map(lambda entry: entry * same, x)

    check_against_jax(function, (np.int8([1, 2, 3]),), (np.int8([-1, 2, 3]),))


def test_layers_in_float64(rng):
    """Older runtimes have fewer nodes for it, also among those that they make by fusing others."""

    def layers(features, kernel, coords):
        grid = sj.make_grid(coords)
        plan = sj.submanifold_plan(grid, 3)
        convolved = [sj.conv(2 * features, kernel[:, : 4 // groups], plan, groups=groups) / 3 for groups in (1, 2)]
        attended = sj.attention(*[features.reshape(-1, 2, 2)] * 3, sj.patch_groups(grid, 8))
        return convolved, attended, sj.max_pool(features, plan), jax.nn.gelu(features.T @ features / 9, False)

    with jax.enable_x64():
        features, kernel = np.float64(normal(rng, 30, 4)), np.float64(normal(rng, 3, 4, 4))
        cases = [(features, kernel, np.int32(random_sites(rng, 30, (size,))[0])) for size in (40, 10**6)]
        check_against_jax(layers, *cases)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_a_file_with_narrow_inputs_and_outputs_loads(dtype):
    file = interop.export_onnx(lambda x: (x, jnp.tanh(x)), X.astype(dtype))
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    assert {each.type for each in session_of(file.SerializeToString()).get_outputs()} == {f"tensor({name})"}


def voxels(points):
    x, rows = sj.voxelize(points, points, 0.5)
    return x.gather(rows), x.grid.ok


@pytest.mark.parametrize(
    "function",
    [voxels, lambda points: LAYER(sj.voxelize(points, points, 0.5)[0]).features, jnp.argmax, lambda points: X],
    ids=["voxels", "a layer", "integers", "a constant"],
)
def test_openvino_refuses_a_file_as_it_reads_it(rng, function):
    """An error that came later would be swallowed on one thread."""
    points = normal(rng, 20, 3)
    file = interop.export_onnx(function, points)
    for threads in (1, 2):
        with pytest.raises(Failure, match="OptionalGetElement"):
            elsewhere(in_openvino, file.SerializeToString(), [points], threads)


@pytest.mark.parametrize("threads", [1, 2])
def test_openvino_would_give_nan_if_it_read_the_file(rng, threads):
    points = normal(rng, 20, 3)
    file = interop.export_onnx(voxels, points)
    for node in file.graph.node:
        node.op_type = "Identity" if node.op_type.startswith("Optional") else node.op_type
    features, ok = elsewhere(in_openvino, file.SerializeToString(), [points], threads)
    assert np.isnan(features).all() and not ok


def test_a_runtime_that_narrows_int64_gives_nan_false_and_minus_one():
    class Mul(OpRun):
        def _run(self, a, b):
            return ((a * b).astype(np.int32).astype(a.dtype) if a.dtype == np.int64 else a * b,)

    file = interop.export_onnx(lambda x: (-x, x > 0, x.argmax()), X)
    assert_same(ReferenceEvaluator(file).run(None, {"x": X}), (-X, X > 0, np.int32(2)))
    assert_same(ReferenceEvaluator(file, new_ops=[Mul]).run(None, {"x": X}), (X * np.nan, X < 0, np.int32(-1)))
