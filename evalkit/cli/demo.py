"""`evalkit demo`"""

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import race_and_report
from evalkit.stderr import tell

_BACKENDS = {
    "one-slot": {"url": "embedded", "slots": 1},
    "four-slots": {"url": "embedded", "slots": 4},
}


@click.command("demo")
@options.output_option
@options.json_option
def command(output: str | None, as_json: bool) -> None:
    """Race two small real servers on this machine's CPU.

    Both are llama.cpp with SmolLM2-135M (a 270 MB download, once): one slot against four.
    So small a model shows the tool, not good labels.

    \b
    Example:
      evalkit demo -o runs/demo
    """
    from evalkit import shipped

    panel = shipped.panels()["demo"]  # even where the user has a folder of that name
    tell("SmolLM2-135M is so small a model that it shows the tool, not good labels.")
    race_and_report(
        lambda: evalkit.run(panel=panel, backends=_BACKENDS, concurrency=[1, 4], output=output),
        as_json,
    )
