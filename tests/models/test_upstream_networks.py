"""`SpUNet` and `VoxelResBackbone`, against recordings of Pointcept's and OpenPCDet's code and against NumPy."""

import copy
import itertools
import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn
from support.oracle import assert_close, assert_equal, normal, random_sites
from support.upstream import (
    assert_rows,
    assert_sites,
    blank,
    by_site,
    filled,
    loaded,
    recorded_state,
    recording,
    run_padded,
)

PARTS = ("down", "enc", "up", "dec")
SMALL = {"base_channels": 4, "channels": (4, 4), "layers": (0, 1)}


def drawn_state(entries, seed):
    """By the recording's `fill_rule`, from sorted pairs of a name and a shape."""
    state = {}
    for number, (name, shape) in enumerate(entries):
        noise = np.random.default_rng([seed, number]).uniform(-1, 1, shape)
        if len(shape) > 1:
            state[name] = np.float32(noise * np.sqrt(6 / np.prod(shape[1:])))
        else:
            state[name] = np.float32(1 + noise / 2 if name.endswith(("weight", "running_var")) else 0.2 * noise)
    return state


class Upstream:
    """Both networks in float64, from an upstream state. A tensor is a dict from `(sample, *coords)` to features."""

    def __init__(self, state):
        self.state = {name: np.float64(array) for name, array in state.items()}

    def links(self, name, coarse, stride, padding):
        """Each coarse site with each fine site in its window, and the `[O, I]` matrix between them."""
        weight = self.state[f"{name}.weight"]
        for tap in np.ndindex(weight.shape[1:4]):
            matrix = weight.reshape(-1, len(weight)).T if weight[0, ..., 0].size == 1 else weight[:, *tap]
            fine = np.array(list(coarse)) * (1, *stride) + (0, *np.subtract(tap, padding))
            yield from zip(coarse, map(tuple, fine.tolist()), itertools.repeat(matrix))

    def conv(self, name, x, sites=None, stride=(1, 1, 1), padding=None):
        weight = self.state[f"{name}.weight"]
        out = dict.fromkeys(sites or x, self.state.get(f"{name}.bias", np.zeros(len(weight))))
        for coarse, fine, matrix in self.links(name, out, stride, weight.shape[1] // 2 if sites is None else padding):
            if fine in x:
                out[coarse] = out[coarse] + matrix @ x[fine]
        return out

    def norm(self, name, x, least=0, shortcut=None):
        gain, bias, mean, var = (
            self.state[f"{name}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")
        )
        rows = {site: (row - mean) * gain / np.sqrt(var + 1e-3) + bias for site, row in x.items()}
        return {site: np.maximum(row + (shortcut[site] if shortcut else 0), least) for site, row in rows.items()}

    def unit(self, name, x, *geometry, least=0):
        return self.norm(f"{name}.1", self.conv(f"{name}.0", x, *geometry), least)

    def blocks(self, prefix, x):
        for name in (f"{prefix}{i}" for i in range(12) if f"{prefix}{i}.conv1.weight" in self.state):
            shortcut = self.unit(f"{name}.proj", x, least=-np.inf) if f"{name}.proj.0.weight" in self.state else x
            inner = self.norm(f"{name}.bn1", self.conv(f"{name}.conv1", x))
            x = self.norm(f"{name}.bn2", self.conv(f"{name}.conv2", inner), 0, shortcut)
        return x

    def spunet_level(self, s, x):
        if f"down.{s}.0.weight" not in self.state:
            return x
        parents = {(sample, *(c // 2 for c in coords)) for sample, *coords in x}
        y = self.spunet_level(s + 1, self.blocks(f"enc.{s}.block", self.unit(f"down.{s}", x, parents, (2, 2, 2), 0)))
        if f"up.{s}.0.weight" not in self.state:
            return y
        links = self.links(f"up.{s}.0", y, (2, 2, 2), 0)
        up = self.norm(f"up.{s}.1", {fine: matrix @ y[coarse] for coarse, fine, matrix in links if fine in x})
        return self.blocks(f"dec.{s}.block", {site: np.concatenate([up[site], x[site]]) for site in x})

    def spunet(self, x):
        x = self.spunet_level(0, self.unit("conv_input", x))
        return self.conv("final", x) if "final.weight" in self.state else x

    def strided(self, name, x, shape, stride, padding):
        shape = (np.array(shape) + 2 * np.array(padding) - self.state[f"{name}.0.weight"].shape[1:4]) // stride + 1
        cells = [(sample, *cell) for sample in {site[0] for site in x} for cell in np.ndindex(*shape)]
        reached = {coarse for coarse, fine, _ in self.links(f"{name}.0", cells, stride, padding) if fine in x}
        return self.unit(name, x, reached, stride, padding), tuple(shape)

    def backbone(self, x, shape, last_pad):
        x = self.blocks("conv1.", self.unit("conv_input", x))
        for name, padding in [("conv2", 1), ("conv3", 1), ("conv4", (0, 1, 1))]:
            x, shape = self.strided(f"{name}.0", x, shape, (2, 2, 2), padding)
            x = self.blocks(f"{name}.", x)
        return self.strided("conv_out", x, shape, (2, 1, 1), last_pad)


def test_spunet_gives_pointcepts_output():
    arrays, spec = recording("spunet")
    given, state = spec["args"], recorded_state(arrays)
    model = loaded(state, models.SpUNet, given.pop("in_channels"), given.pop("num_classes"), **given)
    inputs = arrays["feat"], arrays["coords"], arrays["batch"]

    def with_inner_outputs(model, x):
        seen, unit = {}, models.ConvNormReLU.__call__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(models.ConvNormReLU, "__call__", lambda self, x: seen.setdefault(id(self), unit(self, x)))
            out = model(x)
        return out, seen[id(model.conv_input)].features, seen[id(model.up[0])].features

    out, stem, up = run_padded(with_inner_outputs, model, *inputs, batch_size=2, spatial_shape=spec["spatial_shape"])
    assert_rows(out, arrays["out"])
    assert_close(stem[:-7], arrays["mid/conv_input"])
    assert_close(up[:-7], arrays["mid/up.0"])
    assert_equal(out.coords[:-7], arrays["coords"])
    assert out.grid.spatial_shape == tuple(spec["spatial_shape"])
    assert_close(list(Upstream(state).spunet(by_site(*inputs)).values()), arrays["out"], 1e-5)


def test_the_backbone_gives_openpcdets_output():
    arrays, spec = recording("voxel_res_backbone")
    model = loaded(drawn_state(spec["entries"], spec["seed"]), models.VoxelResBackbone, 5)
    nn.set_capacities(model, dict.fromkeys(nn.get_capacities(model), 500))
    inputs, shape = (arrays["feat"], arrays["coords"], arrays["batch"]), spec["spatial_shape"]
    stages = run_padded(models.VoxelResBackbone.stages, model, *inputs, batch_size=2, spatial_shape=shape)
    out = stages.pop("conv_out")
    assert_sites(out, by_site(arrays["out"], arrays["out_coords"], arrays["out_batch"]))
    assert out.grid.spatial_shape == tuple(spec["out_spatial_shape"]) and not out.plans
    assert_rows(stages["conv1"], arrays["mid/conv1"])
    found = {name: {"spatial_shape": list(x.grid.spatial_shape), "rows": x.grid.count} for name, x in stages.items()}
    assert found == spec["stages"]


def part_of_spunet(*dropped):
    """The recorded state without the entries that start with these."""
    return {
        name: array for name, array in recorded_state(recording("spunet")[0]).items() if not name.startswith(dropped)
    }


def test_spunet_with_two_stages_and_no_head_drops_no_site_at_an_odd_border(rng):
    state = part_of_spunet("final", "enc.0", "dec.0.block1", *(f"{part}.{s}" for part in PARTS for s in (2, 3)))
    model = loaded(state, models.SpUNet, 6, 0, base_channels=8, channels=[8, 12, 8, 10], layers=np.array([0, 2, 1, 1]))
    inputs = normal(rng, 40, 6), *random_sites(rng, 40, (7, 1, 5), 2)
    out = run_padded(models.SpUNet.__call__, model, *inputs, batch_size=2, spatial_shape=(7, 1, 5))
    assert_rows(out, list(Upstream(state).spunet(by_site(*inputs)).values()))


def test_spunet_as_an_encoder_averages_each_sample(rng):
    state = part_of_spunet("up", "dec", *(f"{part}.{s}" for part in PARTS for s in (1, 2, 3)))
    state["final.weight"] = normal(rng, 5, 1, 1, 1, 8)
    model = loaded(state, models.SpUNet, 6, 5, base_channels=8, channels=(8, 1), layers=(1, 0), enc_mode=True)
    coords, batch = random_sites(rng, 40, (4, 4, 4), 2)
    inputs = normal(rng, 40, 6), coords - 3, 2 * batch  # sample 1 is empty
    out, rows = (
        run_padded(models.SpUNet.__call__, model, *inputs, batch_size=3),
        Upstream(state).spunet(by_site(*inputs)),
    )
    first, last = (np.mean([row for site, row in rows.items() if site[0] == sample], 0) for sample in (0, 2))
    assert_sites(out, {(0, 0, 0, 0): first, (1, 0, 0, 0): np.zeros(5), (2, 0, 0, 0): last})


@pytest.mark.slow
def test_the_backbone_with_other_options_and_extents(rng):
    entries = recording("voxel_res_backbone")[1]["entries"]
    state = drawn_state([each for each in entries if not each[0].endswith(("conv1.bias", "conv2.bias"))], 1)
    model = loaded(state, models.VoxelResBackbone, 5, last_pad=(1, 0, 1), use_bias=False)
    nn.set_capacities(model, dict.fromkeys(nn.get_capacities(model), 128))
    inputs = normal(rng, 30, 5), *random_sites(rng, 30, (20, 3, 10))
    out = run_padded(models.VoxelResBackbone.__call__, model, *inputs, spatial_shape=(20, 3, 10))
    expected, shape = Upstream(state).backbone(by_site(*inputs), (20, 3, 10), (1, 0, 1))
    assert out.grid.spatial_shape == shape == (1, 1, 4)
    assert_sites(out, expected)


def test_spunets_defaults_are_pointcepts():
    assert json.loads(blank(models.SpUNet, 6, 20)._arguments) == {
        **{"in_features": 6, "num_classes": 20, "base_channels": 32, "enc_mode": False, "dtype": None},
        **{"channels": [32, 64, 128, 256, 256, 128, 96, 96], "layers": [2, 3, 4, 6, 2, 2, 2, 2]},
    }


NETWORKS = {
    "SpUNet": lambda **options: blank(models.SpUNet, 2, 3, **SMALL, **options),
    "VoxelResBackbone": lambda **options: blank(models.VoxelResBackbone, 2, **options),
}


def small_input(rng):
    return sj.sparse_tensor(
        normal(rng, 24, 2), *random_sites(rng, 24, (25, 9, 9)), spatial_shape=(25, 9, 9), capacity=32
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("name", NETWORKS)
def test_it_trains_under_auto_jit(name, dtype, rng):
    model, x = filled(NETWORKS[name](dtype=dtype), rng), small_input(rng)

    @nn.auto_jit
    def step(model, x):
        def loss(model):
            out = model(x)
            return jnp.square(out.features.astype(jnp.float32)).sum() / out.grid.count.astype(jnp.float32), out

        return nnx.value_and_grad(loss, has_aux=True)(model)

    losses = []
    for _ in range(4):
        (loss, out), gradients = step(model, x)
        losses.append(float(loss))
        slopes = jax.tree.map(np.asarray, gradients)
        size = np.sqrt(sum(np.square(slope).sum() for slope in jax.tree.leaves(slopes)))
        stepped = jax.tree.map(
            lambda old, slope, by=0.1 / size: np.asarray(old) - by * slope, nnx.state(model, nnx.Param), slopes
        )
        nnx.update(model, jax.device_put(stepped))
    assert out.dtype == dtype and losses[-1] < losses[0]
    kernels = [slope.get_value() for path, slope in nnx.to_flat_state(slopes) if path[-1] == "kernel"]
    assert all(slope.dtype == np.float32 and slope.any() for slope in kernels)
    assert (np.asarray(model.conv_input.layers[1].mean[...]) != 1).all()


@pytest.mark.parametrize("name", NETWORKS)
def test_in_evaluation_every_norm_is_folded(name, rng, monkeypatch):
    model = NETWORKS[name]()
    model.eval()
    nn.set_capacities(model, dict.fromkeys(nn.get_capacities(model), 32))
    monkeypatch.setattr(nn.BatchNorm, "_input", lambda *_: pytest.fail("a norm ran apart from its convolution"))
    nnx.eval_shape(lambda model, x: model(x), model, small_input(rng))


@pytest.mark.parametrize("enc_mode", [False, True])
def test_an_overflow_inside_spunet_reaches_its_output(enc_mode, rng):
    model = filled(NETWORKS["SpUNet"](enc_mode=enc_mode), rng)
    model.eval()
    model.down[0].layers[0].capacity = 2
    out = nnx.jit(models.SpUNet.__call__)(model, small_input(rng))
    assert np.isnan(np.asarray(out.features)[np.asarray(out.grid.mask)]).all()
    with pytest.raises(sj.CapacityError, match=r"down\.0\.layers\.0"):
        sj.check(out, model=model)


def test_the_inputs_plans_pass_by_whatever_their_keys(rng):
    model, x = NETWORKS["SpUNet"](), small_input(rng)

    def run(model, x):
        return model(x.with_plans({"subm0": sj.submanifold_plan(x.grid, 1)}))

    assert {key: plan.kernel_size for key, plan in nnx.eval_shape(run, model, x).plans.items()} == {"subm0": (1, 1, 1)}


@pytest.mark.parametrize("name", NETWORKS)
def test_it_pickles_and_copies(name, rng):
    model = filled(NETWORKS[name](), rng)
    stored = pickle.dumps(model)
    assert b"sparsejax.models._" not in stored
    assert nnx.graphdef(pickle.loads(stored)) == nnx.graphdef(copy.deepcopy(model)) == nnx.graphdef(model)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"channels": (4, 4, 4), "layers": (1, 1, 1)}, ValueError, r"channels must have as many .* \(4, 4, 4\)"),
        ({"channels": (), "layers": ()}, ValueError, "channels must have as many"),
        ({"channels": (4, 4)}, ValueError, "layers must have an entry for each of the 2 channels"),
        (SMALL | {"layers": (1, 0)}, ValueError, "layers must be at least 1 on the way up"),
        (SMALL | {"channels": (4, 0)}, ValueError, r"channels\[1\] must be at least 1; got 0"),
        ({"channels": 4}, TypeError, "channels must be a sequence of integers; got 4"),
        ({"base_channels": 2.5}, TypeError, "base_channels must be a static integer"),
        ({"num_classes": -1}, ValueError, "num_classes must be at least 0"),
        ({"enc_mode": "no"}, TypeError, "enc_mode must be True or False"),
        ({"dtype": np.int8}, TypeError, "dtype must be float32"),
    ],
)
def test_spunets_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        blank(models.SpUNet, **{"in_features": 2, "num_classes": 3} | options)


def test_the_backbones_bad_arguments():
    with pytest.raises(ValueError, match="last_pad must be an integer or 3 of them"):
        blank(models.VoxelResBackbone, 2, last_pad=(1, 0))
    with pytest.raises(TypeError, match="use_bias must be True or False"):
        blank(models.VoxelResBackbone, 2, use_bias=None)
    with pytest.raises(ValueError, match="in_features must be at least 1"):
        blank(models.VoxelResBackbone, 0)


@pytest.mark.parametrize("name", NETWORKS)
def test_bad_inputs(name):
    model = NETWORKS[name]()
    with pytest.raises(TypeError, match="x must be a SparseTensor"):
        model(np.ones((1, 2)))
    with pytest.raises(ValueError, match="x has 2 spatial axes, but the model has 3"):
        model(sj.sparse_tensor(np.ones((1, 2), "f"), [[0, 0]]))
    with pytest.raises(ValueError, match="x has 1 channels, but the model has in_features=2"):
        model(sj.sparse_tensor(np.ones((1, 1), "f"), [[0, 0, 0]]))


@pytest.mark.parametrize(("last_pad", "least"), [(0, 25), (1, 9)])
def test_the_backbone_says_how_much_z_it_needs(last_pad, least):
    x = sj.sparse_tensor(np.ones((1, 2), "f"), [[0, 0, 0]], spatial_shape=(least - 1, 40, 40))
    with pytest.raises(ValueError, match=rf"at least {least} cells along z.*\({least - 1}, 40, 40\)"):
        NETWORKS["VoxelResBackbone"](last_pad=last_pad)(x)
