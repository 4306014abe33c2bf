import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvsim import InputError
from kvsim.util.units import (
    format_bytes,
    parse_bytes,
    parse_bytes_per_s,
    parse_fraction,
    parse_number,
    parse_seconds,
    parse_whole,
)

PARSERS = (parse_bytes, parse_bytes_per_s, parse_fraction, parse_number, parse_seconds, parse_whole)


@pytest.mark.parametrize(
    ("parse", "expected", "spellings"),
    [
        (parse_bytes, 15 * 10**11, ["1.5TB", "1.5 TB", "1500gb", "1,500 GB", "1.5\xa0TB", 1.5e12, "1.5e12"]),
        (parse_bytes, 180 * 2**30, ["180GiB", "180 gib", "180Gi", "193_273_528_320 bytes"]),
        (parse_bytes, 0, [0, "0", "0TB", 0.0]),
        (parse_bytes_per_s, 50e9, ["50GB/s", "50 gb/s", "50GBps", "400Gb/s", "400gbps", "400 Gbit/s", 5e10]),
        (parse_fraction, 0.93, [0.93, "0.93", "93%", "93 %", ".93"]),
        (parse_seconds, 900, [900, "900s", "15 min", "0.25h", "900000ms"]),
        (parse_whole, 16384, [16384, 16384.0, "16384.0", "16,384", "16_384", " 16384 "]),
    ],
)
def test_spellings_of_one_value(parse, expected, spellings):
    assert [parse(spelling) for spelling in spellings] == [expected] * len(spellings)


@pytest.mark.parametrize(
    ("parse", "values"),
    [
        (parse_bytes, [1500, "1.5", "1,5TB", "1,500 TB", "1.5T", "-1GB", "1.5 TBs", "", "1e99", True, "nan"]),
        (parse_bytes_per_s, [52, 0, "0GB/s", "fast", "52GB/h"]),
        (parse_fraction, [93, "101%", -0.1, "0,93", float("nan"), "0.9x"]),
        (parse_seconds, ["1 fortnight", float("inf"), -1, [1]]),
        (parse_whole, [64.5, "8k", True, None, 10**5000, "1e400"]),
    ],
)
def test_ambiguous_and_broken_values_are_refused(parse, values):
    for value in values:
        with pytest.raises(InputError, match="expected"):
            parse(value)


@given(st.text("0123456789.,_eE+-% kKMGTiBbs/", max_size=12) | st.floats() | st.integers())
def test_any_value_gives_a_number_or_a_clean_error(value):
    for parse in PARSERS:
        try:
            assert 0 <= parse(value) < float("inf")
        except InputError as error:
            assert len(str(error)) < 200


@given(st.integers(10**6, 10**18))
def test_a_printed_size_reads_back(size):
    assert parse_bytes(format_bytes(size)) == pytest.approx(size, rel=1e-3)
