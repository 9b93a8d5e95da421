"""The text from which each of the sixteen convolution layers gets a whole docstring of its own."""

import string
import textwrap
from collections.abc import Callable
from typing import NamedTuple, TypeVar

Layer = TypeVar("Layer", bound=type)


class Text(NamedTuple):
    """What one kind of layer has to say. `${D}` stands for the number of spatial axes."""

    about: str
    arguments: str
    call: str
    example: str


_TEMPLATE = """\
${summary}

${about}

The parameters are `kernel [*kernel_size, in_features // groups, out_features]` and `bias [out_features]`.

Args:
    in_features: the input's channels.
    out_features: the output's channels.
${arguments}
    groups: splits the channels into this many independent runs. `in_features` gives a depthwise convolution.
    use_bias: whether to add `bias` to each active output row.
    dtype: the dtype to compute in and return. By default, what the features and the kernel promote to.
    param_dtype: the parameters' dtype, by default float32.
    precision: of the products, as in `jax.lax`.
    kernel_init, bias_init: functions of `(key, shape, dtype)`. By default both are uniform in ±1/√fan_in.
    rngs: the `nnx.Rngs` that initialise the parameters. It is required.

Call:
${call}

Example:
    >>> x = sj.sparse_tensor(np.ones((3, 2), np.float32), ${coords})
${example}
"""

_GENERATING_ARGUMENTS = """\
capacity: the output's rows, padding included, or as a float a share of the input's. By default, exactly those
    needed. Where the sites are traced and may outnumber the input's rows, it must be given, or be set by `auto_jit`
    or `fit_capacities`.
indice_key: a str or int under which the output keeps the plan, for a `SparseInverseConv${D}d` to run backwards."""

_GENERATING_CALL = """\
`layer(x, plan=None, out_grid=None)` takes a `SparseTensor` with features `[rows in, in_features]`, and gives
one with `[rows out, out_features]`, sorted by sample and coordinates. `out_grid` chooses the output's sites and
rows instead, and `plan` is run in place of the layer's own. Too many sites for `capacity` raise a
`CapacityError`, or under `jit` give NaN and a fault that `sparsejax.check` raises."""

SUBMANIFOLD = Text(
    about="""\
The output's sites are exactly the input's, so the data stays as sparse after any number of these layers. Each
output sums the active inputs in the window that is centred on it.""",
    arguments="""\
kernel_size: the window's size: an int, or one for each axis. An even size has its extra tap on the high side.
dilation: the step between taps: an int, or one for each axis.
padding: `"SAME"`, or integers, which have no effect, as in spconv: the window is always centred.
indice_key: a str or int under which the output keeps the plan. Later layers with the same key, window and sites
    reuse it, and so save building it.""",
    call="""\
`layer(x, plan=None)` takes a `SparseTensor` with features `[capacity, in_features]`, and gives one with
`[capacity, out_features]` on the same grid. A `plan` is run in place of the layer's own.""",
    example="""\
>>> y = nn.SubMConv${D}d(2, 8, 3, rngs=nnx.Rngs(0))(x)
>>> y.features.shape, y.grid is x.grid
((3, 8), True)""",
)

ORDINARY = Text(
    about="""\
It generates an output site wherever the window holds an active input, so there may be more outputs than inputs.
An input and an output are joined if `input = stride * output - padding + dilation * tap`, as in a dense layer.""",
    arguments=f"""\
kernel_size: the window's size. This and the next three are each an int, or one for each axis.
stride: the step between windows.
padding: the cells that the window reaches before coordinate 0, and past the end of a `spatial_shape`.
dilation: the step between taps.
{_GENERATING_ARGUMENTS}""",
    call=_GENERATING_CALL,
    example="""\
>>> y = nn.SparseConv${D}d(2, 8, 2, stride=2, rngs=nnx.Rngs(0))(x)
>>> y.features.shape  # the first two sites share a window
(2, 8)""",
)

TRANSPOSED = Text(
    about="""\
Each input generates the sites `stride * input - padding + dilation * tap`, one for each tap. To return to sites
that an earlier layer had, use `SparseInverseConv${D}d`, or call this layer with `out_grid`.""",
    arguments=f"""\
kernel_size: the window's size. This and the next four are each an int, or one for each axis.
stride: the factor by which the output's lattice is finer.
padding: the cells cut from the output's low end, and from the high end of a `spatial_shape`.
dilation: the step between taps.
output_padding: the cells added to the high end of the output's `spatial_shape`, if it has one.
{_GENERATING_ARGUMENTS}""",
    call=_GENERATING_CALL,
    example="""\
>>> y = nn.SparseConvTranspose${D}d(2, 8, 2, stride=2, rngs=nnx.Rngs(0))(x)
>>> y.features.shape == (3 * 2**${D}, 8)  # each site has two children along each axis
True""",
)

INVERSE = Text(
    about="""\
It runs that layer's plan backwards, with weights of its own. This restores the layer's input sites and rows, not
its features, so the result can be joined to a skip connection. It generates nothing, and needs no capacity.""",
    arguments="""\
kernel_size: that of the paired layer: an int, or one for each axis.
indice_key: that of the paired convolution or pool, which must have run before.""",
    call="""\
`layer(x, plan=None)` takes a `SparseTensor` with features `[rows in, in_features]` on the paired layer's
output grid, and gives one with `[rows out, out_features]` on its input grid. A `plan` is run as it is, so pass
`plan.inverse()`.""",
    example="""\
>>> down = nn.SparseConv${D}d(2, 8, 2, stride=2, indice_key="down", rngs=nnx.Rngs(0))
>>> up = nn.SparseInverseConv${D}d(8, 2, 2, indice_key="down", rngs=nnx.Rngs(1))
>>> y = up(down(x))
>>> y.features.shape, y.grid is x.grid
((3, 2), True)""",
)


def documented(text: Text) -> Callable[[Layer], Layer]:
    """Extends the one-line docstring of a layer that has an `ndim`."""

    def extend(layer: Layer) -> Layer:
        ndim = vars(layer)["ndim"]
        sections = {
            name: textwrap.indent(part, "" if name == "about" else "    ") for name, part in text._asdict().items()
        }
        coords = [[place] * ndim for place in (0, 1, 4)]
        whole = string.Template(_TEMPLATE).substitute(sections, summary=layer.__doc__, coords=coords)
        layer.__doc__ = string.Template(whole).substitute(D=ndim)
        return layer

    return extend
