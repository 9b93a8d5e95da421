"""Reads jax-triton's launches out of a lowered program, with Google's own parser of protocol buffers."""

import collections
import re
import zlib
from typing import NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet


class Launch(NamedTuple):
    name: str
    warps: int
    shared_bytes: int
    ptx: str
    grid: list[int]
    arguments: list[int]


def triton_launches(text):
    """Those in a program's StableHLO."""
    escaped = re.findall(r'@triton_kernel_call\w*\(.*?(?:opaque|backend_config) = "(x[^"]*)"', text)
    return [_launch(zlib.decompress(_unescaped(each))) for each in escaped]


def _unescaped(text):
    return re.sub(rb"\\(\\|\w\w)", lambda each: b"\\" if each[1] == b"\\" else bytes([int(each[1], 16)]), text.encode())


def _launch(description):
    """The numbers of the fields are those of jaxlib's `triton.proto`."""
    call = _fields(*_fields(description)[1])
    kernel = _fields(*call[1])
    arguments = [number for parameter in call[5] for number in _fields(parameter)[3]]
    grid = [*call[2], *call[3], *call[4]]
    return Launch(kernel[1][0].decode(), *kernel[2], sum(kernel[3]), kernel[4][0].decode(), grid, arguments)


def _fields(message):
    fields = collections.defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields
