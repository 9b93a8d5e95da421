"""Whole runs of `sparsejax segment`. Each is one test, since it compiles its own steps."""

import json
import os
import shutil
import subprocess
import sys

import laspy
import numpy as np
import pytest
from release.released import RECORDED

from sparsejax.cli._segment import prediction
from sparsejax.cli._segment.crops import Crops
from sparsejax.cli._segment.scores import Scores
from sparsejax.lidar import _las_writing, simulate_scene
from support import landscapes
from support.stored import read_archive
from support.surveys import LABELS, POINTS, refusal, segment, write_bin, write_las

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("standard_promotion")]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_demo_learns_and_its_saved_model_classifies_other_files(tmp_path, rng, capsys, monkeypatch):
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}  # as a user runs it
    printed = subprocess.check_output(
        [sys.executable, "-m", "sparsejax", "segment", "--int8"], env=environment, text=True
    )
    floating, integer = (float(rest.split()[0]) for rest in printed.split("mean IoU")[1:])
    assert "simulated scene" in printed and floating > 0.8 and integer > floating - 0.01

    points, labels = simulate_scene(2)
    np.savez("same.npz", points=points)
    np.savez("scattered.npz", points=rng.uniform(0, 300, (9000, 3)))  # a voxel each, which overflows the capacities
    np.savez("one.npz", points=np.zeros((1, 3)))
    for sequence in ("11", "12"):
        write_bin(tmp_path / f"sequences/{sequence}/velodyne/000000.bin", POINTS, np.full(2000, 0.5))
    feet, codes = points / 0.3048 + [636_000, 849_000, 0], labels.copy()
    codes[:5], feet[5, 0] = [7, 18, 12, 9, 31], 2.7e6
    survey = write_las(tmp_path / "survey.LAZ", feet, codes, 1, "EPSG:2992", withheld=codes == 31)
    inputs = [*tmp_path.glob("*.npz"), *tmp_path.glob("sequences/*/*/*"), survey]
    before = survey.read_bytes()
    segment("--load", "out/model", "--test", *inputs, "--keep", 9, "--confidence")

    out, said = tmp_path / "out", capsys.readouterr()
    assert (np.load(out / "same.npy") == np.load(out / "simulated.npy")).mean() > 0.9999  # compiled differently
    assert [np.load(out / f"{name}.npy").shape for name in ("scattered", "one")] == [(9000,), (1,)]
    for sequence in ("11", "12"):
        assert (np.fromfile(out / f"sequences/{sequence}/predictions/000000.label", "<u4") == LABELS).mean() > 0.7
    found, confidence = np.load(out / "survey.npy"), np.load(out / "survey_confidence.npy")
    assert (found[:6] == codes[:6]).all() and np.isnan(confidence[:6]).all() and "from point 5" in said.err
    right = (found == labels)[6:]
    assert right.mean() > 0.9 and confidence[6:][right].mean() > confidence[6:][~right].mean() > 1 / 3
    np.testing.assert_array_equal(laspy.read(out / "survey_classified.laz").classification, found)
    assert survey.read_bytes() == before and (out / "survey.png").read_bytes().startswith(b"\x89PNG")
    scores = json.loads((out / "survey_scores.json").read_text())
    assert scores["classes"] == [2, 5, 6] and scores["accuracy"] == right.mean()
    assert f"survey.LAZ: mean IoU {scores['mean_iou']:.3f}" in said.out

    # Cut into blocks and windows, a cloud gets the same classes.
    monkeypatch.setattr(prediction, "_BLOCK_POINTS", 30_000)
    monkeypatch.setattr("sparsejax.lidar._scan.CHUNK", 7000)
    monkeypatch.setattr(prediction, "WINDOW_VOXELS", 9000)
    codes[100:] = 1
    gaps = write_las(tmp_path / "gaps.las", feet, codes, 1, "EPSG:2992", withheld=codes == 31)
    segment("--load", "out/model", "--test", gaps, "--only-unclassified")
    np.testing.assert_array_equal(np.load(out / "gaps.npy"), np.concatenate([codes[:100], found[100:]]))

    # A copy that cannot be finished leaves the earlier one.
    earlier = contents(out)
    monkeypatch.setattr(_las_writing.ClassifiedCopy, "_write_tail", lambda *_: os.write(-1, b""))
    assert "gaps_classified.las: it could not be written" in refusal(
        "--load", "out/model", "--test", gaps, "--only-unclassified"
    )
    assert contents(out) == earlier


def test_a_model_of_a_flat_suburb_knows_wires_colour_and_other_landscapes(tmp_path, rng, monkeypatch):
    monkeypatch.setattr("sparsejax.cli._segment.starting._WIDTHS", (16, 16, 16, 16))
    monkeypatch.setattr("sparsejax.cli._segment.crops._BATCH_VOXELS", 6144)
    monkeypatch.setattr("sparsejax.cli._segment.results.draw", lambda *_: None)

    def save(name, scene, coloured=True):
        """A road (11) differs from other ground only in its colour."""
        points, codes = scene
        codes = np.where((codes == 2) & (points[:, 0] % 20 < 5) & coloured, 11, codes)
        colour = np.where((codes == 11)[:, None], 0.3, [0.3, 0.6, 0.3]) + rng.normal(0, 0.03, points.shape)
        np.savez(name, points=points, labels=codes, **({"colour": colour} if coloured else {}))
        return f"{name}.npz"

    *training, wired = (
        save(f"wired{seed}", landscapes.with_wire(simulate_scene(seed, 90), 0.001, rng)) for seed in range(4)
    )
    suburb = simulate_scene(9, 60, 8)
    others = {
        "plain": suburb,
        "hill": landscapes.lifted(suburb, lambda x, y: -0.4 * abs(x - 25)),
        "noisy": landscapes.with_low_noise(suburb, 30, rng),
        "warehouse": landscapes.warehouse(rng),
    }
    tests = [save(name, scene, coloured=False) for name, scene in others.items()]
    segment("--train", *training, "--test", wired, *tests, "--steps", 550)

    def iou(name):
        return json.loads((tmp_path / f"out/{name}_scores.json").read_text())["iou"]

    assert iou("wired3")["14"] > 0.7 and iou("wired3")["11"] > 0.9
    for name in others:
        assert iou(name)["2"] > 0.9 and iou(name)["6"] > 0.85, name


def test_a_stopped_run_resumes_to_the_same_best_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sparsejax.cli._segment.starting._WIDTHS", (4, 8))
    words = "--train", write_las(tmp_path / "a.laz"), "--validate", "a.laz", "--steps", 6, "--checkpoint-every", 2
    scores = iter([0.1, 0.3, 0.2] * 2)  # so that the best model is neither the last nor the one resumed from
    monkeypatch.setattr(Scores, "mean_iou", property(lambda _: next(scores)))
    segment(*words, "--out", "whole")
    model, checkpoint = (
        read_archive(tmp_path / "whole" / name)[1] for name in ("model/segmenter.npz", "training.checkpoint")
    )
    assert "model of step 4" in capsys.readouterr().out
    assert not np.array_equal(model["model.head.logits.kernel"], checkpoint["model.head.logits.kernel"])

    earlier = contents(shutil.copytree(RECORDED / "model", tmp_path / "out/model"))
    cut = Crops.batch

    def three_batches(crops, step):
        if step == 3:
            raise KeyboardInterrupt
        return cut(crops, step)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="--resume"):
        patch.setattr(Crops, "batch", three_batches)
        segment(*words)
    assert contents(tmp_path / "out/model") == earlier
    assert "differs in --seed" in refusal(*words, "--resume", "--seed", 1)
    segment(*words, "--resume")
    assert "Resuming after step 2" in capsys.readouterr().out
    np.testing.assert_equal(read_archive(tmp_path / "out/training.checkpoint")[1], checkpoint)
    np.testing.assert_equal(read_archive(tmp_path / "out/model/segmenter.npz")[1], model)
    assert os.listdir(tmp_path / "out/model") == ["segmenter.npz"]


def test_fine_tuning_starts_from_the_saved_model_and_adds_classes(tmp_path):
    labels = LABELS.copy()
    labels[:3] = 9
    tile = write_las(tmp_path / "a.laz", labels=labels)
    segment("--load", RECORDED / "model", "--train", tile, "--test", tile, "--steps", 1, "--map", "5:4")
    assert read_archive(tmp_path / "out/model/segmenter.npz")[0]["design"]["classes"] == [2, 4, 6, 9]
    before = np.load(RECORDED / "outputs.npz")["segmenter_codes"]  # of these points; one step learns nearly nothing
    assert (np.load(tmp_path / "out/a.npy") == np.where(before == 5, 4, before)).mean() > 0.9
