"""Read a study: a folder of published figures and their protocol. Nothing in it is executed."""

import csv
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from evalkit import files
from evalkit.errors import InputError, suggest
from evalkit.files import locate, shipped_panels, shipped_studies

STUDY_FILE = "study.toml"
RACE_FILE = "race.toml"
_FIGURES_FILE = "figures.csv"
_HEADER_LINE = re.compile(r'(^|[,;\t])[ "]*backend[ "]*($|[,;\t])', re.IGNORECASE)
# What a reproduction takes from a study's race file. Its backends are never read.
PROTOCOL_KEYS = ("panel", "prompt_tokens", "repeats", "warmup", "method", "cache", "seed")

Positive = Annotated[float, Meta(gt=0, le=1e12)]
Count = Annotated[int, Meta(ge=0)]
Row = TypeVar("Row", bound=msgspec.Struct)


class StudyBackend(msgspec.Struct, kw_only=True):
    """What a study says about one of its backends."""

    engine: str | None = None
    version: str | None = None
    model: str | None = None
    weights: str | None = None
    mean_output_tokens: Positive | None = None
    draft_acceptance: Annotated[float, Meta(ge=0, le=1)] | None = None


class Description(msgspec.Struct, kw_only=True):
    """The content of study.toml."""

    kind: Literal["classification", "decode", "answers"]
    credit: str
    hardware: str
    protocol: str
    items: Annotated[int, Meta(ge=1)] | None = None
    model: str | None = None  # of several in the figures, the one that the race file reruns
    data: str | None = None  # where its items and each item's answers are published
    stratum: str = "stratum"  # the column of those items that the figures are counted by
    backends: dict[str, StudyBackend] = {}


class PublishedRow(msgspec.Struct, kw_only=True):
    """One row of figures.csv. An empty cell was not published."""

    backend: str
    concurrency: Annotated[int, Meta(ge=1)]
    model: str | None = None
    prompt_tokens: Count | None = None
    requests_per_s: Positive | None = None
    speedup: Positive | None = None
    latency_p50_s: Positive | None = None
    latency_p95_s: Positive | None = None
    ttft_p50_s: Positive | None = None
    output_tokens_per_s: Positive | None = None
    gpu_gib: Positive | None = None
    valid: Count | None = None
    same_labels: Count | None = None
    decode_tokens_per_s_per_user: Positive | None = None
    decode_tokens_per_s_total: Positive | None = None
    median_gap_tokens_per_s: Positive | None = None
    cached_share: Annotated[float, Meta(ge=0, le=1)] | None = None


class CountedRow(msgspec.Struct, kw_only=True):
    """One row of figures.csv in a study that published each answer: the counts of one stratum."""

    backend: str
    stratum: str
    items: Annotated[int, Meta(ge=1)]
    identical_replies: Count | None = None
    identical_labels: Count | None = None
    right: Annotated[str, Meta(pattern=r"^[0-9]{1,9}( +[0-9]{1,9})*$|^$")] = ""  # by run

    @property
    def right_by_run(self) -> list[int]:
        """The count of right answers in each run."""
        return [int(count) for count in self.right.split()]


@dataclass(frozen=True)
class Study:
    """A study's folder, description and published figures."""

    folder: Path
    description: Description
    rows: list[PublishedRow]
    counts: list[CountedRow]  # in place of the rows, if it published each answer

    @property
    def name(self) -> str:
        """The name of its folder."""
        return self.folder.resolve().name

    @property
    def rerun_rows(self) -> list[PublishedRow]:
        """The rows of the model that a reproduction reruns."""
        model = self.description.model or self.rows[0].model
        return [row for row in self.rows if row.model in (None, model)]

    def protocol(self) -> dict[str, Any]:
        """Return the race file's keys that a reproduction takes, with the panel as a path."""
        path = self.folder / RACE_FILE
        race = files.without_stamp(files.read_toml(path), "race", path)
        protocol = {key: race[key] for key in PROTOCOL_KEYS if key in race}
        if "panel" in protocol:
            panel_folder = (self.folder / str(protocol["panel"])).resolve()
            if panel_folder.is_relative_to(self.folder.resolve()) and panel_folder.is_dir():
                protocol["panel"] = str(panel_folder)
            elif protocol["panel"] in shipped_panels():
                protocol["panel"] = str(shipped_panels()[protocol["panel"]])
            else:
                raise InputError(f"{path}: the panel must be shipped, or inside the study's folder")
        return protocol


def read_study(name: str | Path) -> Study:
    """Read and check a study, given its folder or its shipped name."""
    folder = locate(name, STUDY_FILE, shipped_studies())
    path = folder / STUDY_FILE
    data = files.without_stamp(files.read_toml(path), "study", path)
    description = files.parse_strict(data, Description, path)
    for backend, table in data.get("backends", {}).items():
        files.parse_strict(table, StudyBackend, f"{path}, backend {backend!r}")
    path = folder / _FIGURES_FILE
    if description.kind == "answers":
        return Study(folder, description, [], _read_figures(path, CountedRow, _check_counts))
    check = partial(_check_row, description)
    return Study(folder, description, _read_figures(path, PublishedRow, check), [])


def _read_figures(path: Path, kind: type[Row], check: Callable[[Row, str], object]) -> list[Row]:
    """Read a study's CSV of published figures. Raise InputError if a row or column is wrong.

    `check` is given each row and its place, and returns what must tell it from the others.
    """
    text = files.read_text(path).split("\n")
    header_line = next((n for n, line in enumerate(text) if _HEADER_LINE.search(line)), None)
    if header_line is None:
        raise InputError(f"{path} has no header with a column named backend")
    lines = csv.reader(text, delimiter=max(",;\t", key=text[header_line].count))
    header = ["_".join(name.lower().split()) for name in next(islice(lines, header_line, None))]
    for name in filter(None, header):
        if name not in (known := kind.__struct_fields__):
            raise InputError(f"{path}: unknown column {name!r}; {suggest(name, known)}")
    rows: dict[object, Row] = {}
    for cells in lines:
        where = f"{path}, line {lines.line_num}"
        if any(cell.strip() for cell in cells[len(header) :]):
            raise InputError(f"{where} has more cells than the header")
        filled = {
            key: cell.strip() for key, cell in zip(header, cells, strict=False) if cell.strip()
        }
        if not filled:
            continue
        try:
            row = msgspec.convert(filled, kind, strict=False)
        except msgspec.ValidationError as error:
            raise InputError(f"{where}: {error}; write numbers like 1234.5") from None
        if rows.setdefault(check(row, where), row) is not row:
            raise InputError(f"{where} repeats an earlier row's backend and concurrency or stratum")
    if not rows:
        raise InputError(f"{path} has no figures")
    return list(rows.values())


def _check_row(description: Description, row: PublishedRow, where: str) -> object:
    """Raise InputError if a row lacks a figure that its study needs, or counts too many items."""
    is_classification = description.kind == "classification"
    rate = "requests_per_s" if is_classification else "decode_tokens_per_s_total"
    if getattr(row, rate) is None:
        raise InputError(f"{where} has no {rate}")
    if max(row.valid or 0, row.same_labels or 0) > (description.items or 0):
        raise InputError(f"{where} counts more items than `items` in {STUDY_FILE}")
    if is_classification and row.valid is None:
        raise InputError(f"{where} has no count of valid answers, so no valid rate")
    return row.backend, row.model, row.prompt_tokens, row.concurrency


def _check_counts(row: CountedRow, where: str) -> object:
    """Raise InputError if a row counts more than its items."""
    if max([row.identical_replies or 0, row.identical_labels or 0, *row.right_by_run]) > row.items:
        raise InputError(f"{where} has a count over its {row.items:,} items")
    return row.backend, row.stratum
