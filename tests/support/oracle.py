"""Sparse convolution from its definition, in NumPy and dictionaries. It shares no code with the library."""

import itertools

import numpy as np


def random_sites(rng, count, shape, batch_size=1):
    """Distinct `coords [count, D]` and `batch [count]`, in random order."""
    cells = rng.choice(batch_size * np.prod(shape), count, replace=False)
    batch, *columns = np.unravel_index(cells, (batch_size, *shape))
    return np.stack(columns, 1).astype(np.int32), batch.astype(np.int32)


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape).astype(dtype)


def column(values, dtype=None):
    """Flat sites, or one channel, as `[N, 1]`."""
    return np.array(values, dtype)[:, None]


def channel(values, dtype=np.float32):
    return column(values, dtype)


def taps(values, dtype=np.float32):
    """A flat kernel of one channel."""
    return np.array(values, dtype)[:, None, None]


def site_rows(grid):
    """{(sample, *coords): row} for the active rows."""
    sites = np.column_stack([grid.batch, grid.coords]).tolist()
    return {tuple(sites[row]): row for row in np.flatnonzero(np.asarray(grid.mask)).tolist()}


def edges(plan):
    """Rows of (input row, output row, tap), from the plan's sites and geometry alone."""
    fine, coarse = (plan.out_grid, plan.in_grid) if plan.transposed else (plan.in_grid, plan.out_grid)
    fine, found = site_rows(fine), []
    window = list(itertools.product(*map(range, plan.kernel_size)))
    for (sample, *site), row in site_rows(coarse).items():
        for number, tap in enumerate(window):
            axes = zip(site, plan.stride, plan.padding, plan.dilation, tap, strict=True)
            if (other := fine.get((sample, *(s * c - p + d * t for c, s, p, d, t in axes)))) is not None:
                found.append((row, other, number) if plan.transposed else (other, row, number))
    return np.array(found, int).reshape(-1, 3)


def conv(features, kernel, bias, cotangent, plan, groups=1):
    """The output in float64, and the gradients of `sum(out * cotangent)` for features, kernel and bias."""
    features, kernel, bias, cotangent = (np.asarray(a, np.float64) for a in (features, kernel, bias, cotangent))
    active = np.asarray(plan.out_grid.mask)
    weights = kernel.reshape(-1, *kernel.shape[-2:])
    out, d_features, d_weights = np.outer(active, bias), np.zeros(features.shape), np.zeros(weights.shape)
    inputs, outputs = weights.shape[1], weights.shape[2] // groups
    links = edges(plan)
    for tap, group in itertools.product(np.unique(links[:, 2]), range(groups)):
        source, target, _ = links[links[:, 2] == tap].T
        i, o = slice(group * inputs, (group + 1) * inputs), slice(group * outputs, (group + 1) * outputs)
        out[target, o] += features[source, i] @ weights[tap, :, o]
        d_features[source, i] += cotangent[target, o] @ weights[tap, :, o].T
        d_weights[tap, :, o] = features[source, i].T @ cotangent[target, o]
    return out, d_features, d_weights.reshape(kernel.shape), cotangent[active].sum(0)


# Relative to the largest expected magnitude. Half precision is allowed one rounding of the result.
TOLERANCE = {"float64": 1e-12, "float32": 1e-5, "bfloat16": 2**-8, "float16": 2**-11}


def assert_close(actual, expected, tolerance=None):
    actual, expected = np.asarray(actual), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    limit = (tolerance or TOLERANCE[actual.dtype.name]) * max(1, np.abs(expected).max(initial=0))
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=limit, equal_nan=False)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual, np.float64), np.asarray(expected, np.float64), strict=True)


def pool(features, cotangent, plan, reduce):
    """The output in float64, and the gradient of `sum(out * cotangent)`. `"volume"` averages over the whole window."""
    features, cotangent = np.asarray(features, np.float64), np.asarray(cotangent, np.float64)
    out, gradient, links = np.zeros(cotangent.shape), np.zeros(features.shape), edges(plan)
    links, channels = links[np.argsort(links[:, 2], kind="stable")], np.arange(features.shape[1])
    for target in np.unique(links[:, 1]):
        sources = links[links[:, 1] == target, 0]
        if reduce == "max":
            out[target] = features[sources].max(0)
            gradient[sources[features[sources].argmax(0)], channels] += cotangent[target]
        else:
            share = 1 / {"sum": 1, "mean": len(sources), "volume": np.prod(plan.kernel_size)}[reduce]
            out[target] = features[sources].sum(0) * share
            gradient[sources] += cotangent[target] * share
    return out, gradient


REDUCTIONS = ("sum", "mean", "max", "min", "first")


def merge(features, coords, batch, mask, cotangent, reduce):
    """The sorted sites, each row's place among them, the output, and the gradient of `sum(out * cotangent)`."""
    features, members = np.asarray(features, np.float64), {}
    for row in np.flatnonzero(mask):
        members.setdefault((batch[row], *coords[row]), []).append(row)
    rows, out, gradient = np.full(len(features), -1), np.zeros(cotangent.shape), np.zeros(features.shape)
    for (place, site), c in itertools.product(enumerate(sorted(members)), range(features.shape[1])):
        rows[members[site]], values = place, features[members[site], c]
        chosen = {"max": values.argmax(), "min": values.argmin(), "first": 0}.get(reduce)
        shares = np.arange(len(values)) == chosen if chosen is not None else np.ones(len(values))
        shares = shares / (len(values) if reduce == "mean" else 1)
        out[place, c], gradient[members[site], c] = shares @ values, shares * cotangent[place, c]
    return sorted(members), rows, out, gradient


def point_edges(points, centres, voxel_size, kernel_size, offset, transposed=False):
    """Rows of (input, output, tap), from all pairs, in the positions' own dtype."""
    dtype, size = points.dtype, np.array(kernel_size)
    with np.errstate(invalid="ignore"):
        places = (points[None] - centres[:, None]) / np.asarray(voxel_size, dtype)
        places = (-places if transposed else places) + np.asarray(offset, dtype)
        targets, sources = np.nonzero((abs(places) <= (0.51 * size).astype(dtype)).all(2))
    window = np.clip(np.floor(places[targets, sources] + (size / 2).astype(dtype)), 0, size - 1).astype(int)
    return np.column_stack([sources, targets, np.ravel_multi_index(window.T, size)])


def integer_conv(codes, kernel, plan, groups=1):
    """Exact int64 sums. `kernel` may have a leading axis of samples."""
    codes, kernel = np.asarray(codes, np.int64), np.asarray(kernel, np.int64)
    inputs, outputs = kernel.shape[-2:]
    kernel = kernel.reshape(-1, np.prod(plan.kernel_size), inputs, groups, outputs // groups)
    sums, batch = np.zeros((plan.out_grid.capacity, outputs), np.int64), np.asarray(plan.out_grid.batch)
    for source, target, tap in edges(plan):
        weights = kernel[batch[target] % len(kernel), tap]
        sums[target] += np.einsum("gi,igo->go", codes[source].reshape(groups, inputs), weights).ravel()
    return sums


def requantize(sums, scale, out_scale, activation):
    """In float64."""
    value = sums * np.asarray(scale, np.float64)
    value = {"identity": value, "relu": np.maximum(value, 0), "h_swish": value * np.clip(value + 3, 0, 6) / 6}[
        activation
    ]
    return np.clip(np.sign(value) * np.floor(abs(value) / out_scale + 0.5), -128, 127)
