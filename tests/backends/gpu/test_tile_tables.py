"""The table that `gpu_tiles` loads: its file, which launch gets which entry, and its use in the interpreter."""

import json
import re
from pathlib import Path

import jax
import numpy as np
import pytest

import sparsejax as sj
from sparsejax.backends.gpu import _tiles
from sparsejax.backends.gpu._tile_choice import all_sizes, tiling_for
from sparsejax.backends.gpu._tile_file import read_table, table_text
from sparsejax.backends.gpu._tiles import Work, given_sizes, requested_tiles
from support.checks import check_against_oracle
from support.tuning import recorded_launches

# What the first release of `sparsejax tune` wrote. Users have stored such files, so this text must go on loading.
VERSION_1 = """\
{"format": "sparsejax.tiles", "version": 1, "device": "NVIDIA H100", "capability": 90, "entries": [
  {"pass": "forward", "dtype": "float32", "taps": 9, "in_features": 20, "out_features": 40, "groups": 1, \
"capacity": 100, "tile": {"rows": 16, "inputs": 16, "outputs": 48, "warps": 2, "stages": 3, "splits": 3}},
  {"pass": "forward", "dtype": "float32", "taps": 9, "in_features": 20, "out_features": 40, "groups": 1, \
"capacity": 300, "tile": {}},
  {"pass": "feature_grad", "dtype": "float32", "taps": 9, "in_features": 20, "out_features": 40, "groups": 1, \
"capacity": 100, "tile": {"rows": 32, "outputs": 16}},
  {"pass": "kernel_grad", "dtype": "float32", "taps": 9, "in_features": 20, "out_features": 40, "groups": 1, \
"capacity": 100, "tile": {"rows": 16, "splits": 70}}
]}
"""
TUNED = {"rows": 16, "inputs": 16, "outputs": 48, "warps": 2, "stages": 3, "splits": 3}
FORWARD = Work("forward", np.dtype("float32"), (9, 20, 40), 1, 100, 90)


@pytest.fixture(autouse=True)
def an_h100(monkeypatch):
    monkeypatch.setattr(_tiles, "compute_capability", lambda: 90)


@pytest.fixture
def table(tmp_path):
    (tmp_path / "tiles.json").write_text(VERSION_1)
    return tmp_path / "tiles.json"


def sizes(**changed):
    return given_sizes(requested_tiles(), FORWARD._replace(**changed))


def test_a_table_is_written_as_it_was_read(table):
    assert table_text(read_table(table)) == VERSION_1


def test_the_manuals_table_loads(table):
    (text,) = re.findall(r"```json\n(.*?)```", (Path(__file__).parents[3] / "docs/tuning.md").read_text("utf-8"), re.S)
    table.write_text(text)
    assert table_text(read_table(table)) == text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_editor_may_change_the_encoding_and_the_layout(table, encoding):
    before = read_table(table)
    table.write_text(json.dumps(json.loads(VERSION_1), indent=4, sort_keys=True), encoding, newline="\r\n")
    assert read_table(table) == before


def test_each_pass_has_its_own_sizes_and_other_layers_have_none(table):
    with sj.gpu_tiles(str(table)):
        assert sizes() == TUNED
        assert sizes(kind="feature_grad", kernel_shape=(9, 40, 20)) == {"rows": 32, "outputs": 16}
        assert sizes(kind="kernel_grad") == {"rows": 16, "splits": 70}
        assert sizes(kind="feature_grad") == sizes(kind="pool") == sizes(dtype=np.dtype("float16")) == {}
        assert sizes(kernel_shape=(27, 20, 40)) == sizes(kernel_shape=(9, 10, 40), groups=2) == {}
    assert requested_tiles() == ()


def test_the_nearest_capacity_within_a_factor_of_two_serves(table):
    with sj.gpu_tiles(table):  # 173 is between 100 and 300, by ratio
        assert [sizes(rows=rows) for rows in (0, 49, 50, 173, 174)] == [{}, {}, TUNED, TUNED, {}]
        assert [bool(sizes(kind="kernel_grad", rows=rows)) for rows in (200, 201)] == [True, False]


def test_sizes_override_a_table_from_inside_or_outside_and_an_inner_table_replaces_it(table):
    (other := table.with_name("other.json")).write_text(VERSION_1.replace('"taps": 9', '"taps": 8'))
    with sj.gpu_tiles(warps=8), sj.gpu_tiles(table, stages=7), sj.gpu_tiles(splits=1):
        given = {"warps": 8, "stages": 7, "splits": 1}
        assert sizes() == TUNED | given
        with sj.gpu_tiles(other):
            assert sizes() == given
        assert sizes() == TUNED | given


def test_jit_traces_again_only_for_other_contents(table):
    traces = []
    step = jax.jit(lambda: traces.append(sizes()["warps"]))
    for text in (VERSION_1, VERSION_1 + "\n", VERSION_1.replace('"warps": 2', '"warps": 8')):
        table.write_text(text)
        with sj.gpu_tiles(table):
            step.eval_shape()
    assert traces == [2, 8]


def test_another_generation_refuses_the_table_and_other_backends_ignore_it(table, monkeypatch):
    monkeypatch.setattr(_tiles, "compute_capability", lambda: 86)
    plan, x = sj.submanifold_plan(sj.make_grid([[0], [1]]), 3), np.float32([[1], [2]])
    with sj.gpu_tiles(table):
        with pytest.raises(ValueError, match=r"tiles.json was tuned on NVIDIA H100 \(sm_90\).*this GPU \(sm_86\)"):
            sj.conv(x, np.ones((3, 1, 1), "f"), plan, backend="pallas-interpret")
        assert sj.conv(x, np.ones((3, 1, 1), "f"), plan, backend="xla").tolist() == [[3], [3]]
    table.write_text(VERSION_1.replace("90", "null"))
    with sj.gpu_tiles(table), pytest.raises(ValueError, match=r"\(no GPU\)"):
        sizes()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (VERSION_1, "", "not valid JSON"),
        ("\n]}", "", "not valid JSON (Expecting ',' delimiter: line 6"),
        ("H100", "H\udcff", "not valid JSON"),
        (VERSION_1, "[" * 100_000, "not valid JSON"),
        ("\n]}", " " * 2**20 + "]}", "over 1 MiB"),
        (VERSION_1, "[]", 'lacks the "format"'),
        ("sparsejax.tiles", "sparsejax.models", 'lacks the "format"'),
        ('"version": 1', '"version": 2, "new": 0', "format version 2, but this sparsejax reads 1; upgrade"),
        ('"version": 1', '"version": true', "version must be an int"),
        ('"capability": 90', '"capability": 9.0', "capability must be an int"),
        ('"capability": 90, ', "", "it lacks capability"),
        ('"NVIDIA H100"', "7", "device must be a string"),
        ('"entries": [', '"entries": [3, ', "in entry 1, the entry must be an object"),
        ('"kernel_grad"', '"backward"', "in entry 4, pass must be one of forward, feature_grad, kernel_grad"),
        ('"float32"', '["float32"]', "dtype must be one of"),
        ('"capacity": 300', '"capacity": 0', "in entry 2, capacity must be an int"),
        ('"capacity": 300', '"capacity": 100', "entries 1 and 2 are for the same"),
        ('"groups": 1', '"groups": 3', "groups=3 must divide"),
        ('"warps": 2', '"warps": 3', "warps must be an int, one of (1, 2, 4, 8, 16); got 3"),
        ('"warps": 2', '"warps": "2"', "warps must be an int"),
        ('"warps": 2', '"warp": 2', "tile has the unknown field 'warp'"),
        ('"warps": 2', '"warps": 2, "warps": 4', "'warps' is given twice"),
        ('"splits": 3', '"splits": 70', "splits must be an int, from 1 to 64; got 70"),
    ],
    ids=lambda text: text[:20].encode("ascii", "ignore").decode(),
)
def test_a_bad_file_is_named_with_its_fault(table, old, new, cause):
    table.write_bytes(VERSION_1.replace(old, new).encode(errors="surrogateescape"))
    with pytest.raises(ValueError, match=f"{re.escape(str(table))}.*{re.escape(cause)}"), sj.gpu_tiles(table):
        pass


def test_a_table_must_be_a_path_that_exists(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent\.json"), sj.gpu_tiles(tmp_path / "absent.json"):
        pass
    with pytest.raises(TypeError, match="table must be a str or a Path"), sj.gpu_tiles(128):
        pass


@pytest.mark.parametrize("kind", ["forward", "kernel_grad"])
@pytest.mark.parametrize(("shape", "groups"), [((27, 96, 96), 1), ((1, 4, 20), 1), ((8, 1, 48), 48), ((9, 8, 192), 4)])
def test_a_table_can_hold_any_default(table, kind, shape, groups):
    work = Work(kind, np.dtype("float16"), shape, groups, 10**6, 90)
    tile = all_sizes(work, 10**6, {})
    table.write_text(
        VERSION_1.replace('{"rows": 16, "splits": 70}' if kind == "kernel_grad" else "{}", json.dumps(tile))
    )
    assert tile in [dict(entry.sizes) for entry in read_table(table).entries]
    assert tiling_for(work, 10**6, tile) == tiling_for(work, 10**6, {})


def test_a_depthwise_tile_is_one_block():
    assert tiling_for(FORWARD._replace(kernel_shape=(9, 1, 96), groups=96), 100, {"outputs": 96}).width == 64


@pytest.mark.slow
def test_a_table_reaches_each_kernel_and_gives_the_right_numbers(rng, table):
    plan = sj.submanifold_plan(sj.make_grid(np.argwhere(rng.random((14, 14)) < 0.5), capacity=130), 3)
    with sj.default_backend("pallas-interpret"), sj.gpu_tiles(table), recorded_launches() as launches:
        check_against_oracle(rng, plan, 20, 40)
    assert {work.kind: (tiling.rows, tiling.width, tiling.splits) for work, tiling in launches.items()} == {
        "forward": (16, 48, 3),
        "feature_grad": (32, 16, 2),
        "kernel_grad": (16, 48, 70),
    }
