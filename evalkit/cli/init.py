"""`evalkit init`"""

import click

from evalkit.errors import InputError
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
    from pathlib import Path

    from evalkit import files
    from evalkit.record.study import RACE_FILE, read_study

    source = read_study(study).folder if study else Path(__file__).parent
    content, path = files.read_text(source / RACE_FILE), Path(folder) / RACE_FILE
    if path.exists():
        raise InputError(f"{path} already exists, and is left as it is")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    then = f"reproduce {study} --race {path}" if study else f"check {path}"
    click.echo(one_line(f"Wrote {path}. Read and edit it, then run: evalkit {then}"), err=True)
