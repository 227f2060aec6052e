"""The flags, Python names, keys and exit codes that the docs show are real."""

import re
import shlex
from itertools import takewhile

import click
import pytest

import evalkit
from docs.generate import pages
from evalkit.api.runs import EXIT_CODES
from evalkit.cli.main import cli as root_command
from evalkit.store.race import Backend, Race
from tests.promises.pinned import FIXTURES
from tests.support.helpers import ROOT

DOCS = ROOT / "docs"
WRITTEN_PAGES = [ROOT / "README.md", *(p for p in DOCS.glob("*.md") if p.name not in pages())]
V1, V2 = FIXTURES / "v1", FIXTURES / "v2"


def text_of(path):
    return path.read_text(encoding="utf-8")


def commands_in(page):
    """Yield the words after `evalkit` of each command in a page's shell blocks."""
    for block in re.findall(r"```(?:sh|bash|shell)\n(.*?)```", text_of(page), re.DOTALL):
        lines = block.replace("\\\n", " ")
        for command in re.findall(r"^[ \t]*evalkit (.*)", lines, re.MULTILINE):
            yield list(
                takewhile(
                    lambda word: word not in ("|", "||", "&&"), shlex.split(command, comments=True)
                )
            )


def tables_in(page, header):
    """Return the rows of the tables that have this header, as lists of cells."""
    tables = re.findall(rf"^{re.escape(header)}\n.*\n((?:\|.*\n)+)", text_of(page), re.MULTILINE)
    return [line[1:-1].split("|") for table in tables for line in table.splitlines()]


def names_in(*cells):
    return re.findall(r"`\[?(\w+)(?:\.NAME\])?`", " ".join(cells))


def test_every_verb_takes_the_flags_that_the_docs_give_it():
    root = click.Context(root_command, **root_command.context_settings)
    shown = [(page.name, words) for page in WRITTEN_PAGES for words in commands_in(page)]
    assert shown
    for page, words in shown:
        verb = words[0]
        command = root_command if verb.startswith("-") else root_command.get_command(root, verb)
        assert command, (page, verb)
        taken = {flag for parameter in command.get_params(root) for flag in parameter.opts}
        flags = {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}
        assert flags <= taken, (page, verb)


def test_every_python_name_in_the_docs_and_notebooks_is_public():
    sources = [*WRITTEN_PAGES, *(ROOT / "notebooks").glob("*.ipynb")]
    names = {
        name for path in sources for name in re.findall(r"(?<![\w/])evalkit\.(\w+)", text_of(path))
    }
    assert names
    assert names <= set(evalkit.__all__)
    assert all(hasattr(evalkit, name) for name in names)


def test_the_documented_keys_of_a_race_file_are_those_that_it_takes():
    def documented(header):
        return {name for row in tables_in(DOCS / "formats.md", header) for name in names_in(row[0])}

    assert documented("| key | default | meaning |") | {"backends"} == set(Race.__struct_fields__)
    assert documented("| key of `[backends.NAME]` | meaning |") == set(Backend.__struct_fields__)


def test_verdicts_exit_with_the_documented_codes():
    def documented(page):
        rows = tables_in(DOCS / page, "| verdict | exit code | meaning |")
        return {verdict.strip(" `"): int(code) for verdict, code, _ in rows}

    assert documented("check-an-upgrade.md") == {
        verdict: EXIT_CODES[verdict] for verdict in ("pass", "fail", "inconclusive")
    }
    for run in ("tune-run", "unfinished-tune"):
        tune = evalkit.make_report(V2 / run)
        assert tune.exit_code == documented("tune.md")[tune.verdict]


@pytest.mark.parametrize(
    ("meaning", "arguments"),
    [
        ("passed", ["gate", V2 / "fields-run", V2 / "fields-run", "--exact"]),
        ("a regression", ["gate", V2 / "fields-run", V2 / "upgraded-run"]),
        ("inconclusive", ["gate", V2 / "fields-run", V2 / "fields-run"]),
        ("bad usage", ["report", "no-such-run"]),
    ],
)
def test_a_command_exits_with_the_documented_code(cli, meaning, arguments):
    assert cli(*arguments).code == documented_exit_code(meaning)


@pytest.mark.parametrize(
    ("meaning", "error"),
    [
        ("nothing could be measured", evalkit.EvalkitError),
        ("an internal error", RuntimeError),
        ("interrupted", KeyboardInterrupt),
    ],
)
def test_an_error_exits_with_the_documented_code(cli, monkeypatch, meaning, error):
    def fail(*_):
        raise error

    monkeypatch.setattr("evalkit.api.runs.run_or_study", fail)
    assert cli("report", "run").code == documented_exit_code(meaning)


def documented_exit_code(meaning):
    rows = tables_in(DOCS / "reference.md", "| exit code | meaning |")
    (code,) = [int(code) for code, text in rows if meaning in text]
    return code
