"""The commands. Each file here imports the library inside its functions, which keeps `--help` quick."""

from typing import Annotated

import typer

from kvsim import __version__
from kvsim.cli import check as _check
from kvsim.cli import compare as _compare
from kvsim.cli import curve as _curve
from kvsim.cli import import_recipe as _import
from kvsim.cli import list as _list
from kvsim.cli import plan as _plan
from kvsim.cli import run as _run
from kvsim.cli import show as _show
from kvsim.cli import sweep as _sweep
from kvsim.cli import trace as _trace

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kvsim {__version__}")
        raise typer.Exit


@app.callback()
def _kvsim(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Simulate KV-cache offload for agentic workloads: what does a host DRAM tier buy?

    Try: `kvsim sweep minimax-m2.5-h100 --concurrency 16,32,64 --vary host.size=0,1.5TB`
    """


app.command()(_run.run)
app.command()(_sweep.sweep)
app.command()(_plan.plan)
app.command()(_check.check)
app.command()(_curve.curve)
app.command()(_compare.compare)
app.command()(_compare.calibrate)
app.add_typer(_trace.app, name="trace")

app.command()(_show.show)
app.command("list")(_list.list_names)
# Unknown options belong to a server command that was pasted without quotes.
app.command("import", context_settings={"ignore_unknown_options": True})(_import.import_recipe)
