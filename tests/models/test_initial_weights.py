"""New models draw their weights as upstream's do, so that upstream's recipes train them alike."""

import numpy as np
from flax import nnx

from sparsejax import models, nn


def layers(model, kind):
    return [layer for _, layer in nnx.iter_modules(model) if isinstance(layer, kind)]


def assert_as_in_torch(layers):
    """Weights and biases are uniform in ±1/√fan_in."""
    for name in ("kernel", "bias"):
        present = [layer for layer in layers if getattr(layer, name) is not None]
        scaled = [np.ravel(getattr(each, name)[...]) * np.prod(each.kernel.shape[:-1]) ** 0.5 for each in present]
        assert all(0.5 < abs(each).max() <= 1.0001 for each in scaled)
        assert not scaled or abs(np.concatenate(scaled).std() - 3**-0.5) < 0.05


def test_spunet():
    model = models.SpUNet(4, 32, base_channels=16, channels=(16, 16), layers=(1, 1), rngs=nnx.Rngs(0))
    np.testing.assert_allclose([np.std(each.kernel[...]) for each in layers(model, nn.SubMConv3d)], 0.02, rtol=0.1)
    assert not model.final.bias[...].any()
    assert_as_in_torch(layers(model, nn.SparseConv3d | nn.SparseInverseConv3d))


def test_point_transformer():
    down = {"enc_depths": (1, 0), "enc_channels": (16, 16), "enc_num_head": (1, 1), "enc_patch_size": (4, 4)}
    up = {"dec_depths": (0,), "dec_channels": (16,), "dec_num_head": (1,), "dec_patch_size": (4,)}
    model = models.PointTransformerV3(4, stride=(2,), **down, **up, rngs=nnx.Rngs(0))
    assert len(layers(model, nnx.Linear)) == 8
    assert_as_in_torch(layers(model, nnx.Linear | nn.SubMConv3d))
