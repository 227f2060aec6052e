"""The `evalkit freeze` command."""

from typing import Any

import click

from evalkit.cli.options import task_options
from evalkit.stderr import tell


@click.command("freeze")
@click.argument("source")
@click.option("-o", "--output", required=True, metavar="PANEL", help="The folder to write.")
@click.option(
    "--text",
    multiple=True,
    metavar="COL",
    help="A column to classify; repeat it for several. An OpenAI batch file needs none.",
)
@task_options
@click.option(
    "--label",
    multiple=True,
    metavar="COL",
    help="A column of right answers, for measuring accuracy; repeat it for several.",
)
@click.option(
    "--label-separator", metavar="S", help="What separates the labels in a cell that has several."
)
@click.option("--id", metavar="COL", help="A column of unique ids.  [default: made from the text]")
@click.option(
    "--raters",
    metavar="COL,COL",
    help="Columns of ratings: an item is contested where they disagree, else clear.",
)
@click.option(
    "--stratum", metavar="COL", help="A column of groups, to draw from evenly and report on apart."
)
@click.option("--size", metavar="N|all", help="How many items.  [default: 200 to 350, or all]")
@click.option(
    "--sampling",
    type=click.Choice(["balanced", "proportional"]),
    help="Equal numbers of each label and stratum, or the source's mix.  [default: balanced; "
    "without --size, further items of the common labels]",
)
@click.option("--seed", default=0, show_default=True, help="Another seed gives another draw.")
@click.option(
    "--encoding", metavar="NAME", help="A text file's encoding, such as cp1252.  [default: UTF-8]"
)
@click.option(
    "--sheet", metavar="NAME", help="A workbook's sheet.  [default: the first with the columns]"
)
@click.option("--no-header", is_flag=True, help="The first row is data; give columns by position.")
@click.option("--split", metavar="NAME", help="A data set's split, such as test.")
@click.option("--revision", metavar="REV", help="The hub branch, tag or commit to read.")
@click.option("--schema", metavar="FILE", help="Your own JSON Schema for the answer.")
@click.option(
    "--label-path",
    metavar="PATH",
    help="Where your schema has the label, such as verdict.kind.  [default: label]",
)
@click.option("--credit", metavar="TEXT", help="Who made and labelled the data; kept in the panel.")
@click.option("--json", "as_json", is_flag=True, help="Print the digest and the counts as JSON.")
def command(size: str | None, no_header: bool, as_json: bool, **options: Any) -> None:
    """Draw a panel: a fixed sample of your data to test on.

    SOURCE is a CSV, TSV, XLSX, JSON, JSONL, Parquet or fastText file, which may be compressed; a
    folder of text files for each class; a folder saved by `datasets`; or a hub data set
    (owner/name, or owner/name:config). COL is a column's name in any case, or its position counted
    from 0. The same rows and seed give the same panel, in any order and any format.

    \b
    Examples, of which the last needs to reach the Hugging Face hub:
      evalkit freeze reviews.csv --text review --label sentiment -o panel
      evalkit freeze calls.xlsx --text question --text answer --label gold \\
          --raters ann,bob --size 60 -o panel
      evalkit freeze requests.jsonl -o panel
      evalkit freeze fancyzhx/ag_news --split test --text text --label label -o panel
    """
    import json

    from evalkit.api.panels import FreezeResult

    options["size"] = int(size) if size and size.isdecimal() else size
    frozen = FreezeResult(header=not no_header, **options)
    (tell if as_json else click.echo)(frozen)
    for warning in frozen.warnings:
        tell(f"Warning: {warning}")
    if as_json:
        click.echo(json.dumps(frozen.to_dict(), indent=2))
