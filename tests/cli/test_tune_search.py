"""Which sizes `sparsejax tune` chooses, with made-up times in place of a GPU's."""

import collections
import itertools
import math

import numpy as np
import pytest

from sparsejax.backends.gpu._tile_table import Work
from sparsejax.cli._tune.launches import Launch
from sparsejax.cli._tune.rejection import OutOfTime, Rejected
from sparsejax.cli._tune.search import Search, changes, pinned
from support.tuning import MadeUpTimes


def launch(kind="forward", shape=(27, 128, 128), groups=1, rows=100_000, uses=1):
    return Launch(Work(kind, np.dtype("float16"), shape, groups, rows, 90), rows, uses)


FORWARD = launch()
DEFAULT = {"rows": 128, "inputs": 64, "outputs": 128, "warps": 8, "stages": 5, "splits": 1}


def bowl(best):
    """Each doubling away from the best of a size costs half as much again."""
    return lambda _, sizes: math.prod(1.5 ** abs(math.log2(sizes[name] / size)) for name, size in best.items())


def searched(launches, trials):
    search = Search(launches, trials)
    collections.deque(search.steps())
    return search


def changed(search):
    return [changes(launch, choice.moved) for launch, choice in search.chosen.items()]


def test_it_finds_each_pass_its_best_in_a_few_compilations():
    best = {
        FORWARD: {"rows": 32, "inputs": 128, "outputs": 64, "warps": 2, "stages": 3, "splits": 4},
        launch("feature_grad"): {"rows": 32, "inputs": 32, "outputs": 96, "warps": 16, "stages": 7, "splits": 1},
        launch("kernel_grad"): {"rows": 256, "inputs": 16, "outputs": 128, "warps": 4, "stages": 2, "splits": 20},
    }
    search = searched(list(best), trials := MadeUpTimes(lambda each, sizes: bowl(best[each])(each, sizes)))
    assert {each: pinned(each, choice.moved) for each, choice in search.chosen.items()} == best
    assert [choice.seconds for choice in search.chosen.values()] == [1, 1, 1]
    assert len({(each, *sizes.values()) for each, sizes in trials.timed}) < 3 * 40  # of about 10,000 for each


@pytest.mark.parametrize(("seconds", "expected"), [(0.96, {}), (0.94, DEFAULT | {"stages": 3}), (-0.1, {})])
def test_a_move_must_save_a_twentieth(seconds, expected):
    search = searched([FORWARD], MadeUpTimes(lambda _, sizes: seconds if sizes["stages"] == 3 else 1))
    assert pinned(FORWARD, search.chosen[FORWARD].moved) == expected


def test_a_lucky_first_timing_of_the_defaults_does_not_keep_them():
    times = itertools.chain([-0.1], itertools.repeat(1))
    search = searched([FORWARD], MadeUpTimes(lambda _, sizes: 0.5 if sizes["stages"] == 3 else next(times)))
    assert changed(search) == [{"stages": 3}]


@pytest.mark.parametrize("lucky", [1, 2])
def test_lucky_timings_displace_nothing(lucky):
    times = itertools.chain([0.5] * lucky, itertools.repeat(1))
    assert changed(searched([FORWARD], MadeUpTimes(lambda _, sizes: next(times) if sizes["stages"] == 3 else 1))) == [
        {}
    ]


def test_a_gpu_that_warms_up_displaces_nothing():
    times = itertools.chain([2], itertools.repeat(1))
    assert changed(searched([FORWARD], MadeUpTimes(lambda *_: next(times)))) == [{}]


@pytest.mark.parametrize(("uses", "rows"), [(1, 128), (4, 64)])
def test_the_layers_of_a_plan_keep_the_same_rows(uses, rows):
    """Short tiles save the first layer 0.2 each time it is used, and cost the second 0.3."""
    first, second = launch(uses=uses), launch("feature_grad", (27, 32, 64))
    apart = [launch("kernel_grad"), launch(rows=50_000), launch(shape=(8, 128, 128))]

    def cost(each, sizes):
        if each in apart:
            return 1 / sizes["rows"]
        return {128: 1, 64: 1.3 if each == second else 0.8}.get(sizes["rows"], 2)

    trials = MadeUpTimes(cost)
    search = searched([first, second, *apart], trials)
    found = [pinned(each, choice.moved).get("rows", 128) for each, choice in search.chosen.items()]
    assert found == [rows, rows, 256, 256, 256]


def test_sizes_that_fail_are_reported_and_the_search_goes_on():
    def cost(each, sizes):
        if sizes["stages"] == 7:
            raise Rejected("too much shared memory")
        return bowl({"stages": 7, "inputs": 32, "splits": 2})(each, sizes)

    def other_uses(_, sizes):
        if sizes["splits"] == 2:
            raise Rejected("wrong with a bias")

    search = searched([FORWARD], MadeUpTimes(cost, other_uses))
    assert changed(search) == [{"inputs": 32}]
    assert search.rejections[:2] == [
        (FORWARD, {"stages": 7}, "too much shared memory"),
        (FORWARD, {"splits": 2}, "wrong with a bias"),
    ]


def test_a_choice_that_fails_later_is_given_up():
    calls = itertools.count()

    def cost(each, sizes):
        if sizes == DEFAULT | {"stages": 3} and next(calls) >= 3:
            raise Rejected("an illegal address")
        return {(3, 8): 0.8, (3, 4): 0.6}.get((sizes["stages"], sizes["warps"]), 1)

    search = searched([FORWARD], MadeUpTimes(cost))
    assert changed(search) == [{}] and [each.sizes for each in search.rejections] == [{"stages": 3}]


def test_a_launch_whose_defaults_fail_is_left_out():
    def cost(each, sizes):
        if each == FORWARD:
            raise Rejected("wrong")
        return bowl({"rows": 64})(each, sizes)

    search = searched([FORWARD, back := launch("feature_grad")], MadeUpTimes(cost))
    assert search.rejections == [(FORWARD, {}, "wrong")]
    assert list(search.chosen) == [back] and changed(search) == [{"rows": 64, "warps": 4}]


def test_a_time_limit_cuts_all_launches_alike_and_keeps_only_what_was_confirmed():
    launches = [launch(kind, rows=rows) for rows in (20_000, 80_000) for kind in ("forward", "kernel_grad")]

    def cost(_, sizes):
        if len(trials.timed) > 36:  # 12 defaults, 3 rounds of 4 in vain, 5 for each of two winners, 2 for the third
            raise OutOfTime
        return 0.5 if sizes["stages"] == 3 else 1

    search = Search(launches, trials := MadeUpTimes(cost))
    with pytest.raises(OutOfTime):
        collections.deque(search.steps())
    assert changed(search) == [{"stages": 3}, {"stages": 3}, {}, {}]
    tried = collections.Counter(each for each, *_ in {(each, *sizes.values()) for each, sizes in trials.timed})
    assert [tried[each] for each in launches] == [5, 5, 5, 4]


@pytest.mark.parametrize(
    ("shape", "groups", "widest"),
    [((1, 4, 20), 1, (16, 32, 1)), ((27, 24, 160), 4, (32, 48, 27)), ((8, 1, 80), 80, (16, 128, 8))],
)
def test_no_tile_is_wider_than_its_layer_or_has_more_splits_than_taps(shape, groups, widest):
    trials = MadeUpTimes(lambda _, sizes: 1 / (sizes["inputs"] * sizes["outputs"] * sizes["splits"]))
    searched([launch(shape=shape, groups=groups)], trials)
    assert tuple(max(sizes[name] for _, sizes in trials.timed) for name in ("inputs", "outputs", "splits")) == widest
