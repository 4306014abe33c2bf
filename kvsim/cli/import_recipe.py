"""`kvsim import`."""

import shlex
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from kvsim.cli import options
from kvsim.util.format import counted

if TYPE_CHECKING:
    from kvsim.importers.convert import Conversion
    from kvsim.importers.imported import Imported


class _TakesAServerCommand(click.Command):
    """Unknown options belong to a server command that was pasted without quotes."""

    ignore_unknown_options = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """`-h` is no declared option, or click would find it among the letters of `-cc.cudagraph_mode`."""
        own = args.index("--") if "--" in args else len(args)
        return super().parse_args(ctx, ["--help"] if "-h" in args[:own] else args)


@click.command("import", cls=_TakesAServerCommand, context_settings={"help_option_names": ["--help"]})
@click.argument(
    "recipe",
    nargs=-1,
    required=True,
    metavar="RECIPE",
    help="A recipe or a master config, as FILE or FILE:SELECTOR; an engine's launch command;"
    " a file of commands; a compose file or Kubernetes manifest; or a run's folder.",
)
@click.option("--model", metavar="NAME", help="The model, or its config.json, if RECIPE lacks it.")
@click.option("--gpu", metavar="NAME", help="The GPU, if RECIPE lacks it.")
@click.option("--concurrency", metavar="N,N", help="The concurrencies, which also choose among variants.")
@click.option("--recipes", metavar="PATH", help="The folder of a master config's recipes, or the one file.")
@click.option("--log", metavar="FILE", help="The server's or a prefill worker's log, for the true pool.")
@click.option("--decode-log", metavar="FILE", help="A decode worker's log.")
@options.SET
@click.option("--out", metavar="PATH", help="The file to write, or a folder for several scenarios.")
@options.OVERWRITE
def import_recipe(
    recipe: Sequence[str],
    model: str | None,
    gpu: str | None,
    concurrency: str | None,
    recipes: str | None,
    log: str | None,
    decode_log: str | None,
    settings: Sequence[str],
    out: str | None,
    overwrite: bool,
) -> None:
    """Turn an InferenceX or srt-slurm recipe, or a server's command line, into a scenario.

    Prints the scenario. If RECIPE holds several, lists them with their selectors.
    """
    from kvsim.api.import_recipe import convert_and_save
    from kvsim.importers.translate import Request

    source = recipe[0] if len(recipe) == 1 else shlex.join(recipe)
    request = Request(model, gpu, concurrency, recipes, log, decode_log, options.parse_settings(settings))
    conversion = convert_and_save(source, request, out, overwrite)
    if len(conversion.imported) > 1:
        _list(conversion, out)
        return
    (scenario,) = conversion.imported.values()
    for selector, reason in conversion.refused.items():
        _say(f"warning: {selector} is left out: {reason}")
    if out:
        _say("\n".join((*scenario._unused_lines(""), f"Wrote {out}.")))
    else:
        print(scenario, end="")


def _say(text: str) -> None:
    print(text, file=sys.stderr)


def _list(conversion: "Conversion", out: str | None) -> None:
    for selector, scenario in conversion.imported.items():
        print(f"{selector}\n    {_summary(scenario)}")
    for selector, reason in conversion.refused.items():
        print(f"{selector}\n    refused: {reason}")
    count = f"{len(conversion.imported)} scenarios"
    if out:
        _say(f"Wrote {count} to {out}. Each starts with its warnings, and ends with what was not used.")
    else:
        _say(f"{count}. Choose one with FILE:SELECTOR, or write them all with --out DIR.")


def _summary(scenario: "Imported") -> str:
    tables = (scenario, *scenario.get("points", ()))
    parts = sorted({table.get("host", {}).get("backend") for table in tables} - {None}) or ["no tier"]
    if listed := scenario.get("workload", {}).get("concurrency"):
        parts.append(f"concurrency {','.join(map(str, listed))}")
    if count := len(scenario.warnings):
        parts.append(counted(count, "warning"))
    return "; ".join(parts)
