"""A call loses no argument, repeats no side effect, and narrows no number unseen."""

import concurrent.futures
import copy
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import io_callback

import sparsejax as sj
from sparsejax._fitting import report
from support.compiling import compilations
from support.spreading import reached, sites, spread

pytestmark = pytest.mark.usefixtures("standard_promotion")


def count(coords):
    return spread(sj.make_grid(coords)).count


def test_a_donated_argument_is_used_up_only_by_a_sound_run():
    step, total = sj.auto_jit(lambda total, coords: total + count(coords), donate_argnums=0), jnp.int32(0)
    for gap in (1, 5):
        given, total = total, step(total, sites(gap))
        assert given.is_deleted()
    with pytest.raises(sj.GridError):
        step(total, sites(0))
    assert total == 34


@pytest.mark.parametrize("how", ["argument", "closure", "closure of an inner jit"])
def test_a_ref_changes_once_for_each_sound_call(how):
    seen = jax.new_ref(jnp.int32(0))

    def counted(coords, seen=seen):
        seen[...] += 1
        return count(coords * seen[...])

    step = sj.auto_jit(jax.jit(counted) if "inner" in how else counted)
    given = [seen] if how == "argument" else []
    assert [step(sites(1), *given) for _ in range(2)] == [10, reached(sites(2))]
    with pytest.raises(sj.GridError):
        step(sites(0), *given)
    assert seen[...] == 2


@pytest.mark.parametrize("call", [jax.debug.callback, lambda note, value: io_callback(note, None, value, ordered=True)])
def test_a_callback_runs_once_for_each_sound_call(call):
    seen = []

    @sj.auto_jit
    def step(coords):
        jax.lax.map(lambda each: call(lambda value: seen.append(int(value)), count(each)), coords[None])

    for gap in (1, 5):
        step(sites(gap))
    with pytest.raises(sj.GridError):
        step(sites(0))
    jax.effects_barrier()
    assert seen == [10, 24]


def test_a_check_for_nan_sees_no_overflow():
    @sj.auto_jit
    def step(coords):
        total = sj.sum_pool(np.ones((8, 1), "f"), sj.conv_plan(sj.make_grid(coords), 3)).sum()
        return eqx.error_if(total, jnp.isnan(total), "not a number")

    assert [step(sites(gap)) for gap in (1, 5)] == [24, 24]


def test_a_print_is_not_repeated(capsys):
    step = sj.auto_jit(lambda coords: jax.debug.print("{} sites", count(coords)))
    step(sites(1)), step(sites(5)), jax.effects_barrier()
    assert capsys.readouterr().out == "10 sites\n24 sites\n"


def test_an_overflow_does_not_trip_debug_nans():
    step = sj.auto_jit(lambda coords: sj.sum_pool(np.ones((8, 1), "f"), sj.conv_plan(sj.make_grid(coords), 3)).sum())
    with jax.debug_nans():
        assert [step(sites(gap)) for gap in (1, 5)] == [24, 24]


def test_threads_share_a_step():
    step, inputs = sj.auto_jit(count), [sites(gap, rows) for gap in (1, 2, 5) for rows in (8, 12)] * 20
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(step, inputs)) == list(map(reached, inputs))


@sj.auto_jit
def decorated(coords):
    """Counts sites."""
    return count(coords)


def test_a_step_passes_for_its_function_in_help_and_in_copies():
    assert (decorated.__name__, decorated.__doc__) == ("decorated", "Counts sites.")
    assert copy.deepcopy(decorated) is decorated


def test_shardings_are_those_of_jit():
    over = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("data",)), jax.P("data"))
    step = sj.auto_jit(jax.vmap(count), in_shardings=over, out_shardings=over)
    for gap, expected in ((1, 10), (5, 24)):
        counts = step(np.stack([sites(1), sites(gap)]))
        assert counts.tolist() == [10, expected] and counts.sharding == over


def test_a_step_with_nothing_to_fit_is_traced_and_compiled_once():
    traces = []

    def fixed(coords):
        traces.append(coords)
        return spread(sj.make_grid(coords), 24).count

    with compilations() as names:
        assert sj.auto_jit(fixed)(sites(5)) == 24
    assert len(traces) == 1 and names == ["jit(fixed)"]


def test_a_step_that_changes_whenever_it_is_traced_is_given_up(monkeypatch):
    monkeypatch.setattr(report, "_SPARE_ROUNDS", 1)
    factors = itertools.count(2)
    with pytest.raises(sj.CapacityError, match="does not ask for the same sites"):
        sj.auto_jit(lambda grid: sj.refine(grid, next(factors)))(sj.make_grid(sites(1)))


def voxels(points, origin=0.0):
    return sj.voxelize(points - origin, jnp.ones((len(points), 1)), 0.1)[0].grid.count


LINE = (0.05 + 0.1 * np.arange(40))[:, None]


@pytest.mark.parametrize(
    ("message", "step", "data"),
    [
        (r"args\[0\] is float64", voxels, 6_280_000 + LINE),
        (r"args\[0\] is float64", lambda points: voxels(points, 600_000), 600_000 + LINE),
        (r"args\[0\]\['xyz'\]", lambda batch: voxels(batch["xyz"]), {"xyz": np.r_[600_000 + LINE, [[0], [np.nan]]]}),
        ("in column 0", lambda scan: voxels(scan[:, :1], 6_280_000), np.c_[6_280_000 + LINE, 16_000 * LINE]),
        ("in column 0", lambda tiles: voxels(tiles[0], 6_280_000), np.stack([6_280_000 + LINE, 6_290_000 + LINE])),
        ("in column 0", lambda degrees: voxels(1e5 * degrees, 48.85e5), 48.85 + LINE / 1e5),
        ("holds 4294967297", count, np.array([[2**32 + 1], [5]])),
        ("holds 4294967297", sj.make_grid([[1]]).lookup, np.array([[2**32 + 1]])),
        ("point 0 is so far", voxels, np.float32(6_280_000 + LINE)),
    ],
)
def test_numbers_that_jit_would_spoil_are_refused(message, step, data):
    with pytest.raises(ValueError, match=f"{message}.*subtract an origin"):
        sj.auto_jit(step)(data)


def test_other_wide_numbers_pass():
    step = sj.auto_jit(lambda batch: (voxels(batch["points"]), batch["times"].max()))
    assert step({"points": 500 + LINE, "times": 3e8 + LINE, "unused": np.array([2**40])})[0] == 40
    assert sj.auto_jit(voxels)(np.array([[0.1 + 0.05], [0.15]])) == 1
    with jax.enable_x64():
        assert sj.auto_jit(voxels)(6_280_000 + LINE) == 40


@pytest.mark.parametrize(
    ("message", "call"),
    [
        ("outside jit", lambda: jax.jit(sj.auto_jit(count))(sites(1))),
        ("outside jit", lambda: jax.jit(lambda: sj.auto_jit(count)(sites(1)))()),
        ("outside jit", lambda: jax.vmap(sj.auto_jit(count))(sites(1)[None])),
        ("outside jit", lambda: jax.grad(sj.auto_jit(lambda w, coords: w * count(coords)))(1.0, sites(1))),
        ("must be a function", lambda: sj.auto_jit(3)),
        ("static_args", lambda: sj.auto_jit(count, static_args=1)),
        ("io_callback with a result", lambda: sj.auto_jit(lambda i: io_callback(np.negative, i, i))(np.int32(1))),
    ],
)
def test_refusals(message, call):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
