"""Runs on folders of tiles, and on files that are odd or bad. A small saved model classifies them."""

import json
import shutil

import laspy
import numpy as np
import pytest
from flax import nnx
from release import released, released_2

from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.network import Segmenter
from sparsejax.cli._segment.saving import load_model, save_model
from sparsejax.cli._segment.training import Training
from sparsejax.lidar import simulate_scene
from support.landscapes import warehouse
from support.surveys import LABELS, POINTS, refusal, segment, write_bin, write_las

pytestmark = pytest.mark.usefixtures("standard_promotion")
LOAD = "--load", released_2.RECORDED / "model"  # of classes 2, 4 and 6


@pytest.fixture(autouse=True)
def in_a_new_folder_without_pictures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sparsejax.cli._segment.results.draw", lambda *_: None)


def untrained(folder, classes=(2, 5, 6), **design):
    model = Segmenter(Design(classes, 0.5, (4, 4), **design), nnx.Rngs(0))
    model.eval()
    save_model(folder, model)
    return "--load", folder


def test_a_folder_with_empty_and_bad_tiles(tmp_path, capsys):
    folder = tmp_path / "tiles"
    for name in ("a.laz", "z.LAS"):
        write_las(folder / name)
    laspy.create(point_format=3).write(folder / "empty.las")
    (folder / "cut.laz").write_bytes((folder / "a.laz").read_bytes()[:3000])
    for name in ("._a.laz", "notes.txt", "wrong.npz"):
        (folder / name).write_text("not a scan")
    with pytest.raises(SystemExit) as stop:
        segment(*LOAD, "--test", folder, "--confidence")
    assert [line.split(": ")[1] for line in stop.value.code.splitlines()] == [
        f"{folder}/cut.laz",
        f"{folder}/wrong.npz",
    ]
    assert "but for 2 of the 5 files" in capsys.readouterr().out
    assert len(laspy.read("out/empty_classified.las")) == len(np.load("out/empty.npy")) == 0
    np.testing.assert_array_equal(np.load("out/a.npy"), laspy.read("out/z_classified.las").classification)
    scores = json.loads((tmp_path / "out/scores.json").read_text())
    assert len(scores["files"]) == 3 and scores["scored_points"] == 4000
    assert "holds no .las" in refusal(*LOAD, "--test", tmp_path)


def test_a_tile_that_cannot_hold_the_classes_costs_no_other(tmp_path):
    keyed = write_las(tmp_path / "a.las", point_format=1, keys={1024: 1, 2048: 4269, 3072: 32767, 3076: 9001})
    overlapping = write_las(tmp_path / "b.las", labels=np.where(np.arange(2000) < 9, 12, LABELS), point_format=1)
    assert refusal(*LOAD, "--map", "6:64", "--test", keyed, overlapping).startswith(f"error: {keyed}: classes above")
    copy = laspy.read("out/b_classified.las")
    np.testing.assert_array_equal(np.load("out/b.npy"), copy.classification)
    assert np.flatnonzero(copy.overlap).tolist() == list(range(9)) and not (tmp_path / "out/a.npy").exists()


def test_a_tile_and_its_unpacked_twin_cost_no_other(tmp_path):
    for name in ("a.las", "a.laz", "b.las"):
        write_las(tmp_path / "tiles" / name)
    assert "a.laz: its results would replace those of tiles/a.las" in refusal(*LOAD, "--test", "tiles")
    assert len(laspy.read("out/a_classified.las")) == len(laspy.read("out/b_classified.las")) == 2000


@pytest.mark.parametrize("words", [(), ("--ignore", 0)])
def test_a_raw_file_is_filled_in_and_not_scored(tmp_path, capsys, words):
    raw = write_las(tmp_path / "a.las", labels=np.arange(2000) % 2)
    segment(*LOAD, "--test", raw, "--only-unclassified", *words)
    assert set(np.load("out/a.npy")) <= {2, 4, 6} and "a.las: no labels" in capsys.readouterr().out


def test_int8_with_nothing_to_calibrate_on(tmp_path):
    segment(
        "--load", released.RECORDED / "model", "--test", write_las(tmp_path / "a.las", labels=0 * LABELS + 7), "--int8"
    )
    assert set(np.load("out/a.npy")) == {7}


def test_beams_with_no_echo_keep_their_rows(tmp_path):
    gaps = np.insert(POINTS, [0, 700, 700], np.nan, axis=0)
    segment(*LOAD, "--test", write_bin(tmp_path / "a.bin", gaps, np.full(2003, 0.5)))
    segment(*LOAD, "--test", write_bin(tmp_path / "b.bin", POINTS, np.full(2000, 0.5)))
    np.testing.assert_array_equal(np.load("out/a.npy"), np.insert(np.load("out/b.npy"), [0, 700, 700], 0))


def test_a_file_with_one_labelled_class(tmp_path, capsys):
    tile = write_las(tmp_path / "a.las", labels=np.where(LABELS == 2, 2, 1))
    segment(*LOAD, "--test", tile, "--ignore", 0, 1)
    said = capsys.readouterr().out
    assert "IoU" not in said and "only one class is labelled (2)" in said and "give --ignore 0\n" in said
    assert json.loads((tmp_path / "out/scores.json").read_text())["mean_iou"] is None

    segment(*LOAD, "--test", tile)
    found, said = np.load("out/a.npy") == 2, capsys.readouterr().out
    assert f"class 2 IoU {(found & (LABELS == 2)).sum() / (found | (LABELS == 2)).sum():.3f}" in said
    assert "only one class is labelled (2)" in said


def test_a_warning_names_files_of_another_density(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("sparsejax.cli._segment.run.deliver_all", lambda *_: None)
    for name, size, density in [("sparse", 80, 0.3), ("thin", 60, 1), ("thick", 24, 60), ("dense", 16, 200)]:
        write_las(tmp_path / f"tiles/{name}.las", *simulate_scene(0, size, density))
    segment(*untrained(tmp_path / "model", densities=(10, 12)), "--test", "tiles")
    dense, sparse = capsys.readouterr().err.splitlines()
    assert "dense.las: it is far denser" in dense and "sparse.las: it is far sparser" in sparse


def test_tiles_get_the_results_of_the_whole(tmp_path, rng):
    """The middle tile is all roof. Each starts on the whole's lattice, one overlaps others, and one has a stray."""
    points = np.round(warehouse(rng, 50, density=2, around=23)[0], 3)
    corners = np.array([[x, y, -2.0] for x in (0, 32, 64) for y in (0, 32, 64)])
    points = np.concatenate([corners, points])
    parts = [((points[:, :2] >= corner[:2]) & (points[:, :2] < corner[:2] + 32)).all(1) for corner in corners]
    parts[1] |= (points[:, 0] < 38) & (points[:, 1] >= 32) & (points[:, 1] < 64)
    for number, rows in enumerate(parts):
        write_las(tmp_path / f"tiles/{number}.las", points[rows] + [7e5, 6e6, 0], np.zeros(rows.sum(), int))
    np.savez("whole.npz", points=points)
    write_las(tmp_path / "overview.las", points[::9] + np.array([7e5, 6e6, 0]), np.zeros(len(points[::9]), int))
    strayed = np.concatenate([points[parts[0]], [[3000, 3000, 0]]]) + np.array([7e5, 6e6, 0])
    write_las(tmp_path / "tiles/0.las", strayed, np.zeros(len(strayed), int))
    load = untrained(tmp_path / "model")
    segment(*load, "--test", "whole.npz", "--confidence")
    segment(*load, "--test", "tiles", "overview.las", "--confidence")

    def share_as_in_the_whole(number):
        whole = np.load("out/whole_confidence.npy")[parts[number]]
        errors = np.load(f"out/{number}_confidence.npy")[: len(whole)] - whole
        return (abs(errors) < 1e-3).mean()

    assert min(map(share_as_in_the_whole, range(9))) > 0.95
    segment(*load, "--test", "tiles/4.las", "--confidence")
    assert share_as_in_the_whole(4) < 0.2


def test_scans_of_one_place_give_each_other_nothing(tmp_path):
    write_las(tmp_path / "a.las")
    write_las(tmp_path / "moved.las", POINTS + np.array([3, 2, 9]))
    segment(*LOAD, "--test", "a.las", "moved.las", "--confidence")
    segment(*LOAD, "--test", "a.las", "--confidence", "--out", "alone")
    np.testing.assert_array_equal(np.load("out/a_confidence.npy"), np.load("alone/a_confidence.npy"))


@pytest.mark.parametrize("earlier", [released.RECORDED, released_2.RECORDED])
def test_a_model_that_is_replaced_is_kept(tmp_path, monkeypatch, capsys, earlier):
    monkeypatch.setattr(Training, "run", lambda _: None)
    monkeypatch.setattr("sparsejax.cli._segment.run.deliver_all", lambda *_: None)
    shutil.copytree(earlier / "model", tmp_path / "out/model")
    segment()
    second = load_model(tmp_path / "out/model").arrays
    segment("--seed", 1)
    assert "The earlier out/model is kept as out/model.2." in capsys.readouterr().out
    np.testing.assert_equal(load_model(tmp_path / "out/model.1").arrays, load_model(earlier / "model").arrays)
    np.testing.assert_equal(load_model(tmp_path / "out/model.2").arrays, second)
