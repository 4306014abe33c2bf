"""Tells early that a trace has too many requests, which would take gigabytes to find by reading them."""

from pathlib import Path

from kvsim.trace.io.streams import open_streams

FIRST_REQUESTS = 2**20
"""A smaller trace is not worth a second pass over its files."""


def expected_requests(files: list[Path], requests: int, file: int, line: int, enough: int) -> int:
    """A low estimate of the total, from the `requests` up to a line of a file and the lines that follow it.

    It stops counting above `enough`.
    """
    if not all(path.is_file() for path in files):  # a pipe can be read only once
        return requests
    lines = lines_read = expected = 0
    for number, stream in enumerate(open_streams(files)):
        if number == file:
            lines_read = lines + line
        if stream.is_parquet:
            from kvsim.trace.io.arrow import parquet_rows

            counts = iter([parquet_rows(stream)])
        else:
            counts = (chunk.count(b"\n") for chunk in stream.utf8_chunks())
        for count in counts:
            lines += count
            if lines_read:
                # Only a file with a request on each line says exactly what is to come.
                per_line = requests / lines_read
                expected = requests + int(
                    (lines - lines_read) * (1 if 0.999 < per_line <= 1 else per_line / 2)
                )
                if expected > enough:
                    return expected
    return expected


def listed_requests(files: list[Path], key: str, enough: int) -> int:
    """Where lines say nothing, as in a list on one line: the objects side by side that have this key."""
    if not all(path.is_file() for path in files):
        return 0
    keys = neighbours = 0
    for stream in open_streams(files):
        for chunk in stream.utf8_chunks():
            keys += chunk.count(f'"{key}":'.encode())
            neighbours += chunk.count(b"},{") or chunk.count(b"}, {")
            if min(keys, neighbours) > enough:
                return enough + 1
    return min(keys, neighbours)
