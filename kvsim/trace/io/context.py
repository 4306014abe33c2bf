"""What the steps of reading one trace share."""

import contextlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import SupportsInt

from kvsim.trace.chains import IdRuns, PrefixTree
from kvsim.trace.io.token_batch import Keys, Labels
from kvsim.util import limits
from kvsim.util.errors import InputError


@dataclass(eq=False)
class ReadContext:
    source: str
    block_size: int | None  # if the user gave one
    skip_bad: bool
    keys: Keys
    files: list[str] = field(default_factory=list)
    empty_files: list[int] = field(default_factory=list)
    container: str = "JSON"  # or CSV, Parquet or table
    labels: Labels = field(default_factory=Labels)
    tree: PrefixTree = field(default_factory=PrefixTree)
    openings: list[IdRuns] = field(default_factory=list)  # the ids of rows that may open a session
    first_json: bytes = b""  # how the first file begins
    requests: int = 0  # in earlier batches
    records: int = 0  # in earlier batches
    skipped: int = 0
    first_fault: str = ""
    notes: list[str] = field(default_factory=list)

    @cached_property
    def field_names(self) -> list[str]:
        """The keys under which the first records have something. A reader of tables sets it to their columns."""
        text, decoder, end = self.first_json.decode(errors="replace"), json.JSONDecoder(), 0
        names: dict[str, None] = {}
        with contextlib.suppress(ValueError, RecursionError):
            while (start := text.find("{", end)) >= 0:
                record, end = decoder.raw_decode(text, start)
                names |= dict.fromkeys(name for name, value in record.items() if value)
        return list(names)

    def place(self, file: int, line: int) -> str:
        return f"{self.files[file]}, {'line' if self.container in ('JSON', 'CSV') else 'row'} {line}"

    def expect(self, requests: int) -> None:
        """Refuse the trace if this many more requests would put it over the limit."""
        if self.requests + requests > limits.MAX_TRACE_REQUESTS:
            raise InputError(
                f"{self.source}: is over the limit of {limits.MAX_TRACE_REQUESTS:,} requests. Use a part of it."
            )

    def drop(self, records: int, fault: str) -> None:
        """Count broken records if the user asked to go on, or else stop at them."""
        if not self.skip_bad:
            raise InputError(f"{fault}. Mend it, or drop broken records with --skip-bad.")
        self.skipped += records
        self.first_fault = self.first_fault or fault
        if self.skipped > limits.MAX_SKIPPED_RECORDS:
            raise InputError(
                f"{self.first_fault}. The broken records are over the limit of "
                f"{limits.MAX_SKIPPED_RECORDS:,} for --skip-bad, so mend the file."
            )

    def note_count(self, what: str, count: SupportsInt) -> None:
        """Note how often something happened, if it did."""
        if int(count):
            self.notes.append(f"{what}: {int(count):,}")

    def all_notes(self) -> tuple[str, ...]:
        """They are stored with the trace, so they name no folder: an agent's logs are filed by project."""
        notes = self.notes
        if self.skipped:
            records = "record" if self.skipped == 1 else "records"
            notes = [f"dropped {self.skipped:,} broken {records}. The first: {self.first_fault}", *notes]
        for name in sorted((name for name in self.files if any(name in note for note in notes)), key=len)[
            ::-1
        ]:
            notes = [note.replace(name, PurePath(name).name) for note in notes]
        return tuple(notes)
