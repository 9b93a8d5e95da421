"""`auto_jit` sees a fault wherever it arises, and whatever the step returns."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import jaxpr_as_fun

import sparsejax as sj
from support.spreading import reached, sites, spread, tensor

pytestmark = pytest.mark.usefixtures("standard_promotion")


def squared(weight, coords, capacity=None):
    """Its gradient at 0.5 is the number of sites. It holds no NaN after a fault, so only a note can tell."""
    return weight**2 * spread(sj.make_grid(coords), capacity).count


def second_of_two(coords):
    return jnp.stack([sites(1), coords])


def slope(function):
    return lambda layer, coords: jax.grad(lambda weight: function(layer, weight, coords))(0.5)


def on_two_devices(layer, weight, coords, **options):
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    specs = {"in_specs": (jax.P(), jax.P("data")), "out_specs": jax.P("data")}
    each = jax.shard_map(lambda weight, coords: layer(weight, coords[0])[None], mesh=mesh, **specs, **options)
    return each(weight, second_of_two(coords))[1]


def with_custom_rules(layer, weight, coords):
    @jax.custom_vjp
    def function(weight, coords):
        return weight

    function.defvjp(lambda weight, coords: (weight, coords), lambda coords, _: (layer(1.0, coords), None))
    return function(weight, coords)


def with_a_custom_jvp(layer, coords):
    function = jax.custom_jvp(layer)
    function.defjvps(None, None)
    return function(1.0, coords)


def turns(layer, coords, count=2):
    """Only the first turn has the sites, so a later one must not wipe out its fault."""

    def turn(state):
        return state[0] + 1, jnp.maximum(state[1], layer(1.0, jnp.where(state[0] == 0, coords, sites(1))))

    return lax.while_loop(lambda state: state[0] < count, turn, (0, 0.0))[1]


def mapped(layer, weight, coords):
    return lax.map(functools.partial(layer, weight), second_of_two(coords))[1]


def branched(layer, weight, coords):
    return lax.cond(coords[0, 0] == 0, layer, lambda weight, _: weight, weight, coords)


PLACES = {
    "plain": lambda layer, coords: layer(1.0, coords),
    "grad of jit": slope(lambda layer, *operands: jax.jit(layer)(*operands)),
    "grad of remat": slope(lambda layer, *operands: jax.remat(layer)(*operands)),
    "grad of scan": slope(mapped),
    "grad of scan of remat": slope(lambda layer, *operands: mapped(jax.remat(layer), *operands)),
    "grad of cond": slope(branched),
    "grad of shard_map": slope(on_two_devices),
    "backward pass": slope(with_custom_rules),
    "custom_jvp": with_a_custom_jvp,
    "vmap": lambda layer, coords: jax.vmap(layer, (None, 0))(1.0, second_of_two(coords))[1],
    "while": turns,
    "vmap of while": lambda layer, coords: jax.vmap(lambda count: turns(layer, coords, count))(np.arange(3)).sum() / 2,
    "test of while": lambda layer, coords: lax.while_loop(lambda i: i < layer(1.0, coords), lambda i: i + 1, 0),
    "scan in shard_map": lambda layer, coords: on_two_devices(functools.partial(mapped, layer), 1.0, coords),
    "cond in shard_map": lambda layer, coords: on_two_devices(
        functools.partial(branched, layer), 1.0, coords, check_vma=False
    ),
    "linear solve": lambda layer, coords: 1 / jax.scipy.sparse.linalg.cg(lambda v: v * layer(1.0, coords), 1.0)[0],
    "auto_jit": lambda layer, coords: sj.auto_jit(layer)(1.0, coords),
}


@pytest.mark.parametrize("place", PLACES)
def test_an_overflow_grows_and_any_other_fault_raises(place):
    step = sj.auto_jit(functools.partial(PLACES[place], squared))
    assert [round(float(step(sites(gap)))) for gap in (1, 5, 1)] == [10, 24, 10]
    with pytest.raises(sj.GridError, match="duplicate"):
        step(sites(0))


@pytest.mark.parametrize("place", ["plain", "grad of scan of remat"])
def test_a_functions_own_capacity_is_a_limit_even_if_nothing_uses_its_result(place):
    step = sj.auto_jit(functools.partial(PLACES[place], lambda w, coords: (squared(w, coords, 10), w**2)[1]))
    assert step(sites(1)) == 1
    with pytest.raises(sj.CapacityError, match="24 rows are needed, but capacity is 10") as caught:
        step(sites(5))
    assert (caught.value.needed, caught.value.layer) == (24, None)


def test_a_fault_that_only_follows_from_an_overflow_is_not_raised():
    @sj.auto_jit
    def step(coords):
        def on_each(coords):
            count = spread(sj.make_grid(coords[0])).count
            least = lax.pmax(count, "data")  # until the second device has room, the first has a duplicate
            return sj.make_grid(jnp.stack([least, 13])[:, None]).count[None]

        mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
        return jax.shard_map(on_each, mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data"))(second_of_two(coords))

    assert [step(sites(gap)).tolist() for gap in (1, 5)] == [[2, 2], [2, 2]]


def test_a_jitted_block_has_a_room_for_each_use():
    halved = jax.jit(lambda grid: sj.coarsen(grid, 2))

    @sj.auto_jit
    def step(coords):
        grids = [sj.make_grid(coords)]
        for _ in range(3):
            grids.append(halved(grids[-1]))
        return grids

    assert [grid.capacity for grid in step(sites(1, 64))] == [64, 40, 20, 10]
    assert halved(sj.make_grid(sites(1, 64))).capacity == 64  # and it keeps no trace of them


def test_rows_that_a_loop_carries_or_a_branch_returns_keep_their_shape():
    def drop_least(x):
        return sj.prune(x, x.features[:, 0] > x.features.min(where=x.grid.mask[:, None], initial=99))

    @sj.auto_jit
    def step(x, again):
        x = lax.fori_loop(0, 3, lambda _, x: drop_least(x), sj.prune(x, x.features[:, 0] < 7))
        return lax.cond(again, drop_least, lambda x: x, x)

    x = tensor(sites(1, 32))
    assert [sj.uncollate(step(x, again))[0][0].ravel().tolist() for again in (False, True)] == [[4, 5, 6], [5, 6]]
    assert step(x, True).grid.capacity == 8


def test_branches_that_return_their_grids_grow_together():
    @sj.auto_jit
    def step(coords, wide):
        return lax.cond(wide, lambda grid: sj.refine(grid, 4), spread, sj.make_grid(coords))

    assert [step(sites(1), wide).count for wide in (False, True, False)] == [10, 32, 10]


def test_a_generating_loop_that_must_keep_its_shape_is_explained():
    step = sj.auto_jit(lambda grid: lax.fori_loop(0, 2, lambda _, grid: spread(grid), grid))
    with pytest.raises(TypeError, match="pass the same integer as capacity="):
        step(sj.make_grid(sites(5)))


def test_grids_that_the_step_closes_over_or_is_given():
    grid, faulty = sj.make_grid(sites(5)), jax.jit(sj.make_grid)(sites(0))
    assert sj.auto_jit(lambda: spread(grid))().capacity == reached(sites(5))
    for step, given in [
        (lambda grid: grid.count, [faulty]),
        (lambda: sj.submanifold_plan(faulty, 3).in_grid.count, []),
    ]:
        with pytest.raises(sj.GridError, match="duplicate"):
            sj.auto_jit(step)(*given)


@pytest.mark.parametrize(
    ("message", "step"),
    [
        ("entry 2 of rows", lambda x, i: x.gather(i + 8).argmax()),
        ("batch_size=1", lambda x, i: sj.interpolate(x, np.ones((3, 1), "f"), 1, batch=i)),
        ("negative coords", lambda x, i: sj.serialize(sj.make_grid(i[:, None]))),
        ("differ at row", lambda x, i: (x + tensor(x.coords + i[0])).grid.count),
        ("top is negative", lambda x, i: sj.prune(x, x.grid.mask, score=x.features[:, 0], top=i[0]).grid.count),
        ("of index", lambda x, i: sj.neighbor_plan(i, 0 * i, [0, 3], num_inputs=1, kernel_volume=1).index),
    ],
)
def test_faults_that_reach_only_an_array(message, step):
    with pytest.raises(sj.GridError, match=message):
        sj.auto_jit(step)(tensor(sites(1)), np.int32([-2, -1, 0]))


def test_a_plain_jit_holds_no_effect():
    step = functools.partial(PLACES["grad of remat"], functools.partial(squared, capacity=24))
    sj.auto_jit(step)(sites(5))
    assert not jax.make_jaxpr(step)(sites(5)).effects and "callback" not in jax.jit(step).lower(sites(5)).as_text()


def test_remat_still_saves_its_memory():
    """The barrier is what keeps XLA from reusing the forward pass."""
    step = sj.auto_jit(functools.partial(PLACES["grad of remat"], lambda w, coords: jnp.sin(squared(w, coords))))
    step(sites(1))
    ((variant, _),) = step._ready.values()
    assert "optimization_barrier" in variant._run.lower(sites(1)).as_text()


def finer_until_enough(points, wanted):
    def count(size):
        return sj.voxelize(points, points, size)[0].grid.count

    return lax.while_loop(lambda size: count(size) < wanted, lambda size: size / 2, 8.0)


def halved_until_small(coords):
    total = sj.sum_pool(np.ones((8, 1), "f"), sj.conv_plan(sj.make_grid(coords), 3)).sum()
    return jax.jit(lambda total: lax.while_loop(lambda total: ~(total < 1), lambda total: total / 2, total))(total)


def test_a_loop_that_an_overflow_would_keep_going_ends():
    step, points = sj.auto_jit(finer_until_enough), np.arange(16, dtype="f")[:, None]
    assert [step(points, wanted) for wanted in (2, 8)] == [8, 2]
    step = sj.auto_jit(halved_until_small)
    assert [step(sites(gap)) for gap in (1, 5)] == [24 / 32] * 2


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("exchange", [lambda count: lax.pmax(count, "data"), lambda count: count], ids=["pmax", "none"])
def test_a_loop_on_each_device(exchange, check_vma):
    def layer(weight, coords):
        def turn(state):
            return state[0] + 1, exchange(squared(weight, coords)) + 0 * state[1]

        return lax.while_loop(lambda state: state[0] < 2, turn, (0, 0.0 * coords[0, 0]))[1]

    step = sj.auto_jit(lambda coords: on_two_devices(layer, 1.0, coords, check_vma=check_vma))
    assert [step(sites(gap)) for gap in (1, 5)] == [10, 24]


def test_a_fault_of_a_function_that_was_traced_earlier():
    earlier = jax.make_jaxpr(lambda coords: spread(sj.make_grid(coords), 10), return_shape=True)
    jaxpr, shapes = earlier(sites(5))
    step = sj.auto_jit(lambda coords: jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(jaxpr)(coords)))
    with pytest.raises(sj.CapacityError, match="24 rows"):
        step(sites(5))
