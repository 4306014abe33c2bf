"""A check as JUnit XML, which CI servers display."""

import re
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from kvsim.report.text.check import describe_drift

if TYPE_CHECKING:
    from kvsim.api.check_result import Check

_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def junit_xml(check: "Check") -> str:
    counts = {
        "tests": str(len(check._points)),
        "failures": str(sum(not point.passed for point in check._points)),
        "errors": "0",
    }
    root = Element("testsuites", counts)
    suite = SubElement(root, "testsuite", counts, name="kvsim check")
    for point in check._points:
        case = SubElement(suite, "testcase", classname=point.cell.name, name=str(point.cell))
        if lines := [*point.faults, *map(describe_drift, point.drifts)]:
            SubElement(case, "failure", message=lines[0]).text = "\n".join([*lines, *point.changes])
    indent(root)
    return (
        f'<?xml version="1.0" encoding="utf-8"?>\n{_NOT_XML.sub("?", tostring(root, encoding="unicode"))}\n'
    )
