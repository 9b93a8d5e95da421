"""Any NNX model as a Linen module.

Flax's own bridge would build the model in training mode, and keep random weights for any variable that is missing.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import core, linen, nnx, traverse_util

from sparsejax.linen._twin import is_trial, run_twin
from sparsejax.nn._base import named_modules

Path = tuple[Hashable, ...]


def wrap(nnx_class: Callable[..., nnx.Module], *args: Any, name: str | None = None, **kwargs: Any) -> linen.Module:
    """Makes a Linen module of an NNX model. It is called as `module(x, train=...)`, and `train` has no default.

    `train` puts the model in training or evaluation mode, and is passed on if its `__call__` has such an argument.
    `"params"` and `"batch_stats"` have the layout of `nnx.to_pure_dict`, so weights carry over both ways. JAX
    arrays that are plain attributes go into `"constants"`.

    Args:
        nnx_class: the model's class, or a function that builds it. It gets `rngs` if it takes them.
        *args: for `nnx_class`.
        name: the Linen module's name.
        **kwargs: for `nnx_class`.

    Example:
        >>> x = sj.sparse_tensor(np.float32([[1], [3], [8]]), [[0], [1], [4]])
        >>> net = linen.wrap(models.UNet, 1, 5, widths=(8, 8), blocks=1, ndim=1)
        >>> variables = net.init(jax.random.key(0), x, train=False)
        >>> net.apply(variables, x, train=False).shape
        (3, 5)
    """
    if not callable(nnx_class) or isinstance(nnx_class, nnx.Module):
        raise TypeError(
            f"nnx_class must be a class or a function that builds a model; got a {type(nnx_class).__name__}"
        )
    if "rngs" in kwargs:
        raise TypeError("wrap takes no rngs: the model gets those of init and apply")
    return Wrapped(nnx_class, args, tuple(kwargs.items()), name=name)


class Wrapped(linen.Module):
    """Linen names a module after its class, so this name is in users' variables."""

    build: Callable[..., nnx.Module]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]

    @linen.compact
    def __call__(self, *args: object, train: bool, **kwargs: object) -> Any:
        model = _built(self)
        model.train() if train else model.eval()
        if train and not is_trial(self) and not _stream_names(self) and _drops_out(model):
            raise ValueError("the model has dropout, so with train=True pass apply a new key: rngs={'dropout': key}")
        if "train" in inspect.signature(type(model).__call__).parameters:
            kwargs["train"] = train

        for collection, variables in _collections(model).items():
            if self.is_initializing() and not self.variables.get(collection):
                _store(self, collection, variables)
            _load(self, collection, variables)
        result = run_twin(self, model, *args, **kwargs)
        for collection, variables in _collections(model).items():
            # Linen raises if the statistics are not mutable, as it does for its own norms.
            wanted = self.is_mutable_collection(collection) or (train and collection == "batch_stats")
            if wanted and not is_trial(self):
                _store(self, collection, variables)
        return result


def _stream_names(module: linen.Module) -> list[str]:
    assert module.scope is not None
    return list(module.scope.rngs)


def _built(module: Wrapped) -> nnx.Module:
    names, build = _stream_names(module), functools.partial(module.build, *module.args, **dict(module.kwargs))
    streams = {name: module.make_rng(name) for name in names}
    rngs = nnx.Rngs(**{"default": module.make_rng(names[0]) if names else 0} | streams)
    return build(rngs=rngs) if _takes_rngs(module.build) else build()


def _takes_rngs(build: Callable[..., object]) -> bool:
    """A constructor with `**options` is taken to pass them on, so the next one among its bases decides."""
    if isinstance(build, functools.partial):
        return _takes_rngs(build.func)
    functions = [build]
    if isinstance(build, type):
        functions = [vars(base)["__init__"] for base in build.__mro__[:-1] if "__init__" in vars(base)]
    for parameters in (inspect.signature(function).parameters for function in functions):
        if "rngs" in parameters or all(each.kind is not each.VAR_KEYWORD for each in parameters.values()):
            return "rngs" in parameters
    return bool(functions)


def _drops_out(model: nnx.Module) -> bool:
    layers = named_modules(model).values()
    return any(isinstance(layer, nnx.Dropout) and layer.rate and layer.rngs is not None for layer in layers)


class _Constant(NamedTuple):
    """An array that is a plain attribute. It may be random, so it is stored like a variable."""

    holder: nnx.Pytree
    name: str

    def get_value(self) -> jax.Array:
        return getattr(self.holder, self.name)

    def set_value(self, value: jax.Array) -> None:
        setattr(self.holder, self.name, value)


Variables = dict[Path, nnx.Variable | _Constant]


def _collections(model: nnx.Module) -> dict[str, Variables]:
    collections: dict[str, Variables] = {}
    for path, node in nnx.iter_graph(model):
        if isinstance(node, nnx.Variable) and not isinstance(node, nnx.RngState):
            kind = next((base for base in (nnx.Param, nnx.BatchStat) if isinstance(node, base)), type(node))
            collections.setdefault(nnx.variable_name_from_type(kind, allow_register=True), {})[path] = node
        elif isinstance(node, nnx.Pytree):
            for name in (name for name, value in vars(node).items() if isinstance(value, jax.Array)):
                collections.setdefault("constants", {})[*path, name] = _Constant(node, name)
    return collections


def _store(module: linen.Module, collection: str, variables: Variables) -> None:
    values = {path: variable.get_value() for path, variable in variables.items()}
    for name, value in traverse_util.unflatten_dict(values).items():
        module.put_variable(collection, name, value)


def _load(module: linen.Module, collection: str, variables: Variables) -> None:
    stored = traverse_util.flatten_dict(core.unfreeze(linen.meta.unbox(module.variables.get(collection, {}))))
    by_name = {_name(path): value for path, value in stored.items()}  # checkpoints turn a list's indices into strings
    for path, variable in variables.items():
        if (name := _name(path)) not in by_name:
            raise ValueError(f"variables[{collection!r}] has no {_name((*module.path, *path))}")
        if jnp.shape(by_name[name]) != jnp.shape(variable.get_value()):
            raise ValueError(
                f"{_name((*module.path, *path))} in variables[{collection!r}] must have shape "
                f"{list(jnp.shape(variable.get_value()))}; got {list(jnp.shape(by_name[name]))}"
            )
        variable.set_value(jnp.asarray(by_name[name]))


def _name(path: Path) -> str:
    return "/".join(map(str, path))
