"""The GPU programs lower for CUDA, which needs no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models
from support.lowering import lower_for_cuda


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize(("inputs", "outputs", "groups"), [(3, 48, 1), (200, 130, 2), (24, 24, 24)])
def test_both_kernels_lower_by_default(dtype, inputs, outputs, groups):
    def gradients(coords, features, kernel):
        plan = sj.conv_plan(sj.make_grid(coords), 3, stride=2, capacity=1500)
        return jax.vjp(lambda x, k: sj.conv(x, k, plan, groups=groups), features, kernel)[1](
            jnp.ones((1500, outputs), dtype)
        )

    shapes = [((1000, 3), np.int32), ((1000, inputs), dtype), ((3, 3, 3, inputs // groups, outputs), dtype)]
    text = lower_for_cuda(gradients, *(jax.ShapeDtypeStruct(*each) for each in shapes))
    assert "sparsejax_gather_matmul" in text and "sparsejax_pair_products" in text
    assert "custom_call @sparsejax" not in text


def test_with_x64_only_float64_falls_back_to_xla():
    plan = sj.submanifold_plan(sj.make_grid([[0]]), 3)
    with jax.enable_x64():
        assert "triton" not in lower_for_cuda(sj.conv, np.ones((1, 2)), np.ones((3, 2, 2)), plan)
        gradient = jax.grad(lambda *arguments: sj.conv(*arguments).sum(), (0, 1))
        assert "triton" in lower_for_cuda(gradient, np.ones((1, 2), "f"), np.ones((3, 2, 2), "f"), plan)


@pytest.mark.slow
def test_a_unet_step_lowers():
    model = nnx.eval_shape(lambda: models.UNet(4, 3, widths=(16, 48), blocks=1, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    graph, state = nnx.split(model)

    def loss(state, points, features):
        return nnx.merge(graph, state, copy=True)(sj.voxelize(points, features, 0.1)[0]).features.sum()

    text = lower_for_cuda(jax.grad(loss), state, np.ones((500, 3), "f"), np.ones((500, 4), "f"))
    assert "sparsejax_pair_products" in text and "custom_call @sparsejax" not in text
