"""The `evalkit label` command."""

from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import ignoring_hangup, show_after_a_run


@options.with_help(
    panel="Without --use: the panel whose task labels the queue.",
    variants="Without --use: a shape (label-only, prefilled, letter, packed-N) or a task.",
    backends="The server, or `embedded` for the built-in one. Write replicas as URL,URL.",
    concurrency="Requests to send at once.  [default: the run's, or else 8]",
    resume="Keep the answers so far, and ask only for what is new or has failed.",
    min_valid="Exit 1 if fewer of the rows with text get a valid answer.  [default: 0.99]",
    tolerance="The share of labels that may change.  [default: the run's, or else 0.05]",
    queue="With --use: choose the setup as `report --queue N` does.",
    method=None,
    repeats=None,
    warmup=None,
)
@click.command("label")
@click.argument("source", metavar="FILE")
@options.race_file
@options.task_options
@click.option("--limit", type=int, metavar="N", help="Only the first N rows, for a first look.")
@click.option("--use", metavar="RUN", help="Label with the setup that this tune or run chose.")
@click.option(
    "-o", "--output", required=True, metavar="OUT", help="A .csv, .tsv, .jsonl or .parquet file."
)
@click.option(
    "--no-verify",
    "verify",
    flag_value=False,
    default=True,
    help="With --use: do not check the setup on rows of FILE first.",
)
@click.option(
    "--confidence", is_flag=True, help="Add each label's probability among the allowed labels."
)
@click.option(
    "--cascade",
    metavar="student|BACKEND",
    help="Let a classifier trained on the job, or a cheaper backend, label the rows it is sure of.",
)
@options.max_cost_option
@options.limit_options
@click.option(
    "--journal",
    metavar="PATH",
    help="Where answers are saved. Outputs that share one reuse them.  [default: OUT.journal]",
)
@options.resume_option
@options.panel_options
@options.backend_options
@options.queue_options
@options.worker_options
@options.json_option
def command(as_json: bool, **settings: Any) -> int:
    """Label every row of a file.

    FILE is a CSV, TSV, Excel, JSON, JSON Lines or Parquet file, or any other source of `freeze`.
    An OpenAI batch file is sent as it is written. OUT gets the rows, in order and unchanged, with
    the answer beside each. Equal rows are asked once, failed requests are tried again, and a
    stopped job can be resumed.

    With --use, the setup is first checked against the baseline on rows of FILE. If that names a
    race, give the same --min and --max options as you gave `report`, to get the same setup.

    Exits 1 if the setup changes the labels or too few rows are valid, 3 if the check is undecided,
    and 4 if the job stopped.

    \b
    Examples:
      evalkit label queue.csv --text body --labels spam,ok --backend embedded -o labelled.csv
      evalkit label queue.csv race.toml --use runs/tune -o labelled.csv
      evalkit label queue.csv --panel panel --backend embedded -c 4 -o labelled.jsonl
    """
    with ignoring_hangup():
        return show_after_a_run(evalkit.label(**settings), as_json)
