"""Puts off work until JAX has lowered a whole program, and before it compiles that.

A lowering rule sees one operation. It can start slow work in the background only if something waits for that work
afterwards, and JAX's monitoring events are the one public sign of a lowering's start and end.
"""

import sys
import threading
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax

_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"


class _Lowering(NamedTuple):
    actions: dict[Hashable, Callable[[], None]]
    earlier_error: BaseException | None  # one that the caller was already handling


class _Thread(threading.local):
    def __init__(self) -> None:
        self.lowerings: list[_Lowering] = []  # a rule may lower a program of its own


_THREAD = _Thread()


def put_off(key: Hashable, action: Callable[[], None]) -> bool:
    """Runs one `action` for each key when the current lowering ends. It is false if JAX has announced none."""
    if _THREAD.lowerings:
        _THREAD.lowerings[-1].actions.setdefault(key, action)
    return bool(_THREAD.lowerings)


def _start(event: str, value: float, **details: str | int) -> None:
    if event == _EVENT:
        _THREAD.lowerings.append(_Lowering({}, sys.exception()))


def _end(event: str, duration_secs: float, **details: str | int) -> None:
    if event == _EVENT and _THREAD.lowerings:
        lowering = _THREAD.lowerings.pop()
        if sys.exception() is lowering.earlier_error:  # otherwise it has failed, or been interrupted
            for action in lowering.actions.values():
                action()


jax.monitoring.register_scalar_listener(_start)
jax.monitoring.register_event_duration_secs_listener(_end)
