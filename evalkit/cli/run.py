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
    help="Race only the setup that this chose: on the rows that confirmed it, or on --panel.",
)
@options.panel_options
@click.option(
    "--confidence",
    is_flag=True,
    help="Also race each variant with a confidence for each label: its cost, and its use.",
)
@options.backend_options
@options.arrival_options
@options.max_cost_option
@options.measuring_options
def command(as_json: bool, **settings: Any) -> None:
    """Race backends on a panel, and print the report.

    Flags override the race file. Failed requests and backends are results, so they exit 0.

    \b
    Examples:
      evalkit run --panel panel --backend ollama=http://127.0.0.1:11434 -c 1,4
      evalkit run --panel demo --backend local=embedded -c auto
      evalkit run --panel demo --backend local=embedded --variant label-only
      evalkit run race.toml --rate auto --deadline 2
      evalkit run race.toml -o runs/night --resume
      evalkit run --use runs/tune --backend http://127.0.0.1:8080 -o runs/after
    """
    race_and_report(lambda: evalkit.run(**settings), as_json)
