"""Lets a convolution do work of the norm after it, where nothing could tell the difference."""

from collections.abc import Callable
from typing import TypeAlias

from sparsejax._ops.ending import Activation, Residual
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._base import has_own_call
from sparsejax.nn._conv import _Conv
from sparsejax.nn._norms import BatchNorm, Foldable
from sparsejax.nn._observer import is_watched

Folded: TypeAlias = Callable[[SparseTensor, Residual, Activation], SparseTensor]


def folded(conv: object, norm: object, use_running_average: bool | None = None) -> Folded | None:
    """What computes `activation(norm(conv(x)) + residual)` with fewer passes, if these two layers allow that.

    The convolution's kernel takes on all of a frozen norm, and the moments of one that trains.
    """
    if not (isinstance(conv, _Conv) and isinstance(norm, Foldable)):
        return None
    if not (has_own_call(conv) and has_own_call(norm)) or is_watched(conv):
        return None
    if norm.dtype is not None and norm.dtype != conv.dtype:
        return None
    if frozen := norm._frozen(conv.out_features, use_running_average):
        return lambda x, residual, activation: conv._with_norm(x, frozen, residual, activation)
    if isinstance(norm, BatchNorm) and conv._stand_in() is None:
        return lambda x, residual, activation: norm._normalise(
            *conv._measured(x), use_running_average, residual, activation
        )
    return None
