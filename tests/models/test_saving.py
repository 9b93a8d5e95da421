"""`models.save` and `models.load`."""

import functools
import json
import os
import pickle
import shutil
import sys
from copy import deepcopy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from release import released_2
from release.released import RECORDED

import sparsejax as sj
from sparsejax import models, nn, quant
from sparsejax.models._recording import KINDS, saveable
from support import upstream
from support.oracle import assert_close, assert_equal

VERSION_1 = Path(__file__).parent / "saved_version_1"
FILE = "sparsejax-model.npz"
GELU = functools.partial(jax.nn.gelu, approximate=False)


def unet(seed=0, **options):
    return models.UNet(1, 2, **{"widths": (2, 2), "blocks": 1, "ndim": 1} | options, rngs=nnx.Rngs(seed))


def tensor():
    return sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])


def filled(build):
    model, rng = nnx.eval_shape(build), np.random.default_rng(0)
    nnx.update(model, jax.tree.map(lambda old: jax.device_put(rng.random(old.shape, "f")), nnx.state(model)))
    return model


def assert_same(model, expected):
    def plain(leaf):
        return np.asarray(jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf)

    assert jax.tree.structure(model) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(model), jax.tree.leaves(expected), strict=True):
        assert isinstance(ours, jax.Array) and ours.dtype == theirs.dtype
        assert_equal(plain(ours), plain(theirs))


def round_trip(model, path):
    models.save(model, path)
    copy = models.load(path)
    assert_same(copy, model)
    return copy


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def saved(tmp_path):
    """A model from the first release of the format."""
    return shutil.copytree(VERSION_1, tmp_path / "model")


def edit(folder, **changes):
    manifest = folder / "model.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def test_format_version_1_still_loads():
    model = models.load(VERSION_1)
    assert nn.get_capacities(model) == {} and model.stem.norm.use_running_average
    # Kernels are 1, norms halve and the head adds 0.5: the stem gives (2, 2, 4), and its block (4, 4, 5).
    assert_close(nnx.jit(lambda model, x: model(x).features)(model, tensor()), [[4.5], [4.5], [5.5]])


def test_a_model_comes_back_with_its_capacities_and_modes(tmp_path, monkeypatch):
    model = unet(widths=[np.int64(2), 2, 2], dtype=jnp.bfloat16)
    nn.set_capacities(model, {"downs.0.conv": 1.0, "downs.1.conv": 1})
    model.stem.eval()
    model.stem.norm.momentum = 0.5
    model.head.kernel.set_value(model.head.kernel[...].astype(jnp.bfloat16))
    monkeypatch.chdir(tmp_path)
    copy = round_trip(nnx.clone(model), "runs/best")
    assert repr(nn.get_capacities(copy)) == "{'downs.0.conv': 1.0, 'downs.1.conv': 1}"
    assert copy.stem.norm.use_running_average and not copy.ups[0].norm.use_running_average
    assert [path.name for path in Path("runs").iterdir()] == ["best"]


@pytest.mark.parametrize(
    "build",
    [
        lambda: models.SpUNet(1, 0, base_channels=2, channels=np.array([2, 2]), layers=[1, 1], rngs=nnx.Rngs(0)),
        lambda: models.VoxelResBackbone(in_features=1, last_pad=(1, 0, 0), dtype="bfloat16", rngs=nnx.Rngs(0)),
    ],
    ids=["SpUNet", "VoxelResBackbone"],
)
def test_the_other_networks(build, tmp_path):
    round_trip(filled(build), tmp_path)


def test_a_point_transformer_with_its_random_streams(tmp_path):
    sizes = {
        f"{way}_{name}": [2] * count
        for way, count in [("enc", 2), ("dec", 1)]
        for name in ("depths", "channels", "num_head", "patch_size")
    }
    model = upstream.filled(upstream.blank(models.PointTransformerV3, 1, stride=[2], **sizes), np.random.default_rng(0))
    model.eval()
    assert round_trip(model, tmp_path).deterministic


@pytest.fixture
def noisy():
    @saveable
    class Noisy(nn.SparseModule):
        def __init__(self, rate, order=("z", "hilbert"), *, shuffle=True, rngs):
            self.drop, self.stream = nnx.Dropout(rate, rngs=rngs), rngs.shuffle.fork()
            self.gelu = GELU

    yield Noisy
    del KINDS["Noisy"]


@pytest.mark.parametrize("streams", [("default",), ("dropout", "shuffle")])
def test_random_streams_go_on_where_they_were(noisy, streams, tmp_path):
    model = noisy(0.5, rngs=nnx.Rngs(**{name: jax.random.key(3, impl="rbg") for name in streams}))
    model.stream()
    model.eval()
    assert round_trip(model, tmp_path).stream() == model.stream()
    models.save(deepcopy(model), tmp_path)  # whose partial is another object


def test_a_model_with_synchronised_norms(tmp_path):
    model = nn.convert_sync_batchnorm(unet(widths=(2,)), ("a", "b"), axis_index_groups=[[0], [1]])
    assert type(round_trip(model, tmp_path).stem.norm) is nn.SyncBatchNorm


@pytest.mark.slow
def test_a_quantised_model(tmp_path):
    model = quant.quantize(unet(widths=(2,)), [tensor()], skip=["head"])
    assert quant.float_layers(round_trip(model, tmp_path)) == ["head"]


def tie(model):
    model.stem.norm = model.downs[0].norm


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model: setattr(model, "head", nn.SubMConv1d(2, 1, 1, rngs=nnx.Rngs(0))), r"head.bias has shape \[1\]"),
        (lambda model: setattr(model, "extra", nn.MaxPool(2)), r"unknown \['extra'\]"),
        (lambda model: setattr(model.stem.conv, "dilation", (2,)), r"stem.conv.dilation is \(2,\), and not \(1,\)"),
        (lambda model: setattr(model, "gain", jnp.ones(2)), "gain is 'an array', and not 'nothing'"),
        (lambda model: setattr(model.head, "bias", nnx.Variable(model.head.bias[...])), "head.bias is .*Variable"),
        (tie, "missing .*stem.norm.bias"),
    ],
)
def test_a_changed_model_is_refused(change, message, tmp_path):
    model = unet()
    change(model)
    with pytest.raises(ValueError, match=f"model has changed since it was built.*{message}"):
        models.save(model, tmp_path / "model")
    assert not contents(tmp_path)


def test_what_is_no_model_is_refused(tmp_path):
    class UNet(models.UNet):
        pass

    for model in (UNet(1, 2, widths=(2,), blocks=1, ndim=1, rngs=nnx.Rngs(0)), nn.MaxPool(2), str(tmp_path)):
        with pytest.raises(TypeError, match=r"model must be one of .*SpUNet, UNet, VoxelResBackbone, and no subclass"):
            models.save(model, tmp_path)
    with pytest.raises(TypeError, match=r"must hold arrays.* is ShapeDtypeStruct"):
        models.save(nnx.eval_shape(unet), tmp_path)
    with pytest.raises(ValueError, match="from an old pickle"):
        models.save(pickle.loads((RECORDED / "float_model.pickle").read_bytes()).layers[0], tmp_path)


def test_a_new_save_replaces_the_model_and_nothing_else(saved):
    (saved / "notes.txt").write_text("mine")
    (saved / "model.npz").write_text("mine too")
    (saved / f"state-{32 * 'a'}.orbax-checkpoint-tmp").mkdir()  # from a killed save of version 1
    round_trip(unet(widths=(2,)), saved)
    assert sorted(os.listdir(saved)) == ["model.npz", "notes.txt", FILE]


@pytest.mark.parametrize("failure", [OSError("the disk is full"), KeyboardInterrupt()], ids=["error", "interrupt"])
@pytest.mark.parametrize("name", ["model", "new"])
def test_a_save_that_fails_changes_nothing(saved, name, failure, monkeypatch):
    def half_written(file, array, allow_pickle):
        file.write(b"half")
        raise failure

    before = contents(saved.parent)
    monkeypatch.setattr(np.lib.format, "write_array", half_written)
    with pytest.raises(type(failure)):
        models.save(unet(widths=(2,)), saved.parent / name)
    assert contents(saved.parent) == before


def test_other_files_and_folders_are_left_alone(tmp_path):
    (tmp_path / "model.json").write_text('{"version": 1}')
    before = contents(tmp_path)
    for path in (tmp_path, tmp_path / "model.json"):
        with pytest.raises(FileExistsError, match="is not a saved model"):
            models.save(unet(widths=(2,)), path)
        with pytest.raises(ValueError, match="is not a saved model"):
            models.load(path)
    assert contents(tmp_path) == before


def test_a_later_version_is_neither_read_nor_replaced(tmp_path):
    np.savez(tmp_path / FILE, settings=json.dumps({"version": 3}))
    for call in (models.load, functools.partial(models.save, unet(widths=(2,)))):
        with pytest.raises(ValueError, match="has format version 3, but this sparsejax reads up to version 2"):
            call(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "Other"}, "unknown class Other"),
        ({"state": ".."}, "damaged: its state is '..'"),
        ({"state": "state-" + 32 * "0"}, "damaged: state-0+ has no arrays"),
        ({"arguments": {"in_features": 2, "num_classes": 1, "widths": [1], "blocks": 1, "ndim": 1}}, "has shape"),
        ({"settings": {"head": {"kernel": 1}}}, "fit no layer at head"),
    ],
)
def test_a_damaged_model(saved, changes, message):
    edit(saved, **changes)
    with pytest.raises(ValueError, match=message):
        models.load(saved)


def test_bad_paths(tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no saved model at"):
        models.load(tmp_path / "absent")
    with pytest.raises(TypeError, match="path must be a str or a Path; got NoneType"):
        models.load(None)
    for path in ("", "a\0b"):
        with pytest.raises(ValueError, match="path must name a local folder"):
            models.load(path)


def test_saving_needs_no_orbax(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    round_trip(models.load(saved), saved)


NAMES = ["widths=[16,32]", "a*b?", " é 模型 ", os.fsdecode(b"\xff"), "a\\b\n%20", "x.__lock", "x" * 255]


@pytest.mark.parametrize("name", NAMES, ids=range(len(NAMES)))
def test_any_folder_name_serves_for_either_version(name, tmp_path):
    model = models.load(shutil.copytree(VERSION_1, tmp_path / name / "old"))
    assert_equal(model.head.bias[...], [0.5])
    round_trip(model, f"{tmp_path / name / name}/")
    assert sorted(os.listdir(tmp_path / name)) == sorted(["old", name])


def test_what_version_1_wrote_under_brackets_loads(saved):
    """Orbax found no arrays to list in its index there, and wrote none."""
    (state,) = saved.glob("state-*")
    shutil.rmtree(state / "d")
    (state / "manifest.ocdbt").unlink()
    assert_same(models.load(saved), models.load(VERSION_1))


def test_a_link_is_followed_and_kept(tmp_path):
    (link := tmp_path / "latest").symlink_to("runs/1")
    for seed in (0, 1):
        round_trip(unet(seed, widths=(2,)), link)
    assert link.is_symlink() and os.listdir(tmp_path / "runs/1") == [FILE]


def test_a_sharded_model(tmp_path):
    model = unet(widths=(2,))
    halves = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    model.head.bias.set_value(jax.device_put(np.float32([1, 2]), halves))
    assert len(round_trip(model, tmp_path).head.bias.get_value().devices()) == 1


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("UNet", {"blocks": 120}),
        ("SpUNet", {"layers": [10**9, 1]}),
        ("PointTransformerV3", {"dec_depths": [120]}),
    ],
)
def test_an_edited_version_1_is_refused_before_anything_is_built(name, changes, tmp_path, monkeypatch):
    folder = shutil.copytree(released_2.RECORDED / name, tmp_path / name)
    edit(folder, arguments=json.loads((folder / "model.json").read_text())["arguments"] | changes)
    monkeypatch.setattr(nnx, "eval_shape", lambda _: pytest.fail("it is being built"))
    with pytest.raises(ValueError, match=r"damaged: the arguments in model.json give \d+ blocks, and the arrays \d$"):
        models.load(folder)


def test_an_edited_archive_is_refused_and_can_be_replaced(tmp_path):
    models.save(model := unet(widths=(2,)), tmp_path)
    entries = dict(np.load(tmp_path / FILE))
    entries["settings"] = str(entries["settings"]).replace('"blocks": 1', '"blocks": 120')
    np.savez(tmp_path / FILE, **entries)
    with pytest.raises(ValueError, match="damaged: its checksum does not match"):
        models.load(tmp_path)
    round_trip(model, tmp_path)
