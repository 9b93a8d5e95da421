"""Writes a whole function as standard ONNX. Nothing here imports ONNX until it is called."""

import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax

if TYPE_CHECKING:
    import onnx

_OLDEST_JAX, _NEWEST_JAX = (0, 10, 2), (0, 12, 1)


def export_onnx(function: Callable[..., Any], *example_arrays: Any) -> "onnx.ModelProto":
    """A function as an ONNX model of standard operators, which builds its own grids and plans.

    The file takes arrays of the examples' shapes, so give the function a `mask` to serve any cloud up to that capacity.
    Faults are recorded as under `jit`: results are NaN, and the function can return `grid.ok`. Inputs are named after
    the function's parameters, and outputs after the keys of a dict that it returns; otherwise they are `output`, or
    `output_0`, `output_1` and so on. It needs the extra `export`.

    Args:
        function: from arrays to an array, or to a pytree of them. What it closes over, such as a model in evaluation
            mode, is stored in the file.
        *example_arrays: an array or `jax.ShapeDtypeStruct` for each parameter, or a pytree of them. Only their shapes
            and dtypes count, and with x64 off those of 64 bits become 32.

    Raises:
        ValueError: if the function holds an operation that cannot be exported, which it names, or writes to a model.

    Example:
        >>> model = nn.SubMConv2d(1, 4, rngs=nnx.Rngs(0))
        >>> def predict(features, coords, mask):
        ...     out = model(sj.sparse_tensor(features, coords, mask=mask))
        ...     return {"logits": out.features, "ok": out.grid.ok}
        >>> file = interop.export_onnx(predict, np.zeros((9, 1), "f4"), np.zeros((9, 2), "i4"), np.zeros(9, bool))
        >>> [each.name for each in (*file.graph.input, *file.graph.output)]
        ['features', 'coords', 'mask', 'logits', 'ok']
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {type(function).__name__}")
    if not _OLDEST_JAX <= jax.__version_info__[:3] <= _NEWEST_JAX:
        oldest, newest = (".".join(map(str, each)) for each in (_OLDEST_JAX, _NEWEST_JAX))
        raise ImportError(f"export_onnx works on JAX {oldest} to {newest}, but this is JAX {jax.__version__}")
    for name in ("flax", "onnx"):
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f"export_onnx needs {name}: install sparsejax with its extra `export`", name=name)
    from sparsejax.interop._export.model import model_of

    return model_of(function, example_arrays)
