"""Holds the limits on what a trace's packed files unpack to, over all their members."""

import os
from collections import Counter
from typing import IO

from kvsim.util import limits
from kvsim.util.errors import InputError

_TELLING_BYTES = 2**30  # after which a file's ratio so far stands for the rest


class UnpackMeter:
    """Layer 1 is what a file unpacks to, and layer 2 what that unpacks to. Each is counted by itself."""

    def __init__(self) -> None:
        self._packed_bytes = self._members = 0
        self._total_bytes: Counter[int] = Counter()

    def start(self, name: str, file: IO[bytes]) -> None:
        self._name, self._file = name, file
        self._size_bytes = os.fstat(file.fileno()).st_size if file.seekable() else 0
        self._packed_bytes += self._size_bytes
        self._file_bytes: Counter[int] = Counter()

    def add(self, layer: int, size_bytes: int) -> None:
        if not layer:
            self._packed_bytes += 0 if self._size_bytes else size_bytes
            return
        self.expect(layer, size_bytes)
        self._total_bytes[layer] += size_bytes
        self._file_bytes[layer] += size_bytes
        if self._size_bytes and self._file_bytes[layer] > _TELLING_BYTES:
            self._check_file(self._file_bytes[layer] * self._size_bytes // self._file.tell())

    def expect(self, layer: int, size_bytes: int) -> None:
        """Refuse now what an archive's index says is to come."""
        self._check_file(self._file_bytes[layer] + size_bytes)
        most_bytes = max(limits.UNCHECKED_RATIO_BYTES, limits.MAX_COMPRESSION_RATIO * self._packed_bytes)
        if self._total_bytes[layer] + size_bytes > most_bytes:
            raise InputError(
                f"{self._name}: unpacks to more than the limit of {limits.MAX_COMPRESSION_RATIO:,} times its "
                "size. If it is a real trace, unpack it first."
            )

    def add_members(self, count: int) -> None:
        self._members += count
        if self._members > limits.MAX_ARCHIVE_MEMBERS:
            raise InputError(
                f"{self._name}: is over the limit of {limits.MAX_ARCHIVE_MEMBERS:,} archive members. "
                "Unpack it first."
            )

    def _check_file(self, size_bytes: int) -> None:
        if size_bytes > limits.MAX_DECOMPRESSED_BYTES:
            raise InputError(
                f"{self._name}: unpacks to more than the limit of {limits.MAX_DECOMPRESSED_BYTES / 2**30:g} GiB. "
                "Unpack it first."
            )
