"""The `evalkit decode` command."""

from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import race_and_report


@options.with_help(
    panel=None,
    variants=None,
    method="Always batch here.",
    cache="Always shared here.",
    concurrency="Users that send at once; each number is measured.  [default: 1,2,4,8]",
    repeats="How often to measure each.  [default: 3]",
)
@click.command("decode")
@options.race_file
@click.option(
    "--prompt-tokens",
    metavar="N,N",
    callback=options.parse_numbers,
    help="Prompt lengths, by the server's own count.",
)
@options.panel_options
@options.backend_options
@options.measuring_options
def command(as_json: bool, **settings: Any) -> None:
    """Measure token speed on prompts of given lengths.

    All users (-c) send a fresh prompt at once, for the time to first token; then the same prompt
    again, for the decode rate. Answers are free text, capped at 256 tokens. It uses no panel,
    and its method is always batch, with the cache shared.

    \b
    Example, which needs a GPU:
      evalkit decode --backend vllm=http://127.0.0.1:8000 --prompt-tokens 4000,16000 -c 1,8
    """
    race_and_report(lambda: evalkit.decode(**settings), as_json)
