"""Space to channel and back, and masks for each child."""

import itertools
from pathlib import Path

import jax
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import assert_equal, channel, column, normal, random_sites, site_rows
from support.tensors import contents, line

RECORDING = Path(__file__).parents[1] / "support/peers/models/space_to_channel.npz"


def padded(array, fill):
    return np.concatenate([np.full((3, *array.shape[1:]), fill, array.dtype), array])


def with_padding(features, coords, batch):
    mask = padded(np.ones(len(batch), bool), False)
    x = sj.sparse_tensor(padded(features, 0), padded(coords, 0), padded(batch, 0), batch_size=2, mask=mask)
    return x.with_features(padded(features, np.nan))


def by_site(features, coords, batch):
    return dict(zip(map(tuple, np.column_stack([batch, coords]).tolist()), features.tolist(), strict=True))


def test_the_recording_of_trellis():
    case = np.load(RECORDING)
    fine, coarse = (with_padding(*(case[part + name] for name in ("feat", "coords", "batch"))) for part in ("", "up/"))

    @jax.jit
    def run(fine, coarse, mask):
        down, occupied = (sj.space_to_channel(x, 2) for x in (fine, fine.with_features(fine.grid.mask[:, None])))
        back = sj.channel_to_space(down, 2, out_grid=fine.grid)
        return down, occupied.features, back, sj.channel_to_space(coarse, 2, mask=mask, capacity=256)

    down, occupied, back, up = run(fine, coarse, padded(case["up/mask"], True))
    sj.check((down, back, up))
    for ours, name in [
        (down.features, "out"),
        (down.coords, "out_coords"),
        (down.grid.batch, "out_batch"),
        (occupied, "out_mask"),
    ]:
        assert_equal(np.asarray(ours)[:77], case[name])
        assert not np.asarray(ours)[77:].any()
    assert_equal(back.features, padded(case["feat"], 0))
    # Upstream lists the children by parent, and we by site.
    assert list(contents(up).items()) == sorted(
        by_site(case["up/out"], case["up/out_coords"], case["up/out_batch"]).items()
    )


def test_uneven_factors_and_negative_sites(rng):
    coords, batch = random_sites(rng, 9, (3, 4), 2)
    x = sj.sparse_tensor(normal(rng, 9, 12), coords - 2, batch, batch_size=2)
    mask, cotangent = rng.random((9, 6)) < 0.5, normal(rng, 40, 2)

    @jax.jit
    def run(x, mask):
        def split(features):
            y = sj.channel_to_space(x.with_features(features), (2, 3), mask=mask, capacity=40)
            return y.features, y

        _, pullback, y = jax.vjp(split, x.features, has_aux=True)
        return y, pullback(cotangent)[0], sj.space_to_channel(y, (2, 3))

    y, gradient, back = run(x, mask)
    features, rows = np.asarray(x.features), site_rows(y.grid)
    expected, d_expected = {}, np.zeros((9, 6, 2))
    for row, i, j in itertools.product(range(9), range(2), range(3)):
        if mask[row, child := i + 2 * j]:
            site = (batch[row], 2 * (coords[row, 0] - 2) + i, 3 * (coords[row, 1] - 2) + j)
            expected[site] = features[row, 2 * child : 2 * child + 2].tolist()
            d_expected[row, child] = cotangent[rows[site]]
    assert list(contents(y).items()) == sorted(expected.items())
    assert_equal(gradient, d_expected.reshape(9, 12))
    some = mask.any(1)
    assert contents(back) == by_site((features * mask.repeat(2, 1))[some], coords[some] - 2, batch[some])


def test_extents_and_default_capacities():
    coarse = sj.space_to_channel(line([4, 0], spatial_shape=(5,)), 2)
    assert (coarse.grid.spatial_shape, contents(coarse)) == ((3,), {(0, 0): [0, 0], (0, 2): [4, 0]})
    assert jax.eval_shape(lambda: sj.channel_to_space(coarse, 2)).grid.capacity == 4
    fine = sj.refine(coarse.grid, 2, mask=[[False, True], [True, False]])
    assert (fine.spatial_shape, fine.coords.tolist()) == ((6,), [[1], [4]])
    with pytest.raises(ValueError, match="capacity= is needed"):
        jax.eval_shape(lambda mask: sj.refine(coarse.grid, 2, mask=mask), np.ones((2, 2), bool))


def test_masks_on_given_sites():
    x, target = line([0, -1], [1, 2]), sj.make_grid(column([1, 7, -2, 0, -1]))

    @jax.jit
    def run(x, target, mask):
        pairs = sj.concat([x, 10 * x])
        return (
            sj.channel_to_space(pairs, 2, mask=mask, out_grid=target).features,
            sj.channel_to_space(pairs, 2, mask=mask[:, 0], out_grid=target).features,
        )

    results = run(x, target, np.array([[False, True], [True, False]]))
    assert_equal(results, [channel([10, 0, 2, 0, 0]), channel([0, 0, 2, 0, 20])])
    faulty = jax.jit(sj.make_grid)(column([0, 0]))
    assert np.isnan(run(sj.SparseTensor(x.features, faulty), target, np.zeros((2, 2), bool))).all()


def test_only_a_child_that_is_made_can_be_out_of_range():
    grid = sj.make_grid(column([0, 2**29]))
    assert sj.refine(grid, 2, mask=[[True, False]] * 2).coords.tolist() == [[0], [2**30]]
    with pytest.raises(sj.GridError, match="row 1 of the input grid generates"):
        sj.refine(grid, 2, mask=[[False, True]] * 2)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("factor", lambda x: sj.space_to_channel(x, 0)),
        ("factor", lambda x: sj.space_to_channel(x, 2**28)),
        ("factor.*1 channels", lambda x: sj.channel_to_space(x, 2)),
        (r"mask.*\[1, 2\] for each child", lambda x: sj.refine(x.grid, 2, mask=[[True]])),
        ("mask must be boolean", lambda x: sj.refine(x.grid, 2, mask=[[1, 0]])),
        ("out_grid", lambda x: sj.channel_to_space(x, 1, out_grid=x)),
        ("out_grid", lambda x: sj.channel_to_space(x, 1, out_grid=line([0], batch_size=2).grid)),
    ],
)
def test_bad_arguments_are_named(name, call):
    with pytest.raises((TypeError, ValueError), match=name):
        call(line([0]))
