"""What `kvsim show` prints."""

from collections.abc import Mapping
from typing import Any

from kvsim.report.text.console import console, table
from kvsim.report.text.notes import TIMINGS
from kvsim.util.format import setting

_HEADINGS = {
    "serving": "Memory",
    "prefill": "Prefill memory",
    "decode": "Decode memory",
    "host": "Store",
    "disk": "Disk",
}


def render(shown: Mapping[str, Any]) -> str:
    terminal = console()
    with terminal.capture() as captured:
        for part in parts_of(shown):
            terminal.print(part)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def parts_of(shown: Mapping[str, Any]) -> list[Any]:
    parts: list[Any] = [": ".join(filter(None, (shown["name"], shown["description"])))]
    kind, listed = ("rate", shown["rates"]) if shown["rate"] else ("concurrency", shown["concurrencies"])
    if len(listed) > 1:
        others = ", ".join(f"{each:g}" for each in listed)
        parts.append(f"At {kind} {shown[kind]:g}. Its points are {others}; --{kind} picks one.")
    parts += ["", _settings_table(shown)]
    for section in dict.fromkeys(step["section"] for step in shown["arithmetic"]):
        arithmetic = table(_HEADINGS.get(section, f"All {shown['gpus']} GPUs"), "", "", text_columns=3)
        for column in arithmetic.columns[:2]:
            column.no_wrap = True
        arithmetic.columns[1].justify = "right"
        for step in shown["arithmetic"]:
            if step["section"] == section:
                arithmetic.add_row(step["label"], step["result"], step["working"])
        parts += ["", arithmetic]
    parts += ["", f"Timing is {TIMINGS[shown['timing']]}."]
    if shown["estimated"]:
        parts.append(f"Estimated: {', '.join(shown['estimated'])}.")
    switches = {key[9:]: entry["value"] for key, entry in shown["settings"].items() if key[:9] == "switches."}
    for word, state in (("on", True), ("off", False)):
        if names := [name for name, value in switches.items() if value is state]:
            parts.append(f"Switches {word}: {', '.join(names)}.")
    return parts


def _settings_table(shown: Mapping[str, Any]) -> Any:
    settings = table("Setting", "Value", "From", text_columns=3)
    for key, entry in shown["settings"].items():
        value, source = entry["value"], entry["source"]
        if key.startswith("switches.") and source == "default":
            continue
        text = f"{value['name']} (own figures)" if isinstance(value, Mapping) else setting(key, value)
        settings.add_row(key, text, f"{source} (estimate)" if key in shown["estimated"] else source)
    return settings
