"""`sparsejax tune` beside the real kernels: it tunes the launches that a model makes, and its trials pass."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn
from sparsejax.backends.gpu import _devices
from sparsejax.backends.gpu._tile_choice import tiling_for
from sparsejax.backends.gpu._tile_file import read_table
from sparsejax.backends.gpu._tile_table import TUNED_PASSES, Shape
from sparsejax.cli import main
from sparsejax.cli._tune import search
from sparsejax.cli._tune.launches import launches_of
from sparsejax.cli._tune.layers import described_layers, unet_specs
from sparsejax.cli._tune.moves import Move
from sparsejax.cli._tune.options import layer_spec
from sparsejax.cli._tune.saved_model import layers_of, saved_layers
from support.tuning import recorded_launches

SITES = np.argwhere(np.random.default_rng(0).random((12, 12, 3)) < 0.4)
pytestmark = pytest.mark.slow


def tensor(channels):
    return sj.sparse_tensor(np.ones((len(SITES), channels), np.float32), SITES)


def launches_in_training(model, x):
    """What the kernels look up as a step is lowered. They then decline, which spares tracing them."""
    graph, parameters, rest = nnx.split(model, nnx.Param, ...)

    def loss(parameters, features):
        return nnx.merge(graph, parameters, rest, copy=True)(x.with_features(features)).features.sum()

    with sj.default_backend("pallas-interpret"), recorded_launches(trace_kernels=False) as launches:
        jax.jit(jax.value_and_grad(loss, (0, 1))).lower(parameters, x.features)
    return launches


def tilings_of(layers):
    """The default of each launch that the command would tune."""
    capability = _devices.compute_capability() or 80
    return {each.work: tiling_for(each.work, each.pairs, {}) for each in launches_of(layers, TUNED_PASSES, capability)}


def test_it_tunes_exactly_the_launches_of_a_model_with_every_kind_of_layer():
    common = {"rngs": nnx.Rngs(0), "kernel_init": nnx.initializers.zeros, "use_bias": False}
    model = nn.Sequential(
        nn.SubMConv3d(4, 8, 3, groups=2, **common),
        nn.SparseConv3d(8, 6, 2, stride=2, indice_key="down", capacity=96, **common),
        nn.SubMConv3d(6, 6, (3, 3, 1), groups=6, **common),
        nn.SparseInverseConv3d(6, 5, 2, indice_key="down", **common),
        nn.SubMConv3d(5, 3, 1, **common),
        nn.SparseConvTranspose3d(3, 2, 2, stride=2, capacity=1536, dtype=jnp.bfloat16, **common),
    )
    specs = ["4:8,groups=2", "8:6,kernel=2,stride=2", "6:6,kernel=3x3x1,groups=6,level=1"]
    specs += ["6:5,kernel=2,stride=2,inverse", "5:3,kernel=1", "3:2,kernel=2,stride=2,transposed,dtype=bfloat16"]
    expected = launches_in_training(model, tensor(4))
    assert len(expected) == 18
    assert tilings_of(described_layers(list(map(layer_spec, specs)), SITES, "float32")) == expected
    assert tilings_of(layers_of(model, tensor(4))) == expected


def test_the_default_layers_are_those_of_the_default_unet():
    model = nnx.eval_shape(lambda: models.UNet(4, 20, rngs=nnx.Rngs(0)))
    expected = collections.Counter(
        (layer.in_features, layer.out_features, layer.kernel_size, type(layer).__name__, layer.indice_key or "")
        for _, layer in nnx.iter_modules(model)
        if hasattr(layer, "indice_key")
    )

    def as_layer(spec):
        if spec.stride == (2, 2, 2):
            kind, key = {"plain": "SparseConv3d", "inverse": "SparseInverseConv3d"}[spec.kind], f"down{spec.level}"
        else:
            kind, key = "SubMConv3d", f"level{spec.level}" if spec.kernel == (3, 3, 3) else ""
        return spec.inputs, spec.outputs, spec.kernel, kind, key

    assert collections.Counter(map(as_layer, unet_specs())) == expected


def test_a_saved_model_gives_its_layers_with_its_dtype_and_capacities(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    model = models.UNet(3, 5, widths=(8, 16), blocks=1, ndim=2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    models.save(nn.set_capacities(model, {"downs.0.conv": 111}), tmp_path / "model")
    launches = launches_of(saved_layers(tmp_path / "model", SITES), ["forward"], 90)
    assert {Shape.of(each.work).dtype for each in launches} == {"bfloat16"}
    rows = len(SITES)
    assert {(*each.work.kernel_shape, each.work.rows): each.uses for each in launches} == {
        **{(9, 3, 8, rows): 1, (9, 8, 8, rows): 3, (4, 8, 16, 111): 1, (9, 16, 16, 111): 2},
        **{(4, 16, 8, rows): 1, (9, 16, 8, rows): 1, (1, 16, 8, rows): 1, (1, 8, 5, rows): 1},
    }


def test_the_command_in_the_interpreter(tmp_path, monkeypatch, capsys):
    """With its own worker, kernels and clock. The tiles already hold all inputs, so only the defaults are tried."""
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(search, "all_moves", lambda launches: [Move((each,), "inputs", True) for each in launches])
    words = f"tune --backend pallas-interpret --layer 6:10,kernel=2,stride=2,groups=2 --rows 90 --out {tmp_path}/t.json"
    assert main([*words.split(), "--dtype", "bfloat16"]) == 0
    assert "No further move helps" in capsys.readouterr().out
    entries = read_table(tmp_path / "t.json").entries
    assert {(each.shape.kind, each.capacity) for each in entries} == {
        ("forward", 64),
        ("feature_grad", 90),
        ("kernel_grad", 64),
    }
