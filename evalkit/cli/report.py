"""The `evalkit report` command."""

from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import chosen_format, show, write_output
from evalkit.errors import InputError
from evalkit.stderr import tell


@click.command("report")
@click.argument("sources", nargs=-1, required=True, metavar="RUN|STUDY...")
@options.destination(["text", "json", "csv", "md", "html", "python"])
@click.option(
    "--history",
    is_flag=True,
    help="Put the runs in order of time, and gate each against the first.",
)
@click.option(
    "--responses",
    is_flag=True,
    help="List every answer, with its item's text, in place of the report.",
)
@click.option("--charts", metavar="FOLDER", help="Also write each chart as PNG and SVG.")
@options.limit_options
def command(
    sources: tuple[str, ...],
    format: str | None,
    output: str | None,
    as_json: bool,
    full: bool,
    history: bool,
    responses: bool,
    charts: str | None,
    **limits: Any,
) -> None:
    """Report on stored runs. It needs no server.

    Several runs of one panel are joined. It recommends the fastest setup that gives the baseline's
    labels and meets your limits.

    \b
    Examples:
      evalkit report runs/night --queue 500000 --max-p95 30
      evalkit report runs/ollama runs/vllm -o report.html
      evalkit report runs/night -o label.py
      evalkit report runs/tune runs/week-* --history -o history.html
      evalkit report dgx-spark-classification
    """
    format = chosen_format(format, output, as_json)
    if responses and not charts and any(value is not None for value in limits.values()):
        raise InputError("--responses lists every answer, so it takes no --queue or limit")
    if responses and history:
        raise InputError("--responses and --history ask for different things")
    if responses:
        from evalkit.api.runs import list_responses

        write_output(list_responses(sources, format), output)
    if charts or not responses:
        report = evalkit.make_report(*sources, history=history, **limits)
        if charts:
            tell(f"Wrote {len(report.save_charts(charts))} chart files")
        if not responses:
            show(report, format, output, full=full)
