"""Compiles one choice of sizes, checks it against `xla` and times it. This runs in the worker's process."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import sparsejax as sj
from sparsejax._core.affine import Statistics
from sparsejax._core.timing import LENGTHS, Chain
from sparsejax.backends.gpu._devices import compute_capability
from sparsejax.backends.gpu._tile_table import Entry, TileTable
from sparsejax.backends.gpu._tiles import with_tiles
from sparsejax.cli._tune.launches import Launch
from sparsejax.cli._tune.layers import Layer
from sparsejax.cli._tune.options import INTERPRETER
from sparsejax.cli._tune.passes import PASSES, Arrays, Outcome, other_forward_passes
from sparsejax.cli._tune.rejection import Rejected, one_line

_MOMENTS_TOLERANCE = 2**-7  # in standard deviations
Result = TypeVar("Result")
_INTERPRETED_LENGTHS = 1, 2  # each link takes the interpreter a second to compile, and far longer than Python to run


class Bench:
    """Every array holds small whole numbers, whose sums are exact in any order and at any precision.

    So a right result equals that of `xla` in every entry, and no tolerance can hide a lost or repeated edge.
    """

    def __init__(self, backend: str, layers: Mapping[Launch, Layer]) -> None:
        self._backend, self._layers = backend, layers
        self._lengths = _INTERPRETED_LENGTHS if backend == INTERPRETER else LENGTHS
        self._numbers = functools.cache(_whole_numbers)
        # A launch's best choice so far is timed again beside each new one.
        self._chain = functools.lru_cache(4 * len(layers) + 4)(self._checked_chain)

    def seconds(self, launch: Launch, sizes: Mapping[str, int]) -> float:
        """What the launch adds to a jitted program. Raises `Rejected` unless it is right."""
        return self._chain(launch, Entry.of(launch.work, sizes)).seconds_a_link()

    def check_other_uses(self, launch: Launch, sizes: Mapping[str, int]) -> None:
        """Raises `Rejected` if the sizes fail in a program that would look them up but is not timed."""
        if launch.work.kind == "forward":
            operands = self._operands(launch)
            with self._compiling(Entry.of(launch.work, sizes)):
                program = jax.jit(other_forward_passes).lower(*operands).compile()
            _compare(program(*operands), _on_xla(other_forward_passes, *operands))

    def _checked_chain(self, launch: Launch, entry: Entry) -> Chain[list[Outcome]]:
        (arrays, layer), run, longest = self._operands(launch), PASSES[launch.work.kind], self._lengths[1]

        def links(length: int, copies: Sequence[Arrays], layer: Layer) -> list[Outcome]:
            return [run(each, layer) for each in copies[:length]]

        # Each link has arguments of its own, or the compiler would run just one. They share their memory.
        with self._compiling(entry):
            chain = Chain(links, [arrays] * longest, layer, lengths=self._lengths)
        _compare(chain.result(), [_on_xla(run, arrays, layer)] * longest)  # a race may spoil only some
        return chain

    @contextlib.contextmanager
    def _compiling(self, entry: Entry) -> Iterator[None]:
        """The sizes reach the kernel by way of a table, as they will in the user's program."""
        table = TileTable("", compute_capability(), frozenset([entry]))
        try:
            with sj.default_backend(self._backend), with_tiles({"table": table}):
                yield
        except Exception as error:  # its kind depends on the compiler's stage
            raise Rejected(f"it does not compile ({one_line(error)})", has_run=False) from None

    def _operands(self, launch: Launch) -> tuple[Arrays, Layer]:
        layer = self._layers[launch]
        shapes = [
            (layer.plan.in_grid.capacity, layer.inputs),
            (*layer.plan.kernel_size, layer.inputs // layer.groups, layer.outputs),
            (layer.plan.out_grid.capacity, layer.outputs),
        ]
        return Arrays(*(self._numbers(seed, shape, layer.dtype) for seed, shape in enumerate(shapes))), layer


def _whole_numbers(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.device_put(np.random.default_rng(seed).choice(np.array([-2, -1, 1, 2], jnp.dtype(dtype)), shape))


def _on_xla(program: Callable[[Arrays, Layer], Result], arrays: Arrays, layer: Layer) -> Result:
    with sj.default_backend("xla"):
        return jax.jit(program)(arrays, layer)


def _compare(outcomes: Sequence[Outcome], expected: Sequence[Outcome]) -> None:
    for ours, theirs in zip(outcomes, expected, strict=True):
        wrong, moments_agree = _differences(ours, theirs)
        if wrong:
            raise Rejected(f"it differs from xla in {wrong} of {theirs.values.size} numbers")
        if not moments_agree:
            raise Rejected("its batch norm's moments differ from those of xla")


@jax.jit
def _differences(ours: Outcome, theirs: Outcome) -> tuple[jax.Array, jax.Array]:
    """A NaN counts as a difference."""
    wrong = jnp.count_nonzero(ours.values != theirs.values)
    if ours.moments is None or theirs.moments is None:
        return wrong, jnp.array(True)
    errors = abs(_mean_and_deviation(ours.moments) - _mean_and_deviation(theirs.moments))
    return wrong, (errors <= _MOMENTS_TOLERANCE * (1 + jnp.sqrt(theirs.moments.var.max()))).all()


def _mean_and_deviation(moments: Statistics) -> jax.Array:
    return jnp.stack([moments.centre + moments.drift, jnp.sqrt(moments.var)])
