"""Flax's transformations take the layers' calls as they are."""

import inspect

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn, quant
from support.checks import assert_close


def test_no_call_has_a_keyword_only_argument():
    """`nnx.remat` and `nnx.scan` turn every argument into a positional one."""
    public = [getattr(module, name) for module in (nn, models, quant) for name in module.__all__]
    layers = [each for each in public if inspect.isclass(each) and issubclass(each, nnx.Pytree)]
    kinds = {each: {p.kind for p in inspect.signature(each.__call__).parameters.values()} for each in layers}
    assert len(layers) > 30 and not [each for each in layers if inspect.Parameter.KEYWORD_ONLY in kinds[each]]


@pytest.mark.usefixtures("standard_promotion")
def test_remat_of_a_block_gives_its_gradients():
    x = sj.sparse_tensor(np.random.default_rng(0).random((4, 4), np.float32), np.eye(4, 3, dtype=int), capacity=6)
    block, groups = models.TransformerBlock(4, 1, rngs=nnx.Rngs(0)), sj.sample_groups(x.grid)

    def gradients(call):
        return jax.tree.leaves(nnx.jit(nnx.grad(lambda block: (call(block, x, groups).features ** 2).sum()))(block))

    call = models.TransformerBlock.__call__
    for got, expected in zip(gradients(nnx.remat(call)), gradients(call), strict=True):
        assert_close(got, expected)
