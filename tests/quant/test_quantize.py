"""Whole models in int8, against their float selves."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import sparsejax as sj
from sparsejax import models, nn, quant
from support.oracle import assert_close, assert_equal, normal, random_sites

pytestmark = pytest.mark.filterwarnings("error:quantize")
forward = nnx.jit(lambda model, x: model(x))


@pytest.fixture
def x(rng):
    """The channels' magnitudes are far apart."""
    return sj.sparse_tensor(
        normal(rng, 60, 2) * np.float32([100, 0.1]), random_sites(rng, 60, (10, 10))[0], capacity=64
    )


def trained(model, rng):
    for _, norm in nnx.iter_modules(model):
        if isinstance(norm, nn.BatchNorm):
            for variable, least in [(norm.scale, -2), (norm.bias, -1), (norm.mean, -1), (norm.var, 0.2)]:
                variable[...] = rng.uniform(least, 1, variable.shape).astype("f")
    model.eval()
    return model


def assert_near(ours, theirs):
    ours, theirs = np.asarray(ours.features, "f"), np.asarray(theirs.features, "f")
    assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


@pytest.mark.slow
def test_a_unet_runs_under_jit_and_is_saved(rng, x, tmp_path):
    def build():
        return models.UNet(2, 3, widths=(8, 8), blocks=1, ndim=2, rngs=nnx.Rngs(0))

    model = trained(build(), rng)
    before = jax.tree.leaves(nnx.state(model))
    small = quant.quantize(model, [x])
    assert all(old is new for old, new in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))
    assert quant.float_layers(small) == []
    assert {leaf.dtype for leaf in jax.tree.leaves(nnx.state(small)) if leaf.ndim > 1} == {np.dtype(np.int8)}
    out = forward(small, x)
    assert_near(out, forward(model, x))
    assert out.features.dtype == np.float32 and not out.features[60:].any()

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "int8", nnx.to_pure_dict(nnx.state(small)))
        checkpointer.wait_until_finished()
        saved = checkpointer.restore(tmp_path / "int8")
    assert_equal(forward(quant.restore(nnx.eval_shape(build), saved), x).features, out.features)
    del saved["head"]["int8"]["bias"]
    with pytest.raises(ValueError, match=r"missing \['head.int8.bias'\]"):
        quant.restore(model, saved)


def test_a_saved_state_by_hand():
    """Saved models depend on these names and their meaning."""
    model = nn.Sequential(nn.SubMConv1d(1, 1, 1, rngs=nnx.Rngs(0)), nn.BatchNorm(1, rngs=nnx.Rngs(0)))
    weights = {
        "kernel": np.int8([[[3]]]),
        "in_scale": np.float32([0.5]),
        "out_scale": np.float32([2]),
        "bias": np.float32([1]),
    }
    small = quant.restore(model, {"layers": {0: {"int8": weights}, 1: {"folded": np.array(True)}}})
    assert_equal(small(sj.sparse_tensor(np.float32([[1.1], [-999]]), [[0], [1]])).features, [[13], [-761]])


class Tangled(nn.SparseModule):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.convs = nnx.List(nn.SubMConv2d(2, 2, groups=1 + i % 2, rngs=rngs) for i in range(6))
        self.norms = nnx.List(nn.BatchNorm(2, rngs=rngs) for _ in range(4))
        self.head = nn.Sequential(nnx.Linear(2, 2, rngs=rngs))

    def __call__(self, x):
        plain, tapped, activated, first, second, _ = self.convs
        x = self.norms[0](plain(x))
        x = self.norms[1](y := tapped(x)) + y
        x = self.norms[2]((y := activated(x)).with_features(abs(y.features)))
        return self.head(self.norms[3](first(x)) + self.norms[3](second(x)))


def test_only_safe_folds_are_made_and_the_rest_is_reported(rng, x):
    model = trained(Tangled(), rng)
    with pytest.warns(UserWarning, match=r"convs.5 \(SubMConv2d\), head.layers.0 \(Linear\), norms.1 \(BatchNorm\)"):
        small = quant.quantize(model, [(x,)])
    assert quant.float_layers(small) == ["convs.5", "head.layers.0", "norms.1", "norms.2", "norms.3"]
    assert_near(small(x), model(x))
    assert len(quant.float_layers(quant.quantize(model, [x], skip=["norms", "head", "convs.1", "convs.5"]))) == 7


class Pair(nn.SparseModule):
    """A convolution and a norm, which `use(self, result of the convolution, *arguments)` joins."""

    def __init__(self, use):
        rngs = nnx.Rngs(0)
        self.conv, self.norm, self.use = nn.SubMConv2d(2, 2, rngs=rngs), nn.BatchNorm(2, rngs=rngs), use
        self.prune, self.grow = nn.Prune(), nn.UpsamplingNearest(2)

    def __call__(self, x, *arguments):
        return self.use(self, self.conv(x), *arguments)


USES = {
    "by keyword": (True, lambda model, y: {"out": model.norm(x=y, use_running_average=True), "note": "text"}),
    "before sites that follow features": (
        True,
        lambda model, y: model.grow(model.prune(z := model.norm(y), z.features[:, 0] > -np.inf)),
    ),
    "with the batch's statistics": (False, lambda model, y: model.norm(y, False)),
    "also returned": (False, lambda model, y: (model.norm(y), y)),
    "also kept": (False, lambda model, y: (setattr(model, "raw", nnx.Intermediate(y.features)), model.norm(y))),
    "also compared": (False, lambda model, y: (model.norm(y), y.features > 1e9)),
    "under a flag": (False, lambda model, y: jnp.where(jnp.zeros((), bool), y.features, model.norm(y).features)),
    "and on other input": (False, lambda model, y: model.norm(model.norm(y))),
    "and inside jit": (False, lambda model, y: nnx.jit(lambda norm, z: norm(z))(model.norm, model.norm(y))),
}


@pytest.mark.parametrize(("folded", "use"), USES.values(), ids=USES)
def test_a_fold_follows_the_dataflow(x, folded, use):
    with contextlib.nullcontext() if folded else pytest.warns(UserWarning, match="norm .BatchNorm"):
        small = quant.quantize(Pair(use), [x])
    assert quant.float_layers(small) == ([] if folded else ["norm"])


def test_a_branch_that_one_sample_takes_prevents_a_fold(rng, x):
    model = trained(Pair(lambda model, y, raw: y if raw else model.norm(y)), rng)
    with pytest.warns(UserWarning, match="norm .BatchNorm"):
        small = quant.quantize(model, [(x, False), (x, True)])
    assert_near(small(x, True), model(x, True))
    assert_near(small(x, False), model(x, False))


class Reaching(nn.SparseModule):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nn.Sequential(nn.SubMConv2d(2, 2, rngs=rngs), nn.BatchNorm(2, rngs=rngs))

    def __call__(self, x, only=None):
        return self.body(x) if only is None else self.body.layers[only](x)


def test_a_branch_that_no_sample_takes_stays_right(rng, x):
    model = trained(Pair(lambda model, y, raw: y if raw else model.norm(y)), rng)
    small = quant.quantize(model, [(x, False)])
    for raw in (True, False):
        assert_close(small(x, raw).features, model(x, raw).features, 0.02)
    with pytest.raises(ValueError, match=r"^use_running_average=False"):
        small.norm(x, False)

    model = trained(Reaching(), rng)
    small = quant.restore(Reaching(), nnx.state(quant.quantize(model, [x])))
    for only in (None, 0, 1):
        assert_close(small(x, only).features, model(x, only).features, 0.02)


def test_a_result_far_from_the_float_models_is_reported(x):
    layer = nn.SubMConv2d(2, 2, 1, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.array([[[[1.0, 1], [-1, -1]]]])
    # The channels nearly cancel, and their difference is less than one step of a code.
    close = x.with_features(x.features[:, :1] + np.float32([[0, 0.01]]))
    with pytest.warns(UserWarning, match="quantize changed the model: on sample 0 its result is off by"):
        quant.quantize(layer, [close])


def test_the_copies_share_no_buffer(x):
    model = nn.Sequential(nn.SubMConv2d(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    small = quant.quantize(model, [x], skip=["layers.1"])
    expected, restored = np.asarray(small(x).features), quant.restore(model, nnx.state(small))
    for donated, survivor in [(model, small), (small, restored)]:
        for leaf in jax.tree.leaves(nnx.state(donated)):
            leaf.delete()  # as donation does
        assert_equal(survivor(x).features, expected)


def test_a_sound_model_holds_no_nan_for_debug_nans_to_find():
    x = sj.sparse_tensor(np.float32([[1.1], [-999]]), [[0], [1]])
    layer = quant.Int8(np.int8([[[3]]]), np.float32([0.5]), np.float32([2]), np.float32([1]))
    plan = sj.submanifold_plan(x.grid, 1)
    with jax.debug_nans(), jax.disable_jit():
        assert_equal(layer(x.features, plan), [[13], [-761]])


def test_a_model_that_cannot_be_traced_keeps_its_norms(rng, x):
    model = trained(Pair(lambda model, y: y if np.isnan(np.asarray(y.features)).any() else model.norm(y)), rng)
    with pytest.warns(UserWarning, match="norm .BatchNorm"), pytest.warns(UserWarning, match="cannot trace the model"):
        small = quant.quantize(model, [x])
    assert_near(small(x), model(x))


def test_a_weak_channel_keeps_its_precision(x):
    layer = nn.SubMConv2d(2, 2, 1, use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel[...] = jnp.array([[[[0.01, 0], [10, 10]]]])
    assert_close(quant.quantize(layer, [x])(x).features, layer(x).features, 0.01)


def test_padding_nan_faults_and_dtypes(x):
    layer = nn.SubMConv2d(2, 2, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    padded = x.with_features(x.features.at[60:].set(np.nan))
    small = quant.quantize(layer, [padded])
    assert small(x).features.dtype == jnp.bfloat16
    assert_equal(small(padded).features, small(x).features)
    assert np.isnan(small(x.with_features(x.features.at[3, 0].set(np.inf))).features[:60].astype("f")).all()
    faulty = jax.jit(lambda coords: small(sj.sparse_tensor(x.features, coords)))(x.grid.coords)
    assert np.isnan(faulty.features.astype("f")).all()


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("samples", lambda layer, x: quant.quantize(layer, [])),
        ("samples", lambda layer, x: quant.quantize(layer, x)),
        ("samples", lambda layer, x: quant.quantize(layer, [x.with_features(x.features * np.nan)])),
        ("skip", lambda layer, x: quant.quantize(layer, [x], skip=["absent"])),
        ("model", lambda layer, x: quant.quantize(layer.__call__, [x])),
        ("state", lambda layer, x: quant.restore(layer, {"kernel": np.ones(1, "f"), "bias": np.ones(2, "f")})),
    ],
)
def test_bad_arguments_are_named(x, message, call):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        call(nn.SubMConv2d(2, 2, rngs=nnx.Rngs(0)), x)


def test_samples_may_come_in_one_refilled_buffer():
    class Net(nnx.Module):
        def __init__(self):
            self.conv = nn.SubMConv1d(1, 1, 1, use_bias=False, rngs=nnx.Rngs(0))

        def __call__(self, features):
            return self.conv(sj.sparse_tensor(features, [[0]])).features

    def samples(buffer):
        for value in (100, 50):
            buffer[...] = value
            yield (buffer,)

    large = np.float32([[100]])
    np.testing.assert_allclose(quant.quantize(Net(), samples(large.copy()))(large), Net()(large), rtol=0.02)
