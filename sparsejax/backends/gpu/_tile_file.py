"""A table of tiles as JSON. Users keep these files and may edit them, so reading checks everything."""

import json
import os
from collections.abc import Collection, Sequence
from typing import TypeVar

from sparsejax.backends.gpu._tile_table import (
    CHOICES,
    TUNED_DTYPES,
    TUNED_PASSES,
    Entry,
    Shape,
    TileTable,
    checked_size,
)

Word = TypeVar("Word", bound=str)
_FORMAT, _VERSION = "sparsejax.tiles", 1
_MOST_BYTES = 2**20  # thousands of entries
_COUNTS = ("taps", "in_features", "out_features", "groups", "capacity")
_ENTRY_FIELDS = ("pass", "dtype", *_COUNTS, "tile")
_MOST_COUNT = 2**31


def table_text(table: TileTable) -> str:
    """With a line for each entry, and a layer's passes together."""
    head = {"format": _FORMAT, "version": _VERSION, "device": table.device, "capability": table.capability}
    entries = sorted(table.entries, key=lambda each: (each.shape[1:], TUNED_PASSES.index(each.shape.kind), each))
    values = ((*each.shape, each.capacity, dict(each.sizes)) for each in entries)
    lines = ",\n".join(f"  {json.dumps(dict(zip(_ENTRY_FIELDS, each, strict=True)))}" for each in values)
    return f'{json.dumps(head).removesuffix("}")}, "entries": [\n{lines}\n]}}\n'


def read_table(path: str | os.PathLike[str]) -> TileTable:
    """Raises `OSError` if the file cannot be opened, and `ValueError` for anything in it."""
    with open(path, "rb") as file:
        data = file.read(_MOST_BYTES + 1)
    try:
        return _table(_document(data), os.fspath(path))
    except ValueError as error:
        raise ValueError(f"cannot use {os.fspath(path)} as a table of tiles: {error}") from None


def _document(data: bytes) -> object:
    if len(data) > _MOST_BYTES:
        raise ValueError("it has over 1 MiB, and a table has a few KiB")
    try:
        return json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _without_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    fields: dict[str, object] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"{name!r:.40} is given twice in one object")
        fields[name] = value
    return fields


def _table(document: object, source: str) -> TileTable:
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'it lacks the "format": "{_FORMAT}" that `sparsejax tune` writes')
    if (version := _count("version", document.get("version"))) != _VERSION:
        raise ValueError(f"it has format version {version}, but this sparsejax reads {_VERSION}; upgrade sparsejax")
    fields = _fields("it", document, ("format", "version", "device", "capability", "entries"))
    device, capability, listed = fields["device"], fields["capability"], fields["entries"]
    if not isinstance(device, str):
        raise ValueError(f"device must be a string; got {device!r:.40}")
    if not isinstance(listed, list):
        raise ValueError(f"entries must be a list; got {listed!r:.40}")
    return TileTable(device, None if capability is None else _count("capability", capability), _entries(listed), source)


def _entries(listed: Sequence[object]) -> frozenset[Entry]:
    entries, numbers = [], dict[tuple[Shape, int], int]()
    for number, each in enumerate(listed, 1):
        try:
            entries.append(entry := _entry(each))
        except ValueError as error:
            raise ValueError(f"in entry {number}, {error}") from None
        if (first := numbers.setdefault((entry.shape, entry.capacity), number)) != number:
            raise ValueError(f"entries {first} and {number} are for the same pass, layer and capacity")
    return frozenset(entries)


def _entry(value: object) -> Entry:
    fields = _fields("the entry", value, _ENTRY_FIELDS)
    kind, dtype = _one_of("pass", fields["pass"], TUNED_PASSES), _one_of("dtype", fields["dtype"], TUNED_DTYPES)
    taps, inputs, outputs, groups, capacity = (_count(name, fields[name]) for name in _COUNTS)
    if inputs % groups or outputs % groups:
        raise ValueError(f"groups={groups} must divide in_features={inputs} and out_features={outputs}")
    tile = _fields("tile", fields["tile"], CHOICES, required=False)
    sizes = tuple((name, checked_size(name, tile[name], kind)) for name in CHOICES if name in tile)
    return Entry(Shape(kind, dtype, taps, inputs, outputs, groups), capacity, sizes)


def _fields(subject: str, value: object, names: Collection[str], *, required: bool = True) -> dict[str, object]:
    if not isinstance(value, dict):
        raise ValueError(f"{subject} must be an object with {', '.join(names)}; got {value!r:.40}")
    if unknown := [name for name in value if name not in names]:
        raise ValueError(f"{subject} has the unknown field {unknown[0]!r:.40}; its fields are {', '.join(names)}")
    if missing := [name for name in names if required and name not in value]:
        raise ValueError(f"{subject} lacks {', '.join(missing)}")
    return value


def _count(name: str, value: object) -> int:
    if type(value) is not int or not 0 < value <= _MOST_COUNT:
        raise ValueError(f"{name} must be an int from 1 to 2^31; got {value!r:.40}")
    return value


def _one_of(name: str, value: object, choices: Sequence[Word]) -> Word:
    for choice in choices:
        if choice == value:
            return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}; got {value!r:.40}")
