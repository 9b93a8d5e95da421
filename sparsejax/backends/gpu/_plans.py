"""Grids and plans in Pallas, with the same bits as their definitions in `backends.reference`."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels.compiler import Compiler
from pallas_kernels.pallas import blocks, sites
from pallas_kernels.pallas import link as link_programs
from pallas_kernels.pallas.keys import Box, Key
from sparsejax._core import limits, site_keys
from sparsejax._core.site_keys import COORDINATE_LIMIT, Sites
from sparsejax._core.window import Window
from sparsejax.backends._backend import Call, Declined
from sparsejax.backends.reference._link import looks_from_fine, strips
from sparsejax.backends.reference._runs import Runs, reached_runs
from sparsejax.backends.reference._sites import classes_at_once


def sort_sites(
    compiler: Compiler, call: Call, coords: jax.Array, batch: jax.Array, mask: jax.Array, *, batch_size: int
) -> tuple[Sites, jax.Array, jax.Array]:
    size, ndim = coords.shape

    def own_site(refs: Any, rows: blocks.Span) -> sites.Reach:
        coords_ref, batch_ref, mask_ref = refs
        cells = (blocks.load(coords_ref, rows, blocks.span(0, 1, 1, axis)).sum(1, jnp.int32) for axis in range(ndim))
        runs = [Runs(jnp.clip(each, -COORDINATE_LIMIT, COORDINATE_LIMIT), jnp.ones_like(each), 1) for each in cells]
        sample = jnp.clip(blocks.load_vector(batch_ref, rows, 0), 0, batch_size - 1)
        return sites.Reach(blocks.load_vector(mask_ref, rows, False), sample, runs)

    keys, box, _ = _candidate_keys(compiler, (coords, batch, mask), own_site, size, (1,) * ndim, batch_size)
    high, low, order = site_keys.sort_with_order(*keys, by_word=True)
    found, needed, numbers = sites.distinct(Key(high, low), capacity=size, with_numbers=True, compiler=compiler)
    assert numbers is not None
    return Sites(found, box, needed), order, numbers


def reach_sites(
    compiler: Compiler,
    call: Call,
    keys: jax.Array,
    box: jax.Array,
    *,
    window: Window,
    transposed: bool,
    batch_size: int,
    out_shape: tuple[int, ...] | None,
    capacity: int,
) -> tuple[Sites, jax.Array]:
    size, pattern = keys.shape[1], window.reach(transposed)
    classes = math.prod(pattern)
    if classes_at_once(classes, size, capacity) < classes or classes * size > limits.MOST_ROWS:
        raise Declined  # the definition merges them a few at a time

    def reached(refs: Any, slots: blocks.Span) -> sites.Reach:
        key = Key.load(refs[0], slots)
        sample, *columns = Box.load(refs[1]).unpack(key)
        runs = reached_runs(columns, window, transposed, out_shape)
        valid = functools.reduce(jnp.logical_and, [run.length > 0 for run in runs], key.is_site())
        return sites.Reach(valid, sample, runs)

    candidates, box, far_slot = _candidate_keys(compiler, (keys, box), reached, size, pattern, batch_size)
    in_order = Key(*site_keys.sort(*candidates, by_word=True))
    found, needed, _ = sites.distinct(in_order, capacity=capacity, with_numbers=False, compiler=compiler)
    return Sites(found, box, needed), far_slot


def link(
    compiler: Compiler,
    call: Call,
    fine_keys: jax.Array,
    fine_box: jax.Array,
    coarse_keys: jax.Array,
    coarse_box: jax.Array,
    *,
    window: Window,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    fine_rows, coarse_rows = fine_keys.shape[1], coarse_keys.shape[1]
    if looks_from_fine(window, fine_rows, coarse_rows) or window.taps * coarse_rows > limits.MOST_ROWS:
        raise Declined
    strip, offsets = strips(window)
    table, counts = link_programs.search(
        fine_keys,
        fine_box,
        coarse_keys,
        coarse_box,
        jnp.asarray(offsets),
        strip=strip,
        first_fine=window.first_fine,
        compiler=compiler,
    )
    capacity = window.most_pairs(fine_rows, coarse_rows)
    return link_programs.list_pairs(table, counts, capacity=capacity, compiler=compiler)


def _candidate_keys(
    compiler: Compiler, operands: object, reach_of: sites.ReachOf, rows: int, pattern: tuple[int, ...], samples: int
) -> tuple[Key, jax.Array, jax.Array]:
    return sites.candidate_keys(
        operands,
        reach_of=reach_of,
        rows=rows,
        pattern=pattern,
        samples=samples,
        limit=COORDINATE_LIMIT,
        compiler=compiler,
    )
