"""The `evalkit init` command."""

import click

from evalkit.stderr import tell
from evalkit.text import one_line


@click.command("init")
@click.argument("folder", default=".", metavar="[DIR]")
@click.option("--study", metavar="NAME", help="Write the race file that reruns this study.")
def command(folder: str, study: str | None) -> None:
    """Write a commented race.toml to edit.

    \b
    Examples:
      evalkit init
      evalkit init spark --study dgx-spark-classification
    """
    from evalkit.api.race_files import write_race_file

    path = write_race_file(folder, study)
    then = f"reproduce {study} --race {path}" if study else f"check {path}"
    tell(one_line(f"Wrote {path}. Read and edit it, then run: evalkit {then}"))
