"""The arguments of one call of a step."""

import hashlib
import inspect
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

import jax

Places = frozenset[int | str]  # of arguments, by position or by name


class Call(NamedTuple):
    args: tuple[object, ...]
    kwargs: Mapping[str, object]

    def key(self, static: Places) -> "Key":
        def is_static(place: int | str) -> bool:
            return place in static or (isinstance(place, int) and place - len(self.args) in static)

        given: list[tuple[int | str, object]] = [*enumerate(self.args), *sorted(self.kwargs.items())]
        leaves, structure = jax.tree.flatten([value for place, value in given if not is_static(place)])
        shapes = tuple(getattr(leaf, "shape", ()) for leaf in leaves)
        dtypes = tuple(getattr(leaf, "dtype", None) for leaf in leaves)
        return Key(structure, shapes, dtypes, tuple(value for place, value in given if is_static(place)))


class Key(NamedTuple):
    """Calls with equal keys make the same requests."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[Hashable, ...]
    static: tuple[Hashable, ...]

    def name(self) -> str:
        """Under which their capacities are kept. It is the same in every process, so it holds no object's address."""
        settings = re.sub(r" at 0x[0-9a-f]+", "", repr(self.static))
        return hashlib.sha256(repr((self.shapes, settings)).encode()).hexdigest()[:16]


def static_places(function: Callable[..., object], options: Mapping[str, object]) -> Places:
    """As in `jax.jit`, an argument that is given only by position, or only by name, is static in either form."""
    positions, names = (options.get(name) for name in ("static_argnums", "static_argnames"))
    places: set[int | str] = set()
    for given in (positions, names):
        places |= {given} if isinstance(given, int | str) else set(given) if isinstance(given, Iterable) else set()
    if places and (positions is None or names is None):
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and {position, parameter.name} & places:
                places |= {position, parameter.name}
    return frozenset(places)
