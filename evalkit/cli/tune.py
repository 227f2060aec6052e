"""The `evalkit tune` command."""

from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import ignoring_hangup, show_after_a_run


@options.with_help(
    variants="Try this shape (label-only, prefilled, letter, packed-N) or task; repeat for "
    "several.  [default: every shape that fits]",
    concurrency="The numbers of requests at once to try.  [default: a search from 4]",
    warmup="Requests to warm the server up.  [default: 1]",
    method=None,
    repeats=None,
)
@click.command("tune")
@options.race_file
@options.task_options
@options.panel_options
@options.backend_options
@click.option(
    "--rows",
    metavar="FILE",
    help="The file that you want labelled, or an OpenAI batch file.  [default: the panel]",
)
@click.option(
    "--budget",
    default="1h",
    show_default=True,
    help="The longest that the tune may take, such as 45m. With --resume, it includes the time so "
    "far.",
)
@options.max_cost_option
@click.option(
    "--keep",
    type=click.Choice(["labels", "accuracy"]),
    default="labels",
    show_default=True,
    help="What must stay the same: the baseline's labels, or its accuracy on the panel.",
)
@click.option(
    "--tolerance",
    type=options.Share(),
    default=0.05,
    show_default=True,
    help="The share of labels that may change, or of accuracy that may be lost.",
)
@click.option(
    "--max-p95",
    type=float,
    metavar="SECONDS",
    help="Accept only setups that give 95% of answers within this.",
)
@options.queue_options
@options.output_option
@options.resume_option
@options.json_option
def command(as_json: bool, **settings: Any) -> int:
    """Find the fastest setup that gives your present labels.

    The baseline is your present setup: the first backend, with your own prompt. tune tries shorter
    answers, other concurrencies and any other backends. It then tests the fastest against the
    baseline, on new rows. It exits 3 if the time or the rows ran out first.

    \b
    Examples:
      evalkit tune --panel support --backend local=embedded --budget 10m
      evalkit tune --rows queue.csv --text body --labels spam,ok --backend http://127.0.0.1:8080
      evalkit tune race.toml --rows queue.csv -o runs/tune
    """
    with ignoring_hangup():
        return show_after_a_run(evalkit.tune(**settings), as_json)
