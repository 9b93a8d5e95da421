"""Attention in NumPy, from a list of the rows that each row sees."""

import jax
import numpy as np

import sparsejax as sj
from support.oracle import assert_close, normal, random_sites


def attention(query, key, value, cotangent, seen, scale):
    """The output in float64, and the gradients of `sum(out * cotangent)`. `seen` maps each active row to rows."""
    query, key, value, cotangent = (np.asarray(each, np.float64) for each in (query, key, value, cotangent))
    out, for_query, for_key, for_value = np.zeros((4, *query.shape))
    for row, others in seen.items():
        scores = scale * (key[others] * query[row]).sum(2, keepdims=True)
        weights = np.exp(scores - scores.max(0))
        weights /= weights.sum(0)
        out[row] = (weights * value[others]).sum(0)
        for_scores = scale * weights * ((value[others] - out[row]) * cotangent[row]).sum(2, keepdims=True)
        for_query[row] = (for_scores * key[others]).sum(0)
        for_key[others] += for_scores * query[row]
        for_value[others] += weights * cotangent[row]
    return out, (for_query, for_key, for_value)


def place_on_curve(site, depth, order):
    """A Python integer, by the bitwise definition of Skilling's method."""
    site = [int(each) for each in site]
    if order.endswith("trans"):
        site[:2] = site[1::-1]
    for level in reversed(range(depth if order.startswith("hilbert") else 0)):
        for axis in range(len(site)):
            for bit in (1 << lower for lower in range(level)):
                if site[axis] >> level & 1:
                    site[0] ^= bit
                elif (site[0] ^ site[axis]) & bit:
                    site[0], site[axis] = site[0] ^ bit, site[axis] ^ bit
    bits = [each >> level & 1 for level in reversed(range(depth)) for each in site]
    return int("".join(map(str, [0, *(np.cumsum(bits) % 2 if order.startswith("hilbert") else bits)])), 2)


def in_patches(sites, size, order, depth):
    """`sites` maps each active row to its `(sample, *coords)`."""
    seen = {}
    for sample in {site[0] for site in sites.values()}:
        rows = [row for row, site in sites.items() if site[0] == sample]
        rows.sort(key=lambda row: place_on_curve(sites[row][1:], depth, order))
        for start in range(0, len(rows), size):
            seen |= dict.fromkeys(rows[start : start + size], rows[: start + size][-size:])
    return seen


def both_passes(heads, cotangent, groups, **options):
    out, pullback = jax.vjp(lambda *heads: sj.attention(*heads, groups, **options), *heads)
    return out, pullback(cotangent)


def check_attention(rng, rows, size, heads, depth, dtype=np.float32):
    """Patches in two samples, with NaN in the padding."""
    (coords, batch), mask = random_sites(rng, rows, (31, 31), 2), np.arange(rows) % 7 > 0
    with sj.default_backend("xla"):
        groups = sj.patch_groups(sj.make_grid(coords, batch, batch_size=2, mask=mask), size, depth=5)
    *inputs, cotangent = np.where(mask[:, None, None], normal(rng, 4, rows, heads, depth), np.nan).astype(dtype)
    seen = in_patches({row: (batch[row], *coords[row]) for row in np.flatnonzero(mask)}, size, "z", 5)
    found = jax.jit(lambda *arrays: both_passes(*arrays))(inputs, cotangent, groups)
    assert {each.dtype for each in jax.tree.leaves(found)} == {np.dtype(dtype)}
    jax.tree.map(assert_close, found, attention(*inputs, cotangent, seen, depth**-0.5))
