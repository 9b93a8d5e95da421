"""`sparsejax tune` from its options to its table, with made-up times."""

import io
import json
import types

import numpy as np
import pytest

import sparsejax as sj
from sparsejax.backends.gpu._tile_file import read_table
from sparsejax.cli import main
from sparsejax.cli._tune import progress, run
from sparsejax.cli._tune.options import LayerSpec, layer_spec
from sparsejax.cli._tune.rejection import OutOfTime, Rejected
from sparsejax.cli._tune.sites import resized
from support.tuning import MadeUpTimes

TINY = ["--backend", "pallas-interpret", "--layer", "24:40", "--rows", "50"]
TUNED = {"rows": 64, "inputs": 32, "outputs": 48, "warps": 4, "stages": 3, "splits": 6}


@pytest.fixture
def tune(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(run, "compute_capability", lambda: 90)

    def tune(*words, cost=lambda *_: pytest.fail("the timing has started")):
        monkeypatch.setattr(run, "_InWorker", lambda worker: MadeUpTimes(cost))
        return main(["tune", *words])

    return tune


def three_stages_help_forward(launch, sizes):
    return 0.001 if (launch.work.kind, sizes["stages"]) == ("forward", 3) else 0.002


def tiles_in(path):
    return {entry["pass"]: entry["tile"] for entry in json.loads(path.read_text())["entries"]}


def test_it_writes_the_table_and_says_what_changed(tune, tmp_path, capsys):
    for _ in range(2):  # an earlier table is replaced
        assert tune(*TINY, "--out", "new/t.json", cost=three_stages_help_forward) == 0
    assert tiles_in(tmp_path / "new/t.json") == {"forward": TUNED, "feature_grad": {}, "kernel_grad": {}}
    assert read_table(tmp_path / "new/t.json").capability is None  # so that no GPU takes the interpreter's table
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["t.json"]
    report = capsys.readouterr().out
    assert "| forward of 24:40, 27 taps, 50 rows, float32 | 1 | 2.000 | 1.000 | stages=3 |" in report
    assert "6.000 ms with the defaults, and 5.000 ms with the table" in report


@pytest.mark.parametrize(("stop", "status"), [(OutOfTime, 0), (KeyboardInterrupt, 130)])
def test_a_run_that_is_stopped_writes_what_it_has_found(tune, tmp_path, capsys, stop, status):
    def cost(launch, sizes):
        if sizes["warps"] != 4:
            raise stop
        return three_stages_help_forward(launch, sizes)

    assert tune(*TINY, "--passes", "forward", cost=cost) == status
    assert tiles_in(tmp_path / "tiles.json") == {"forward": TUNED} and "moves left" in capsys.readouterr().out


def test_a_run_that_times_nothing_leaves_an_earlier_table(tune, tmp_path, capsys):
    tune(*TINY, cost=three_stages_help_forward)
    assert tune(*TINY, cost=lambda *_: fail(OutOfTime)) == 1
    assert tiles_in(tmp_path / "tiles.json")["forward"] == TUNED and "was not written" in capsys.readouterr().err


def fail(error):
    raise error


def test_a_wrong_default_fails_the_run_and_a_wrong_candidate_does_not(tune, tmp_path, capsys):
    assert tune(*TINY, cost=lambda _, sizes: fail(Rejected("it is wrong")) if sizes["stages"] == 7 else 1) == 0
    assert "rejected stages=7 for forward of 24:40, 27 taps, 50 rows, float32: it is wrong" in capsys.readouterr().err
    assert tune(*TINY, cost=lambda launch, _: fail(Rejected("NaN")) if launch.work.kind == "forward" else 1) == 1
    assert "FAILED: forward of 24:40, 27 taps, 50 rows, float32, with the default tile: NaN" in capsys.readouterr().err
    assert tiles_in(tmp_path / "tiles.json") == {"feature_grad": {}, "kernel_grad": {}}


def test_a_scan_gives_the_sites(tune, tmp_path):
    np.savez("scan.npz", points=0.25 + 0.5 * np.argwhere(np.ones((10, 20, 2))))  # 5 × 10 voxels of a metre
    assert tune(*TINY[:4], "--scan", "scan.npz", "--voxel-size", "1", cost=three_stages_help_forward) == 0
    assert {entry["capacity"] for entry in json.loads((tmp_path / "tiles.json").read_text())["entries"]} == {50}


def test_fewer_sites_are_the_middle_ones_and_more_are_copies_that_do_not_touch():
    line = np.arange(5)[:, None] * [1, 0, 0]
    assert resized(line, 3)[:, 0].tolist() == [1, 2, 3]
    assert resized(line, 11)[:, 0].tolist() == [0, 1, 2, 3, 4, 68, 69, 70, 71, 72, 138]


@pytest.mark.parametrize(
    ("available", "expected"), [(("triton", "pallas"), "with `pallas`"), (("triton",), "with `triton`")]
)
def test_the_backend_is_the_first_that_can_run(tune, monkeypatch, capsys, available, expected):
    status = {name: sj.BackendStatus(name in available, "") for name in ("triton", "pallas")}
    monkeypatch.setattr(sj, "backend_status", lambda: status)
    assert tune(*TINY[2:], cost=three_stages_help_forward) == 0 and expected in capsys.readouterr().out
    assert read_table("tiles.json").capability == 90


def test_without_a_gpu_it_says_so(tune, monkeypatch):
    status = dict.fromkeys(("pallas", "triton"), sj.BackendStatus(False, "JAX finds no NVIDIA GPU"))
    monkeypatch.setattr(sj, "backend_status", lambda: status)
    with pytest.raises(SystemExit, match=r"error: .*finds no NVIDIA GPU.*--backend pallas-interpret"):
        tune()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--out .", "--out must name a file"),
        ("--out notes.txt", "only an earlier table is replaced"),
        ("--out notes.txt/tiles.json", "cannot be written there"),
        (f"--out {'t' * 300}.json", "cannot be written there"),
        ("--scan absent.npz --voxel-size 1", "absent.npz: No such file"),
        ("--scan notes.txt --voxel-size 1", "notes.txt: "),
        ("--scan wide.npz --voxel-size 1e-9", "raise --voxel-size"),
        ("--scan wide.npz", "--scan needs --voxel-size"),
        ("--voxel-size 1", "need --scan"),
        ("--minutes 0", "expected a positive number"),
        ("--layer 64", "input and output channels first"),
        ("--layer 64:0", "a number of channels must be a whole number"),
        ("--layer 8:8,size=3", "'size=3' is none of kernel="),
        ("--layer 8:8,kernel=3,kernel=5", "kernel is given twice"),
        ("--layer 8:8,kernel=3x3,stride=2x2x2", "the same axes"),
        ("--layer 8:8,kernel=99", "970299 taps"),
        ("--layer 8:9,groups=2", "groups=2 must divide"),
        ("--layer 8:8,dtype=int8", "dtype must be one of"),
        ("--layer 8:8,inverse,transposed", "either inverse or transposed"),
    ],
    ids=lambda text: text[:40],
)
def test_bad_input_is_refused_before_any_timing(tune, tmp_path, capsys, words, cause):
    (tmp_path / "notes.txt").write_text("mine")
    np.savez("wide.npz", points=[[0, 0, 0], [500, 500, 9]])
    with pytest.raises(SystemExit) as stopped:
        tune(*TINY, *words.split())
    assert stopped.value.code and cause in f"{stopped.value.code}{capsys.readouterr().err}"
    assert (tmp_path / "notes.txt").read_text() == "mine" and not (tmp_path / "tiles.json").exists()


def test_a_folder_that_is_no_model_is_refused(tune):
    with pytest.raises(SystemExit, match=r"error: --model: .* is not a saved model"):
        tune(*TINY, "--model", ".")


def test_a_layers_settings():
    text = "8:16, kernel=3x1, stride=2, inverse, groups=4, level=1, rows=9, dtype=float16"
    assert layer_spec(text) == LayerSpec(8, 16, (3, 1), (2, 2), "inverse", 4, 1, 9, "float16")


@pytest.mark.parametrize("terminal", [True, False])
def test_the_bar_follows_the_moves_or_the_time_and_never_goes_back(monkeypatch, terminal):
    stream, clock = io.StringIO(), iter([6, 12, 90])
    monkeypatch.setattr(stream, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setenv("COLUMNS", "80")
    with progress.Progress(stream, 0, 120) as bar:
        for done, total in [(1, 4), (2, 16), (3, 16)]:
            bar.show(done, total, "rows")
    first, second, third = (
        " 25% [#####---------------] 0:06 of at most 2:00, move 2/4: rows",
        " 25% [#####---------------] 0:12 of at most 2:00, move 3/16: rows",
        " 75% [###############-----] 1:30 of at most 2:00, move 4/16: rows",
    )
    lines = [line.rstrip() for line in stream.getvalue().splitlines() if line.strip()]
    assert lines == ([first, second, third] if terminal else [first, third])
    assert ("\n" in stream.getvalue()) != terminal
