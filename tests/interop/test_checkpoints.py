"""Other libraries' weights."""

import jax
import jax.numpy as jnp
import numpy as np
import port_spconv
import pytest
import safetensors.numpy
from flax import nnx

import sparsejax as sj
from sparsejax import nn
from sparsejax.interop import import_kernel, load_state_dict
from support.oracle import assert_close, assert_equal, normal
from support.peer_cases import PEERS, grid_of, load


@pytest.mark.parametrize(
    ("source", "options", "axes"),
    [
        ("spconv", {}, "oxyzi"),
        ("spconv", {"transposed": True}, "oxyzi"),
        ("spconv", {"layout": "RSKC"}, "xyzoi"),
        ("spconv", {"layout": "RSCK"}, "xyzio"),
        ("fvdb", {"layout": "0.3"}, "oizyx"),
        ("fvdb", {"layout": "0.3", "transposed": True}, "iozyx"),
        ("fvdb", {"layout": "0.4"}, "oixyz"),
        ("fvdb", {"layout": "0.4", "transposed": True}, "oixyz"),
        ("fvdb", {"layout": "0.6", "transposed": True}, "oixyz"),
        ("open3d", {}, "zyxio"),
    ],
)
def test_layouts(rng, source, options, axes):
    kernel = normal(rng, 2, 3, 4, 5, 6, dtype=np.float16)
    imported = import_kernel(np.einsum(f"xyzio->{axes}", kernel), source, **options)
    assert imported.dtype == np.float16
    assert_equal(imported, kernel)


def test_spconvs_one_tap_weight():
    weight, layer = (
        np.arange(4).reshape(2, 1, 1, 1, 2),
        nn.SubMConv3d(2, 2, 1, use_bias=False, rngs=nnx.Rngs(0)),
    )
    load_state_dict(layer, {"weight": weight}, source="spconv")
    assert_equal(layer(sj.sparse_tensor(np.float32([[1, 10]]), [[0, 0, 0]])).features, [[20, 31]])
    assert_equal(import_kernel(weight, "spconv", stride=(1, 2, 1))[0, 0, 0], [[0, 2], [1, 3]])
    assert_equal(import_kernel(weight, "spconv", stride=2, submanifold=True)[0, 0, 0], [[0, 1], [2, 3]])
    assert_equal(import_kernel(weight.reshape(1, 1, 1, 2, 2), "spconv", layout="RSKC")[0, 0, 0], [[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("source", "layout", "shape", "expected"),
    [
        ("fvdb", "0.4", (2, 2, 1, 1, 1), [10, 32]),
        ("fvdb", "0.4", (2, 2), [10, 32]),
        ("spconv", "RSKC", (1, 1, 1, 2, 2), [20, 31]),
        ("spconv", "RSCK", (1, 1, 1, 2, 2), [20, 31]),
        ("spconv", "2.1", (2, 1, 1, 1, 2), [20, 31]),
    ],
)
def test_one_transposed_tap_by_hand(source, layout, shape, expected):
    layer = nn.SparseConvTranspose3d(2, 2, 1, use_bias=False, rngs=nnx.Rngs(0))
    load_state_dict(layer, {"weight": np.arange(4.0).reshape(shape)}, source=source, layout=layout)
    assert_equal(np.float32([1, 10]) @ np.asarray(layer.kernel[...])[0, 0, 0], expected)


def test_spconv_2_1_mixes_two_layouts(rng):
    model = nn.Sequential(*(nn.SparseConv1d(2, 3, size, use_bias=False, rngs=nnx.Rngs(0)) for size in (32, 33)))
    small, large = normal(rng, 32, 2, 3), normal(rng, 33, 2, 3)
    state = {"0.weight": np.einsum("kio->oki", small), "1.weight": np.einsum("kio->koi", large)}
    for layout in ("KRSC", "RSKC"):
        with pytest.raises(ValueError, match=r"would fit .*layout='2\.1'"):
            load_state_dict(model, state, source="spconv", layout=layout)
    load_state_dict(model, state, source="spconv", layout="2.1")
    assert_equal(model.layers[0].kernel[...], small)
    assert_equal(model.layers[1].kernel[...], large)


@pytest.mark.parametrize("transpose_kernel", [False, True])
def test_flaxs_transposed_convolution(rng, transpose_kernel):
    options = {"padding": "VALID", "use_bias": False, "transpose_kernel": transpose_kernel}
    layer = nnx.eval_shape(lambda: nnx.ConvTranspose(2, 3, (2, 3), (2, 3), **options, rngs=nnx.Rngs(0)))
    weight, image = normal(rng, 2, 3, 2, 3), normal(rng, 1, 2, 2, 2)
    load_state_dict(layer, {"weight": weight}, source="spconv")
    # In torch each pixel stamps `weight[i, o]` onto its own block.
    assert_close(layer(image), np.einsum("nhwi,ioab->nhawbo", image, weight).reshape(1, 4, 6, 3))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(1e300, "float32"), (7e4, "float16"), (2**24 + 1, "float32"), (2**32 + 1, "int32"), (-1, "uint32")],
)
def test_a_value_that_the_model_cannot_hold_is_refused(value, dtype):
    model = nnx.Dict(count=nnx.Variable(np.zeros(1, dtype)))
    with pytest.raises((TypeError, ValueError), match=r"^state\['count'\]"):
        load_state_dict(model, {"count": np.array([value])}, source="spconv")


def test_an_imported_kernel_is_exact_and_shares_no_buffer():
    for value in (1e300, 2**32 + 1):
        with pytest.raises(ValueError, match=r"^weight has the \w+64 value"):
            import_kernel(np.full((1, 1, 1), value), "open3d")
    weight = jnp.ones((3, 1, 1))
    import_kernel(weight, "spconv", layout="RSCK").delete()
    assert not weight.is_deleted()


def test_an_old_layout_is_named_and_never_reshaped(rng):
    weight, layer = normal(rng, 3, 3, 3, 4, 8), nn.SubMConv3d(4, 8, use_bias=False, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"state\['0.weight'\].*would fit source='spconv', layout='RSCK'$"):
        load_state_dict(nn.Sequential(layer), {"0.weight": weight}, source="spconv")
    load_state_dict(layer, {"weight": weight}, source="spconv", layout="RSCK")
    assert_equal(layer.kernel[...], weight)


@pytest.mark.slow
def test_the_spconv_unet():
    spec, case = load(PEERS / "spconv/unet3d_concat_k3_s2_p1.npz")
    grid = grid_of(case["coords"], spec, spec["spatial_shape"], rows=len(case["coords"]))
    state, slopes = (
        {k.removeprefix(part): v for k, v in case.items() if k.startswith(part)} for part in ("state/", "grad/")
    )
    model = load_state_dict(port_spconv.UNet(nnx.Rngs(0)), state, source="spconv")
    model.eval()

    @jax.jit
    def run(model, features):
        out, pullback = jax.vjp(lambda model, x: model(sj.SparseTensor(x, grid)).features, model, features)
        return out, *pullback(case["cotangent"])

    out, gradients, d_features = run(model, case["features"])
    assert_close(out, case["out"])
    assert_close(d_features, case["grad_features"])
    # Gradients are laid out as the weights are.
    expected = load_state_dict(model, state | slopes, source="spconv")
    assert len(slopes) == len(jax.tree.leaves(nnx.state(gradients, nnx.Param)))
    jax.tree.map(assert_close, nnx.state(gradients, nnx.Param), nnx.state(expected, nnx.Param))


class Tensor:
    """Has what is used of a torch tensor that needs a gradient."""

    def __init__(self, array, attached=True):
        self.array, self.dtype, self.attached = array, f"torch.{array.dtype}", attached

    def detach(self):
        return Tensor(self.array, False)

    def cpu(self):
        return self

    def float(self):
        return Tensor(self.array.astype("f"), self.attached)

    def numpy(self):
        assert not self.attached and self.array.dtype != jnp.bfloat16
        return self.array


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.body = nn.Sequential(
            nn.SubMConv1d(1, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nn.BatchNorm(2, rngs=rngs)
        )
        self.layers = nnx.List([nn.GroupNorm(2, 1, use_bias=False, rngs=rngs)])
        self.head = self.twin = nnx.Linear(2, 3, use_bias=False, rngs=rngs)
        self.dense = nnx.Conv(2, 3, (1, 4), use_bias=False, rngs=rngs)


@pytest.fixture
def state(rng):
    shapes = {"body.0.weight": (2, 3, 1), "head.weight": (3, 2), "dense.weight": (3, 2, 1, 4)}
    shapes |= dict.fromkeys(["body.0.bias", "layers.0.weight"], (2,))
    shapes |= {f"body.2.{name}": (2,) for name in ("weight", "bias", "running_mean", "running_var")}
    arrays = {name: rng.integers(-99, 99, shape).astype("f") for name, shape in shapes.items()}
    return arrays | {"twin.weight": arrays["head.weight"].copy(), "body.2.num_batches_tracked": np.array(7)}


@pytest.mark.parametrize(
    "stored",
    [
        dict,
        lambda state: safetensors.numpy.load(safetensors.numpy.save(state)),
        lambda state: {name: Tensor(array) for name, array in state.items()},
        lambda state: {name: Tensor(array.astype(jnp.bfloat16)) for name, array in state.items()},
    ],
)
def test_a_whole_model(state, stored):
    model = load_state_dict(nnx.eval_shape(Net), stored(state), source="spconv")
    conv, _, norm = model.body.layers
    expected = [
        (conv.kernel, state["body.0.weight"].transpose(1, 2, 0)),
        (conv.bias, state["body.0.bias"]),
        (norm.scale, state["body.2.weight"]),
        (norm.mean, state["body.2.running_mean"]),
        (norm.var, state["body.2.running_var"]),
        (model.layers[0].scale, state["layers.0.weight"]),
        (model.head.kernel, state["head.weight"].T),
        (model.dense.kernel, state["dense.weight"].transpose(2, 3, 1, 0)),
    ]
    for variable, wanted in expected:
        assert variable.dtype == np.float32
        assert_equal(variable[...], wanted)


def test_rename(state):
    wrapped = {f"module.{name}": array for name, array in state.items()} | {"step": np.array(1)}
    model = load_state_dict(Net(), wrapped, source="spconv", rename=lambda name: name.partition(".")[2] or None)
    assert_equal(model.head.kernel[...], state["head.weight"].T)
    state["fc.weight"], state["twin.weight"] = 2 * state.pop("head.weight"), None
    load_state_dict(model, state, source="spconv", rename={"fc.weight": "head.weight", "twin.weight": None})
    assert_equal(model.head.kernel[...], state["fc.weight"].T)


@pytest.mark.parametrize(
    ("message", "change", "rename"),
    [
        (r"missing \['body.0.weight'\]", {}, {"body.0.weight": None}),
        (r"unused \[state\['extra'\]\]", {"extra": np.ones(1)}, None),
        (r"'body.2.running_var'\] has shape \[3\]", {"body.2.running_var": np.ones(3)}, None),
        (r"'dense.weight'\] has shape", {"dense.weight": np.ones(24)}, None),
        (r"'body.0.bias'\] is int8", {"body.0.bias": np.ones(2, np.int8)}, None),
        (r"'body.0.bias'\] must be an array", {"body.0.bias": "text"}, None),
        (r"'twin.weight'\] differ", {"twin.weight": np.ones((3, 2))}, None),
        ("the same name", {}, {"body.0.bias": "body.2.bias"}),
    ],
)
def test_a_bad_state_names_the_entry_and_changes_nothing(state, message, change, rename):
    model = Net()
    before = jax.tree.leaves(nnx.state(model))
    with pytest.raises((TypeError, ValueError), match=message):
        load_state_dict(model, state | change, source="spconv", rename=rename)
    assert all(old is new for old, new in zip(before, jax.tree.leaves(nnx.state(model)), strict=True))


def test_megengines_groups_and_biases():
    layer = nn.SubMConv2d(4, 2, 1, groups=2, rngs=nnx.Rngs(0))
    state = {
        "weight": np.float32([1, 10, 100, 1000]).reshape(2, 1, 2, 1, 1),
        "bias": np.float32([5, 7]).reshape(1, 2, 1, 1),
    }
    load_state_dict(layer, state, source="megengine")
    assert_equal(layer(sj.sparse_tensor(np.float32([[1, 2, 3, 4]]), [[0, 0]])).features, [[26, 4307]])


def test_open3ds_offset_must_be_the_layers():
    state = {"kernel": np.ones((2, 2, 2, 1, 1), "f"), "offset": np.full(3, 0.5, "f")}
    with pytest.raises(ValueError, match=r"state\['offset'\]"):
        load_state_dict(nn.PointConv(1, 1, 2, use_bias=False, rngs=nnx.Rngs(0)), state, source="open3d")


@pytest.mark.parametrize(
    ("name", "source", "layout", "axes"),
    [
        ("source", "torch", None, 5),
        ("layout", "fvdb", None, 5),
        ("layout", "open3d", "KRSC", 5),
        ("layout", "spconv", "2.1", 5),
        ("weight", "spconv", None, 2),
    ],
)
def test_bad_arguments_are_named(name, source, layout, axes):
    with pytest.raises(ValueError, match=f"^{name}"):
        import_kernel(np.ones((2,) * axes), source, layout=layout)


def with_head():
    rngs = nnx.Rngs(0)
    return nnx.Dict(
        body=nn.Sequential(*(nnx.Linear(1, 1, rngs=rngs) for _ in range(2))), head=nnx.Linear(1, 5, rngs=rngs)
    )


@pytest.mark.parametrize("skip", [["head", "body.1"], ["head.weight", "head.bias", "body.layers.1"]])
@pytest.mark.parametrize("head", [{}, {"head.weight": np.ones((20, 1))}], ids=["no head", "another head"])
def test_skipped_parts_keep_their_values(skip, head):
    state = {"body.0.weight": np.full((1, 1), 7), "body.0.bias": np.ones(1), "body.1.bias": np.ones(1)}
    model, fresh = load_state_dict(with_head(), state | head, source="spconv", skip=skip), with_head()
    assert model["body"].layers[0].kernel[0, 0] == 7 and not model["body"].layers[1].bias[0]
    assert_equal(model["head"].kernel[...], fresh["head"].kernel[...])


@pytest.mark.parametrize(
    ("message", "build", "skip"),
    [
        ("skip has 'hea', which is no part", with_head, ["hea"]),
        ("skip must be a sequence", with_head, "head"),
        ("has no value to keep", lambda: nnx.eval_shape(with_head), ["head"]),
        (r"missing \['body.*skip=", with_head, ["head"]),
    ],
)
def test_skip_refuses(message, build, skip):
    with pytest.raises((TypeError, ValueError), match=message):
        load_state_dict(build(), {}, source="spconv", skip=skip)
