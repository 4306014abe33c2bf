"""Finds the files of a trace in folders and archives, and undoes their compression and encoding."""

import bz2
import codecs
import contextlib
import copy
import gzip
import io
import itertools
import json
import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, Protocol

from kvsim.trace.io.unpacking import UnpackMeter
from kvsim.util import limits
from kvsim.util.errors import InputError
from kvsim.util.files import unreadable
from kvsim.util.outputs import is_output_folder, written_by

CHUNK_BYTES = 2**22

_TRACE_NAME = re.compile(r".*\.(json|jsonl|ndjson|parquet)(\.(gz|xz|zst|zstd|bz2))?", re.IGNORECASE)
CSV_NAME = re.compile(r".*\.(csv|tsv)(\.(gz|xz|zst|zstd|bz2))?", re.IGNORECASE)
NAMES = (_TRACE_NAME, CSV_NAME)
"""A folder or an archive is read for the first that it has. A table beside JSON files is mostly their index."""
_OTHER_FOLDERS = ("__MACOSX", "tool-results")  # the second is Claude Code's, and holds what tools printed
_HEAD_BYTES = 8192
_TAR_MAGIC_AT = 257


class _Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Stream:
    """Bytes whose beginning can be looked at first. A failure to read them becomes an `InputError`."""

    def __init__(self, name: str, file: _Readable, meter: UnpackMeter, layer: int = 0) -> None:
        self.name, self.meter = name, meter
        self.layer = layer  # of packing around it
        self._file: Any = file
        self.head = self._unread = self._pull(_HEAD_BYTES)
        self._encoding = json.detect_encoding(self.head)

    @property
    def is_parquet(self) -> bool:
        return self.head.startswith(b"PAR1")

    def inner(self, file: _Readable, member: str = "") -> "Stream":
        return Stream(f"{self.name}/{member}" if member else self.name, file, self.meter, self.layer + 1)

    def _pull(self, size: int) -> bytes:
        with _unpacking(self.name):
            data = self._file.read(size)
        self.meter.add(self.layer, len(data))
        return data

    def read(self, size: int) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        return data + self._pull(size - len(data)) if size > len(data) else data

    def chunks(self) -> Iterator[bytes]:
        while chunk := self.read(CHUNK_BYTES):
            yield chunk

    def seekable(self) -> IO[bytes]:
        """For formats that keep their index at the end."""
        if not self.layer and self._file.seekable():
            return self._file
        held = io.BytesIO()
        for chunk in self.chunks():
            if held.tell() + len(chunk) > limits.MAX_BUFFERED_BYTES:
                raise InputError(
                    f"{self.name}: is over the limit of {limits.MAX_BUFFERED_BYTES / 2**30:g} GiB for a zip or "
                    "Parquet file that is itself packed, or piped. Give it as a file of its own."
                )
            held.write(chunk)
        return held

    def ascii_head(self) -> str:
        """How the text begins, with a question mark for each other character."""
        return self.head.decode(self._encoding, "replace").encode("ascii", "replace").decode()

    def utf8_chunks(self) -> Iterator[bytes]:
        """Windows-1252 passes as it is, like UTF-8: the scanner reads only ASCII, and names are decoded later."""
        if self._encoding.startswith("utf-8"):
            yield from self.chunks()
            return
        try:
            for text in codecs.iterdecode(self.chunks(), self._encoding):
                yield text.encode()
        except UnicodeError:
            raise InputError(
                f"{self.name}: is neither UTF-8 nor valid {self._encoding}. Save it as UTF-8."
            ) from None


@contextlib.contextmanager
def _unpacking(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile) as error:
        if isinstance(error, OSError) and error.errno:
            raise unreadable(name, error) from None
        raise InputError(f"{name}: is truncated or damaged ({error}). Copy or download it again.") from None


class _Zstandard:
    """The library's own reader takes a truncated file for a whole one."""

    _FEED_BYTES = 1024  # which unpack to 32 MiB at most

    def __init__(self, packed: Stream) -> None:
        self._pieces = self._unpack(packed)
        self._ready = bytearray()

    def _unpack(self, packed: Stream) -> Iterator[bytes]:
        import zstandard

        context, frame = zstandard.ZstdDecompressor(max_window_size=2**31), None
        try:
            for chunk in packed.chunks():
                for start in range(0, len(chunk), self._FEED_BYTES):
                    data = chunk[start : start + self._FEED_BYTES]
                    while data:
                        frame = frame or context.decompressobj()
                        yield frame.decompress(data)
                        data, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
        except zstandard.ZstdError as error:
            raise OSError(str(error)) from None
        if frame:
            raise EOFError("it ends inside a frame")

    def read(self, size: int) -> bytes:
        while len(self._ready) < size and (piece := next(self._pieces, None)) is not None:
            self._ready += piece
        data = bytes(self._ready[:size])
        del self._ready[:size]
        return data


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a damaged or missing header for the end of the archive."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
        try:
            return super().fromtarfile(archive)
        except tarfile.EOFHeaderError:  # type: ignore[attr-defined]
            raise
        except tarfile.HeaderError as error:
            raise tarfile.ReadError(str(error)) from None


_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": lambda packed: gzip.GzipFile(fileobj=packed, mode="rb"),
    b"\xfd7zXZ\0": lzma.LZMAFile,
    b"BZh": bz2.BZ2File,
    b"\x28\xb5\x2f\xfd": _Zstandard,
    b"\x50\x2a\x4d\x18": _Zstandard,  # pzstd opens with a frame to skip
}


def _is_passed_over(part: str) -> bool:
    """A hidden name, except for the folder that people archive to share their Claude Code logs."""
    return (part.startswith(".") and part not in (".claude", "..")) or part in _OTHER_FOLDERS


def _is_trace_file(relative: str, names: re.Pattern[str]) -> bool:
    return bool(names.fullmatch(relative)) and not any(map(_is_passed_over, PurePosixPath(relative).parts))


def trace_files(path: Path) -> list[Path]:
    """The file itself, or those under a folder that have a trace's name, and are no results of kvsim's."""
    if not path.is_dir():
        return [path]

    def refuse(error: OSError) -> None:
        raise unreadable(error.filename, error)

    found = []
    for folder, inner, names in os.walk(path, onerror=refuse):
        inner[:] = [
            name for name in inner if not (_is_passed_over(name) or is_output_folder(Path(folder, name)))
        ]
        found += [Path(folder, name) for name in names]
    for kind in NAMES:
        named = (file for file in found if _is_trace_file(file.name, kind))
        if files := [file for file in named if written_by(file) in (None, "trace synth")]:
            break
    if copies := {file.with_suffix("") for file in files}.intersection(files):
        raise InputError(
            f"{min(copies)}: has a compressed copy beside it. Remove one, or give just one file."
        )
    return sorted(files, key=str)


def _tar_members(stream: Stream, names: re.Pattern[str]) -> Iterator[Stream]:
    source: Any = stream
    with (
        _unpacking(stream.name),
        tarfile.open(fileobj=source, mode="r|", bufsize=2**16, tarinfo=_StrictHeader) as archive,
    ):
        for member in archive:
            stream.meter.add_members(1)
            if _is_trace_file(member.name, names) and not member.isdir():
                stream.meter.expect(stream.layer + 1, member.size)
                if not member.isfile() or (file := archive.extractfile(member)) is None:
                    raise InputError(
                        f"{stream.name}/{member.name}: is a link, not a file. Unpack the archive and give the folder."
                    )
                yield stream.inner(file, member.name)
    for _ in stream.chunks():  # up to the compression's checksum
        pass


def _zip_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """`zipfile` unpacks bzip2 data without a bound on one read, and 4 kB of it can hold gigabytes."""
    if member.compress_type != zipfile.ZIP_BZIP2:
        return archive.open(member)
    raw: Any = copy.copy(member)
    raw.compress_type, raw.file_size, raw.CRC = zipfile.ZIP_STORED, member.compress_size, None
    return bz2.BZ2File(archive.open(raw))  # which has checksums of its own


def _zip_members(stream: Stream, names: re.Pattern[str]) -> Iterator[Stream]:
    try:
        with _unpacking(stream.name), zipfile.ZipFile(stream.seekable()) as archive:
            stream.meter.add_members(len(archive.infolist()))
            members = [each for each in archive.infolist() if _is_trace_file(each.filename, names)]
            stream.meter.expect(stream.layer + 1, sum(each.file_size for each in members))
            for member in sorted(members, key=lambda each: each.header_offset):
                with _zip_member(archive, member) as file:
                    yield stream.inner(file, member.filename)
    except (RuntimeError, UnicodeError) as error:  # a password, an unknown method or a spoilt name
        raise InputError(
            f"{stream.name}: cannot be unpacked ({error}). Unpack it and give the folder."
        ) from None


def _unwrap(stream: Stream, names: re.Pattern[str]) -> Iterator[Stream]:
    if stream.layer > limits.MAX_ARCHIVE_NESTING:
        raise InputError(
            f"{stream.name}: is packed beyond the limit of {limits.MAX_ARCHIVE_NESTING} layers. Unpack it first."
        )
    inner: Iterator[Stream]
    if opener := next((d for magic, d in _DECOMPRESSORS.items() if stream.head.startswith(magic)), None):
        inner = iter([stream.inner(opener(stream))])
    elif stream.head.startswith((b"ustar\0", b"ustar  \0"), _TAR_MAGIC_AT):
        inner = _tar_members(stream, names)
    elif stream.head.startswith(b"PK\3\4"):
        inner = _zip_members(stream, names)
    else:
        yield stream
        return
    for part in inner:
        yield from _unwrap(part, names)


def open_streams(files: list[Path]) -> Iterator[Stream]:
    """The unpacked content of each file or member. Read each before asking for the next."""
    meter = UnpackMeter()
    for path in files:
        with _unpacking(str(path)), path.open("rb") as file:
            for names in NAMES if path.is_file() else NAMES[:1]:
                meter.start(str(path), file)
                streams = _unwrap(Stream(str(path), file, meter), names)
                if first := next(streams, None):
                    yield from itertools.chain([first], streams)
                    break
                if file.seekable():
                    file.seek(0)
