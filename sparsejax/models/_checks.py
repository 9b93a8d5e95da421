"""Checks on the arguments and inputs of models."""

from collections.abc import Sequence

import numpy as np

from sparsejax._core import arguments
from sparsejax._values.tensor import SparseTensor, single_tensor


def integers(name: str, values: object, least: int) -> tuple[int, ...]:
    """One for each stage."""
    values = values.tolist() if isinstance(values, np.ndarray) else values
    if not isinstance(values, Sequence) or isinstance(values, str):
        raise TypeError(f"{name} must be a sequence of integers; got {values!r}")
    return tuple(arguments.integer(f"{name}[{i}]", value, least) for i, value in enumerate(values))


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def voxels(x: object, in_features: int) -> SparseTensor:
    """The input of a three-dimensional model."""
    x = single_tensor("x", x)
    if x.grid.ndim != 3:
        raise ValueError(f"x has {x.grid.ndim} spatial axes, but the model has 3")
    if x.shape[1] != in_features:
        raise ValueError(f"x has {x.shape[1]} channels, but the model has in_features={in_features}")
    return x
