"""What many kernels give as their `shapes` and `empty`. Each takes all of a kernel's arguments."""

import jax
import jax.numpy as jnp
from jax import ShapeDtypeStruct

from sparsejax._core.epilogue import Epilogue
from sparsejax._kernels.kernel import Result


def shaped_like(first: jax.Array, *operands: object, **parameters: object) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(first.shape, first.dtype)


def zeros(results: Result, *operands: object, **parameters: object) -> Result:
    return jax.tree.map(jnp.zeros_like, results)


def zeros_unless_faulty(results: Result, *operands: object, **parameters: object) -> Result:
    """For a kernel whose last operand but one is the fault."""
    fault = jnp.asarray(operands[-2])
    return jax.tree.map(lambda result: Epilogue(fault).finish(jnp.zeros_like(result)), results)
