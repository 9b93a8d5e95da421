"""Runs a convolution and the frozen norm after it as one kernel, where nothing could tell the difference."""

from collections.abc import Callable
from typing import TypeAlias

from sparsejax._ops.ending import Activation, Residual
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._base import has_own_call
from sparsejax.nn._conv import _Conv
from sparsejax.nn._norms import Foldable
from sparsejax.nn._observer import is_watched

Folded: TypeAlias = Callable[[SparseTensor, Residual, Activation], SparseTensor]


def folded(conv: object, norm: object, use_running_average: bool | None = None) -> Folded | None:
    """What computes `activation(norm(conv(x)) + residual)` in one kernel, if these two layers allow that."""
    if not (isinstance(conv, _Conv) and isinstance(norm, Foldable)):
        return None
    if not (has_own_call(conv) and has_own_call(norm)) or is_watched(conv):
        return None
    frozen = norm._frozen(conv.out_features, use_running_average)
    if frozen is None or (norm.dtype is not None and norm.dtype != conv.dtype):
        return None
    return lambda x, residual, activation: conv._with_norm(x, frozen, residual, activation)
