"""The layers of a saved model, each with the plan that it builds. Only this part of the command needs Flax."""

from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from sparsejax import models, nn  # isort: skip  (first, since it explains a missing Flax)
from flax import nnx

import sparsejax as sj
from sparsejax.backends.gpu._tile_table import TUNED_DTYPES
from sparsejax.cli._errors import Refusal
from sparsejax.cli._tune.layers import Layer
from sparsejax.cli._tune.sites import with_axes
from sparsejax.models._recording import recorded_arguments
from sparsejax.nn._base import named_modules
from sparsejax.nn._conv import _Conv
from sparsejax.nn._observer import Arithmetic, Observer, watched_copy


def saved_layers(folder: Path, sites: np.ndarray) -> list[Layer]:
    try:
        model = models.load(folder)
    except (FileNotFoundError, ValueError) as error:
        raise Refusal("--model", error) from None
    arguments = recorded_arguments(model) or {}
    if "in_features" not in arguments:
        raise Refusal(folder, "it is not a whole network; describe its layers with --layer")
    sites = with_axes(sites, arguments.get("ndim", 3))
    sites = sites[:, ::-1] if isinstance(model, models.VoxelResBackbone) else sites  # which takes (z, y, x)
    x = sj.sparse_tensor(np.zeros((len(sites), arguments["in_features"]), np.float32), sites)
    if not (layers := layers_of(model, x)):
        raise Refusal(folder, f"it has no convolution in {', '.join(TUNED_DTYPES)}, and others are not tuned")
    return layers


def layers_of(model: nnx.Module, x: sj.SparseTensor) -> list[Layer]:
    """Each floating-point convolution that the model runs, with the capacities that `nn.auto_jit` gives it."""

    def run(model: nnx.Module, x: sj.SparseTensor) -> list[Layer]:
        watched_copy(model, collector := _Collector(named_modules(model)))(x)
        return collector.layers  # no features, so the compiler drops the arithmetic

    return nn.auto_jit(run)(model, x)


class _Collector(Observer):
    def __init__(self, modules: Mapping[str, nnx.Module]) -> None:
        self.layers: list[Layer] = []
        self._modules = modules

    def convolve(self, name: str, arithmetic: Arithmetic, features: jax.Array, plan: sj.Plan) -> jax.Array:
        result, module = arithmetic(features, plan), self._modules[name]
        if isinstance(module, _Conv) and module._stand_in() is None and result.dtype.name in TUNED_DTYPES:
            self.layers.append(Layer(plan, module.in_features, module.out_features, module.groups, result.dtype.name))
        return result
