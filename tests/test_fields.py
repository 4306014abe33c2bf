import json
import pickle
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

import kvsim
from kvsim.util.errors import InputError, located
from kvsim.util.fields import Bytes, Count, build, table_parser, to_json


@dataclass(frozen=True)
class Drive:
    size: Bytes
    count: Count = 1


@dataclass(frozen=True)
class Node:
    name: str
    drives: dict[str, Drive]


def test_a_table_is_read_by_its_annotations():
    table = MappingProxyType({"name": "a", "drives": {"fast": {"size": "2 TB"}}})
    assert build(Node, table) == Node("a", {"fast": Drive(2 * 10**12)})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "add drives, name"),
        ([], "expected a table, not []"),
        ({"nmae": "a", "drives": 1}, "unknown key nmae; did you mean name?"),
        ({7: "a"}, "unknown key 7; choose from name, drives"),
        ({"name": 3}, "name: expected text, not 3"),
        ({"name": "a", "drives": {"x": {}}}, "drives: x: add size"),
        ({"name": "a", "drives": {"\udcff": {}}}, "drives: \udcff: add size"),
        ({"\udcff": 1}, "has a key that is not valid text"),
    ],
)
def test_a_fault_is_named_by_its_place(table, message):
    with pytest.raises(InputError) as caught:
        build(Node, table)
    assert str(caught.value) == message


def test_a_parsers_own_bug_is_not_taken_for_bad_input():
    with pytest.raises(ValueError, match="invalid literal") as caught:
        table_parser({"count": int})({"count": "x"})
    assert not isinstance(caught.value, InputError)


def test_an_error_keeps_its_key_and_code_through_places_and_processes():
    with pytest.raises(InputError) as caught, located("a.toml", key="other"), located("tp", key="serving.tp"):
        raise InputError("too many", code="not_modelled")
    error = pickle.loads(pickle.dumps(caught.value))
    assert (str(error), error.reason, error.places) == ("a.toml: tp: too many", "too many", ("a.toml", "tp"))
    assert (error.key, error.code) == ("serving.tp", "not_modelled")


def test_a_warning_points_at_the_users_line():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        kvsim.show("minimax-m2.5-h100", settings={"serving.engram": "host"})
    assert {each.filename for each in caught if each.category is kvsim.KvsimWarning} == {__file__}


def test_json_has_only_what_any_parser_reads():
    value = {
        "numbers": (np.int64(3), np.float32(0.5), np.float64("nan"), float("inf"), np.bool_(True), 1e-7),
        "array": np.array([1.0, np.nan]),
        "table": MappingProxyType({"path": Path("é"), "text": "\udcff", "odd": Path("\udcff")}),
    }
    assert json.loads(to_json(value)) == {
        "numbers": [3, 0.5, None, None, True, 1e-7],
        "array": [1.0, None],
        "table": {"path": "é", "text": "\udcff", "odd": "\udcff"},
    }
