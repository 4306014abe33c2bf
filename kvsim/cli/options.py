"""Arguments and options that several commands share, and their parsers."""

import re
from collections.abc import Iterable
from typing import Annotated

import typer

from kvsim.util.errors import InputError


def _load_plugins(context: typer.Context, paths: list[str] | None) -> list[str] | None:
    """As the option is parsed, so a command need not read it."""
    if paths:
        from kvsim.config.policies import load_plugin, plugin_files

        context.call_on_close(plugin_files.clear)
        for path in paths:
            load_plugin(path)
    return paths


ScenarioArgument = Annotated[
    str, typer.Argument(metavar="SCENARIO", help="A TOML file, or a preset from `kvsim list`.")
]
ScenariosArgument = Annotated[
    list[str], typer.Argument(metavar="SCENARIO", help="TOML files, or presets from `kvsim list`.")
]
TraceOption = Annotated[
    str | None,
    typer.Option(
        metavar="PATH",
        help="A trace file or folder, or a workload from `kvsim list`, in place of the scenario's.",
    ),
]
VaryOption = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=A,B", help="Try each value, as in `host.size=0,1.5TB`. Repeat it for a grid."),
]
ThreadsOption = Annotated[
    int | None, typer.Option(metavar="N", help="Runs at once. Default: one for each core.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting, as in `host.size=1.5TB`. Repeatable."),
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE",
        callback=_load_plugins,
        help="A Python file with eviction policies of your own. Repeatable.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else.")]
SkipBadOption = Annotated[
    bool, typer.Option("--skip-bad", help="Drop the trace's broken records, and say how many.")
]
BlockSizeOption = Annotated[
    int | None,
    typer.Option(metavar="TOKENS", help="Tokens for each hash id, where the trace does not settle it."),
]
SeedsOption = Annotated[
    int,
    typer.Option(metavar="N", help="Repeat each point on N seeds, and report the mean and the spread."),
]
EnsembleOption = Annotated[
    int | None,
    typer.Option(metavar="N", help="The perturbed runs behind each range. Default: 8; 0 gives no ranges."),
]
SchedulerOption = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
]
GpuPriceOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="[GPU=]DOLLARS", help="For an hour, as in `2.5` or `h100=2`. Default: the catalog's."
    ),
]
DramPriceOption = Annotated[
    str | None, typer.Option(metavar="DOLLARS", help="For a TB for an hour. Default: 0.30.")
]
DiskPriceOption = Annotated[
    str | None,
    typer.Option(metavar="DOLLARS", help="For a TB for an hour. Default: from the device's price."),
]
OverwriteOption = Annotated[
    bool, typer.Option("--overwrite", help="Replace what is not this command's own, unedited output.")
]


def joined(lists: Iterable[str] | None) -> str | None:
    """A list option that is given twice means both lists."""
    return ",".join(lists) if lists else None


def parse_varied(pairs: Iterable[str] | None) -> dict[str, list[str]]:
    """Split each `KEY=A,B`. A value that is itself a list goes in brackets."""
    varied: dict[str, list[str]] = {}
    for pair in pairs or ():
        ((key, text),) = parse_settings([pair], "--vary").items()
        values = [value.strip() for value in re.split(r",(?![^\[]*\])", text)]
        if "" in values:
            raise InputError(f"--vary {pair}: a value is empty; write them as in --vary host.size=0,1.5TB")
        varied.setdefault(key, []).extend(values)
    return varied


def parse_named(texts: Iterable[str] | None) -> dict[str, str]:
    """Split each `NAME=VALUE`, also where commas part several. A bare `VALUE` goes under the empty name."""
    pairs = (part.rpartition("=") for text in texts or () for part in re.split(r",(?=[^,]*=)", text))
    return {name.strip(): value for name, _, value in pairs}


def parse_settings(pairs: Iterable[str] | None, option: str = "--set") -> dict[str, str]:
    """Split each `KEY=VALUE`. Values stay text, since the scenario's schema knows their types."""
    settings = {}
    for pair in pairs or ():
        key, _, value = (part.strip() for part in pair.partition("="))
        if not key or not value:
            raise InputError(f"{option} {pair}: expected KEY=VALUE, as in {option} host.size=1.5TB")
        settings[key] = value
    return settings
