"""The two address spaces. They move bytes `[threads, size]` for addresses `[threads]`, and check every access."""

import numpy as np

UNSET = 0xFF  # as a float of any width, such bytes are NaN
_ARRAY_BITS = 40  # each array lies so far from the next that no stray offset reaches another
_SHARED_BYTES = 232_448


class Fault(Exception):
    """The kernel did something that a GPU does not define."""


def byte_places(addresses, size):
    if (addresses % size).any():
        raise Fault("a misaligned address")
    return addresses[:, None] + np.arange(size)


class GlobalMemory:
    def __init__(self, inputs, out_shapes):
        unset = [np.full(each.size * each.dtype.itemsize, UNSET, np.uint8) for each in out_shapes]
        self.results = [data.view(each.dtype).reshape(each.shape) for data, each in zip(unset, out_shapes, strict=True)]
        self._arrays = [np.ascontiguousarray(each).reshape(-1).view(np.uint8) for each in inputs] + unset
        self._written = {len(inputs) + number: np.zeros(len(data), bool) for number, data in enumerate(unset)}

    @staticmethod
    def address_of(parameter):
        return (parameter + 1) << _ARRAY_BITS

    def read(self, addresses, size):
        number, places = self._find(addresses, size)
        return self._arrays[number][places]

    def write(self, addresses, data):
        number, places = self._find(addresses, data.shape[1])
        if number not in self._written:
            raise Fault(f"a write to the input {number}")
        array, written = self._arrays[number], self._written[number]
        changed = written[places] & (array[places] != data)
        array[places], written[places] = data, True
        if changed.any() or (array[places] != data).any():
            raise Fault(f"parameter {number} is written twice, with different values")

    def check_filled(self):
        for number, written in self._written.items():
            if not written.all():
                raise Fault(f"{np.count_nonzero(~written)} bytes of parameter {number} are never written")

    def _find(self, addresses, size):
        number = round(addresses[0] / 2**_ARRAY_BITS) - 1
        places = byte_places(addresses - self.address_of(number), size)
        if not 0 <= number < len(self._arrays) or places.min() < 0 or places.max() >= len(self._arrays[number]):
            raise Fault(f"out of bounds: bytes {places.min()} to {places.max()} of parameter {number}")
        return number, places


class SharedMemory:
    """`warps [threads]` has the bit of each thread's warp."""

    def __init__(self):
        self.data = np.full(_SHARED_BYTES, UNSET, np.uint8)
        # The warps that have touched each byte since the last barrier.
        self._readers, self._writers = np.zeros((2, _SHARED_BYTES), np.uint16)
        self._extent = 0

    def barrier(self):
        self._readers[: self._extent] = self._writers[: self._extent] = 0

    def read(self, addresses, size, warps):
        places = self._touch(addresses, size, warps, self._readers, [self._writers])
        return self.data[places]

    def write(self, addresses, data, warps):
        self.data[self._touch(addresses, data.shape[1], warps, self._writers, [self._writers, self._readers])] = data

    def check_settled(self, places):
        """For a reader that is no thread, and so must follow a barrier even where its own warp wrote."""
        if self._writers[places].any():
            raise Fault("a race in shared memory: tensor cores read what was written since the last barrier")

    def _touch(self, addresses, size, warps, record, conflicts):
        places = byte_places(addresses % 2**32, size)
        if places.max() >= _SHARED_BYTES:
            raise Fault("out of bounds in shared memory")
        if any((earlier[places] & ~warps[:, None]).any() for earlier in conflicts):
            raise Fault("a race in shared memory")
        np.bitwise_or.at(record, places, warps[:, None])
        self._extent = max(self._extent, places.max() + 1)
        return places
