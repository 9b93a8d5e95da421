"""After a kill or damage, and during a save, a load gives the old model, the new one or a refusal."""

import dataclasses
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from flax import nnx
from release import released, released_2

from sparsejax import models
from sparsejax._migrate import saved_models
from sparsejax.cli._errors import Refusal
from sparsejax.cli._segment import saving
from sparsejax.cli._segment.design import Design
from sparsejax.cli._segment.network import Segmenter
from sparsejax.cli._segment.state import arrays_of
from support.stored import flips, killed_at_each_step

VERSION_1 = Path(__file__).parents[1] / "models/saved_version_1"


@dataclasses.dataclass
class Door:
    """The library's or the command's way to the store. `load` gives a model's arrays, as `bits` does."""

    file: str
    build: Callable
    save: Callable
    load: Callable
    refusal: type

    def model(self, value):
        model = nnx.eval_shape(self.build)
        for _, variable in nnx.iter_graph(model):
            if isinstance(variable, nnx.Variable):
                variable.set_value(np.full(variable.shape, value, np.float32))
        return model


def bits(model):
    arrays = model if isinstance(model, dict) else arrays_of(model, "model")
    return {name: array.tobytes() for name, array in arrays.items()}


def check_and_save(model, folder):
    saving.check_replaceable(folder, [])
    saving.save_model(folder, model)


LIBRARY = Door(
    "sparsejax-model.npz",
    lambda: models.UNet(1, 2, widths=(2,), blocks=1, ndim=1, rngs=nnx.Rngs(0)),
    models.save,
    lambda folder: bits(models.load(folder)),
    ValueError,
)
COMMAND = Door(
    "segmenter.npz",
    lambda: Segmenter(Design((2, 5), 0.5, (2,)), nnx.Rngs(0)),
    check_and_save,
    lambda folder: bits(saving.load_model(folder).arrays),
    Refusal,
)


@pytest.mark.parametrize(
    ("door", "before"),
    [
        pytest.param(LIBRARY, None, id="first save"),
        pytest.param(LIBRARY, VERSION_1, id="over version 1"),
        pytest.param(LIBRARY, VERSION_1.with_name("saved_version_2"), id="over version 2"),
        pytest.param(COMMAND, released.RECORDED / "model", id="over a segmenter of version 1"),
        pytest.param(COMMAND, released_2.RECORDED / "model", id="over a segmenter of version 2"),
    ],
)
def test_a_save_that_is_killed_at_each_step(door, before, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)  # for speed; a kill loses nothing that the system has
    (root := tmp_path / "runs[1]").mkdir()
    if before:
        (shutil.copytree(before, root / "model") / "notes.txt").write_text("mine")
    old, model = before and door.load(root / "model"), door.model(1)
    killed = killed_at_each_step(lambda: door.save(model, root / "model"), root, tmp_path / "killed")
    found = []
    for copy in killed:
        found.append(door.load(folder) if (folder := copy / "model").exists() else None)
        door.save(model, folder)
        assert os.listdir(copy) == ["model"]
        left = {path.name for path in folder.rglob("*")} - {"settings"}  # once empty, that folder could be the user's
        assert left == {door.file, *["notes.txt"] * bool(before)}
    early = found.count(old)
    assert early >= 3 and len(found) > early and found == [old] * early + [bits(model)] * (len(found) - early)


@pytest.mark.parametrize("door", [LIBRARY, COMMAND], ids=["library", "command"])
def test_a_flipped_bit_anywhere_is_refused(door, tmp_path):
    door.save(model := door.model(1), tmp_path)
    (path,) = tmp_path.iterdir()
    size = path.stat().st_size
    for _ in flips(path, [*range(0, size, 97), *range(size - 90, size)]):
        with pytest.raises(door.refusal, match="is damaged"):
            door.load(tmp_path)
    assert door.load(tmp_path) == bits(model)


def test_threads_that_save_and_load_one_folder(tmp_path):
    candidates = [LIBRARY.model(value) for value in range(4)]

    def save_and_load(model):
        models.save(model, tmp_path / "model")
        return LIBRARY.load(tmp_path / "model")

    with ThreadPoolExecutor(4) as pool:
        assert all(found in map(bits, candidates) for found in pool.map(save_and_load, 2 * candidates))
    assert [path.name for path in tmp_path.rglob("*")] == ["model", LIBRARY.file]


def test_a_load_whose_earlier_files_a_save_takes_away_gives_the_new_model(tmp_path, monkeypatch):
    folder, model, read = shutil.copytree(VERSION_1, tmp_path / "model"), LIBRARY.model(1), saved_models.read_arrays

    def overtaken(checkpoint):
        models.save(model, folder)
        return read(checkpoint)

    monkeypatch.setattr(saved_models, "read_arrays", overtaken)
    assert LIBRARY.load(folder) == bits(model)
