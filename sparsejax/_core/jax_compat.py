"""Every call into a part of JAX that may change between releases. A new JAX should need changes here alone."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.typing import DTypeLike

AbstractArray = jax.core.ShapedArray
Equation = Any  # JAX types its variables as of any kind, and here they are arrays
Jaxpr = core.Jaxpr
Var = core.Var
MeshAxes = str | tuple[str, ...] | None
T = TypeVar("T")


def is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


@contextlib.contextmanager
def outside_any_trace() -> Iterator[None]:
    """Runs operations on concrete values at once, even while a function is being traced."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.core.eval_context())
        if (mesh := jax.sharding.get_abstract_mesh()).manual_axes:
            # Inside shard_map, a concrete value belongs to no shard.
            whole = mesh.update_axis_types(dict.fromkeys(mesh.axis_names, jax.sharding.AxisType.Auto))
            stack.enter_context(jax.sharding.use_abstract_mesh(whole))
        yield


def outside_every_trace(function: Callable[[], T]) -> T:
    """Runs it with no trace, named axis or mesh. JAX keeps those for each thread, and has no public way to leave all.

    It keeps the default device, and the absent one that a program may be being compiled for.
    """
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.get_abstract_mesh().abstract_device)
    device = jax.default_device.value

    def run() -> T:
        with jax.default_device(device), jax.sharding.use_abstract_mesh(mesh):
            return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _without_eager_folding() -> contextlib.AbstractContextManager[None]:
    """Undoes `jax.ensure_compile_time_eval`, under which JAX would try to evaluate a Pallas program's own number."""
    setting = jax.config._value_holders.get("eager_constant_folding")
    return setting(False) if callable(setting) else contextlib.nullcontext()


@contextlib.contextmanager
def without_pallas_deprecation() -> Iterator[None]:
    """Users can do nothing about that warning, and the supported versions of JAX all still have the backend."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The Pallas Triton backend is deprecated")
        yield


class Setting(Generic[T]):
    """A value that is local to the thread, and part of `jit`'s cache key."""

    def __init__(self, default: T) -> None:
        self._context = jax.make_user_context(default_value=default)

    @property
    def value(self) -> T:
        return self._context.value

    def set_to(self, value: T) -> contextlib.AbstractContextManager[None]:
        return self._context(value)


def vary_together(tree: T) -> T:
    """Under `shard_map`, marks every array as varying over each mesh axis that any of them varies over."""
    axes = [jax.typeof(leaf).manual_axis_type.varying for leaf in jax.tree.leaves(tree)]
    every_axis = frozenset().union(*axes)
    return jax.tree.map(lambda leaf: _varying_over(every_axis, leaf), tree)


def vary_fully(array: jax.Array) -> jax.Array:
    """Under `shard_map`, marks the array as varying over all its axes."""
    return _varying_over(frozenset(jax.sharding.get_abstract_mesh().manual_axes), array)


def _varying_over(axes: frozenset[Hashable], array: jax.Array) -> jax.Array:
    missing = axes - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array


def abstract_device_kind() -> str | None:
    """The name of the absent device that a program is being compiled for, if there is one."""
    device = jax.sharding.get_abstract_mesh().abstract_device
    return None if device is None else device.device_kind


def default_device() -> Hashable:
    return jax.default_device.value


def default_matmul_precision() -> str | None:
    return jax.default_matmul_precision.value


def explicit_mesh_axes(array: jax.Array | AbstractArray) -> tuple[MeshAxes, ...]:
    """For each axis of an array, the axes of an explicit mesh that it is sharded over."""
    spec = tuple((array if isinstance(array, AbstractArray) else jax.typeof(array)).sharding.spec)
    return spec + (None,) * (array.ndim - len(spec))


def on_mesh_of(*trees: object) -> contextlib.AbstractContextManager[object]:
    """Enters the explicit mesh that these traced values are on, if the caller has set none.

    Without it, `vmap` cannot combine a constant with values whose mapped axis is sharded.
    """
    if jax.sharding.get_abstract_mesh().empty:
        for leaf in filter(is_tracer, jax.tree.leaves(trees)):
            if (mesh := jax.typeof(leaf).sharding.mesh).explicit_axes:
                return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def mapped_like(array: jax.Array, rows: jax.Array) -> jax.Array:
    """The same array. On an explicit mesh, JAX cannot gather from it under a `vmap` that maps only the `rows`."""
    if not jax.sharding.get_abstract_mesh().explicit_axes or not rows.size:
        return array
    return lax.select(rows.ravel()[0] == 0, array, array)


def replicated(array: jax.Array) -> jax.Array:
    """The same array. On an explicit mesh, JAX cannot index an axis while it is sharded."""
    if not any(explicit_mesh_axes(array)):
        return array
    return jax.sharding.reshard(array, jax.NamedSharding(jax.typeof(array).sharding.mesh, jax.P()))


def device_order(sharding: jax.sharding.Sharding) -> Sequence[jax.Device]:
    """The devices as a program numbers them."""
    return sharding._device_assignment


def partitioned(
    function: Callable[..., T],
    partition: Callable[..., tuple[Any, ...]],
    operands: Sequence[tuple[int, Sequence[str]]],
    results: Sequence[tuple[int, Sequence[str]]],
) -> Callable[..., T]:
    """`custom_partitioning`. Each array comes as its rank, and the names of the leading axes that may be split."""
    whole: list[str] = []  # each of the other axes is a factor of its own

    def factors(rank: int, names: Sequence[str]) -> ArrayMapping:
        own = [f"whole{len(whole) + axis}" for axis in range(rank - len(names))]
        whole.extend(own)
        return ArrayMapping(*names, *own)

    inputs, outputs = (tuple(itertools.starmap(factors, arrays)) for arrays in (operands, results))
    split = custom_partitioning(lambda *leaves: function(*leaves))

    def partition_without_mesh(*arguments: object) -> tuple[object, ...]:
        mesh, on_one_device, *shardings = partition(*arguments)
        return mesh, _without_mesh(on_one_device), *shardings

    split.def_partition(
        partition_without_mesh, sharding_rule=SdyShardingRule(inputs, outputs, need_replication_factors=tuple(whole))
    )
    return split


def _without_mesh(function: Callable[..., T]) -> Callable[..., T]:
    """Under the caller's explicit mesh, a device's own program would get sharding constraints that nothing removes."""

    def call(*arguments: object) -> T:
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            return function(*arguments)

    return call


def abstract_result(
    operands: Sequence[AbstractArray], shape: tuple[int, ...], dtype: DTypeLike, mesh_axes: Sequence[MeshAxes]
) -> AbstractArray:
    """The type of a primitive's result, on its operands' mesh, with its leading axes sharded over `mesh_axes`."""
    mesh = next((each.sharding.mesh for each in operands if not each.sharding.mesh.empty), operands[0].sharding.mesh)
    sharding = jax.NamedSharding(mesh, jax.P(*mesh_axes))
    return AbstractArray(shape, dtype, sharding=sharding, manual_axis_type=operands[0].manual_axis_type)


class Program(NamedTuple):
    """A jaxpr, and the values of its constants."""

    jaxpr: Any
    constants: Sequence[Any]

    @classmethod
    def of(cls, jaxpr: Any) -> "Program":
        """From an open or a closed jaxpr, as `jax.make_jaxpr` gives and as a primitive's parameters hold."""
        return cls(getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ()))

    def without_results(self) -> "Program":
        """Only its effects, and what they need."""
        unused = [False] * len(self.jaxpr.outvars)
        return self._replace(jaxpr=partial_eval.dce_jaxpr(self.jaxpr, unused, instantiate=True)[0])

    def read_constants(self) -> list[object]:
        """Those that a result or an effect needs."""
        jaxpr = self.pruned().jaxpr
        operands = [*jaxpr.outvars, *(each for equation in jaxpr.eqns for each in equation.invars)]
        read = set(itertools.filterfalse(is_literal, operands))
        return [value for variable, value in zip(jaxpr.constvars, self.constants, strict=True) if variable in read]

    def pruned(self) -> "Program":
        """Without the equations that no result needs."""
        used = [True] * len(self.jaxpr.outvars)
        return self._replace(jaxpr=partial_eval.dce_jaxpr(self.jaxpr, used, instantiate=True)[0])


def inner_jaxprs(equation: Equation) -> Iterator[Jaxpr]:
    return core.jaxprs_in_params(equation.params)


def is_literal(variable: object) -> bool:
    return isinstance(variable, core.Literal)


def expansion(equation: Equation) -> Callable[..., Any] | None:
    """What computes the equation in plainer primitives, if it is of the kind that newer JAX expands as it lowers."""
    return equation.primitive.to_lojax if is_high_level(equation.primitive) else None


def is_high_level(primitive: core.Primitive) -> bool:
    return primitive.name == "call_hi_primitive"


def solver(parameters: Mapping[str, Any], operands: Sequence[T]) -> tuple[object, list[T]]:
    """The jaxpr that a `custom_linear_solve` runs, and which of its operands that gets.

    They are the constants of four jaxprs, and then the right-hand side.
    """
    lengths = parameters["const_lengths"]
    start = lengths.matvec + lengths.vecmat
    return parameters["jaxprs"].solve, [*operands[start : start + lengths.solve], *operands[sum(lengths) :]]


def opaque_primitive(name: str) -> core.Primitive:
    """A primitive that can only be traced. Its parameter `results` is a tuple of `jax.ShapeDtypeStruct`."""
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, results, **__: [AbstractArray(each.shape, each.dtype) for each in results])
    return primitive


def marker_primitive(name: str) -> core.Primitive:
    """A primitive with one integer operand, a static `label` and no result, which every transformation keeps.

    Under `vmap` the operand gains a leading axis. It is there to be found in a jaxpr, and cannot be compiled.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = True

    def batch_rule(operands: Sequence[jax.Array], axes: Sequence[int], *, label: Hashable) -> object:
        return primitive.bind(jax.numpy.moveaxis(operands[0], axes[0], 0), label=label), []

    primitive.def_impl(lambda operand, *, label: [])
    primitive.def_effectful_abstract_eval(lambda operand, *, label: ([], _kept_effects()))
    batching.primitive_batchers[primitive] = batch_rule
    ad.primitive_jvps[primitive] = lambda operands, _, *, label: (primitive.bind(*operands, label=label), [])
    return primitive


@functools.cache
def _kept_effects() -> frozenset[core.Effect]:
    """Those of a debug callback, which JAX lets into loops, `remat` and custom derivatives, and never drops."""
    return frozenset(outside_every_trace(jax.make_jaxpr(lambda: jax.debug.callback(print))).effects)


def is_probe_of_linens_scan() -> bool:
    """Linen's `scan` first traces its body only to find what is constant in it, and throws that trace away.

    Newer Flax takes any effect in it for a dependence on the loop, and raises.
    """
    with core.take_current_trace() as trace:
        while trace is not None:
            debug_info = getattr(getattr(trace, "frame", None), "debug_info", None)
            if getattr(debug_info, "traced_for", None) == "flax scan":
                return True
            trace = getattr(trace, "parent_trace", None)
    return False


def bind(equation: Equation, operands: Sequence[object]) -> Sequence[jax.Array]:
    """The equation's primitive on other operands."""
    results = equation.primitive.bind(*operands, **equation.primitive.get_bind_params(equation.params))
    return results if equation.primitive.multiple_results else [results]


@contextlib.contextmanager
def as_when_traced(equation: Equation) -> Iterator[None]:
    """Restores the equation's source line, profiler scope and settings."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with source_info_util.user_context(equation.source_info.traceback, name_stack=names), equation.ctx.manager:
        yield


def collective_axes(equation: Equation) -> tuple[Hashable, ...]:
    """The axes of a `shard_map` over which the equation exchanges values, or asks for a device's index."""
    names = {getattr(effect, "name", None) for effect in equation.effects}
    return tuple(axis for axis in jax.sharding.get_abstract_mesh().manual_axes if axis in names)


def scan_counts(body: object, operands: Sequence[Any], results: Sequence[Any]) -> tuple[int, int]:
    """How many operands of a `scan` are fixed, and how many are carried, from anything that has their shapes.

    JAX's versions count them in different ways, but only what is scanned has an axis more than in the body.
    """
    jaxpr = Program.of(body).jaxpr

    def same_rank(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ((len(getattr(a, "shape", ())), getattr(b.aval, "ndim", 0)) for a, b in zip(outer, inner, strict=True))
        return sum(outside == inside for outside, inside in ranks)

    carried = same_rank(results, jaxpr.outvars)
    return same_rank(operands, jaxpr.invars) - carried, carried


class Lowering(NamedTuple):
    """What a program is being compiled for."""

    platform: str  # "cpu", "cuda" or "other"
    exporting: bool
    partitioned: bool  # whether XLA will split it over several devices


def define_primitive(
    name: str,
    *,
    abstract_eval: Callable[..., Sequence[AbstractArray]],
    batch: Callable[..., Sequence[jax.Array]],
    lower: Callable[..., Sequence[jax.Array]],
    jvp: Callable[..., tuple[Sequence[jax.Array], Sequence[jax.Array | None]]] | None,
    transpose: Callable[..., Sequence[jax.Array]],
) -> core.Primitive:
    """A primitive with a list of results and one hashable parameter, `use`, which each rule also gets.

    Args:
        name: as it appears in a jaxpr.
        abstract_eval: from the operands' types to the results'.
        batch: from the operands and their mapped axes to results that are mapped along their first.
        lower: from a `Lowering` and the operands to the results, in other JAX operations.
        jvp: from the operands and their tangents to the results and theirs. A tangent that is zero is `None`.
        transpose: from the results' cotangents, the operands and the linear ones' indices to their cotangents.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    compiled = jax.jit(lambda *operands, use: primitive.bind(*operands, use=use), static_argnames="use")

    def run_eagerly(*operands: jax.Array, use: Hashable) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return compiled(*operands, use=use)

    def batch_rule(operands: Sequence[jax.Array], axes: Sequence[int | None], *, use: Hashable) -> object:
        results = batch(operands, axes, use=use)
        return results, [0] * len(results)

    primitive.def_impl(run_eagerly)
    primitive.def_abstract_eval(abstract_eval)
    batching.primitive_batchers[primitive] = batch_rule
    mlir.register_lowering(primitive, functools.partial(_lowering_rule, lower, "other"))
    for platform in ("cpu", "cuda"):
        mlir.register_lowering(primitive, functools.partial(_lowering_rule, lower, platform), platform=platform)
    if jvp is not None:
        ad.primitive_jvps[primitive] = functools.partial(_jvp_rule, jvp)
        ad.primitive_transposes[primitive] = functools.partial(_transpose_rule, transpose)
    return primitive


def _lowering_rule(lower: Callable[..., object], platform: str, ctx: Any, *values: object, use: Hashable) -> Any:
    module = ctx.module_context
    exporting, axes = module.lowering_parameters.for_export, module.axis_context
    partitioned = not exporting and isinstance(axes, mlir.ShardingContext) and axes.num_devices > 1
    if partitioned and axes.device_assignment is None:
        # `custom_partitioning` wants devices, and uses only their positions. JAX lists the real ones just for programs
        # that show it before they are lowered.
        devices = tuple(jax.devices(module.backend and module.backend.platform)[: axes.num_devices])
        partitioned = len(devices) == axes.num_devices
        axes = mlir.ShardingContext(axes.num_devices, devices) if partitioned else axes
    # Each device runs the kernel on its own arrays, so their mesh types would only get in the way.
    local = [AbstractArray(each.shape, each.dtype) for each in ctx.avals_in]
    ctx = ctx.replace(avals_in=local, module_context=module.replace(axis_context=axes))
    function = functools.partial(lower, Lowering(platform, exporting, partitioned), use=use)
    # The library computes positions in float64 even where x64 is off.
    wide = jax.enable_x64.value or any(each.dtype == np.float64 for each in local)
    with jax.enable_x64(wide), without_pallas_deprecation(), _without_eager_folding():
        return mlir.lower_fun(function, multiple_results=True)(ctx, *values)


def _jvp_rule(
    jvp: Callable[..., Any], operands: Sequence[jax.Array], tangents: Sequence[Any], *, use: Hashable
) -> tuple[Sequence[jax.Array], list[object]]:
    given = [None if type(each) is ad.Zero or each.dtype == jax.dtypes.float0 else each for each in tangents]
    results, changes = jvp(operands, given, use=use)
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [zero if change is None else change for change, zero in zip(changes, zeros, strict=True)]


def _transpose_rule(
    transpose: Callable[..., Sequence[jax.Array]], cotangents: Sequence[Any], *operands: Any, use: Hashable
) -> list[jax.Array | None]:
    wanted = [index for index, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    given = [operand.aval if index in wanted else operand for index, operand in enumerate(operands)]
    if all(type(each) is ad.Zero for each in cotangents):
        return [None] * len(operands)
    results = transpose(list(map(ad.instantiate_zeros, cotangents)), given, wanted, use=use)
    return list(map(dict(zip(wanted, results, strict=True)).get, range(len(operands))))
