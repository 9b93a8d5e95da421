"""Neighbour lists, the search on float positions, and the point layers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_close, assert_equal, channel, normal
from peer_cases import cases, load

import sparsejax as sj
from sparsejax import interop, nn

pytestmark = pytest.mark.usefixtures("strict")


def random_lists(rng, inputs=23, outputs=37, taps=5, most=12, padding=9):
    """Taps repeat within an output, some outputs have no edge, and the last input and tap have none."""
    splits = np.cumsum([0, *rng.integers(0, most, outputs) * (rng.random(outputs) < 0.8)])
    index, kernel_index = (np.append(rng.integers(0, n - 1, splits[-1]), [-7] * padding) for n in (inputs, taps))
    return index, kernel_index, splits


def by_definition(lists, normalize, features, kernel, importances):
    """In plain JAX, which differentiates it."""
    index, taps, splits = lists
    index, taps, owners = (
        index[: splits[-1]],
        taps[: splits[-1]],
        np.repeat(np.arange(len(splits) - 1), np.diff(splits)),
    )
    weights = importances.get("edge_importance", jnp.ones(len(index)))[: len(index)]
    if normalize or "normalize" in importances:
        side = owners if normalize == "output" else index
        sums = importances.get("normalize", jnp.zeros(len(features) + len(splits)).at[side].add(weights))[side]
        weights = weights / jnp.where(sums == 0, 1, sums)
    for name, rows in [("in_importance", index), ("out_importance", owners)]:
        weights = weights * importances[name][rows] if name in importances else weights
    matrices = jnp.asarray(kernel, "f").reshape(-1, *kernel.shape[-2:])[taps]
    products = jnp.einsum("e,ei,eio->eo", weights, jnp.asarray(features, "f")[index], matrices)
    return jnp.zeros((len(splits) - 1, kernel.shape[-1])).at[owners].add(products)


def check_lists(rng, normalize, inputs, outputs, dtype=np.float32, **sizes):
    lists = random_lists(rng, **sizes)
    plan = sj.neighbor_plan(*lists, num_inputs=23, kernel_volume=5)
    lengths = {"edge_importance": plan.capacity, "in_importance": 23, "out_importance": plan.num_outputs}
    lengths |= {"normalize": 23} if normalize == "given" else {}
    importances = {name: rng.uniform(0.5, 2, length).astype("f") for name, length in lengths.items()}
    importances["edge_importance"][lists[2][-1] :] = importances["in_importance"][-1] = np.nan
    side = {"normalize": normalize} if normalize != "given" else {}
    features, kernel = normal(rng, 23, inputs, dtype=dtype), normal(rng, 5, inputs, outputs, dtype=dtype)
    features[-1], cotangent = np.nan, normal(rng, plan.num_outputs, outputs, dtype=dtype)

    def passes(function, *arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, *pullback(cotangent.astype(out.dtype))

    @jax.jit
    def run(plan, features, kernel, importances):
        results = passes(
            lambda x, k, given: sj.neighbor_conv(x, k, plan, **given, **side), features, kernel, importances
        )
        return *results, sj.neighbor_kernel_grad(features, cotangent, plan, **importances, **side)

    define = functools.partial(by_definition, lists, side.get("normalize"))
    expected = jax.jit(functools.partial(passes, define))(features.astype("f"), kernel.astype("f"), importances)
    results = run(plan, features, kernel, importances)
    assert results[0].dtype == results[-1].dtype == dtype
    jax.tree.map(assert_close, results, (*expected, expected[2]))


@pytest.mark.parametrize("normalize", [None, "output", "input", "given"])
def test_each_normalisation(rng, normalize):
    check_lists(rng, normalize, 3, 4)


@pytest.mark.slow
@pytest.mark.parametrize(("inputs", "outputs", "dtype"), [(1, 1, "float32"), (37, 70, "float32"), (5, 19, "bfloat16")])
def test_each_backend(backend, rng, inputs, outputs, dtype):
    check_lists(rng, "output", inputs, outputs, jnp.dtype(dtype))


def test_an_output_with_thousands_of_edges_on_one_tap(backend):
    plan = sj.neighbor_plan(np.arange(5000) % 2, np.zeros(5000, int), [0, 1, 5000], num_inputs=2, kernel_volume=1)
    out, pullback = jax.vjp(lambda x: sj.neighbor_conv(x, np.ones((1, 1, 1), "f"), plan), channel([1, 2]))
    assert_equal(out, channel([1, 7499]))
    assert_equal(pullback(channel([3, 1]))[0], channel([2502, 2500]))


@pytest.mark.slow
def test_second_derivatives(backend, rng):
    lists = random_lists(rng)
    plan = sj.neighbor_plan(*lists, num_inputs=23, kernel_volume=5)
    arrays = normal(rng, 23, 2), normal(rng, 5, 2, 3), {"edge_importance": normal(rng, plan.capacity)}

    def curvature(convolve):
        gradient = jax.grad(lambda arrays: jnp.sin(convolve(*arrays)).sum())
        return jax.jit(jax.grad(lambda arrays: sum((g * g).sum() for g in jax.tree.leaves(gradient(arrays)))))(arrays)

    ours = curvature(lambda x, k, given: sj.neighbor_conv(x, k, plan, **given))
    jax.tree.map(assert_close, ours, curvature(functools.partial(by_definition, lists, None)))


@pytest.mark.parametrize(
    ("index", "taps", "splits", "message"),
    [
        ([0, 2], [0, 0], [0, 2], "entry 1 of index"),
        ([-1, 0], [0, 0], [0, 2], "entry 0 of index"),
        ([0, 0], [0, 3], [0, 2], "entry 1 of kernel_index"),
        ([0, 0], [0, 0], [0, 3], "entry 1 of row_splits"),
        ([0, 0], [0, 0], [1, 2], "entry 0 of row_splits"),
        ([0, 0], [0, 0], [0, 2, 1], "entry 2 of row_splits"),
    ],
)
def test_bad_lists(index, taps, splits, message):
    build = functools.partial(sj.neighbor_plan, num_inputs=2, kernel_volume=3)
    with pytest.raises(sj.GridError, match=message):
        build(index, taps, splits)
    plan = jax.jit(build)(*map(np.array, (index, taps, splits)))
    with pytest.raises(sj.GridError, match=message):
        sj.check({"plan": plan})
    out, pullback = jax.vjp(lambda x, k: sj.neighbor_conv(x, k, plan), jnp.ones((2, 1)), jnp.ones((3, 1, 1)))
    assert not plan.ok and all(np.isnan(each).all() for each in (out, *pullback(jnp.ones_like(out))))


@pytest.mark.parametrize(("inputs", "outputs", "capacity"), [(0, 0, None), (0, 3, 5), (3, 0, 5), (3, 3, None)])
def test_no_points_or_no_edges(inputs, outputs, capacity):
    layer = nn.PointConv(2, 1, normalize=True, capacity=capacity, rngs=nnx.Rngs(0))
    arguments = np.ones((inputs, 2), "f"), np.zeros((inputs, 3), "f"), np.full((outputs, 3), 9, "f"), 1
    assert_equal(layer(*arguments), np.tile(layer.bias[...], (outputs, 1)))
    gradients = nnx.grad(lambda layer: layer(*arguments, importance=np.ones(inputs, "f")).sum())(layer)
    assert not gradients["kernel"][...].any() and gradients["bias"][...] == outputs


def listed(plan):
    splits = np.asarray(plan.row_splits)
    owners = np.repeat(np.arange(plan.num_outputs), np.diff(splits))
    return np.column_stack([np.asarray(plan.index)[: splits[-1]], owners, np.asarray(plan.kernel_index)[: splits[-1]]])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "dtype"), [((3,), "f"), ((2, 5), "d"), ((3, 3, 3), "f"), ((4, 1, 2), "f"), ((2, 3, 1, 2), "f")]
)
@settings(max_examples=25)
@given(st.integers(0, 9999), st.sampled_from([0, -40, 3e4, 1e7]), st.sampled_from([0.1, 1, 7.3]), st.booleans())
def test_the_search_finds_what_all_pairs_do(size, dtype, seed, origin, voxel, transposed):
    rng, ndim = np.random.default_rng(seed), len(size)
    points, centres = (rng.uniform(0, 200 ** (1 / ndim), (count, ndim)) for count in (90, 70))
    if seed % 2:  # on the borders of taps
        points, centres = np.round(2 * points) / 2, np.round(2 * centres) / 2
    points[:9], centres[:9] = points[:9] + 1e6, points[:9] + 1e6
    points, centres = ((each * voxel + origin).astype(dtype) for each in (points, centres))
    points[11, 0], points[12, -1], centres[13, -1] = np.nan, np.inf, -np.inf
    voxel, offset = voxel * rng.choice([1, 1, 0.5], ndim), rng.choice([0, -0.5, 0.3, 4], ndim)
    expected = oracle.point_edges(points, centres, voxel, size, offset, transposed)
    build = functools.partial(sj.point_plan, offset=offset, transposed=transposed, capacity=6300)
    plan = build(points, centres, voxel, size)
    assert sorted(listed(plan).tolist()) == sorted(expected.tolist())
    with sj.default_backend("xla"):
        jax.tree.map(assert_equal, build(points, centres, voxel, size), plan)


@pytest.mark.parametrize("name", [None, "xla"])
def test_more_candidates_than_a_tile(rng, name):
    points = rng.random((300, 2), "f")
    with sj.default_backend(name):
        plan = sj.point_plan(points, points, 0.25, 3)
    assert sorted(listed(plan).tolist()) == sorted(oracle.point_edges(points, points, 0.25, (3, 3), 0).tolist())


@pytest.mark.parametrize(("distance", "expected"), [(1.52, [2, 2]), (1.54, [1, 1])])
def test_float_positions_at_the_windows_edge(distance, expected):
    points = np.array([[0, 0, 0], [distance, 0, 0]])
    for positions in (points.astype("f"), points + 6_277_600):
        plan = sj.point_plan(positions, positions, 1, 3)
        assert_equal(sj.neighbor_conv(channel([1, 1]), np.ones((3, 3, 3, 1, 1), "f"), plan), channel(expected))


def test_too_many_edges_and_fitting_them():
    layer = nn.PointConv(1, 1, activation=nnx.relu, capacity=8, rngs=nnx.Rngs(0))
    arguments = jnp.ones((3, 1)), jnp.zeros((3, 3)), jnp.zeros((3, 3)), 1.0
    with pytest.raises(sj.CapacityError, match="9 edges are needed"):
        layer(*arguments)
    with pytest.raises(sj.CapacityError, match="9 edges are needed"):
        sj.check(jax.jit(layer.make_plan)(*arguments[1:]))
    step = nnx.jit(nnx.value_and_grad(lambda layer, *arguments: layer(*arguments).sum()))
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(step(layer, *arguments)))
    assert nn.fit_capacities(layer, [arguments], headroom=2).capacity == 18
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(step(layer, *arguments)))
    assert nn.profile(layer, arguments)[0].pairs == 9
    with pytest.raises(ValueError, match="capacity="):
        jax.jit(lambda points: sj.point_plan(points, points, 1, 3))(arguments[1])


@pytest.mark.parametrize("kind", [nn.PointConv, nn.PointConvTranspose])
def test_padded_clouds_under_vmap(rng, kind):
    layer = kind(2, 3, (2, 3), normalize=True, activation=jnp.cos, capacity=200, rngs=nnx.Rngs(0))
    features, points, importance = normal(rng, 2, 12, 2), normal(rng, 2, 12, 2), normal(rng, 2, 12)
    features[1, 7:] = points[1, 7:] = importance[1, 7:] = np.nan

    def passes(features, points, importance):
        out, pullback = jax.vjp(lambda x, w: layer(x, points, points, 0.7, importance=w), features, importance)
        return out, *pullback(jnp.ones_like(out))

    alone = jax.jit(passes)(features[1, :7], points[1, :7], importance[1, :7])
    for both, wanted in zip(jax.jit(jax.vmap(passes))(features, points, importance), alone, strict=True):
        assert_close(both[1, :7], wanted)
        assert not both[1, 7:].any()


@pytest.mark.slow
@cases("open3d", "op_*")
def test_open3d_ops(path):
    spec, case = load(path)
    lists = [case[f"neighbors_{name}"] for name in ("index", "kernel_index", "row_splits")]
    plan = sj.neighbor_plan(*lists, num_inputs=len(case["features"]), kernel_volume=int(np.prod(spec["kernel_shape"])))
    names = {
        "edge_importance": "neighbors_importance",
        "in_importance": "inp_importance",
        "out_importance": "out_importance",
    }
    options = {ours: case.get(theirs) for ours, theirs in names.items()}
    options["normalize"] = ("input" if spec["op"].endswith("transpose") else "output") if spec["normalize"] else None
    out, pullback = jax.vjp(lambda x, k: sj.neighbor_conv(x, k, plan, **options), case["features"], case["weight"])
    if spec["peer_wrong"]:
        true = jax.vjp(lambda kernel: by_definition(lists, None, case["features"], kernel, {}), case["weight"])[1]
        (case["grad_weight"],) = true(case["cotangent"])
        assert abs(case["grad_weight"] - case["wrong_grad_weight"]).max() > 0.1
    for result, name in zip((out, *pullback(case["cotangent"])), ("out", "grad_features", "grad_weight"), strict=True):
        assert_close(result, case[name])


@pytest.mark.slow
@cases("open3d", "layer_*")
def test_open3d_layers(path):
    spec, case = load(path)
    layer = (nn.PointConvTranspose if spec["op"].endswith("transpose") else nn.PointConv)(
        *case["weight"].shape[-2:],
        spec["kernel_size"][0],
        offset=None if spec["default_offset"] else case["offset"],
        normalize=spec["normalize"],
        use_bias=spec["bias"],
        activation=spec["activation"] and getattr(nnx, spec["activation"]),
        rngs=nnx.Rngs(0),
    )
    state = {"kernel": case["weight"], "offset": case["offset"]} | ({"bias": case["bias"]} if spec["bias"] else {})
    interop.load_state_dict(layer, state, source="open3d")

    @jax.jit
    def run(layer, features):
        importance = case.get("inp_importance", case.get("out_importance"))
        positions = case["inp_positions"], case["out_positions"], spec["voxel_size"]
        out, pullback = jax.vjp(lambda layer, x: layer(x, *positions, importance=importance), layer, features)
        return out, *pullback(case["cotangent"])

    out, gradients, d_features = run(layer, case["features"])
    assert_close(out, case["out"])
    assert_close(d_features, case["grad_features"])
    assert_close(gradients.kernel[...], case["grad_weight"].transpose(2, 1, 0, 3, 4))
    if spec["bias"]:
        assert_close(gradients.bias[...], case["grad_bias"])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("kernel_index", lambda plan: sj.neighbor_plan([0], [0, 0], [0, 1], num_inputs=1, kernel_volume=1)),
        ("index", lambda plan: sj.neighbor_plan([0.5], [0], [0, 1], num_inputs=1, kernel_volume=1)),
        ("kernel", lambda plan: sj.neighbor_conv(channel([1]), np.ones((2, 1, 1), "f"), plan)),
        ("normalize", lambda plan: sj.neighbor_conv(channel([1]), np.ones((1, 1, 1), "f"), plan, normalize=True)),
        ("in_importance", lambda plan: sj.neighbor_kernel_grad(channel([1]), channel([1]), plan, in_importance=[1, 2])),
        ("out_positions", lambda plan: sj.point_plan(np.zeros((1, 3)), np.zeros((1, 2)), 1, 3)),
        ("voxel_size", lambda plan: sj.point_plan(np.zeros((1, 3)), np.zeros((1, 3)), -1, 3)),
        ("offset", lambda plan: nn.PointConv(1, 1, offset=(0, 0), rngs=nnx.Rngs(0))),
        ("activation", lambda plan: nn.PointConv(1, 1, activation="relu", rngs=nnx.Rngs(0))),
        ("plan", lambda plan: nn.PointConv(1, 1, rngs=nnx.Rngs(0))(channel([1]), *np.zeros((2, 1, 3)), 1, plan=plan)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(sj.neighbor_plan([0], [0], [0, 1], num_inputs=1, kernel_volume=1))
