"""The `evalkit check` command."""

from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import show


@click.command("check")
@options.race_file
@options.panel_options
@options.backend_options
@options.arrival_options
@options.json_option
def command(as_json: bool, **settings: Any) -> int:
    """Try each backend, and estimate a race's time and cost.

    It checks that the server answers, has the model, enforces a schema, does not think, and fits
    the longest item. It exits 4 if no backend can be used.

    \b
    Example:
      evalkit check race.toml
    """
    return show(evalkit.check(**settings), "json" if as_json else "text")
