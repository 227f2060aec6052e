"""The `evalkit demo` command."""

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import race_and_report
from evalkit.stderr import tell


@click.command("demo")
@options.output_option
@options.json_option
def command(output: str | None, as_json: bool) -> None:
    """Race four ways to ask a small real model, on this machine's CPU.

    llama.cpp with SmolLM2-135M (a 270 MB download, once) labels 60 short reviews: with a
    rationale, and in three shorter shapes. The report says which of those keep the labels.

    \b
    Example:
      evalkit demo -o runs/demo
    """
    from evalkit import shipped

    tell("Shorter answers are faster, but do they keep the labels? Asking SmolLM2-135M four ways.")
    race_and_report(
        lambda: evalkit.run(
            panel=shipped.panels()["reviews"],  # even where the user has a folder of that name
            backends={"local": "embedded"},
            variants=["label-only", "prefilled", "letter"],
            concurrency=1,
            output=output,
        ),
        as_json,
    )
