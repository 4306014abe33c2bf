"""A trace format that exists only in this file is recognised and read, as the shipped ones are."""

import numpy as np
import pytest

from kvsim import InputError
from kvsim.trace.formats import FORMATS
from kvsim.trace.formats.base import Arranged, Format, file_and_line, prompts
from tests.trace.samples import row


def read(records, context):
    return {
        **file_and_line(records),
        "start_s": records["toy_s"].required().seconds(),
        "input_tokens": records["toy_in"].required().tokens(),
        "output_tokens": records["toy_out"].required().tokens(),
        "block_size": np.full(len(records), 64),
        **prompts(records["toy_blocks"].ids(), context),
    }


TOY = Format(
    "toy",
    keys=("toy_s", "toy_in", "toy_out"),
    id_keys=("toy_blocks",),
    recognise=lambda records: records["toy_in"].given,
    read=read,
    arrange=lambda columns, context: Arranged(columns),
    hashes_partial_block=True,
)
RECORDS = [{"toy_s": at, "toy_in": 128, "toy_out": 7, "toy_blocks": [1, 2 + at]} for at in range(2)]


@pytest.fixture(autouse=True)
def toy(monkeypatch):
    monkeypatch.setitem(FORMATS, TOY.name, TOY)


def test_it_gives_the_trace_that_mooncake_records_would(load):
    same = [row(128, [1, 2 + at], timestamp=1000 * at, output_length=7) for at in range(2)]
    trace = load(RECORDS)
    assert (trace._origin.format, trace.fingerprint) == ("toy", load(same, block_size=64).fingerprint)


def test_a_bad_record_is_named_or_dropped(load):
    records = [*RECORDS, RECORDS[0] | {"toy_out": -1}]
    with pytest.raises(InputError, match=r"line 3.*toy_out"):
        load(records)
    assert len(load(records, skip_bad=True)) == 2
