"""The `evalkit reproduce` command."""

from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import chosen_format, ignoring_hangup, show_after_a_run


@click.command("reproduce")
@click.argument("original", metavar="STUDY|RUN|TUNE")
@click.option("--race", metavar="RACE.toml", help="A race file of your own, with the backends.")
@options.backend_options
@options.output_option
@options.resume_option
@click.option(
    "--tolerance",
    type=options.Share(),
    default=0.15,
    show_default=True,
    help="How far a speed-up may be from the original's.",
)
@click.option("--same-hardware", is_flag=True, help="Compare absolute rates too, not only ratios.")
@click.option("--format", type=click.Choice(["text", "json", "md", "html"]), help="[default: text]")
@options.json_option
@options.full_option
def command(format: str | None, as_json: bool, full: bool, **settings: Any) -> int:
    """Rerun a study, a run or a tune on your backends.

    Name your backends as in the original. Its method and concurrencies are used unless you give
    others. None of its commands is run, and none of its addresses is contacted.

    A tune's winner is raced
    against its baseline again. It exits 0 if every claim holds, 1 if any fails, and 3 if some
    could not be decided.

    \b
    Examples, of which the first needs a GPU:
      evalkit reproduce dgx-spark-classification --race race.toml
      evalkit reproduce runs/tune --backend http://127.0.0.1:8080
      evalkit reproduce their-run --backend vllm=http://127.0.0.1:8000
    """
    format = chosen_format(format, None, as_json)
    with ignoring_hangup():
        return show_after_a_run(evalkit.reproduce(**settings), as_json, format, full=full)
