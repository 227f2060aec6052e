"""Printing results. Stdout gets the result and nothing else."""

import io
import os
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import click

from evalkit.errors import InputError
from evalkit.text import one_line

if TYPE_CHECKING:
    from evalkit.api.results import Result
    from evalkit.api.runs import Run


def chosen_format(format: str | None, output: str | None, as_json: bool) -> str:
    from evalkit.api.results import format_of

    if as_json and format not in (None, "json"):
        raise InputError(f"--json and --format {format} ask for different things")
    return "json" if as_json else format or (format_of(Path(output)) if output else "text")


def deliver(content: str, output: str | None = None) -> None:
    if output:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        Path(output).write_text(content, encoding="utf-8")
        click.echo(f"Wrote {one_line(output)}", err=True)
        return
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    sys.stdout.write(content)
    sys.stdout.flush()


def show(result: "Result", format: str, output: str | None = None) -> int:
    if format == "text" and not output and sys.stdout.isatty():
        from evalkit.api.results import for_terminal

        colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        width = shutil.get_terminal_size().columns
        deliver(for_terminal(result, width=width, colour=colour))
    else:
        deliver(result.render(format), output)
    return result.exit_code


def race_and_report(race: Callable[[], "Run"], as_json: bool) -> None:
    from evalkit.api.racing import NothingMeasured

    format = "json" if as_json else "text"
    try:
        run = race()
    except NothingMeasured as error:
        show(error.run.report(), format)
        raise
    show(run.report(), format)
    path = one_line(str(run.path))
    click.echo(
        f"\nFor charts and the exact request: evalkit report {path} -o report.html", err=True
    )
