"""The `evalkit gate` command."""

from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import chosen_format, show


@click.command("gate")
@click.argument("baseline", metavar="TUNE|RUN|PANEL")
@click.argument("candidate", metavar="RUN")
@click.option(
    "--tolerance",
    type=options.Share(),
    help="The share of labels that may change.  [default: a tune's own, or 0.05]",
)
@click.option("--exact", is_flag=True, help="Fail if any item's labels differ at all.")
@click.option(
    "--max-slowdown", type=options.Share(), help="Also fail if the speed drops by more than this."
)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME",
    help="Compare only this backend of the baseline; repeat for several.",
)
@options.destination(["text", "json", "md", "html", "junit"])
def command(format: str | None, output: str | None, as_json: bool, full: bool, **rules: Any) -> int:
    """Check that an upgrade did not change your labels.

    It compares RUN with an earlier tune or run, or with a panel's reference labels. It exits 0 if
    the labels are the same, 1 on a regression, and 3 if there are too few items to tell.

    \b
    Examples:
      evalkit gate runs/before runs/after
      evalkit gate runs/tune runs/after -o gate.xml
      evalkit gate panel runs/after
      evalkit gate runs/before runs/after --max-slowdown 10% --format md
    """
    format = chosen_format(format, output, as_json)
    return show(evalkit.gate(**rules), format, output, full=full)
