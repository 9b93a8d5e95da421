"""Prepares data on a second thread while the network runs."""

import concurrent.futures
import contextlib
from collections.abc import Iterator
from typing import TypeVar

T = TypeVar("T")


@contextlib.contextmanager
def one_ahead(items: Iterator[T]) -> Iterator[Iterator[T]]:
    """The same items, which must not be `None`. The first is begun at once."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def results(coming: concurrent.futures.Future[T | None]) -> Iterator[T]:
            while (item := coming.result()) is not None:
                coming = pool.submit(following)
                yield item

        def following() -> T | None:
            return next(items, None)

        yield results(pool.submit(following))
