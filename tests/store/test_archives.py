"""An archive gives back what it was given, or says that it is damaged."""

import json
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest

from sparsejax._migrate.segmenter_archives import read_checkpoint
from sparsejax._store.archives import Damaged, Format
from support.stored import flips

FORMAT = Format("test", 2)
ARRAYS = {"a": np.float32([1, 2]), "b": np.int8(3).reshape(())}


def exactly(arrays):
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}


def test_every_dtype_and_layout_comes_back_to_the_bit(tmp_path, rng):
    dtypes = [jnp.bfloat16, jnp.float8_e5m2, jnp.float8_e4m3fn, jnp.int4, "f2", "f8", ">f4", "c8", "i1", "u4"]
    arrays = {"empty": np.zeros((0, 2), jnp.bfloat16), "file": np.array(True), "NaN": np.float32([np.nan, -0.0])}
    for dtype in map(np.dtype, dtypes):
        bits = rng.integers(0, 256, (3, 4 * dtype.itemsize), np.uint8).view(dtype)
        arrays |= {f"{dtype}.{name}": each for name, each in enumerate([bits, bits.T, bits[:, ::2], bits[0, 0, ...]])}
    FORMAT.write(tmp_path / "file", {"name": "模型", "rate": 1.0}, arrays)
    settings, found = FORMAT.read(tmp_path / "file")
    assert repr(settings) == "{'name': '模型', 'rate': 1.0}" and exactly(found) == exactly(arrays)


def test_a_change_to_any_byte_or_to_the_length_is_damage(tmp_path):
    FORMAT.write(path := tmp_path / "file", {}, ARRAYS)
    sound = path.read_bytes()
    for _ in flips(path, range(len(sound))):
        with pytest.raises(Damaged, match="checksum"):
            FORMAT.read(path)
    for damaged in (b"", sound[:10], sound[:-64], sound[:-1], sound + b"\n", bytes(len(sound))):
        path.write_bytes(damaged)
        with pytest.raises(Damaged, match="checksum"):
            FORMAT.read(path)


def test_an_archive_from_before_the_checksum_is_the_same_or_refused(tmp_path):
    design = "the classes or --voxel-size"
    np.savez(path := tmp_path / "file.npz", settings=json.dumps({"version": 1, "recipe": {design: {}}}), **ARRAYS)
    refused = 0
    for _ in flips(path, range(size := path.stat().st_size)):
        try:
            settings, arrays = read_checkpoint(path) or FORMAT.read(path)
        except Damaged:
            refused += 1
        else:
            assert settings == {"version": 1, "recipe": {design: {"inputs": ["floors"], "densities": []}}}
            assert exactly(arrays) == exactly(ARRAYS)
    assert size / 2 < refused < size


def test_an_archive_of_another_kind_is_refused(tmp_path):
    Format("other", 2).write(tmp_path / "file", {}, ARRAYS)
    with pytest.raises(Damaged, match="its format is other 2, and not test 2"):
        FORMAT.read(tmp_path / "file")


@pytest.mark.parametrize(
    ("owner", "name", "spoil"),
    [
        (np.lib.format, "write_array", lambda write: lambda file, array, **_: write(file, np.zeros_like(array))),
        (zipfile.ZipFile, "_write_end_record", lambda _: lambda archive: archive.fp.write(bytes(99))),
    ],
)
def test_a_file_that_does_not_read_back_replaces_nothing(tmp_path, monkeypatch, owner, name, spoil):
    FORMAT.write(path := tmp_path / "file", {"step": 1}, ARRAYS)
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    with pytest.raises(OSError, match="it reads back with other contents"):
        FORMAT.write(path, {"step": 2}, ARRAYS)
    assert FORMAT.read(path)[0] == {"step": 1} and list(tmp_path.iterdir()) == [path]
