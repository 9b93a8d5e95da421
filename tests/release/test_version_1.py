"""What programs stored at format version 1 opens with the same results."""

import json
import pickle

import jax
import numpy as np
import pytest
from flax import nnx
from release import released
from release.released import RECORDED

import sparsejax as sj
from sparsejax import nn, quant
from sparsejax._migrate import segmenter_windows
from sparsejax._migrate.segmenter import OldSegmenter
from sparsejax.lidar import read_scan
from support.oracle import assert_close, assert_equal
from support.surveys import segment

OUTPUTS = np.load(RECORDED / "outputs.npz")
forward = nnx.jit(lambda model, x: model(x).features)


def unpickled(name):
    return pickle.loads((RECORDED / f"{name}.pickle").read_bytes())


def saved_state(name):
    flat = np.load(RECORDED / f"{name}_state.npz")
    paths = {tuple(int(key) if key.isdigit() else key for key in path.split(".")): flat[path] for path in flat}
    return nnx.traversals.unflatten_mapping(paths)


@pytest.fixture
def blank_model():
    model = nnx.eval_shape(lambda: released.build_model(1))
    model.eval()
    return nn.set_capacities(model, json.loads((RECORDED / "capacities.json").read_text()))


def test_a_float_state(blank_model):
    state, saved = nnx.state(blank_model), saved_state("float")
    assert jax.tree.map(np.shape, nnx.to_pure_dict(state)) == jax.tree.map(np.shape, saved)
    nnx.replace_by_pure_dict(state, jax.device_put(saved))
    nnx.update(blank_model, state)
    assert_close(forward(blank_model, released.tensor()), OUTPUTS["float"])


def test_an_int8_state(blank_model):
    assert_close(forward(quant.restore(blank_model, saved_state("int8")), released.tensor()), OUTPUTS["int8"])


@pytest.mark.parametrize("name", ["float", "int8"])
def test_a_pickled_model(name):
    model = unpickled(f"{name}_model")
    assert nn.get_capacities(model) == json.loads((RECORDED / "capacities.json").read_text())
    assert_close(forward(model, released.tensor()), OUTPUTS[name])


def check_values(values):
    x, plans = values["tensor"], values["plans"]
    features, coords, batch = released.inputs()
    assert_equal(x.gather(x.grid.lookup(coords, batch)), features)
    assert jax.tree.structure(x.plans["down"]) == jax.tree.structure(
        sj.conv_plan(x.grid, 3, stride=2, padding=1, capacity=64)
    )
    assert_close(released.run_plan(x.plans["down"].inverse()), OUTPUTS["plan_inverse"])
    for name, plan in plans.items():
        np.testing.assert_allclose(released.run_plan(plan), OUTPUTS[f"plan_{name}"], atol=1e-5, equal_nan=True)
    with pytest.raises(sj.CapacityError, match="capacity is 5"):
        sj.check(plans["overflowed"])
    kernel = np.arange(18, dtype="f").reshape(9, 2, 1)
    gradient = jax.grad(lambda x: (sj.neighbor_conv(x, kernel, plans["points"]) ** 2).sum())(features)
    assert_close(gradient, OUTPUTS["plan_points_gradient"])
    assert_close(jax.vmap(released.run_plan)(values["stacked"]), OUTPUTS["plan_stacked"])

    *named, quantize, partial = values["functions"]
    assert all(each is getattr(sj, each.__name__) for each in named)
    assert (quantize, partial.func) == (quant.quantize, sj.global_pool)
    assert (type(values["error"]), values["error"].needed) == (sj.CapacityError, 9)
    assert values["status"] == sj.backend_status()["xla"]
    assert values["profile"][0].pairs == 60 and "rows_in" in repr(values["profile"])


def test_pickled_tensors_plans_and_functions():
    check_values(unpickled("values"))


def test_they_open_again_after_a_new_pickling():
    check_values(pickle.loads(pickle.dumps(unpickled("values"))))


def test_the_segmenters_folder(tmp_path):
    np.savez(scan := tmp_path / "scan.npz", points=OUTPUTS["segmenter_points"])
    segment("--load", RECORDED / "model", "--test", scan, "--out", tmp_path)
    assert_equal(np.load(tmp_path / "scan.npy"), OUTPUTS["segmenter_codes"])
    model = OldSegmenter(RECORDED / "model").classifier.model
    window = segmenter_windows.Cutter(read_scan(scan), model).around(0)[1]
    assert_close(segmenter_windows.probabilities(model, window)[0][:2000], OUTPUTS["segmenter_probabilities"])
