"""What would fail at the end of a run is found before training starts."""

import importlib.util
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from release import released_2
from release.released import RECORDED

from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment.saving import load_model, save_model
from sparsejax.cli._segment.training import Training
from support.surveys import LABELS, POINTS, refusal, segment, write_bin, write_las


@pytest.fixture(autouse=True)
def in_a_folder_with_a_tile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sparsejax.cli._segment.starting._WIDTHS", (4,))
    monkeypatch.setattr(Training, "run", lambda _: pytest.fail("training has started"))
    write_las(tmp_path / "a.laz")


def test_too_few_classes(tmp_path):
    write_las(tmp_path / "none.las", labels=0 * LABELS)
    write_las(tmp_path / "ground.las", labels=np.where(LABELS == 2, 2, 1))
    assert "none.las: it has no labelled points to train on" in refusal("--train", "none.las")
    assert "none.las: it has no labelled points to validate on" in refusal("--train", "a.laz", "--validate", "none.las")
    assert refusal("--train", "ground.las", "--ignore", 0, 1).endswith("learned too if you give --ignore 0")
    assert "only class 2 is labelled" in refusal("--train", "a.laz", "--validate", "ground.las", "--ignore", 1)
    assert "the only class to learn is 2" in refusal("--train", "a.laz", "--map", "5,6:2")
    assert "only class 2" in refusal("--load", RECORDED / "model", "--test", "a.laz", "--map", "5,6:2")


def test_a_training_file_that_may_be_unfinished(tmp_path):
    tile = write_las(tmp_path / "b.las", labels=np.where(np.arange(2000) < 1600, 1, LABELS))
    assert "b.las: 80% of its labels are code 1; give --ignore 0 1 if" in refusal("--train", "a.laz", tile)
    filtered = write_las(tmp_path / "c.las", labels=np.where(np.arange(2000) < 1600, 1, 2))
    for words in (["a.laz", filtered], [filtered, "--load", released_2.RECORDED / "model"]):
        assert "c.las: 80% of its labels are code 1" in refusal("--train", *words)
    for words in ([tile, "--ignore", 0], [tile, "--ignore", 0, 1], [filtered]):
        with pytest.raises(pytest.fail.Exception, match="training has started"):
            segment("--train", *words)


def test_results_that_cannot_be_written(tmp_path, monkeypatch):
    train = "--train", "a.laz", "--test", "a.laz"
    assert "b.laz: no such file" in refusal(*train, "b.laz")
    assert "would replace" in refusal(*train, write_las(tmp_path / "a.las"))
    copy = write_las(tmp_path / "a_classified.laz")
    assert f"{copy}: the results of a.laz would overwrite it" in refusal(*train, "--validate", copy, "--out", ".")
    assert "a.las: it is not a folder" in refusal(*train, "--out", "a.las")
    assert "too long" in refusal(*train, write_las(tmp_path / f"{'x' * 250}.las"))
    assert "cannot hold the model's class code 300" in refusal(*train, "--map", "6:300")
    keyed = write_las(tmp_path / "b.las", point_format=1, keys={1024: 1, 2048: 4269, 3072: 32767, 3076: 9001})
    assert "no EPSG code" in refusal(*train, keyed, "--map", "6:32")
    (tmp_path / "out/a.png").mkdir(parents=True)
    assert "a.png: a folder has the name" in refusal(*train)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**6))
    assert "1 MB free" in refusal(*train, "--out", "full")


def test_coordinates_that_make_no_sense():
    np.savez("wide.npz", points=POINTS * 1e9)
    assert "wide.npz: it is" in refusal("--train", "a.laz", "--test", "wide.npz")


def test_remarks_on_files_name_the_options_and_come_once(tmp_path, capsys):
    tile = write_las(tmp_path / "b.las", crs="EPSG:2992")
    tile.write_bytes(tile.read_bytes().replace(b"PROJCRS", b"UNKNOWN"))
    sweep = write_bin(tmp_path / "c.bin", POINTS, np.full(2000, 7.5), np.full(2000, 7.5))
    assert refusal("--train", tile, "--test", tile, sweep).endswith("say which with --columns")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"warning: {tile}: no unit") and line.endswith("without --unit")


def test_models_that_cannot_be_used(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/notes.txt").touch()
    assert "not a saved model" in refusal("--train", "a.laz", "--out", ".")
    assert "not a saved model" in refusal("--load", "model", "--test", "a.laz")
    assert "--voxel-size" in refusal("--load", RECORDED / "model", "--test", "a.laz", "--voxel-size", 2)

    settings = shutil.copytree(RECORDED / "model", tmp_path / "old") / "settings/metadata"
    settings.write_text(json.dumps({"version": 1, "model": json.loads(settings.read_text())["model"]}))
    assert "no capacities" in refusal("--load", "old", "--test", "a.laz")
    (tmp_path / "model/segmenter.npz").write_bytes(b"PK")
    assert "model: the saved model is damaged" in refusal("--load", "model", "--test", "a.laz")


def test_what_saving_must_not_replace(tmp_path):
    (tmp_path / "theirs/model/settings").mkdir(parents=True)
    (tmp_path / "theirs/model/settings/metadata").write_text('{"version": 1, "model": {"layers": 12}}')
    assert "it is not a saved model" in refusal("--train", "a.laz", "--out", "theirs")

    (tmp_path / "later/model").mkdir(parents=True)
    np.savez("later/model/segmenter.npz", settings='{"version": 5}')
    for words in (("--train", "a.laz", "--out", "later"), ("--load", "later/model", "--test", "a.laz")):
        assert "has format version 5, but this sparsejax reads up to version 4" in refusal(*words)

    (tmp_path / "stopped").mkdir()
    with (tmp_path / "stopped/training.checkpoint").open("wb") as file:
        np.savez(file, settings='{"version": 4}')
    assert "training.checkpoint: it has format version 4" in refusal(
        "--train", "a.laz", "--out", "stopped", "--steps", 1
    )


def test_weights_that_would_not_load_replace_no_model(tmp_path):
    folder = shutil.copytree(released_2.RECORDED / "model", tmp_path / "model")
    model = load_model(folder).exportable
    model.head.logits.bias.set_value(np.float32([0, np.nan, 0]))
    with pytest.raises(Refusal, match="not finite, so the model is not saved"):
        save_model(folder, model)
    assert np.isfinite(load_model(folder).arrays["model.head.logits.bias"]).all()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--test a.laz", "--test needs"),
        ("--train a.laz --map 3:5 3:6", "both 5 and 6"),
        ("--train a.laz --map 3,4", "such as 3,4:5"),
        ("--train a.laz --map 3:5 --ignore 3", "both in --ignore"),
        ("--train a.laz --keep water", "expected class codes"),
        ("--train a.laz --voxel-size nan", "positive number"),
    ],
)
def test_options_that_make_no_sense(capsys, words, message):
    with pytest.raises(SystemExit):
        segment(*words.split())
    assert message in capsys.readouterr().err


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "laspy" else True)
    assert '(laspy not found): pip install ".[lidar]"' in refusal()


def test_what_cannot_be_exported(monkeypatch):
    assert "an earlier format, which cannot be exported" in refusal("--load", RECORDED / "model", "--onnx")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "onnx" else True)
    assert "extra `export`" in refusal("--train", "a.laz", "--onnx")
