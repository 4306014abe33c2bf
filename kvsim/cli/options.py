"""Arguments and options that several commands share, and their parsers."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import click

from kvsim.util.errors import InputError


class Commands(click.Group):
    """Lists its commands in the order in which they were added, each with its whole first sentence."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            click.echo(ctx.get_help())  # click would print it on standard error, past a pager
            ctx.exit(2)
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.get_short_help_str(200)) for name, each in self.commands.items()])


class _WholeNumber(click.types.IntParamType):
    """Also takes `4.0`, as a script may write it."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        value = re.sub(r"(?<=\d)\.0+\s*$", "", str(value))
        return super().convert(value, param, ctx)


WHOLE_NUMBER = _WholeNumber()


def _load_plugins(context: click.Context, _option: click.Parameter, paths: Sequence[str]) -> None:
    """As the option is parsed, so a command need not read it."""
    if paths:
        from kvsim.config.policies import load_plugin, plugin_files

        context.call_on_close(plugin_files.clear)
        for path in paths:
            load_plugin(path)


SCENARIO_ARGUMENT = click.argument(
    "scenario", metavar="SCENARIO", help="A TOML file, or a preset from `kvsim list`."
)
SCENARIOS_ARGUMENT = click.argument(
    "scenarios",
    nargs=-1,
    required=True,
    metavar="SCENARIO...",
    help="TOML files, or presets from `kvsim list`.",
)
TRACE = click.option(
    "--trace",
    metavar="PATH",
    help="A trace file or folder, or a workload from `kvsim list`, in place of the scenario's.",
)
VARY = click.option(
    "--vary",
    multiple=True,
    metavar="KEY=A,B",
    help="Try each value, as in `host.size=0,1.5TB`. Repeat it for a grid.",
)
THREADS = click.option(
    "--threads", type=WHOLE_NUMBER, metavar="N", help="Runs at once. Default: one for each core."
)
SET = click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Change a setting, as in `host.size=1.5TB`. Repeatable.",
)
PLUGIN = click.option(
    "--plugin",
    multiple=True,
    expose_value=False,
    metavar="FILE",
    callback=_load_plugins,
    help="A Python file with eviction policies of your own. Repeatable.",
)
JSON = click.option("--json", "as_json", is_flag=True, help="Print JSON, and nothing else.")
SKIP_BAD = click.option("--skip-bad", is_flag=True, help="Drop the trace's broken records, and say how many.")
BLOCK_SIZE = click.option(
    "--block-size",
    type=WHOLE_NUMBER,
    metavar="TOKENS",
    help="Tokens for each hash id, where the trace does not settle it.",
)
SEEDS = click.option(
    "--seeds",
    type=WHOLE_NUMBER,
    default=1,
    metavar="N",
    help="Repeat each point on N seeds, and report the mean and the spread.",
)
ENSEMBLE = click.option(
    "--ensemble",
    type=WHOLE_NUMBER,
    metavar="N",
    help="The perturbed runs behind each range. Default: 8; 0 gives no ranges.",
)
SCHEDULER = click.option("--scheduler", metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
GPU_PRICE = click.option(
    "--gpu-price",
    multiple=True,
    metavar="[GPU=]DOLLARS",
    help="For an hour, as in `2.5` or `h100=2`. Default: the catalog's.",
)
DRAM_PRICE = click.option("--dram-price", metavar="DOLLARS", help="For a TB for an hour. Default: 0.30.")
DISK_PRICE = click.option(
    "--disk-price", metavar="DOLLARS", help="For a TB for an hour. Default: from the device's price."
)
OVERWRITE = click.option(
    "--overwrite", is_flag=True, help="Replace what is not this command's own, unedited output."
)


def study_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """The options of `sweep` or `plan`, as the function of that name takes them."""
    return given | {
        "concurrency": joined(given["concurrency"]),
        "rate": joined(given["rate"]),
        "settings": parse_settings(given["settings"]),
        "vary": parse_varied(given["vary"]),
        "gpu_price": parse_named(given["gpu_price"]),
    }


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
