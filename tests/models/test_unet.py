"""The U-Net's saved layout, that it learns, and that it lowers for a TPU."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models
from support.lowering import assert_lowers_for_tpu, lower_for_cuda
from support.oracle import assert_equal, random_sites


def test_unet_parameter_names_and_shapes():
    """Saved models depend on these."""
    model = nnx.eval_shape(lambda: models.UNet(3, 5, widths=(4, 6), blocks=1, ndim=1, rngs=nnx.Rngs(0)))
    kernels = {
        "stem": (3, 3, 4),
        "encoders.0.layers.0.first": (3, 4, 4),
        "encoders.0.layers.0.second": (3, 4, 4),
        "downs.0": (2, 4, 6),
        "encoders.1.layers.0.first": (3, 6, 6),
        "encoders.1.layers.0.second": (3, 6, 6),
        "ups.0": (2, 6, 4),
        "decoders.0.layers.0.first": (3, 8, 4),
        "decoders.0.layers.0.second": (3, 4, 4),
        "decoders.0.layers.0.shortcut": (1, 8, 4),
    }
    expected = {"head.kernel": (1, 4, 5), "head.bias": (5,)}
    for unit, shape in kernels.items():
        expected[f"{unit}.conv.kernel"] = shape
        expected |= {f"{unit}.norm.{name}": shape[-1:] for name in ("scale", "bias", "mean", "var")}
    assert {".".join(map(str, path)): leaf.shape for path, leaf in nnx.to_flat_state(nnx.state(model))} == expected


@pytest.mark.slow
def test_unet_learns_from_neighbours_in_one_jitted_step(rng):
    coords, _ = random_sites(rng, 150, (16, 16))
    sites = set(map(tuple, coords.tolist()))
    labels = np.array([(x + 1, y) in sites for x, y in coords.tolist()], int)
    model = models.UNet(1, 2, widths=(8, 8), blocks=1, ndim=2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.flatten(optax.adam(0.03)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, coords):
        def loss(model):
            out = model(sj.sparse_tensor(jnp.ones((150, 1)), coords, capacity=160))
            return optax.softmax_cross_entropy_with_integer_labels(out.features[:150], labels).mean(), out

        gradients, out = nnx.grad(loss, has_aux=True)(model)
        with jax.numpy_dtype_promotion("standard"):  # for Optax
            optimizer.update(model, gradients)
        return out

    for _ in range(40):
        out = step(model, optimizer, coords)
    assert_equal(out.features[:150].argmax(1), labels)
    assert_equal(out.grid.coords[:150], coords)
    assert not out.features[150:].any() and not out.plans


def test_a_training_step_lowers_for_a_tpu():
    def build():
        model = models.UNet(4, 3, widths=(8, 16), blocks=1, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adam(0.01), wrt=nnx.Param)

    graph, state = nnx.split(nnx.eval_shape(build))

    def step(state, points, features, labels):
        def loss(model):
            x, rows = sj.voxelize(points, features, 0.1)
            logits = model(x).gather(rows).astype(jnp.float32)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        model, optimizer = nnx.merge(graph, state, copy=True)
        value, gradients = nnx.value_and_grad(loss)(model)
        with jax.numpy_dtype_promotion("standard"):  # for Optax
            optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), value

    assert_lowers_for_tpu(step, state, np.ones((500, 3), "f"), np.ones((500, 4), "f"), np.zeros(500, np.int32))


@pytest.mark.slow
def test_a_step_lowers_for_a_gpu():
    model = nnx.eval_shape(lambda: models.UNet(4, 3, widths=(16, 48), blocks=1, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(model)

    def loss(state, points, features):
        return nnx.merge(graph, state, copy=True)(sj.voxelize(points, features, 0.1)[0]).features.sum()

    text = lower_for_cuda(jax.grad(loss), state, np.ones((500, 3), "f"), np.ones((500, 4), "f"))
    assert "sparsejax_pair_products" in text and "custom_call @sparsejax" not in text
