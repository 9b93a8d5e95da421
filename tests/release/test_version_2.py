"""What commit 98c198e stored opens with the same results."""

import json
import lzma
import pickle
import pkgutil
import shutil

import flax.serialization
import numpy as np
import pytest
from release import released_2 as released
from release.released_2 import RECORDED, table, tensor

import sparsejax as sj
from sparsejax import models, nn
from sparsejax.cli._segment.training import Training
from support.oracle import assert_close, assert_equal
from support.stored import read_archive
from support.surveys import segment

OUTPUTS = np.load(RECORDED / "outputs.npz")
CAPACITIES = json.loads((RECORDED / "capacities.json").read_text())


def unpickled(name):
    return pickle.loads(lzma.decompress((RECORDED / f"{name}.pickle.xz").read_bytes()))


def assert_as_recorded(name, model, x):
    assert repr(nn.get_capacities(model)) == repr(CAPACITIES[name])  # 1 is not 1.0
    assert_close(table(released.forward(model, x)), OUTPUTS[name])


def assert_all_as_recorded(prefix, results):
    assert {prefix + name for name in results} == {name for name in OUTPUTS if name.startswith(prefix)}
    for name, result in results.items():
        assert_close(result, OUTPUTS[prefix + name])


@pytest.mark.parametrize("name", released.NETWORKS)
def test_a_saved_and_a_pickled_network(name):
    for model in (models.load(RECORDED / name), unpickled("networks")[name]):
        assert_as_recorded(name, model, tensor(3))


def test_a_pickled_network_can_be_saved(tmp_path):
    models.save(unpickled("networks")["UNet"], tmp_path)
    assert_as_recorded("UNet", models.load(tmp_path), tensor(3))


def test_pickled_layers():
    assert_all_as_recorded("layer_", released.run_layers(unpickled("layers"), tensor(2)))


@pytest.mark.parametrize("name", ["auto_jit", "int8"])
def test_a_pickled_model_that_was_fitted(name):
    assert_as_recorded(name, unpickled("fitted")[name], tensor(2))


def test_a_model_that_auto_jit_fitted_goes_on_growing():
    result = nn.auto_jit(lambda model, x: model(x))(unpickled("fitted")["auto_jit"], tensor(2, spacing=7))
    assert_close(table(result), OUTPUTS["auto_jit_grown"])


def test_pickled_tensors_plans_and_groups():
    values = unpickled("values")
    assert_equal(table(values["tensor"]), table(tensor(2)))
    assert_all_as_recorded("value_", released.run_values(values))


def test_pickled_functions_and_classes():
    for path, value in unpickled("names").items():
        assert value is pkgutil.resolve_name(path)


def test_pickled_faults_and_errors():
    faults = unpickled("faults")
    needed = len(np.unique(table(tensor(2))[:, :3] // [1, 2, 2], axis=0))
    error = faults["overflowed error"]
    assert (type(error), error.needed, error.layer) == (sj.CapacityError, needed, "layers.1")
    assert type(faults["repeated error"]) is sj.GridError and "row 2 repeats row 0" in str(faults["repeated error"])

    assert not faults["overflowed"].grid.ok
    with pytest.raises(sj.CapacityError, match="capacity is 5") as raised:
        sj.check(faults["overflowed"], model=faults["model"])
    assert (raised.value.needed, raised.value.layer) == (needed, None)  # its mark was of another kind
    with pytest.raises(sj.GridError, match="row 2 repeats row 0"):
        sj.check(faults["repeated"])


@pytest.mark.parametrize("name", ["linen", "wrapped"])
def test_linen_variables(name):
    variables = flax.serialization.msgpack_restore((RECORDED / f"{name}.msgpack").read_bytes())
    result = released.apply(released.linen_modules()[name], variables, tensor(2))
    assert variables["capacities"] and result.grid.capacity == OUTPUTS[f"{name}_rows"]
    assert_close(table(result), OUTPUTS[name])


@pytest.mark.usefixtures("standard_promotion")
def test_the_segmenters_folder(tmp_path):
    segment("--load", RECORDED / "model", "--test", RECORDED / "scan.npz", "--confidence", "--out", tmp_path)
    assert_equal(np.load(tmp_path / "scan.npy"), OUTPUTS["segmenter_codes"])
    assert_close(np.load(tmp_path / "scan_confidence.npy"), OUTPUTS["segmenter_confidence"])


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
def test_the_segmenters_checkpoint_resumes(tmp_path, capsys):
    """On today's crops, so it ends near the recorded model and not at it. Its widths and steps are no defaults."""
    shutil.copy(RECORDED / "training.checkpoint", tmp_path)
    scan = RECORDED / "scan.npz"
    segment("--train", scan, "--test", scan, *released.TRAINING[2:], "--resume", "--out", tmp_path)
    assert "Resuming after step 80" in capsys.readouterr().out
    ours, theirs = (read_archive(folder / "model/segmenter.npz")[1] for folder in (tmp_path, RECORDED))
    error, size = (
        np.linalg.norm(np.concatenate([each(name).ravel() for name in theirs if "kernel" in name]))
        for each in (lambda name: ours[name] - theirs[name], theirs.get)
    )
    assert ours.keys() == theirs.keys() and error < 0.1 * size  # a fresh start would differ by more than `size`
    assert (np.load(tmp_path / "scan.npy") == OUTPUTS["segmenter_codes"]).mean() > 0.9


@pytest.mark.usefixtures("standard_promotion")
def test_the_segmenter_gains_its_new_inputs_with_zero_weights(tmp_path, monkeypatch, rng):
    monkeypatch.setattr(Training, "run", lambda training: training._model.eval())
    columns = {"colour": rng.random((2000, 3)), "infrared": rng.random(2000)}
    np.savez(scan := tmp_path / "scan.npz", **np.load(RECORDED / "scan.npz"), **columns)
    segment("--load", RECORDED / "model", "--train", scan, "--test", scan, "--confidence", "--out", tmp_path)
    inputs = read_archive(tmp_path / "model/segmenter.npz")[0]["design"]["inputs"]
    assert inputs == ["floors", "terrain", "colour", "infrared"]
    assert_close(np.load(tmp_path / "scan_confidence.npy"), OUTPUTS["segmenter_confidence"])
