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
    """Compare four ways to ask a small model, on your CPU.

    llama.cpp with SmolLM2-135M (a 270 MB download, once) labels 60 short reviews: with a
    rationale, and in three shorter shapes. The report says which give the same labels.

    \b
    Example:
      evalkit demo -o runs/demo
    """
    from evalkit import shipped

    tell("Shorter answers are faster, but are the labels the same? Asking SmolLM2-135M four ways.")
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
