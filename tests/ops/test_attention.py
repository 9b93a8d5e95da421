"""Curves, groups and attention, against Pointcept's recording and against NumPy."""

import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support import attention as oracle
from support.oracle import assert_close, assert_equal, column, random_sites, site_rows

ORDERS = ("z", "z-trans", "hilbert", "hilbert-trans")
RECORDED = dict(np.load(Path(__file__).parents[1] / "support/peers/models/serialize.npz"))


def sites_of(grid):
    return {row: site for site, row in site_rows(grid).items()}


def seen_in(groups):
    """With equal scores, a row's output is the mean of what it sees."""
    rows = np.eye(groups.grid.capacity, dtype=np.float32)[:, None]
    out = np.asarray(sj.attention(0 * rows, rows, rows, groups))[:, 0]
    return {row: set(np.flatnonzero(each)) for row, each in enumerate(out) if each.any()}


@pytest.mark.parametrize("order", ORDERS)
def test_curves_and_patches_are_pointcepts(order):
    @jax.jit
    def run(coords, batch, mask):
        grid = sj.make_grid(coords, batch, batch_size=3, mask=mask)
        return sj.serialize(grid, order), sj.patch_groups(grid, 16, order=order)

    expected, count = RECORDED[f"order/{order}"], len(RECORDED["batch"])
    coords = np.pad(RECORDED["coords"], ((0, 3), (0, 0)), constant_values=9999)  # which must not set the depth
    rows, groups = run(coords, np.pad(RECORDED["batch"], (0, 3)), np.arange(count + 3) < count)
    assert_equal(rows, [*expected, count, count + 1, count + 2])
    starts, slots = RECORDED["patch/starts"], expected[RECORDED["patch/pad"]]
    patches = np.searchsorted(starts, RECORDED["patch/unpad"], "right") - 1
    assert seen_in(groups) == {
        row: set(slots[starts[patch] : starts[patch + 1]]) for row, patch in zip(expected, patches, strict=True)
    }


@pytest.mark.parametrize(("ndim", "depth"), [(1, 30), (2, 29), (3, 19), (4, 3)])
def test_curves_in_any_dimension_and_at_any_depth(rng, ndim, depth):
    coords, batch = random_sites(rng, 30, [-(-40 // 3 ** (ndim - 1)) + 3] * ndim, 2)
    coords = coords * (2**depth // (coords.max() + 1))
    grid = sj.make_grid(coords, batch, batch_size=2)
    found = jax.jit(lambda grid, depth: [sj.serialize(grid, each, depth=depth) for each in ORDERS])(grid, depth)
    for order, rows in zip(ORDERS, found, strict=True):
        places = [
            (sample, oracle.place_on_curve(site, depth, order)) for sample, site in zip(batch, coords, strict=True)
        ]
        assert rows.tolist() == sorted(range(30), key=places.__getitem__)


@pytest.mark.parametrize("ndim", [2, 3, 4])
def test_hilberts_curve_moves_one_cell_at_a_time(ndim):
    cube = np.array(list(np.ndindex(*[4] * ndim)))
    path = cube[np.asarray(sj.serialize(sj.make_grid(cube), "hilbert", depth=2))]
    assert (abs(np.diff(path, axis=0)).sum(1) == 1).all()


def test_the_default_depth_counts_one_past_the_greatest_coordinate(rng):
    grid = sj.make_grid(np.array(list(np.ndindex(4, 4, 4))))
    by_depth = {depth: sj.serialize(grid, "hilbert", depth=depth).tolist() for depth in (None, 2, 3)}
    assert by_depth[None] == by_depth[3] != by_depth[2]


@pytest.mark.parametrize(
    ("build", "label"),
    [
        (functools.partial(sj.window_groups, window=4), lambda b, x, y: (b, x // 4, y // 4)),
        (
            functools.partial(sj.window_groups, window=(3, 5), shift=(-1, 7)),
            lambda b, x, y: (b, (x - 1) // 3, (y + 7) // 5),
        ),
        (sj.sample_groups, lambda b, x, y: b),
    ],
)
def test_windows_and_samples(rng, build, label):
    coords, batch = random_sites(rng, 90, (9, 9), 3)
    grid = sj.make_grid(coords - 4, 2 * batch, batch_size=6, mask=rng.random(90) < 0.8)
    labels = {row: label(*site) for row, site in sites_of(grid).items()}
    expected = {row: {other for other in labels if labels[other] == labels[row]} for row in labels}
    assert seen_in(jax.jit(build)(grid)) == expected


@pytest.mark.parametrize("size", [1, 3, 5, 2**31 - 1])
def test_patches_at_the_edges_of_their_size(size):
    batch = np.repeat([0, 2, 3], [5, 6, 1])
    grid = sj.make_grid(column(np.arange(12)[::-1]), batch, batch_size=4, capacity=14)
    expected = oracle.in_patches(sites_of(grid), size, "z", 4)
    assert seen_in(sj.patch_groups(grid, size)) == {row: set(rows) for row, rows in expected.items()}


@pytest.mark.parametrize(
    ("rows", "size", "heads", "depth", "dtype"), [(400, 130, 2, 16, "f"), (150, 7, 3, 21, jnp.bfloat16)]
)
def test_both_passes(rng, backend, rows, size, heads, depth, dtype):
    oracle.check_attention(rng, rows, size, heads, depth, dtype)


def test_float64(rng):
    with jax.enable_x64():
        oracle.check_attention(rng, 40, 9, 2, 3, np.float64)


def test_large_scores_and_a_row_that_is_not_finite(rng, backend):
    groups = sj.window_groups(sj.make_grid(column(np.arange(12))), 4, backend="xla")
    *heads, cotangent = rng.integers(-9, 10, (4, 12, 1, 2)).astype("f")
    expected = oracle.attention(*heads, cotangent, {row: np.arange(4) + row // 4 * 4 for row in range(12)}, 8)
    run = jax.jit(functools.partial(oracle.both_passes, scale=8))
    jax.tree.map(lambda *pair: assert_close(*pair, 1e-3), run(heads, cotangent, groups), expected)
    for spoiled, number in itertools.product(range(3), (np.nan, np.inf)):
        inputs = np.array(heads)
        inputs[spoiled, 5] = number
        found = run(list(inputs), cotangent, groups)
        assert not np.isfinite(found[0][5]).any() or (spoiled, number) == (1, np.inf)
        others = np.arange(12) // 4 != 1
        jax.tree.map(
            lambda ours, right, rows=others: assert_close(np.asarray(ours)[rows], right[rows], 1e-3), found, expected
        )


@pytest.mark.parametrize("size", [300, 30_000])
def test_a_saturated_softmax_hands_each_cotangent_to_one_value(rng, backend, size):
    groups = sj.sample_groups(sj.make_grid(column(np.arange(40))))
    query, key, value, cotangent = rng.normal(size=(4, 40, 1, 4)).astype("f")
    expected = np.zeros_like(value)
    np.add.at(expected, (query[:, 0] @ key[:, 0].T).argmax(1), cotangent)
    _, pull = jax.vjp(lambda value: sj.attention(size * query, size * key, value, groups), value)
    assert_close(pull(cotangent)[0], expected)


@pytest.mark.parametrize("name", ["native", "xla"])
@pytest.mark.parametrize("build", [functools.partial(sj.patch_groups, size=4096), sj.sample_groups])
def test_memory_does_not_grow_with_a_groups_size(name, build):
    groups = jax.eval_shape(lambda coords: build(sj.make_grid(coords)), np.zeros((200_000, 3), np.int32))
    rows = jax.ShapeDtypeStruct((200_000, 2, 16), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(functools.partial(oracle.both_passes, backend=name)).lower([rows] * 3, rows, groups)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 6 * 4 * rows.size  # scores would take 256


@pytest.mark.parametrize(
    ("sites", "depth", "message"),
    [([3, -1], 4, "row 1 has negative coords"), ([3, 8], 3, "depth=3 is too small"), ([3, 8], -1, "depth must be")],
)
def test_a_site_off_the_curve_is_an_error_or_a_fault(sites, depth, message):
    x = sj.sparse_tensor(np.ones((2, 1), "f"), column(sites), capacity=3)

    def run(x, depth):
        groups, heads = sj.patch_groups(x.grid, 2, depth=depth), x.features[:, None]
        return groups, sj.attention(heads, heads, heads, groups), x.gather(sj.serialize(x.grid, depth=depth))

    for eager in (functools.partial(run, x), lambda depth: sj.serialize(x.grid, depth=depth)):
        with pytest.raises(ValueError, match=message):
            eager(depth)
    groups, out, gathered = jax.jit(run)(x, depth)
    assert np.isnan(out[:2]).all() and not out[2].any() and np.isnan(gathered).all() and not groups.ok
    with pytest.raises(sj.GridError, match=message):
        sj.check(groups)


HEADS = np.ones((2, 1, 4), "f")


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("order must be one of 'z', 'z-trans'", lambda grid: sj.serialize(grid, "morton")),
        ("order must be one of", lambda grid: sj.patch_groups(grid, 2, order=["z"])),
        ("depth must be at most 30", lambda grid: sj.serialize(grid, depth=31)),
        ("size must be at least 1", lambda grid: sj.patch_groups(grid, 0)),
        ("window must be at least 1", lambda grid: sj.window_groups(grid, 0)),
        ("shift must be an integer or 1 of them", lambda grid: sj.window_groups(grid, 2, shift=(1, 1))),
        ("grid must be a Grid", lambda grid: sj.sample_groups(HEADS)),
        ("groups must be a Groups", lambda grid: sj.attention(HEADS, HEADS, HEADS, grid)),
        ("query", lambda grid: sj.attention(HEADS[:, 0], HEADS, HEADS, sj.sample_groups(grid))),
        ("key", lambda grid: sj.attention(HEADS, HEADS[:1], HEADS, sj.sample_groups(grid))),
        ("value", lambda grid: sj.attention(HEADS, HEADS, HEADS.astype(int), sj.sample_groups(grid))),
        ("scale", lambda grid: sj.attention(HEADS, HEADS, HEADS, sj.sample_groups(grid), scale=np.nan)),
    ],
)
def test_bad_arguments(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call(sj.make_grid([[0], [1]]))
