"""Printing results. Stdout gets the result and nothing else."""

import io
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from evalkit.errors import EvalkitError, InputError
from evalkit.stderr import silence, tell
from evalkit.text import one_line

if TYPE_CHECKING:
    from evalkit.api.results import Result
    from evalkit.api.runs import Run


class StdoutUnavailable(EvalkitError):
    """Standard output is closed, full or gone."""


@contextmanager
def ignoring_hangup() -> Iterator[None]:
    """Keep running when the terminal closes.

    SIGHUP gets a handler that does nothing, since servers that evalkit starts would inherit an
    ignored signal.
    """
    hangup = getattr(signal, "SIGHUP", None)
    before = hangup and signal.signal(hangup, lambda *_: None)
    try:
        yield
    finally:
        if hangup:
            signal.signal(hangup, before)


def show_after_a_run(
    result: "Result", as_json: bool, format: str = "text", *, full: bool = False
) -> int:
    """Print the result of stored work, and return its exit code even if stdout is gone."""
    try:
        return show(result, "json" if as_json else format, full=full)
    except StdoutUnavailable as error:
        tell(f"Warning: {error}")
        return result.exit_code


def chosen_format(format: str | None, output: str | None, as_json: bool) -> str:
    """Return the format that --json, --format or the output file's extension asks for."""
    from evalkit.api.results import format_of

    if as_json and format not in (None, "json"):
        raise InputError(f"--json and --format {format} ask for different things")
    if as_json:
        return "json"
    return format or format_of(Path(output or ""))


def write_output(content: str, output: str | None = None) -> None:
    """Write text to the file `output`, or else to stdout."""
    if output:
        Path(output).parent.mkdir(parents=True, exist_ok=True)
        Path(output).write_text(content, encoding="utf-8")
        tell(f"Wrote {one_line(output)}")
        return
    if sys.stdout is None:
        raise StdoutUnavailable("cannot print the result: standard output is closed")
    try:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")
        sys.stdout.write(content)
        sys.stdout.flush()
    except OSError as error:
        silence(sys.stdout)
        raise StdoutUnavailable(f"cannot print the result: {error.strerror}") from None


def show(result: "Result", format: str, output: str | None = None, *, full: bool = False) -> int:
    """Print a result or write it to `output`, and return its exit code."""
    if format == "text" and not output and sys.stdout and sys.stdout.isatty():
        from evalkit.api.results import for_terminal

        colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        width = shutil.get_terminal_size().columns
        write_output(for_terminal(result, width=width, colour=colour, full=full))
    else:
        write_output(result.render(format, full=full), output)
    return result.exit_code


@ignoring_hangup()
def race_and_report(
    race: Callable[[], "Run"], as_json: bool, gate_against: str | None = None
) -> None:
    """Run a race and print its report, even if nothing could be measured."""
    from evalkit.api.racing import NothingMeasured

    try:
        run = race()
    except NothingMeasured as error:
        show_after_a_run(error.run.report(), as_json)
        raise
    show_after_a_run(run.report(), as_json)
    path = one_line(str(run.path))
    tell(f"The run is in {path}.")
    if gate_against:
        tell(one_line(f"Next: {shlex.join(['evalkit', 'gate', gate_against, str(run.path)])}"))
