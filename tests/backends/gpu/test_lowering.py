"""The GPU programs lower for CUDA, which needs no GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.lowering import lower_for_cuda, lower_for_gpu, stand_in_for_triton
from support.operations import OPERATIONS, apply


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


def every_kernel(rows):
    """A function that launches them all, and its arguments."""

    def loss(x, kernel, weights, coords):
        grid = sj.make_grid(coords)
        down = sj.conv_plan(grid, 2, stride=2)
        y = sj.max_pool(sj.conv(x, kernel, sj.submanifold_plan(grid, 3)), down)
        y = sj.batch_norm(sj.SparseTensor(y, down.out_grid))[0].features[:, None]
        y = sj.attention(y, y, y, sj.patch_groups(down.out_grid, 64))[:, 0]
        lists = coords[:, 0], coords[:, 0], jnp.arange(rows + 1, dtype=jnp.int32)
        plan = sj.neighbor_plan(*lists, num_inputs=rows, kernel_volume=3)
        return sj.neighbor_conv(y, kernel, plan, edge_importance=weights).sum()

    shapes = [((rows, 32), "f"), ((3, 32, 32), "f"), ((rows,), "f"), ((rows, 1), "i")]
    return jax.grad(loss, (0, 1, 2)), *(jax.ShapeDtypeStruct(*each) for each in shapes)


@pytest.mark.slow
def test_kernels_that_differ_only_in_their_row_counts_are_one():
    """The counts are large enough for the same tiles, and share no factor."""
    found = []
    for rows in (300_000, 333_331):
        with stand_in_for_triton() as kernels, sj.default_backend("triton"):
            found.append((lower_for_gpu(*every_kernel(rows)), set(kernels)))
    (text, kernels), (other_text, other_kernels) = found
    assert kernels == other_kernels and text != other_text
    assert len({kernel.name for kernel in kernels}) == 21


@pytest.mark.slow
@pytest.mark.parametrize("part", range(2))
def test_our_lowering_takes_every_operation_with_x64_too(part):
    def loss(features, sites, mask):
        return sum(apply(each, features, sites, mask)[0].sum() for each in list(OPERATIONS.values())[part::2])

    with jax.enable_x64(), sj.default_backend("triton"):
        text = lower_for_cuda(jax.grad(loss), np.ones((8, 2), "f"), np.ones((8, 1), np.int32), np.ones(8, bool))
    assert "@triton_sparsejax" in text and "xla.gpu.triton" not in text and "uncompiled" not in text
