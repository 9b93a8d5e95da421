"""What `export_onnx` takes, how it names things, and what it refuses."""

import importlib.util
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import interop, nn
from support.exporting import assert_same, check_against_jax, exported, running
from support.oracle import column, normal

X = np.float32([1, 2, 3])


def names_of(file):
    return [each.name for each in file.graph.input], [each.name for each in file.graph.output]


@pytest.mark.parametrize(
    ("function", "examples", "inputs", "outputs"),
    [
        (lambda x: -x, [X], ["x"], ["output"]),
        (lambda x, unused: (x, x), [X, X], ["x", "unused"], ["output_0", "output_1"]),
        (lambda x: {"x": x, "more": [x + 1, 2.0]}, [X], ["x"], ["more_0", "more_1", "x_out"]),
        (lambda cloud: cloud["a"] - cloud["b"], [{"b": X, "a": 3 * X}], ["cloud_a", "cloud_b"], ["output"]),
        (lambda *parts: parts[1], [X, -X], ["parts_0", "parts_1"], ["output"]),
    ],
)
def test_names(function, examples, inputs, outputs):
    file = interop.export_onnx(function, *examples)
    assert names_of(file) == (inputs, outputs)
    assert_same(running(file)(*examples), jax.jit(function)(*examples))


def test_examples_give_only_shapes_and_dtypes():
    run = exported(lambda x, i: x[i], jax.ShapeDtypeStruct((3,), np.float64), np.zeros(2, np.int64))
    assert_same(run(X, np.int32([2, 0])), np.float32([3, 1]))


def test_a_file_has_the_weights_of_its_time():
    layer = nn.SubMConv1d(1, 1, 1, use_bias=False, rngs=nnx.Rngs(0))

    def predict(x):
        return layer(sj.sparse_tensor(x[:, None], column([0, 1, 5]))).features[:, 0]

    for weight in (2, 5):
        layer.kernel[...] = jnp.full((1, 1, 1), weight, np.float32)
        assert_same(exported(predict, X)(X), weight * X)


@pytest.mark.parametrize("backend", ["native", "xla", "pallas"])
def test_the_backend_that_a_call_names_does_not_matter(backend):
    def convolve(x, coords):
        plan = sj.submanifold_plan(sj.make_grid(coords), 3)
        return sj.conv(x[:, None], np.ones((3, 1, 1), np.float32), plan, backend=backend)[:, 0]

    coords = np.int32(column([0, 1, 5]))
    assert_same(exported(convolve, X, coords)(X, coords), np.float32([3, 3, 3]))


def test_vmap_and_gradients(rng):
    def loss(features, kernel, coords):
        return sj.conv(features, kernel, sj.conv_plan(sj.make_grid(coords), 2, stride=2)).var()

    coords = np.int32([column([0, 1, 5]), column([7, 2, 3])])
    slopes = jax.vmap(jax.grad(loss, (0, 1)), (0, None, 0))
    check_against_jax(slopes, (normal(rng, 2, 3, 2), normal(rng, 2, 2, 2), coords))


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda x: jax.pure_callback(np.sin, x, x), "`pure_callback`"),
        (lambda x: jax.random.normal(jax.random.key(x[0].astype(int))), "`random_seed`"),
        (lambda x: jnp.fft.fft(x).real, "complex64"),
        (lambda x: jax.lax.reduce_or(x.astype(int), [0]), "`reduce_or` on the bits of int32"),
        (lambda x: x.astype(jnp.float8_e3m4).astype(x.dtype), "`convert_element_type` of float8_e3m4"),
        (lambda x: x.astype(jnp.int4), "the inputs or outputs .* of int4"),
        (lambda x: jax.lax.map(jnp.negative, x.astype(jnp.int4)).astype(int), "`scan`, since .* of int4"),
        (jax.lax.digamma, "`digamma`"),
        (lambda x: x.at[0].apply(jnp.sin), "`scatter` with a function"),
        (lambda x: jax.lax.bitcast_convert_type(x, np.int8), "`bitcast_convert_type` from float32 to int8"),
        (
            lambda x: jax.lax.conv_general_dilated(
                x[:, None, None], x[:, None, None], (1,), "SAME", batch_group_count=3
            ),
            "`conv_general_dilated`",
        ),
    ],
)
def test_what_cannot_be_exported_is_named(function, named):
    with pytest.raises(ValueError, match=f"export_onnx cannot export .*{named}"):
        interop.export_onnx(function, X)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ((X, X), TypeError, "function must be callable"),
        ((lambda x: x,), TypeError, "example_arrays do not fit"),
        ((lambda x, size: x, X, 0.5), TypeError, "example_arrays must be arrays, but the one for size is a float"),
        ((lambda x: x, X * 1j), TypeError, "example_arrays must hold .* for x is complex"),
        ((lambda x: None, X), ValueError, "function must return at least one array"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        interop.export_onnx(*arguments)


def test_a_model_in_training_mode_is_refused():
    norm = nn.BatchNorm(1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"call `model.eval\(\)`"):
        interop.export_onnx(lambda x: norm(sj.sparse_tensor(x[:, None], column([0, 1, 5]))).features, X)


@pytest.mark.parametrize("version", [(0, 10, 1), (0, 12, 2)])
def test_another_jax_is_told_which_versions_work(monkeypatch, version):
    monkeypatch.setattr(jax, "__version_info__", version)
    with pytest.raises(ImportError, match=r"works on JAX 0\.10\.2 to 0\.12\.1"):
        interop.export_onnx(jnp.sin, X)


def test_a_missing_package_is_named_with_its_extra(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnx" else name)
    with pytest.raises(ModuleNotFoundError, match=r"needs onnx.*`export`"):
        interop.export_onnx(jnp.sin, X)


def test_exporting_does_not_load_onnxruntime():
    """Its telemetry is the user's to choose."""
    code = "import sys, jax.numpy as jnp; from sparsejax import interop; interop.export_onnx(jnp.sin, jnp.ones(1))"
    loaded = subprocess.check_output([sys.executable, "-c", f"{code}; print(*sys.modules)"], text=True).split()
    assert "onnx" in loaded and "onnxruntime" not in loaded
