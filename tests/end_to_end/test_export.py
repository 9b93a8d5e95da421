"""`jax.export` of a whole model, run in another process."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn, quant
from support.oracle import assert_close, normal, random_sites


@pytest.mark.slow
def test_a_whole_model_runs_without_sparsejax(rng, tmp_path):
    rngs, features = nnx.Rngs(0), normal(rng, 30, 2)
    first, second = (random_sites(rng, 30, (9, 9))[0] for _ in range(2))
    unet = models.UNet(2, 3, widths=(4, 4), blocks=1, ndim=2, rngs=rngs)
    unet = quant.quantize(unet, [sj.sparse_tensor(features, first)], skip=["encoders", "decoders"])
    points = nn.PointConv(2, 2, (3, 3), capacity=300, rngs=rngs)
    head = nn.Sequential(nn.MaxPool(2), nn.GroupNorm(3, 1, rngs=rngs), nn.GlobalPool())

    def logits(features, coords):
        x = unet(sj.sparse_tensor(points(features, *[coords.astype("f")] * 2, 1.0), coords))
        return x.features + head(x)

    (tmp_path / "model").write_bytes(jax.export.export(jax.jit(logits), platforms=["cpu"])(features, first).serialize())
    np.savez(tmp_path / "inputs.npz", features, second)
    program = """
import sys
sys.modules["sparsejax"] = sys.modules["flax"] = None
import jax, numpy as np, pathlib
jax.config.update("jax_platforms", "cpu")
np.save("logits.npy", jax.export.deserialize(pathlib.Path("model").read_bytes()).call(*np.load("inputs.npz").values()))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "logits.npy"), jax.jit(logits)(features, second))
