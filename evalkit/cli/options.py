"""Options that several verbs share."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

from evalkit.errors import InputError

F = TypeVar("F", bound=Callable[..., Any])


def combine_options(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Combine several option decorators into one, keeping their order."""

    def apply(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


class Share(click.ParamType[float]):
    """A parameter between 0 and 1, written like 0.05 or 5%."""

    name = "share"

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> float:
        text = str(value).strip()
        try:
            share = float(text.removesuffix("%"))
        except ValueError:
            share = -1
        if text.endswith("%"):
            share /= 100
        if not 0 <= share <= 1:
            self.fail(f"{text!r} is not a share: write it like 0.05 or 5%", param, ctx)
        return share


def parse_numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    """Parse a list of positive whole numbers; for the concurrency, also `auto`."""
    if text is None or (text.lower() == "auto" and param.name == "concurrency"):
        return text and "auto"
    parts = text.replace(",", " ").split()
    if not parts or not all(part.isdecimal() and int(part) for part in parts):
        raise InputError(f"{param.opts[-1]} takes whole numbers from 1, like 1,2,4, not {text!r}")
    return [int(part) for part in parts]


def _parse_rates(ctx: click.Context, param: click.Parameter, text: str | None) -> object:
    """Parse --rate into a list of rates, or `auto`."""
    if text is None or text.lower() == "auto":
        return text and "auto"
    parts = text.replace(",", " ").split()
    if not parts or not all(re.fullmatch(r"\d*\.?\d+", part) and float(part) for part in parts):
        raise InputError(f"--rate takes requests a second, like 0.5,2,8, or auto, not {text!r}")
    return [float(part) for part in parts]


def _parse_by_backend(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> object:
    """Parse [NAME=]VALUE options by backend name. The key None is for every other backend."""
    values: dict[str | None, str] = {}
    for text in given:
        name, _, value = text.partition("=")
        if value.strip("="):
            values[name] = value
        else:
            values[None] = text
    return values or None


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
race_file = click.argument("race", required=False, metavar="[RACE.toml]")
output_option = click.option(
    "-o", "--output", metavar="RUN", help="The folder to write.  [default: runs/DATE-TIME]"
)
with_text_option = click.option(
    "--with-text", is_flag=True, help="Quote the rows of your queue, which are otherwise left out."
)
resume_option = click.option("--resume", is_flag=True, help="Continue the run in the -o folder.")
max_cost_option = click.option(
    "--max-cost",
    type=float,
    metavar="AMOUNT",
    help="Stop before it could cost more, by --price or the race file's prices. It counts what "
    "was spent before a --resume.",
)
backend_options = combine_options(
    click.option(
        "--backend",
        "backends",
        multiple=True,
        metavar="[NAME=]URL",
        help="A server, or `embedded` for the built-in one; repeat for several. The first is the "
        "baseline.",
    ),
    click.option(
        "--model",
        multiple=True,
        metavar="[NAME=]M",
        callback=_parse_by_backend,
        help="The model, for every backend or for one.  [default: the server's only one]",
    ),
    click.option(
        "--api-key-env",
        multiple=True,
        metavar="[NAME=]VARIABLE",
        callback=_parse_by_backend,
        help="The environment variable that holds the API key.",
    ),
    click.option(
        "--price",
        multiple=True,
        metavar="[NAME=]IN,OUT",
        callback=_parse_by_backend,
        help="The price of a million input tokens and of a million output tokens.",
    ),
    click.option(
        "-c",
        "--concurrency",
        metavar="N,N|auto",
        callback=parse_numbers,
        help="Requests to send at once; each number is measured.  [default: 1,2,4,8]",
    ),
    click.option(
        "--repeats",
        type=int,
        metavar="N",
        help="How often to send the panel to each setup.  [default: 3]",
    ),
    click.option(
        "--warmup", type=int, metavar="N", help="Requests to warm a server up.  [default: 3]"
    ),
    click.option(
        "--timeout",
        type=float,
        metavar="SECONDS",
        help="The longest that one request may take.  [default: 1800]",
    ),
)
panel_options = combine_options(
    click.option(
        "--panel",
        metavar="PATH|NAME",
        help="A folder from `freeze`, or a shipped panel: demo, reviews, support or "
        "earnings-evasion.",
    ),
    click.option(
        "--variant",
        "variants",
        multiple=True,
        metavar="SHAPE|NAME=TASK.toml",
        help="Also race a shape (stop-early, label-only, prefilled, letter, packed-N, decision), "
        "the test shuffled, or a task of your own; repeat for several.",
    ),
    click.option(
        "--max-tokens",
        type=click.IntRange(1),
        metavar="N",
        help="The cap on an answer, with any thinking.  [default: the task's]",
    ),
    click.option(
        "--context",
        type=click.IntRange(1),
        metavar="N",
        help="The context for Ollama or the embedded server, in tokens.  [default: the task's]",
    ),
    click.option(
        "--method",
        type=click.Choice(["steady", "batch"]),
        help="steady measures a long queue's rate. batch times the panel alone, with fewer "
        "requests.  [default: steady]",
    ),
    click.option(
        "--cache",
        type=click.Choice(["shared", "off"]),
        help="Whether the server may cache the rubric (the system message).  [default: shared]",
    ),
)


def _read_labels(context: click.Context, _: click.Parameter, options: tuple[str, ...]) -> object:
    if context.resilient_parsing or not options:
        return None
    from evalkit.data.labels import read_options

    return read_options(options)


labels_option = click.option(
    "--labels",
    metavar="A,B,C|FILE",
    multiple=True,
    callback=_read_labels,
    help="Ask for one of these labels. A file has the column label, and perhaps description. "
    "For several fields, repeat it as NAME=A,B,C.",
)
task_options = combine_options(
    labels_option,
    click.option(
        "--prompt",
        metavar="TEXT",
        help="With --labels: your instruction, which comes before the list of labels.",
    ),
)
arrival_options = combine_options(
    click.option(
        "--rate",
        metavar="R,R|auto",
        callback=_parse_rates,
        help="Live traffic: random arrivals a second, in place of a concurrency.",
    ),
    click.option(
        "--deadline",
        type=float,
        metavar="SECONDS",
        help="An answer is on time if it comes within this.",
    ),
    click.option(
        "--on-time", type=Share(), help="The share that must be on time.  [default: 0.95]"
    ),
)
file_options = combine_options(
    click.option(
        "--no-header",
        "header",
        flag_value=False,
        default=True,
        help="The first row is data; give columns by position.",
    ),
    click.option(
        "--encoding",
        metavar="NAME",
        help="A text file's encoding, such as cp1252.  [default: UTF-8]",
    ),
    click.option(
        "--sheet", metavar="NAME", help="A workbook's sheet.  [default: the first with the columns]"
    ),
    click.option("--split", metavar="NAME", help="A data set's split, such as test."),
)
queue_options = combine_options(
    click.option(
        "--text",
        multiple=True,
        metavar="COL",
        help="A column to classify; repeat it for several.  [default: text, or the panel's "
        "columns]",
    ),
    file_options,
)
worker_options = combine_options(
    click.option("--workers", type=int, metavar="N", help="Send from N processes. Needs Ray."),
    click.option("--ray", metavar="ADDRESS", help="Put the workers on this Ray cluster."),
)
measuring_options = combine_options(
    output_option,
    resume_option,
    click.option(
        "--no-preflight",
        "preflight",
        flag_value=False,
        default=True,
        help="Do not check the backends first.",
    ),
    worker_options,
    json_option,
)


max_p95_option = click.option(
    "--max-p95",
    type=float,
    metavar="SECONDS",
    help="Accept only setups that give 95% of answers within this.",
)
limit_options = combine_options(
    click.option(
        "--queue", type=int, metavar="N", help="Forecast the time for a queue of N items."
    ),
    max_p95_option,
    click.option(
        "--tolerance", type=Share(), help="The share of labels that may change.  [default: 0.05]"
    ),
    click.option("--min-accuracy", type=Share(), help="The lowest accuracy to accept."),
    click.option(
        "--min-valid",
        type=Share(),
        help="The lowest share of valid answers to accept.  [default: 0.99]",
    ),
    click.option(
        "--min-agreement",
        type=Share(),
        help="The lowest share of items that must get the baseline's label.",
    ),
    click.option("--max-gpu-gib", type=float, metavar="G", help="The most GPU memory to accept."),
)


full_option = click.option("--full", is_flag=True, help="Print the whole report, not one screen.")


def destination(formats: list[str]) -> Callable[[F], F]:
    """Return the options that choose a result's format and output file."""
    return combine_options(
        click.option(
            "--format",
            type=click.Choice(formats),
            help="[default: what the ending of FILE says, or text]",
        ),
        click.option("-o", "--output", metavar="FILE", help="Write to a file instead of stdout."),
        json_option,
        full_option,
    )


def with_help(**texts: str | None) -> Callable[[click.Command], click.Command]:
    """Replace the help of shared options for one verb. None removes the option."""

    def apply(command: click.Command) -> click.Command:
        command.params = [param for param in command.params if texts.get(param.name or "", True)]
        for param in command.params:
            if isinstance(param, click.Option) and param.name in texts:
                param.help = texts[param.name]
        return command

    return apply
