"""What every pool, norm and change of structure promises about padding, faults and transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sparsejax as sj
from support.lowering import lower_for_cuda
from support.operations import GENERATING, MASK, OPERATIONS, SITES, apply
from support.oracle import assert_close, assert_equal, normal

every_operation = pytest.mark.parametrize("name", OPERATIONS)


@functools.partial(jax.jit, static_argnums=0)
def passes(operation, features, sites=SITES, mask=MASK):
    """The output, its grid, and the gradient for a cotangent with NaN in its padding."""
    out, pullback, grid = jax.vjp(lambda x: apply(operation, x, sites, mask), features, has_aux=True)
    cotangent = jnp.cos(jnp.arange(out.size, dtype=out.dtype)).reshape(out.shape)
    return out, grid, pullback(cotangent if grid is None else jnp.where(grid.mask[:, None], cotangent, jnp.nan))[0]


@every_operation
def test_padding_empty_samples_and_faults(rng, name):
    features, run = normal(rng, 8, 2), functools.partial(passes, OPERATIONS[name])
    out, grid, gradient = run(features, SITES, MASK)
    assert np.isfinite(out).all() and np.isfinite(gradient).all() and gradient.any() and not gradient[5].any()
    assert grid is None or (grid.ok and not out[~grid.mask].any())
    jax.tree.map(assert_equal, run(np.where(MASK[:, None], features, np.nan), SITES, MASK), (out, grid, gradient))

    out, grid, gradient = run(features * np.nan, SITES, np.zeros(8, bool))
    assert not out.any() and not gradient.any() and (grid is None or (grid.ok and grid.count == 0))

    out, grid, gradient = run(features, np.minimum(SITES, 4), MASK)
    active = out if grid is None else out[grid.mask]
    assert active.size and np.isnan(active).all() and np.isnan(gradient[MASK]).any() and not gradient[5].any()
    if grid is not None:
        with pytest.raises(sj.GridError, match="duplicate"):
            sj.check(grid)


@every_operation
def test_no_rows_at_all(name):
    out, _, gradient = passes(OPERATIONS[name], np.zeros((0, 2), "f"), SITES[:0], MASK[:0])
    assert not out.any() and gradient.shape == (0, 2)


@pytest.mark.parametrize("name", GENERATING)
def test_overflow_raises_or_is_recorded(rng, name):
    features, tight = normal(rng, 8, 2), functools.partial(GENERATING[name], rows=2)
    needed = int(passes(OPERATIONS[name], features, SITES, MASK)[1].count)
    with pytest.raises(sj.CapacityError, match=f"{needed} rows are needed"):
        apply(tight, features, SITES, MASK)
    out, grid, gradient = passes(tight, features, SITES, MASK)
    assert np.isnan(out).all() and np.isnan(gradient).any()
    with pytest.raises(sj.CapacityError, match=f"{needed} rows are needed"):
        sj.check(grid)


def test_a_faulty_grid_survives_pruning_everything():
    out, grid, _ = passes(lambda x: sj.prune(x, np.zeros(8, bool)), np.ones((8, 2), "f"), 0 * SITES, MASK)
    assert grid.count > 0 and np.isnan(out.sum())


@pytest.mark.slow
@every_operation
def test_vmap(rng, name):
    run = functools.partial(passes, OPERATIONS[name])
    inputs = normal(rng, 2, 8, 2), np.stack([SITES, 9 - SITES]), np.stack([MASK, ~MASK])
    together = jax.vmap(run)(*inputs)
    for sample in range(2):
        alone = run(*(each[sample] for each in inputs))
        jax.tree.map(lambda both, one, i=sample: assert_close(both[i], one, 1e-6), together, alone)


@pytest.mark.slow
@every_operation
def test_second_derivatives_match_differences(rng, name):
    with jax.enable_x64():
        features, direction = (normal(rng, 8, 2, dtype=np.float64) for _ in range(2))
        gradient = jax.grad(lambda x: jnp.sin(apply(OPERATIONS[name], x, SITES, MASK)[0]).sum())
        run = jax.jit(lambda x: (gradient(x), jax.grad(lambda x: (gradient(x) * direction).sum())(x)))
        difference = (run(features + 1e-6 * direction)[0] - run(features - 1e-6 * direction)[0]) / 2e-6
        assert difference.any()
        assert_close(run(features)[1], difference, 1e-7)


@pytest.mark.slow
def test_forward_mode_on_the_reference(rng):
    def total(x):
        return sum(jnp.sin(apply(OPERATIONS[name], x, SITES, MASK)[0]).sum() for name in ("max_pool", "group_norm"))

    features, direction = normal(rng, 8, 2), normal(rng, 8, 2)
    with sj.default_backend("reference"):
        slope = jax.jit(lambda x: jax.jvp(total, (x,), (direction,))[1])(features)
    assert_close(slope, (jax.jit(jax.grad(total))(features) * direction).sum())


@every_operation
def test_it_lowers_for_a_gpu(name):
    text = lower_for_cuda(functools.partial(passes, OPERATIONS[name]), np.ones((8, 2), "f"), SITES, MASK)
    assert "custom_call @sparsejax" not in text and "callback" not in text
