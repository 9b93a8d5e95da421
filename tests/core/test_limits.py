"""Past a stated limit a call is refused at once, and names the cause. Just below the limits nothing is refused."""

import jax
import numpy as np
import pytest

import sparsejax as sj
from support.oracle import column

TWO_SITES, ONES = [[0, 0, 0], [1, 1, 1]], np.ones((2, 1), "f")


def traced(function, rows):
    return lambda _: jax.eval_shape(
        lambda coords: function(sj.make_grid(coords)), jax.ShapeDtypeStruct((rows, 3), "i4")
    )


REFUSED = {
    "conv_plan": (lambda grid: sj.conv_plan(grid, 2**21, capacity=10), r"kernel_size=.*taps.*limit is 2\^27"),
    "onto a grid": (lambda grid: sj.conv_transpose_plan(grid, 513, out_grid=grid), r"kernel_size=.*limit is 2\^27"),
    "submanifold_plan": (lambda grid: sj.submanifold_plan(grid, 2**22), r"kernel_size=.*limit is 2\^27"),
    "refine": (lambda _: sj.refine(sj.make_grid([[0] * 4]), 2**16, capacity=10), r"factor=.*limit is 2\^27"),
    "point_plan": (lambda _: sj.point_plan(TWO_SITES, TWO_SITES, 1, 2**22), r"kernel_size=.*2\^30 taps"),
    "pairs": (traced(lambda grid: sj.submanifold_plan(grid, 101), 3000), r"kernel_size=.*edges.*2\^31 - 1"),
    "pairs, before the sites": (
        lambda _: sj.conv_plan(sj.make_grid(np.arange(90).reshape(30, 3)), 500, capacity=2**29),
        r"2\^31 - 1",
    ),
    "rows that are needed": (
        lambda _: sj.refine(sj.make_grid(np.arange(90).reshape(30, 3)), 512),
        r"capacity is 2\^30",
    ),
    "a grid's capacity": (lambda _: sj.make_grid(TWO_SITES, capacity=2**31 - 1), "capacity must be at most 1073741824"),
    "a result's capacity": (
        lambda grid: sj.coarsen(grid, 2, capacity=2**30 + 1),
        "capacity must be at most 1073741824",
    ),
    "to_dense": (
        lambda _: sj.sparse_tensor(ONES, TWO_SITES, spatial_shape=(2**20,) * 3).to_dense(),
        r"spatial_shape.*2\^34",
    ),
}


@pytest.mark.parametrize(("function", "message"), REFUSED.values(), ids=REFUSED)
def test_past_a_limit(function, message):
    with pytest.raises(ValueError, match=message):
        function(sj.make_grid(TWO_SITES))


def test_at_the_limits():
    assert traced(lambda grid: sj.conv_plan(grid, 512, stride=512), 10**6)(None).kernel_size == (512,) * 3
    x = sj.sparse_tensor(ONES, TWO_SITES, spatial_shape=(2**11, 2**11, 2**12))
    assert jax.eval_shape(x.to_dense).size == 2**34


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_vast_windows_that_generate_little_or_overflow(backend):
    grid = sj.make_grid([[-1, 0, 0, 0], [0, 0, 0, 0], [70_000, 0, 0, 0]], backend=backend)
    assert sj.coarsen(grid, 2**16, backend=backend).coords[:, 0].tolist() == [-1, 0, 1]
    with pytest.raises(sj.CapacityError, match=f"{3 * 100**4} rows are needed"):
        sj.refine(grid, 100, capacity=10, backend=backend)


def test_many_turns_without_an_overflow():
    """Two of 600 rows are active, so the portable builder goes through the 1000 children eight at a time."""
    grid = sj.make_grid(column([3, -1]), capacity=600)
    fine = sj.refine(grid, 1000, capacity=2000, backend="xla")
    assert fine.coords[:, 0].tolist() == [*range(-1000, 0), *range(3000, 4000)]
