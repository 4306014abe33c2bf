"""The commands. Each file here imports the library inside its functions, which keeps `--help` quick."""

import sys
from typing import Any

import click

from kvsim import __version__
from kvsim.cli.check import check
from kvsim.cli.compare import calibrate, compare
from kvsim.cli.curve import curve
from kvsim.cli.import_recipe import import_recipe
from kvsim.cli.list import list_names
from kvsim.cli.options import Commands
from kvsim.cli.plan import plan
from kvsim.cli.run import run
from kvsim.cli.show import show
from kvsim.cli.sweep import sweep
from kvsim.cli.trace import trace_commands

INTERRUPTED = 130


class _Interruptible(Commands):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:  # for which click would exit with 1, as a failed check does
            sys.exit(INTERRUPTED)


@click.group(
    cls=_Interruptible,
    commands=[
        run,
        sweep,
        plan,
        check,
        curve,
        compare,
        calibrate,
        show,
        list_names,
        import_recipe,
        trace_commands,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 120},
)
@click.version_option(__version__, message="kvsim %(version)s", help="Print the version.")
def app() -> None:
    """Simulate KV-cache offload for agentic workloads: what does a host DRAM tier buy?

    \b
    Try: kvsim sweep minimax-m2.5-h100 --concurrency 16,32,64 --vary host.size=0,1.5TB
    """
