"""Times programs on a device whose kernels can be shorter than a call from Python."""

import functools
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import jax

Carry = TypeVar("Carry")
Result = TypeVar("Result")
SHORT_CHAIN, LONG_CHAIN = 2, 10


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


class Chain(Generic[Carry, Result]):
    """Compiles a short and a long run of `x, result = link(x, *fixed)`, and runs neither yet.

    The difference between their times leaves out Python, and whatever the links share, such as a plan's schedule.
    """

    def __init__(self, link: Callable[..., tuple[Carry, Result]], x: Carry, *fixed: object) -> None:
        def chain(length: int, x: Carry, *fixed: object) -> tuple[Carry, list[Result]]:
            results = []
            for _ in range(length):
                x, result = link(x, *fixed)
                results.append(result)
            return x, results

        self._short, self._long = (
            functools.partial(jax.jit(functools.partial(chain, length)).lower(x, *fixed).compile(), x, *fixed)
            for length in (SHORT_CHAIN, LONG_CHAIN)
        )

    def results(self) -> list[Result]:
        """That of each link of the long chain."""
        return self._long()[1]

    def seconds_a_link(self) -> float:
        """What one more link adds. Noise can make it negative."""
        return (seconds_each(self._long) - seconds_each(self._short)) / (LONG_CHAIN - SHORT_CHAIN)
