"""Joins and pads samples."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from sparsejax._core import arguments, limits
from sparsejax._core.arguments import ArrayLike
from sparsejax._core.capacities import bucket
from sparsejax._core.faults import CapacityError

Sample = Mapping[str, ArrayLike]
Arrays = dict[str, np.ndarray]


def collate(
    samples: Iterable[Sample], *, capacity: int | None = None, batch_size: int | None = None, stack: bool = False
) -> Arrays:
    """Joins the arrays of some samples, key by key, and pads them with zeros.

    Args:
        samples: one or more dicts with the same keys. All the arrays of sample `i` are `[N_i, ...]`.
        capacity: the number of rows, padding included. By default the `sparsejax.bucket` of those needed.
        batch_size: the most samples there may be, by default as many as there are.
        stack: pads each sample alone, and puts it on a leading axis of `batch_size`, for `vmap`. Samples that are
            missing are all padding.

    Returns:
        A dict with an array `[capacity, ...]` for each key, and two more of shape `[capacity]`: the int32 `"batch"` is
        each row's sample, and the bool `"mask"` is false in the padding. With `stack`, each array has a leading axis of
        `batch_size`, and `"batch"` is all zeros.

    Raises:
        CapacityError: there are more rows than `capacity`, or more samples than `batch_size`.

    Example:
        >>> batch = data.collate([{"labels": [5, 6]}, {"labels": [7]}], capacity=4)
        >>> {key: array.tolist() for key, array in batch.items()}
        {'labels': [5, 6, 7, 0], 'batch': [0, 0, 1, 0], 'mask': [True, True, True, False]}
    """
    parts = list(_checked_samples(_iterable(samples)))
    if not parts:
        raise ValueError("samples must hold at least one sample; got none")
    batch_size = len(parts) if batch_size is None else arguments.integer("batch_size", batch_size, 1)
    if len(parts) > batch_size:
        raise CapacityError(f"there are {len(parts)} samples, but batch_size is {batch_size}")
    needed = (max if stack else sum)(_rows(part) for part in parts)
    capacity = bucket(needed) if capacity is None else arguments.integer("capacity", capacity, 0, limits.MOST_ROWS)
    if needed > capacity:
        raise CapacityError(f"{needed} rows are needed, but capacity is {capacity}", needed)
    return _stacked(parts, capacity, batch_size) if stack else _joined(parts, capacity)


def pack(samples: Iterable[Sample], *, capacity: int, batch_size: int) -> Iterator[Arrays]:
    """Fills batches with samples in their order. A batch ends when the next sample would pass either limit.

    Every batch has the same shapes, the last one too, so a step compiles once. About half a sample's rows are spare in
    each, so a `capacity` of three times the usual sample wastes little.

    Args:
        samples: dicts as for `collate`. They are read as they are needed, so there may be no end to them.
        capacity: each batch's rows, padding included.
        batch_size: the most samples in a batch.

    Returns:
        An iterator over what `collate` gives for each batch.

    Raises:
        CapacityError: one sample has more rows than `capacity`. The samples before it come out first.

    Example:
        >>> samples = [{"labels": [1, 2]}, {"labels": [3]}, {"labels": [4, 5]}]
        >>> [batch["labels"].tolist() for batch in data.pack(samples, capacity=4, batch_size=8)]
        [[1, 2, 3, 0], [4, 5, 0, 0]]
    """
    capacity = arguments.integer("capacity", capacity, 0, limits.MOST_ROWS)
    return _packed(_checked_samples(_iterable(samples)), capacity, arguments.integer("batch_size", batch_size, 1))


def _packed(samples: Iterable[Arrays], capacity: int, batch_size: int) -> Iterator[Arrays]:
    waiting: list[Arrays] = []
    filled = 0
    for position, sample in enumerate(samples):
        rows = _rows(sample)
        if waiting and (len(waiting) == batch_size or filled + rows > capacity):
            yield _joined(waiting, capacity)
            waiting, filled = [], 0
        if rows > capacity:
            raise CapacityError(f"samples[{position}] has {rows} rows, but capacity is {capacity}", rows)
        waiting.append(sample)
        filled += rows
    if waiting:
        yield _joined(waiting, capacity)


def _joined(samples: Sequence[Arrays], capacity: int) -> Arrays:
    sizes = [_rows(sample) for sample in samples]
    batch = _zeros(samples, (capacity,))
    for number, (sample, end) in enumerate(zip(samples, np.cumsum(sizes), strict=True)):
        _write(batch, slice(end - sizes[number], end), sample, number)
    return batch


def _stacked(samples: Sequence[Arrays], capacity: int, batch_size: int) -> Arrays:
    batch = _zeros(samples, (batch_size, capacity))
    for number, sample in enumerate(samples):
        _write(batch, (number, slice(_rows(sample))), sample, 0)
    return batch


def _zeros(samples: Sequence[Arrays], leading: tuple[int, ...]) -> Arrays:
    batch = {}
    for key, first in samples[0].items():
        # An empty array's dtype is often NumPy's default, which would turn the others' coordinates into floats.
        dtypes = {sample[key].dtype for sample in samples if len(sample[key])} or {first.dtype}
        batch[key] = np.zeros(leading + first.shape[1:], np.result_type(*dtypes))
    return batch | {"batch": np.zeros(leading, np.int32), "mask": np.zeros(leading, bool)}


def _write(batch: Arrays, rows: slice | tuple[int, slice], sample: Arrays, number: int) -> None:
    for key, values in {**sample, "batch": number, "mask": True}.items():
        batch[key][rows] = values


def _rows(sample: Arrays) -> int:
    return len(next(iter(sample.values())))


def _iterable(samples: Iterable[Sample]) -> Iterable[Sample]:
    if isinstance(samples, Mapping):
        raise TypeError("samples must be a sequence of dicts, one for each sample; got one dict")
    try:
        return iter(samples)  # a data set of torch's or Grain's may have `__getitem__` alone
    except TypeError:
        raise TypeError(f"samples must be a sequence of dicts; got {type(samples).__name__}") from None


def _checked_samples(samples: Iterable[Sample]) -> Iterator[Arrays]:
    expected = None
    for position, sample in enumerate(samples):
        arrays = _checked_sample(f"samples[{position}]", sample)
        row_shapes = {key: list(array.shape[1:]) for key, array in arrays.items()}
        expected = expected or row_shapes
        if row_shapes != expected:
            raise ValueError(
                f"samples[{position}] must have the keys of samples[0], with rows of the same shapes: {expected}; "
                f"got {row_shapes}"
            )
        yield arrays


def _checked_sample(name: str, sample: Sample) -> Arrays:
    if not isinstance(sample, Mapping) or not sample:
        raise TypeError(f"{name} must be a dict with at least one array; got {type(sample).__name__}")
    for key in sample.keys() & {"batch", "mask"}:
        raise ValueError(f"{name} has the key {key!r}, which a batch has for itself; rename it")
    # Copies, since a loader may refill its buffers for the next sample.
    arrays = {key: np.array(arguments.array(f"{name}[{key!r}]", value)) for key, value in sample.items()}
    if any(not array.ndim for array in arrays.values()) or len(set(map(len, arrays.values()))) > 1:
        shapes = {key: list(array.shape) for key, array in arrays.items()}
        raise ValueError(f"the arrays of {name} must have equally many rows; got the shapes {shapes}")
    return arrays
