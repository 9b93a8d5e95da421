"""For each primitive, the axes along which it keeps elements apart, as it does along a batch axis."""

from collections.abc import Callable, Iterable, Mapping

from sparsejax._core.jax_watching import Operation

# From an operand's axis to the results' axis whose element `i` reads only element `i` of it. Other axes are left out.
Moves = Mapping[int, int]

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e cbrt
    ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to erf erf_inv erfc exp exp2
    exp2m1 expm1 floor fma fmuladd ge gt igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log
    log1p log2 log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or polygamma polynomial
    population_count pow real reduce_precision regularized_incomplete_beta rem round rsqrt select_n shift_left
    shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor zeta

    layout_constraint name pmax pmin psum psum_invariant pvary relayout reshard sharding_constraint stage
    xla_metadata_value
""".split()  # noqa: SIM905
_REDUCTIONS = "argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor".split()  # noqa: SIM905
_ON_MATRICES = "cholesky eig eigh geqrf householder_product lu qr svd".split()  # noqa: SIM905


def moves_of(operation: Operation) -> list[Moves] | None:
    """Those of each operand, or `None` if the primitive is not known."""
    rule = _RULES.get(operation.name)
    return None if rule is None else rule(operation)


def _in_place(axes: Iterable[int]) -> Moves:
    return {axis: axis for axis in axes}


def _along(mixed: Callable[[Operation], Iterable[int]]) -> Callable[[Operation], list[Moves]]:
    """The rule of a primitive that works along some axes, and leaves the others where they are."""

    def rule(operation: Operation) -> list[Moves]:
        axes = set(mixed(operation))
        return [_in_place(set(range(each.ndim)) - axes) for each in operation.operands]

    return rule


def _removing(removed: Callable[[Operation], Iterable[int]]) -> Callable[[Operation], list[Moves]]:
    def rule(operation: Operation) -> list[Moves]:
        axes = set(removed(operation))
        kept = ([axis for axis in range(each.ndim) if axis not in axes] for each in operation.operands)
        return [{axis: place for place, axis in enumerate(each)} for each in kept]

    return rule


def _named(parameter: str) -> Callable[[Operation], Iterable[int]]:
    """Reads a parameter that is an axis, or several."""

    def axes(operation: Operation) -> Iterable[int]:
        value = operation.parameters[parameter]
        return value if isinstance(value, Iterable) else [value]

    return axes


def _last(count: int, operation: Operation) -> range:
    return range(operation.operands[0].ndim - count, operation.operands[0].ndim)


def _differing(values: Iterable[object], neutral: Iterable[object]) -> list[int]:
    return [axis for axis, (value, same) in enumerate(zip(values, neutral, strict=False)) if value != same]


def _sliced(operation: Operation) -> list[int]:
    given, shape = operation.parameters, operation.operands[0].shape
    bounds = zip(given["start_indices"], given["limit_indices"], given["strides"] or [1] * len(shape), strict=True)
    return _differing(bounds, ((0, size, 1) for size in shape))


def _padded(operation: Operation) -> list[int]:
    return [axis for axis, amounts in enumerate(operation.parameters["padding_config"]) if any(amounts)]


def _windowed(operation: Operation) -> list[int]:
    names = ("window_dimensions", "window_strides", "base_dilation", "padding")
    windows = zip(*(operation.parameters[name] for name in names), strict=True)
    return [axis for axis, (*steps, padding) in enumerate(windows) if set(steps) != {1} or any(padding)]


def _stack(operation: Operation) -> list[Moves]:
    new = operation.parameters["axis"]
    return [{axis: axis + (axis >= new) for axis in range(each.ndim)} for each in operation.operands]


def _dot_general(operation: Operation) -> list[Moves]:
    summed, batched = operation.parameters["dimension_numbers"]
    moves: list[Moves] = []
    start = len(batched[0])
    for operand, gone, batch in zip(operation.operands, summed, batched, strict=True):
        free = [axis for axis in range(operand.ndim) if axis not in (*gone, *batch)]
        moves.append({axis: place for place, axis in (*enumerate(batch), *enumerate(free, start))})
        start += len(free)
    return moves


def _convolution(operation: Operation) -> list[Moves]:
    """Along a window of size 1 it is a linear layer, as in PointNet."""
    given = operation.parameters
    inputs, kernel, outputs = given["dimension_numbers"]
    moves = {inputs[0]: outputs[0]} if given["batch_group_count"] == 1 else {}
    for i, size in enumerate(operation.operands[1].shape[axis] for axis in kernel[2:]):
        if size == given["window_strides"][i] == given["lhs_dilation"][i] == 1 and not any(given["padding"][i]):
            moves[inputs[2 + i]] = outputs[2 + i]
    return [moves, {}]


def _triangular_solve(operation: Operation) -> list[Moves]:
    batch = operation.operands[0].ndim - 2
    return [_in_place(range(batch)), _in_place([*range(batch), batch + operation.parameters["left_side"]])]


def _dynamic_update_slice(operation: Operation) -> list[Moves]:
    array, update, *starts = operation.operands
    whole = set(range(array.ndim)) - set(_differing(update.shape, array.shape))
    return [_in_place(range(array.ndim)), _in_place(whole), *({} for _ in starts)]


def _gather(operation: Operation) -> list[Moves]:
    array, indices = operation.operands
    numbers, sizes = operation.parameters["dimension_numbers"], operation.parameters["slice_sizes"]
    rank = len(numbers.offset_dims) + indices.ndim - 1
    of_indices = dict(enumerate(axis for axis in range(rank) if axis not in numbers.offset_dims))
    indexed = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    windows = zip((axis for axis in range(array.ndim) if axis not in indexed), numbers.offset_dims, strict=True)
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    of_array = {axis: place for axis, place in windows if sizes[axis] == array.shape[axis]}
    return [of_array | {axis: of_indices[twin] for axis, twin in paired}, of_indices]


def _scatter(operation: Operation) -> list[Moves]:
    array, _, updates = operation.operands
    numbers = operation.parameters["dimension_numbers"]
    of_indices = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True))
    indexed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = zip(numbers.update_window_dims, (axis for axis in range(array.ndim) if axis not in indexed), strict=True)
    listed = [axis for axis in range(updates.ndim) if axis not in numbers.update_window_dims]
    of_updates = {axis: place for axis, place in windows if updates.shape[axis] == array.shape[place]}
    of_updates |= {listed[axis]: place for axis, place in of_indices.items()}
    return [_in_place(range(array.ndim)), of_indices, of_updates]


_RULES: dict[str, Callable[[Operation], list[Moves]]] = {
    **dict.fromkeys([*_ELEMENTWISE, "bitcast_convert_type"], _along(lambda _: ())),
    **dict.fromkeys(_REDUCTIONS, _removing(_named("axes"))),
    **dict.fromkeys(_ON_MATRICES, _along(lambda operation: _last(2, operation))),
    **dict.fromkeys(
        ("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split", "top_k"), _along(_named("axis"))
    ),
    **dict.fromkeys(("concatenate", "sort"), _along(_named("dimension"))),
    **dict.fromkeys(("reduce", "squeeze"), _removing(_named("dimensions"))),
    **dict.fromkeys(
        ("reduce_window", "reduce_window_max", "reduce_window_min", "reduce_window_sum"), _along(_windowed)
    ),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub"), _scatter),
    "approx_top_k": _along(_named("reduction_dimension")),
    "broadcast_in_dim": lambda operation: [dict(enumerate(operation.parameters["broadcast_dimensions"]))],
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "dynamic_slice": _along(lambda each: _differing(each.parameters["slice_sizes"], each.operands[0].shape)),
    "dynamic_update_slice": _dynamic_update_slice,
    "fft": _along(lambda operation: _last(len(operation.parameters["fft_lengths"]), operation)),
    "gather": _gather,
    "lu_pivots_to_permutation": _along(lambda operation: _last(1, operation)),
    "pad": _along(_padded),
    "rev": _along(_named("dimensions")),
    "slice": _along(_sliced),
    "stack": _stack,
    "tile": _along(lambda operation: [axis for axis, count in enumerate(operation.parameters["reps"]) if count != 1]),
    "transpose": lambda operation: [{axis: place for place, axis in enumerate(operation.parameters["permutation"])}],
    "triangular_solve": _triangular_solve,
    "unstack": _removing(_named("axis")),
}
