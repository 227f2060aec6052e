"""The `evalkit` command: finds the verb, and turns errors into messages and exit codes."""

import gc
import os
import sys

import click

from evalkit import __version__
from evalkit.cli.commands import COMMANDS
from evalkit.errors import EvalkitError
from evalkit.stderr import STDERR, heartbeat, silence, tell
from evalkit.text import one_line


class _Verbs(click.Group):
    """A command group that lists its commands in the order of their use."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            raise click.Abort from None  # or click would write to a stderr that may be gone
        except BrokenPipeError:
            # Left to click this exits 1, which would read as a regression.
            silence(sys.stdout)
            return 4


@click.group(
    cls=_Verbs, commands=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]}
)
@click.version_option(__version__, prog_name="evalkit")
@click.pass_context
def cli(ctx: click.Context) -> None:
    """Label text with an LLM, in the fastest way that gives the same labels as your present setup.

    \b
    Examples:
      evalkit demo
      evalkit label queue.csv --text body --labels spam,ok --backend embedded -o labelled.csv
      evalkit tune --rows queue.csv --text body --labels spam,ok --backend http://127.0.0.1:8080
    """
    if ctx.invoked_subcommand != "simulate":  # which only waits
        ctx.with_resource(heartbeat())


def exit_code_of(arguments: list[str] | None = None) -> int:
    """Run a command and return its exit code. Only a verdict gives 1, and never a crash."""
    try:
        return int(cli.main(arguments, prog_name="evalkit", standalone_mode=False) or 0)
    except click.ClickException as error:
        error.show(STDERR)
        return 2
    except (click.Abort, KeyboardInterrupt):
        tell("Interrupted.")
        return 130
    except EvalkitError as error:
        return _report_error(str(error), error.exit_code)
    except OSError as error:
        message = str(error.strerror or error)
        if error.filename:
            message += f": {error.filename}"
        bad_path = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
        code = 2 if isinstance(error, (*bad_path, PermissionError)) else 4
        return _report_error(message, code)
    except Exception as error:
        import traceback

        # The error's own text is left out: it may quote a request, and so a key.
        frames = "".join(traceback.format_tb(error.__traceback__))
        tell(f"{frames}Internal error in evalkit: {type(error).__name__}")
        if os.environ.get("EVALKIT_DEBUG"):
            tell(repr(error))
        return 4


def _report_error(message: str, code: int) -> int:
    tell(f"Error: {one_line(message)}")
    return code


def main() -> None:
    """Run the command line and exit."""
    code = exit_code_of()
    gc.freeze()  # or the collections at exit take a tenth of a second
    sys.exit(code)
