"""Times programs on a device whose kernels can be shorter than a call from Python."""

import functools
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import jax

Result = TypeVar("Result")
LENGTHS = 2, 10  # of the short chain and the long one


def seconds_each(call: Callable[[], object], wait: Callable[[object], object] = jax.block_until_ready) -> float:
    """The least time of a call. Many are queued for each wait, which can take longer than a kernel."""

    def queued(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        return (time.perf_counter() - start) / calls

    queued(2)  # compiles and tunes
    calls = min(int(0.1 / queued(1)) + 1, 100)
    return min(queued(calls) for _ in range(3))


class Chain(Generic[Result]):
    """Compiles `links(length, *arguments)` at two lengths, and runs neither yet.

    The difference between their times leaves out Python, and whatever the links share, such as a plan's schedule.
    """

    def __init__(self, links: Callable[..., Result], *arguments: object, lengths: tuple[int, int] = LENGTHS) -> None:
        programs = (jax.jit(functools.partial(links, length)).lower(*arguments).compile() for length in lengths)
        self._short, self._long = (functools.partial(program, *arguments) for program in programs)
        self._extra_links = lengths[1] - lengths[0]

    def result(self) -> Result:
        """That of the long chain."""
        return self._long()

    def seconds_a_link(self) -> float:
        """What one more link adds. Noise can make it negative."""
        return (seconds_each(self._long) - seconds_each(self._short)) / self._extra_links
