"""The `evalkit run` command."""

from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import race_and_report


@click.command("run")
@options.race_file
@click.option(
    "--use",
    metavar="TUNE|RUN",
    help="Race only the setup that a tune or run chose, on its own rows or on --panel.",
)
@options.panel_options
@click.option(
    "--confidence",
    is_flag=True,
    help="Also ask for each label's confidence, to measure what that costs and how useful it is.",
)
@options.backend_options
@options.arrival_options
@options.max_cost_option
@options.measuring_options
def command(as_json: bool, **settings: Any) -> None:
    """Compare the speed and labels of backends on a panel.

    This is called a race. Flags override the race file. It exits 0 even if requests or backends
    fail, since that is a result too.

    \b
    Examples:
      evalkit run --panel panel --backend ollama=http://127.0.0.1:11434 -c 1,4
      evalkit run --panel demo --backend local=embedded -c auto
      evalkit run --panel demo --backend local=embedded --variant label-only
      evalkit run race.toml --rate auto --deadline 2
      evalkit run race.toml -o runs/night --resume
      evalkit run --use runs/tune --backend http://127.0.0.1:8080 -o runs/after
    """
    earlier = None if settings["panel"] else settings["use"]  # which has the same items
    race_and_report(lambda: evalkit.run(**settings), as_json, gate_against=earlier)
