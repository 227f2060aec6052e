"""The commands. Each declares its options and calls the Python API."""

from contextlib import suppress
from typing import Any

import click

import evalkit
from evalkit.cli import options
from evalkit.cli.output import (
    chosen_format,
    ignoring_hangup,
    race_and_report,
    show,
    show_after_a_run,
    write_output,
)
from evalkit.errors import InputError
from evalkit.stderr import tell
from evalkit.text import one_line


@click.command()
@options.output_option
@options.json_option
def demo(output: str | None, as_json: bool) -> None:
    """Compare four ways to ask a small model, on your CPU.

    llama.cpp with SmolLM2-135M (a 270 MB download, once) labels 60 short reviews: with a
    rationale, and in three shorter shapes. The report says which give the same labels.

    \b
    Example:
      evalkit demo -o runs/demo
    """
    from evalkit.files import shipped_panels

    tell("Shorter answers are faster, but are the labels the same? Asking SmolLM2-135M four ways.")
    race_and_report(
        lambda: evalkit.run(
            panel=shipped_panels()["reviews"],  # even where the user has a folder of that name
            backends={"local": "embedded"},
            variants=["label-only", "prefilled", "letter"],
            concurrency=1,
            output=output,
        ),
        as_json,
    )


@click.command()
@click.argument("source")
@click.option("-o", "--output", required=True, metavar="PANEL", help="The folder to write.")
@click.option(
    "--text",
    multiple=True,
    metavar="COL",
    help="A column to classify; repeat it for several. An OpenAI batch file needs none.",
)
@options.task_options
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
@options.file_options
@click.option("--revision", metavar="REV", help="The hub branch, tag or commit to read.")
@click.option("--schema", metavar="FILE", help="Your own JSON Schema for the answer.")
@click.option(
    "--label-path",
    metavar="PATH",
    help="Where your schema has the label, such as verdict.kind.  [default: label]",
)
@click.option("--credit", metavar="TEXT", help="Who made and labelled the data; kept in the panel.")
@click.option("--json", "as_json", is_flag=True, help="Print the digest and the counts as JSON.")
def freeze(size: str | None, as_json: bool, **settings: Any) -> None:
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

    from evalkit.data.freeze.steps import freeze_panel
    from evalkit.render.panel import summary_json, summary_text

    settings["size"] = int(size) if size and size.isdecimal() else size
    frozen = freeze_panel(**settings)
    if as_json:
        tell(summary_text(frozen))
    else:
        click.echo(summary_text(frozen))
    for warning in frozen.warnings:
        tell(f"Warning: {warning}")
    if as_json:
        click.echo(json.dumps(summary_json(frozen), indent=2))


@click.command()
@click.argument("folder", default=".", metavar="[DIR]")
@click.option("--study", metavar="NAME", help="Write the race file that reruns this study.")
def init(folder: str, study: str | None) -> None:
    """Write a commented race.toml to edit.

    \b
    Examples:
      evalkit init
      evalkit init spark --study dgx-spark-classification
    """
    from evalkit.api.racing import write_race_file

    path = write_race_file(folder, study)
    then = f"reproduce {study} --race {path}" if study else f"check {path}"
    tell(one_line(f"Wrote {path}. Read and edit it, then run: evalkit {then}"))


@click.command()
@options.race_file
@options.panel_options
@options.backend_options
@options.arrival_options
@options.json_option
def check(as_json: bool, **settings: Any) -> int:
    """Try each backend, and estimate a race's time and cost.

    It checks that the server answers, has the model, enforces a schema, does not think, and fits
    the longest item. It exits 4 if no backend can be used.

    \b
    Example:
      evalkit check race.toml
    """
    return show(evalkit.check(**settings), "json" if as_json else "text")


@click.command()
@options.race_file
@click.option(
    "--use",
    metavar="TUNE|RUN",
    help="Race only the setup that a tune or run chose, on its own rows or on --panel.",
)
@options.panel_options
@click.option(
    "--answers",
    multiple=True,
    metavar="NAME=FILE[:COLUMN]",
    help="Score answers that were made elsewhere, as a backend that comes before the live ones. "
    "FILE has `id`, `reply` or `label`, and perhaps `run`; or it is an OpenAI batch's output.",
)
@click.option(
    "--prompt",
    multiple=True,
    metavar="TEXT",
    help="Also race the panel's task with this instruction; repeat it for several.",
)
@click.option(
    "--confidence",
    is_flag=True,
    help="Also ask for each label's confidence, to measure what that costs and how useful it is.",
)
@options.backend_options
@options.arrival_options
@options.max_cost_option
@options.measuring_options
def run(as_json: bool, **settings: Any) -> None:
    """Compare the speed and labels of backends on a panel.

    This is called a race. Flags override the race file. It exits 0 even if requests or backends
    fail, since that is a result too.

    \b
    Examples:
      evalkit run --panel panel --backend ollama=http://127.0.0.1:11434 -c 1,4
      evalkit run --panel demo --backend local=embedded -c auto
      evalkit run --panel demo --backend local=embedded --variant label-only
      evalkit run --panel panel --answers old=labels.csv:topic --backend new=embedded
      evalkit run race.toml --rate auto --deadline 2
      evalkit run race.toml -o runs/night --resume
      evalkit run --use runs/tune --backend http://127.0.0.1:8080 -o runs/after
    """
    earlier = None if settings["panel"] else settings["use"]  # which has the same items
    race_and_report(lambda: evalkit.run(**settings), as_json, gate_against=earlier)


@options.with_help(
    variants="Try this shape (stop-early, label-only, prefilled, letter, packed-N) or task; "
    "repeat for "
    "several.  [default: every shape that fits]",
    concurrency="The numbers of requests at once to try.  [default: a search from 4]",
    warmup="Requests to warm the server up.  [default: 1]",
    method=None,
    repeats=None,
)
@click.command()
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
@options.max_p95_option
@options.queue_options
@options.output_option
@options.resume_option
@options.json_option
def tune(as_json: bool, **settings: Any) -> int:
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


@options.with_help(
    panel="Without --use: the panel whose task labels the queue.",
    variants="Without --use: a shape, as for `run`, or a task. With --tolerance: the shape to try.",
    backends="The server, or `embedded` for the built-in one. Write replicas as URL,URL.",
    concurrency="Requests to send at once.  [default: the run's, or else auto, which adjusts it]",
    resume="Keep the answers so far, and ask only for what is new or has failed.",
    min_valid="Exit 1 if fewer of the rows with text get a valid answer.  [default: 0.99]",
    tolerance="The share of labels that may change. Without --use or --cascade, the job finds and "
    "uses the fastest way within it.  [default: the run's; 0.05 for a cascade; or else no search]",
    queue="With --use: choose the setup as `report --queue N` does.",
    method=None,
    repeats=None,
    warmup=None,
)
@click.command()
@click.argument("source", metavar="FILE")
@options.race_file
@options.task_options
@click.option("--limit", type=int, metavar="N", help="Only the first N rows, for a first look.")
@click.option("--use", metavar="RUN", help="Label with the setup that this tune or run chose.")
@click.option(
    "-o",
    "--output",
    metavar="OUT",
    help="A .csv, .tsv, .jsonl, .parquet or .xlsx file.",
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
    metavar="student|BACKEND[:decision]",
    help="Let a classifier trained on the job, or a cheaper backend, label the rows it is sure of.",
)
@options.max_cost_option
@click.option("--dry-run", is_flag=True, help="Only estimate the requests, tokens and cost.")
@click.option(
    "--batch", is_flag=True, help="Use the provider's batch route, at about half the price."
)
@click.option("--cancel", is_flag=True, help="With --batch: cancel the job's open batches.")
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
def label(as_json: bool, **settings: Any) -> int:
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
      evalkit label queue.csv --panel panel --backend embedded --tolerance 5% -o labelled.csv
      evalkit label queue.csv race.toml --use runs/tune -o labelled.csv
      evalkit label queue.csv --panel panel --backend embedded -c 4 -o labelled.jsonl
    """
    if not settings["output"] and not settings["dry_run"]:
        raise click.UsageError("Missing option '-o' / '--output'.")
    with ignoring_hangup():
        return show_after_a_run(evalkit.label(**settings), as_json)


@options.with_help(labels="Without a journal: the labels, if the model did not give them all.")
@click.command()
@click.argument("labelled", metavar="LABELLED")
@click.option("-o", "--output", metavar="SHEET", help="Draw rows into this .xlsx or .csv file.")
@click.option("--random", default=200, show_default=True, metavar="N", help="Random rows to draw.")
@click.option(
    "--unsure",
    default=0,
    metavar="N",
    help="Also draw the N least sure rows. They are corrected, but are in no estimate.",
)
@click.option("--seed", default=0, help="Another number draws other rows.")
@click.option("--checked", metavar="SHEET", help="Read this sheet back, and keep its labels.")
@click.option("--panel", metavar="NEW", help="With --checked: make a panel of the random rows.")
@click.option("--report", metavar="FILE", help="Also write the result as .html, .md or .json.")
@click.option("--encoding", metavar="NAME", help="Of a checked CSV that is not UTF-8.")
@click.option("--journal", metavar="PATH", help="The job's journal.  [default: LABELLED.journal]")
@click.option("--text", multiple=True, metavar="COL", help="Without a journal: a text column.")
@options.labels_option
@click.option("--full", is_flag=True, help="Print every label and wrong row.")
@options.json_option
def review(as_json: bool, full: bool, report: str | None, **settings: Any) -> int:
    """Measure how right a labelled file is, by a sample that a person checks.

    First draw a sheet with -o. Once its column checked_label is filled in, give it as --checked.
    That gives the accuracy, each label's corrected share, and the wrong rows. The reviewer's labels
    go into LABELLED, and are kept by `label --resume`.

    \b
    Examples:
      evalkit review labelled.csv -o sheet.xlsx
      evalkit review labelled.csv --checked sheet.xlsx --panel gold --report review.html
    """
    if not settings["output"] and not settings["checked"]:
        raise InputError("give -o SHEET to draw rows, or --checked SHEET to read them back")
    format = chosen_format(None, report, False)
    if format not in ("text", "json", "md", "html"):
        raise InputError("end the name of --report in .html, .md, .json or .txt")
    result = evalkit.review(**settings)
    if report:
        show(result, format, report, full=True)
    return show_after_a_run(result, as_json, full=full)


@click.command()
@click.argument("sources", nargs=-1, required=True, metavar="RUN|STUDY...")
@options.destination(["text", "json", "csv", "md", "html", "python"])
@click.option(
    "--history",
    is_flag=True,
    help="Put the runs in order of time, and gate each against the first.",
)
@click.option(
    "--responses",
    is_flag=True,
    help="List every answer, with its item's text, in place of the report.",
)
@click.option("--charts", metavar="FOLDER", help="Also write each chart as PNG and SVG.")
@options.with_text_option
@options.limit_options
def report(
    sources: tuple[str, ...],
    format: str | None,
    output: str | None,
    as_json: bool,
    full: bool,
    history: bool,
    responses: bool,
    charts: str | None,
    with_text: bool,
    **limits: Any,
) -> None:
    """Report on stored runs. It needs no server.

    Several runs of one panel are joined. It recommends the fastest setup that gives the baseline's
    labels and meets your limits.

    \b
    Examples:
      evalkit report runs/night --queue 500000 --max-p95 30
      evalkit report runs/ollama runs/vllm -o report.html
      evalkit report runs/night -o label.py
      evalkit report runs/tune runs/week-* --history -o history.html
      evalkit report dgx-spark-classification
    """
    format = chosen_format(format, output, as_json)
    if responses and not charts and any(value is not None for value in limits.values()):
        raise InputError("--responses lists every answer, so it takes no --queue or limit")
    if responses and history:
        raise InputError("--responses and --history ask for different things")
    if responses:
        from evalkit.api.runs import list_responses

        write_output(list_responses(sources, format), output)
    if charts or not responses:
        report = evalkit.make_report(*sources, history=history, with_text=with_text, **limits)
        if charts:
            tell(f"Wrote {len(report.save_charts(charts))} chart files")
        if not responses:
            show(report, format, output, full=full)


@click.command()
@click.argument("baseline", metavar="TUNE|RUN|PANEL")
@click.argument("candidate", metavar="RUN")
@click.option(
    "--tolerance",
    type=options.Share(),
    help="The share of labels that may change.  [default: a tune's own, or 0.05]",
)
@click.option("--exact", is_flag=True, help="Fail if any item's labels differ at all.")
@click.option(
    "--max-slowdown", type=options.Share(), help="Also fail if the speed drops by more than this."
)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME",
    help="Compare only this backend of the baseline; repeat for several.",
)
@options.destination(["text", "json", "md", "html", "junit"])
@options.with_text_option
def gate(format: str | None, output: str | None, as_json: bool, full: bool, **rules: Any) -> int:
    """Check that an upgrade did not change your labels.

    It compares RUN with an earlier tune or run, or with a panel's reference labels. It exits 0 if
    the labels are the same, 1 on a regression, and 3 if there are too few items to tell.

    \b
    Examples:
      evalkit gate runs/before runs/after
      evalkit gate runs/tune runs/after -o gate.xml
      evalkit gate panel runs/after
      evalkit gate runs/before runs/after --max-slowdown 10% --format md
    """
    format = chosen_format(format, output, as_json)
    return show(evalkit.gate(**rules), format, output, full=full)


@options.with_help(
    panel=None,
    variants=None,
    max_tokens=None,
    context=None,
    method="Always batch here.",
    cache="Always shared here.",
    concurrency="Users that send at once; each number is measured.  [default: 1,2,4,8]",
    repeats="How often to measure each.  [default: 3]",
)
@click.command()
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
def decode(as_json: bool, **settings: Any) -> None:
    """Measure token speed on prompts of given lengths.

    All users (-c) send a fresh prompt at once, for the time to first token; then the same prompt
    again, for the decode rate. Answers are free text, capped at 256 tokens. It uses no panel,
    and its method is always batch, with the cache shared.

    \b
    Example, which needs a GPU:
      evalkit decode --backend vllm=http://127.0.0.1:8000 --prompt-tokens 4000,16000 -c 1,8
    """
    race_and_report(lambda: evalkit.decode(**settings), as_json)


@click.command()
@click.argument("original", metavar="STUDY|RUN|TUNE")
@click.option("--race", metavar="RACE.toml", help="A race file of your own, with the backends.")
@click.option(
    "--data", metavar="DIR", help="The folder with a study's published items and answers."
)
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
def reproduce(format: str | None, as_json: bool, full: bool, **settings: Any) -> int:
    """Rerun a study, a run or a tune on your backends.

    Name your backends as in the original. Its method and concurrencies are used unless you give
    others. None of its commands is run, and none of its addresses is contacted.

    A study that published each answer is checked against those first, and needs no backend.
    A tune's winner is raced against its baseline again. It exits 0 if every claim holds, 1 if any
    fails, and 3 if some could not be decided.

    \b
    Examples, of which the first needs a GPU:
      evalkit reproduce dgx-spark-classification --race race.toml
      evalkit reproduce gpt-4o-stability --data stability
      evalkit reproduce runs/tune --backend http://127.0.0.1:8080
      evalkit reproduce their-run --backend vllm=http://127.0.0.1:8000
    """
    format = chosen_format(format, None, as_json)
    with ignoring_hangup():
        return show_after_a_run(evalkit.reproduce(**settings), as_json, format, full=full)


_SECONDS = click.FloatRange(0, 86_400)


def _parse_slowdown(
    ctx: click.Context, param: click.Parameter, text: str | None
) -> dict[int, float]:
    """Parse --slowdown's LOAD:FACTOR pairs into a factor for each load."""
    if not text:
        return {}
    with suppress(ValueError):
        pairs = (part.split(":") for part in text.split(","))
        table = {int(load): float(factor) for load, factor in pairs}
        if all(0 < factor < 1e6 for factor in table.values()):
            return table
    raise InputError(f"write --slowdown as LOAD:FACTOR pairs, like 2:1.1,8:1.5, not {text!r}")


def _parse_outage(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    """Parse --outage's AFTER:SECONDS into a pair of seconds, or None if it is not given."""
    if text is None:
        return None
    with suppress(ValueError):
        after_s, away_s = map(float, text.split(":"))
        if after_s >= 0 and away_s > 0:
            return after_s, away_s
    raise InputError(f"write --outage as AFTER:SECONDS, like 5:4, not {text!r}")


@click.command(context_settings={"show_default": True})
@click.option("--port", type=click.IntRange(0, 65_535), required=True, help="0 picks a free one.")
@click.option("--slots", type=click.IntRange(1), default=8, help="Served at once; the rest wait.")
@click.option("--first-token", "first_token_s", type=_SECONDS, default=0.2, metavar="SECONDS")
@click.option(
    "--per-word",
    "word_s",
    type=_SECONDS,
    default=0.0,
    metavar="SECONDS",
    help="Added to the first token's time, for each word of the user message.",
)
@click.option("--tokens", type=click.IntRange(1, 100_000), default=88, help="One in each chunk.")
@click.option("--gap", "gap_s", type=_SECONDS, default=0.02, metavar="SECONDS", help="Per token.")
@click.option(
    "--slowdown",
    metavar="LOAD:FACTOR,...",
    callback=_parse_slowdown,
    help="A reply that starts with at least LOAD being served takes FACTOR times as long.",
)
@click.option(
    "--prefix-first", is_flag=True, help="Waiting prompts with a cached opening go first."
)
@click.option(
    "--outage",
    metavar="AFTER:SECONDS",
    callback=_parse_outage,
    help="Go away for SECONDS, from AFTER seconds after the first chat request.",
)
@click.option("--label-seed", default=0, help="Another seed gives other labels.")
@click.option("--flip-share", type=options.Share(), default=0.0, help="Labels flipped by chance.")
@click.option("--invalid-share", type=options.Share(), default=0.0, help="Answers of broken JSON.")
@click.option("--model", default="simulated", help="The name that it lists.")
@click.option("--lifetime", type=_SECONDS, default=3600, metavar="SECONDS", help="Then it stops.")
def simulate(port: int, lifetime: float, **behaviour: Any) -> None:
    """Serve made-up answers with known timings, for tests.

    It is OpenAI-compatible, listens on loopback, and prints its address. A reply takes the
    first-token time plus a gap for each further token. GET /timings gives its own record.

    \b
    Example:
      evalkit simulate --port 8099 --slots 4 --first-token 0.05 --gap 0.002
    """
    import asyncio

    from evalkit import clock
    from evalkit.execution.scheduler import allow_connections
    from evalkit.servers.simulator import Behaviour, Simulator

    with suppress(InputError):  # the limit matters only if that many clients come
        allow_connections(2 * behaviour["slots"])

    async def serve() -> None:
        async with Simulator(Behaviour(**behaviour)).listening(port) as url:
            click.echo(f"SIMULATED server at {url}")
            await asyncio.sleep(lifetime)

    clock.run(serve())


_PATHS = {"source", "sources", "race", "output", "panel", "rows", "labels", "use", "journal"}
_PATHS |= {"schema", "baseline", "candidate", "original", "labelled", "checked", "report"}


def _with_file_completion(command: click.Command) -> click.Command:
    """Mark the parameters that are paths, so that a shell completes file names."""
    for param in command.params:
        if param.name in _PATHS and param.type is click.STRING:
            param.type = click.Path(readable=False)
    return command


_IN_ORDER = (
    demo,
    freeze,
    init,
    check,
    run,
    tune,
    label,
    review,
    report,
    gate,
    decode,
    reproduce,
    simulate,
)
COMMANDS = [_with_file_completion(command) for command in _IN_ORDER]
