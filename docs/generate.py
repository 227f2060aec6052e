"""Writes the pages that come from the code: reference.md and findings.md."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import click

import evalkit
from evalkit.analysis.finding import CODES
from evalkit.cli.main import cli

_NOTICE = "<!-- Written by `make docs`. Edit the code, not this page. -->"
_EXIT_CODES = """| exit code | meaning |
| --- | --- |
| 0 | done, or passed; a run with failed requests or backends is done |
| 1 | a regression, or not reproduced; for [`label`](label.md), changed or invalid labels |
| 2 | bad usage or input |
| 3 | inconclusive |
| 4 | nothing could be measured, the work stopped or could not be written, or an internal error |
| 130 | interrupted |"""

_COMPLETION = """For completion in bash, add
`eval "$(_EVALKIT_COMPLETE=bash_source evalkit)"` to its start-up file.
zsh and fish have `zsh_source` and `fish_source`."""


def _options(command: click.Command, context: click.Context) -> list[str]:
    """Return a line for each option, with its help."""
    records = (param.get_help_record(context) for param in command.params)
    return [f"- `{flags}`: {' '.join(text.split())}" for flags, text in filter(None, records)]


def _commands() -> Iterator[str]:
    """Yield each command with its own options, and then the options that several share."""
    root = click.Context(cli, info_name="evalkit", **cli.context_settings)
    commands = {verb: cli.get_command(root, verb) for verb in cli.commands}
    verbs_of = defaultdict(list)
    for verb, command in commands.items():
        for line in _options(command, click.Context(command, root, verb)):
            verbs_of[line].append(verb)
    lines_of = defaultdict(list)
    for line, verbs in verbs_of.items():
        lines_of[tuple(verbs)].append(line)
    for verb, command in commands.items():
        arguments = command.collect_usage_pieces(click.Context(command, root, verb))[1:]
        yield f"### evalkit {verb} {' '.join(arguments)}".strip()
        yield command.get_short_help_str(200)
        yield from filter(None, ["\n".join(lines_of.pop((verb,), []))])
    yield "### Shared options"
    for verbs, lines in lines_of.items():
        yield f"For {', '.join(verbs)}:"
        yield "\n".join(lines)


def _signature(function: object) -> str:
    signature = inspect.signature(function)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def _members(kind: type) -> dict[str, object]:
    """Return a class's public attributes, with those that it inherits from evalkit's classes."""
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("evalkit")]
    return {name: getattr(kind, name) for base in bases for name in vars(base) if name[0] != "_"}


def _api() -> Iterator[str]:
    public = {name: getattr(evalkit, name) for name in evalkit.__all__}
    for name, value in public.items():
        if inspect.isfunction(value):
            yield f"### {name}\n\n```text\n{name}{_signature(value)}\n```"
            yield inspect.getdoc(value)
    for name, value in public.items():
        if inspect.isclass(value):
            yield f"### {name}\n\n{inspect.getdoc(value)}"
            lines = [
                f"- `{member}{_signature(part) if callable(part) else ''}`: {inspect.getdoc(part)}"
                for member, part in _members(value).items()
                if callable(part) or isinstance(part, property | cached_property)
            ]
            yield from ["\n".join(lines)] if lines else []


def pages() -> dict[str, str]:
    """Return the content of each generated page, by file name."""
    reference = [
        _NOTICE,
        "# Reference",
        "Results go to stdout, and progress and messages to stderr. With `--json`, stdout holds\n"
        "one JSON document. `EVALKIT_DEBUG=1` adds the text of an internal error, which may hold\n"
        "secrets.",
        "[The JSON reference](json.md) has its keys.",
        _EXIT_CODES,
        _COMPLETION,
        "## Commands",
        "`evalkit VERB --help` says more about each, with examples.",
        *_commands(),
        "## Python",
        "These names of `evalkit`, and `__version__`, are public. Every submodule is private, and\n"
        "the classes are returned, not built. Settings are the [race file's keys](formats.md).",
        *_api(),
    ]
    rows = [f"| `{code}` | {meaning} | {remedy} |" for code, (meaning, remedy) in CODES.items()]
    findings = [
        _NOTICE,
        "# Findings",
        "A finding is something that the reader of a result must know. Its code is stable; its\n"
        "message gives the evidence. The [method](method.md) has the rules behind each.",
        "\n".join(["| code | meaning | remedy |", "| --- | --- | --- |", *rows]),
    ]
    both = {"reference.md": reference, "findings.md": findings}
    return {name: "\n\n".join(parts) + "\n" for name, parts in both.items()}


if __name__ == "__main__":
    for name, content in pages().items():
        Path(__file__).with_name(name).write_text(content, encoding="utf-8")
