"""The layers that treat each row alone. They are Flax's own, and also take a tensor."""

from typing import overload

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from sparsejax._core import arguments
from sparsejax._ops.ending import Activation, Residual
from sparsejax._values.tensor import SparseTensor
from sparsejax.nn._base import Initializer, SparseModule, own_call, scoped, tensor_argument
from sparsejax.nn._parts import run_plain


class Linear(SparseModule, nnx.Linear):
    """An `nnx.Linear` on a tensor's active rows: see `sparsejax.linear`.

    The parameters are `kernel [in_features, out_features]` and `bias [out_features]`. A seed gives the same ones as
    in Flax.

    Args:
        in_features, out_features: the channels.
        use_bias: whether the layer has a bias.
        dtype: the dtype to compute in. By default, the promoted dtype of the input and the parameters.
        param_dtype: the parameters' dtype, by default float32.
        precision: of the matrix product, as in `jax.lax.dot`.
        kernel_init, bias_init: functions of `(key, shape, dtype)`. By default LeCun's normal distribution, and zeros.
        rngs: the `nnx.Rngs` that initialise the parameters.

    Example:
        >>> x = sj.sparse_tensor(np.ones((3, 8), "f"), [[0], [1], [4]])
        >>> nn.Linear(8, 32, rngs=nnx.Rngs(0))(x, activation=nnx.silu).features.shape
        (3, 32)
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        precision: lax.PrecisionLike = None,
        kernel_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            arguments.integer("in_features", in_features, 1),
            arguments.integer("out_features", out_features, 1),
            use_bias=use_bias,
            dtype=None if dtype is None else arguments.float_dtype("dtype", dtype),
            param_dtype=arguments.float_dtype("param_dtype", param_dtype),
            precision=precision,  # type: ignore[arg-type]
            kernel_init=kernel_init or nnx.initializers.lecun_normal(),
            bias_init=bias_init or nnx.initializers.zeros,
            rngs=rngs,
        )

    @overload  # type: ignore[override]
    def __call__(self, x: SparseTensor, residual: Residual = None, activation: Activation = None) -> SparseTensor: ...
    @overload
    def __call__(self, x: jax.Array) -> jax.Array: ...
    @own_call
    @scoped
    def __call__(
        self, x: SparseTensor | jax.Array, residual: Residual = None, activation: Activation = None
    ) -> SparseTensor | jax.Array:
        """Features `[capacity, out_features]`, on the same grid.

        Args:
            x: has features `[capacity, in_features]`. An array `[..., in_features]` gives an array, as in Flax.
            residual: a tensor on the same sites, or floats `[capacity, out_features]`, to add to the result.
            activation: a function of each row or its name, applied last. ReLU, hard swish, SiLU and GELU cost no
                further pass.
        """
        if not isinstance(x, SparseTensor):
            return super().__call__(_plain_array(x, residual, activation))
        return run_plain(self, tensor_argument(x, self.in_features, "in_features"), residual, activation)


class LayerNorm(SparseModule, nnx.LayerNorm):
    """An `nnx.LayerNorm` on a tensor's active rows: see `sparsejax.layer_norm`.

    The parameters are `scale` and `bias`, each `[num_features]`.

    Args:
        num_features: the channels.
        epsilon: added to the variance. The default is torch's, and that of the other norms here. Flax's is 1e-6.
        use_scale, use_bias: whether the layer has those parameters.
        dtype: the dtype of the input and the result. By default, the promoted dtype of the input and the parameters.
            The statistics are float32 or wider in any case.
        param_dtype: the parameters' dtype, by default float32.
        scale_init, bias_init: functions of `(key, shape, dtype)`. By default the scale is 1 and the bias 0.
        rngs: the `nnx.Rngs` that initialise the parameters.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1, 3]]), [[0]])
        >>> nn.LayerNorm(2, epsilon=0, rngs=nnx.Rngs(0))(x, residual=x).features.tolist()
        [[0.0, 4.0]]
    """

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-5,
        use_scale: bool = True,
        use_bias: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        scale_init: Initializer | None = None,
        bias_init: Initializer | None = None,
        rngs: nnx.Rngs,
    ) -> None:
        super().__init__(
            arguments.integer("num_features", num_features, 1),
            epsilon=arguments.number("epsilon", epsilon, 0),
            use_scale=use_scale,
            use_bias=use_bias,
            dtype=None if dtype is None else arguments.float_dtype("dtype", dtype),
            param_dtype=arguments.float_dtype("param_dtype", param_dtype),
            scale_init=scale_init or nnx.initializers.ones,
            bias_init=bias_init or nnx.initializers.zeros,
            use_fast_variance=False,
            rngs=rngs,
        )

    @overload  # type: ignore[override]
    def __call__(self, x: SparseTensor, residual: Residual = None, activation: Activation = None) -> SparseTensor: ...
    @overload
    def __call__(self, x: jax.Array) -> jax.Array: ...
    @own_call
    @scoped
    def __call__(
        self, x: SparseTensor | jax.Array, residual: Residual = None, activation: Activation = None
    ) -> SparseTensor | jax.Array:
        """The normalised features `[capacity, num_features]`, on the same grid.

        Args:
            x: has features `[capacity, num_features]`. An array `[..., num_features]` gives an array, as in Flax.
            residual: a tensor on the same sites, or floats `[capacity, num_features]`, to add to the result.
            activation: a function of each row or its name, applied last. ReLU, hard swish, SiLU and GELU cost no
                further pass.
        """
        if not isinstance(x, SparseTensor):
            return super().__call__(_plain_array(x, residual, activation))
        return run_plain(self, tensor_argument(x, self.num_features, "num_features"), residual, activation)


def _plain_array(x: object, residual: Residual, activation: Activation) -> jax.Array:
    if residual is not None or activation is not None:
        raise TypeError(f"with a residual or an activation, x must be a SparseTensor; got {type(x).__name__}")
    return arguments.features("x", x)
