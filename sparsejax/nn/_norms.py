"""Normalisation layers."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from sparsejax import _arguments
from sparsejax._norms import batch_norm, index_groups
from sparsejax._tensor import SparseTensor
from sparsejax.nn._module import SparseModule, tensor_argument


class BatchNorm(SparseModule):
    """Batch normalisation over active rows: see `sparsejax.batch_norm`. `model.eval()` switches the mode.

    The parameters are `scale` and `bias`, and the running statistics `mean` and `var`, each `[num_features]`.
    With `track_running_stats=False` there are no statistics, and the batch's are always used. Under `vmap` or
    `shard_map`, a training layer needs `axis_name`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        momentum: float = 0.99,
        epsilon: float = 1e-5,
        use_scale: bool = True,
        use_bias: bool = True,
        use_running_average: bool = False,
        track_running_stats: bool = True,
        axis_name: Hashable | None = None,
        axis_index_groups: Sequence[Sequence[int]] | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        self.num_features = size = _arguments.integer("num_features", num_features, 1)
        self.momentum = _arguments.number("momentum", momentum, 0, 1)
        self.epsilon = _arguments.number("epsilon", epsilon, 0)
        self.use_running_average = use_running_average
        self.axis_name = axis_name
        self.axis_index_groups = index_groups(axis_index_groups)
        if axis_index_groups is not None and axis_name is None:
            raise ValueError(f"axis_index_groups={axis_index_groups} needs an axis_name")
        self.scale = nnx.data(nnx.Param(jnp.ones(size, jnp.float32)) if use_scale else None)
        self.bias = nnx.data(nnx.Param(jnp.zeros(size, jnp.float32)) if use_bias else None)
        self.mean = nnx.data(nnx.BatchStat(jnp.zeros(size, jnp.float32)) if track_running_stats else None)
        self.var = nnx.data(nnx.BatchStat(jnp.ones(size, jnp.float32)) if track_running_stats else None)

    def __call__(self, x: SparseTensor, use_running_average: bool | None = None) -> SparseTensor:
        """Normalises `[capacity, num_features]`. `use_running_average` overrides the layer's mode."""
        running = None if self.mean is None or self.var is None else (self.mean[...], self.var[...])
        frozen = self.use_running_average if use_running_average is None else use_running_average
        with jax.named_scope(type(self).__name__):
            x, running = batch_norm(
                tensor_argument(x, self.num_features, "num_features"),
                scale=None if self.scale is None else self.scale[...],
                bias=None if self.bias is None else self.bias[...],
                running=running,
                use_running_average=frozen and running is not None,
                momentum=self.momentum,
                epsilon=self.epsilon,
                axis_name=self.axis_name,
                axis_index_groups=self.axis_index_groups,
            )
        if not frozen and running is not None and self.mean is not None and self.var is not None:
            self.mean[...], self.var[...] = running
        return x

    def set_view(self, use_running_average: bool | None = None) -> None:
        """Lets `nnx.view` switch the mode."""
        if use_running_average is not None:
            self.use_running_average = use_running_average
