"""The result objects that the API's functions return."""

import json
import shlex
from collections.abc import Callable, Sequence
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from evalkit import files
from evalkit.analysis.decision import Analysis
from evalkit.errors import EvalkitError, InputError
from evalkit.files import StrPath
from evalkit.render.document import Document
from evalkit.render.export import render_document, save_charts
from evalkit.render.json import fields_except
from evalkit.render.program import program
from evalkit.render.sections import with_command_for_texts
from evalkit.verbs.decode.result import decode_document
from evalkit.verbs.gate.history import History
from evalkit.verbs.gate.history_report import history_document, history_json
from evalkit.verbs.gate.junit import as_junit
from evalkit.verbs.gate.result import Gate
from evalkit.verbs.label.report import (
    dry_run_document,
    dry_run_json,
    labelling_document,
    labelling_json,
)
from evalkit.verbs.label.result import DryRun, JobResult
from evalkit.verbs.race.report import report_document, report_json
from evalkit.verbs.race.rows import as_csv, condition_rows, flat_rows, label_rows
from evalkit.verbs.review.report import review_document, review_json, sheet_document
from evalkit.verbs.review.result import DrawnSheet, ReviewResult
from evalkit.verbs.tune.report import tuning_document, tuning_json
from evalkit.verbs.tune.result import Tuning

if TYPE_CHECKING:
    import pandas as pd

_SUFFIXES = {".txt": "text", ".json": "json", ".csv": "csv", ".md": "md"}
_SUFFIXES |= {".html": "html", ".htm": "html", ".py": "python", ".xml": "junit"}


def format_of(path: Path) -> str:
    """Return the output format that a file's extension names."""
    if not path.suffix:
        return "text"
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"cannot tell a format from {path.name}: end it in {', '.join(_SUFFIXES)}")
    return _SUFFIXES[path.suffix.lower()]


class Result:
    """A command's result, with its summary and its data. A notebook shows it as HTML."""

    def __init__(
        self,
        kind: str,
        data: msgspec.Struct,
        document: Callable[..., Document],
        as_json: Callable[[Any], Any],
        exit_code: int,
        command: Sequence[object] = (),
    ) -> None:
        self._command = command  # the words after `evalkit` that give this result
        self._kind = kind
        self._data = data
        self._build = document
        self._as_json = as_json
        self._exit_code = exit_code

    @property
    def verdict(self) -> str | None:
        """The verdict of a gate, a reproduction or a tune; None for other results."""
        return getattr(self._data, "verdict", None)

    @property
    def exit_code(self) -> int:
        """What the command line exits with for this result."""
        return self._exit_code

    def to_dict(self) -> dict[str, Any]:
        """Return the document that `--json` prints."""
        plain = self._as_json(self._data)
        data: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(plain))
        if self._kind not in ("check", "labelling", "estimate"):
            opening = self._document(brief=True).opening
            data["opening"] = {"headline": opening.headline, "tone": opening.tone} | {
                key: [{"topic": point.topic, "text": point.text} for point in listed]
                for key, listed in (("points", opening.points), ("details", opening.details))
            }
        return files.stamp(self._kind) | data

    def render(self, format: str = "text", *, full: bool = False) -> str:
        """Render as `text`, `json`, `md` or `html`.

        A gate also has `junit`, and a report has `csv` and a `python` program.
        Text fits about one screen, unless `full` is set. The other formats are always whole.
        """
        if format == "json":
            return json.dumps(self.to_dict(), indent=2) + "\n"
        if format == "junit" and isinstance(self._data, Gate):
            return as_junit(self._data)
        return render_document(self._document(brief=format == "text" and not full), format)

    def save(self, path: StrPath) -> None:
        """Write a file, in the format that its ending names."""
        Path(path).write_text(self.render(format_of(Path(path))), encoding="utf-8")

    def save_charts(self, folder: StrPath) -> list[Path]:
        """Write each chart as PNG and SVG, and return the files."""
        return save_charts(self._document(brief=False), Path(folder))

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        return f"<evalkit {self._kind}: {self._document(brief=True).opening.headline!r}>"

    def _repr_html_(self) -> str:
        # A frame keeps the page's styles out of the notebook's.
        page = escape(self.render("html"))
        return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:720px;border:0"></iframe>'

    def _document(self, *, brief: bool) -> Document:
        document = self._build(self._data, brief=brief)
        if not self._command:
            return document
        words = ["evalkit", *map(str, self._command), "--with-text", "-o", f"{self._kind}.html"]
        return with_command_for_texts(document, shlex.join(words))


class Report(Result):
    """The analysis of runs, of their history, of a study, or of a tune."""

    def __init__(
        self, analysis: Analysis | History | Tuning, command: Sequence[object] = ()
    ) -> None:
        if isinstance(analysis, Tuning):
            exit_code = 3 if analysis.verdict == "unconfirmed" else 0
            super().__init__("tune", analysis, tuning_document, tuning_json, exit_code, command)
        elif isinstance(analysis, History):
            super().__init__("history", analysis, history_document, history_json, 0, command)
        elif analysis.kind == "decode":
            super().__init__("report", analysis, decode_document, report_json, 0)
        else:
            super().__init__("report", analysis, report_document, report_json, 0, command)
        self._analysis = analysis

    @property
    def conditions(self) -> "pd.DataFrame":
        """The rows of the CSV: one for each condition, each setup of a tune, or each run."""
        import pandas as pd

        return pd.DataFrame(self._rows())

    @property
    def labels(self) -> "pd.DataFrame":
        """Precision and recall of a race: one row for each condition, field and label."""
        import pandas as pd

        if isinstance(self._analysis, Analysis):
            return pd.DataFrame(label_rows(self._analysis))
        return pd.DataFrame([])

    def render(self, format: str = "text", *, full: bool = False) -> str:
        if format == "csv":
            return as_csv(self._rows())
        if format == "python":
            decision = None if isinstance(self._analysis, History) else self._analysis.decision
            if not decision or not decision.request:
                raise InputError("this report has no recommended request to export as a program")
            return program(decision.request)
        return super().render(format, full=full)

    def _rows(self) -> list[dict[str, Any]]:
        if isinstance(self._analysis, Tuning):
            return flat_rows(self.to_dict()["tried"])
        if isinstance(self._analysis, History):
            entries = self.to_dict()["history"]
            lists = ("moved", "differences")
            rows = flat_rows([row | {key: "; ".join(row[key]) for key in lists} for row in entries])
            return [{key: row[key] for key in rows[0]} for row in rows]
        return condition_rows(self._analysis)


def for_terminal(result: Result, *, width: int, colour: bool, full: bool) -> str:
    """Render a result as text of the given width, optionally in colour."""
    from evalkit.render.export import as_text

    return as_text(result._document(brief=not full), width=width, colour=colour)


class Labelled(Result):
    """The summary of a labelling job, and its rows."""

    def __init__(self, job: JobResult | DryRun, rows: Callable[[], "pd.DataFrame"] | None) -> None:
        if isinstance(job, DryRun):
            super().__init__("estimate", job, dry_run_document, dry_run_json, 0)
        else:
            super().__init__("labelling", job, labelling_document, labelling_json, job.exit_code)
        self._job = job
        self._rows = rows

    def to_pandas(self) -> "pd.DataFrame":
        """Return the rows with their answers. A DataFrame or a Series keeps its index and types.

        Any other source is read back from the output, where a CSV's cells are all text.
        """
        if self._rows is None:
            raise EvalkitError(self._document(brief=True).opening.headline)
        return self._rows()


class Reviewed(Result):
    """The summary of a sheet that was drawn, or the report on one that was checked."""

    def __init__(
        self, result: DrawnSheet | ReviewResult, rows: Callable[[], "pd.DataFrame"]
    ) -> None:
        if isinstance(result, DrawnSheet):
            super().__init__("review", result, sheet_document, fields_except, 0)
        else:
            super().__init__("review", result, review_document, review_json, 0)
        self._rows = rows

    def to_pandas(self) -> "pd.DataFrame":
        """Return the sheet to fill in or, once it is checked, the labelled rows as corrected."""
        return self._rows()

    @property
    def shares(self) -> "pd.DataFrame":
        """A row for each field and label: its share by the model and corrected, and its scores."""
        import pandas as pd

        rows = [
            {
                "field": name,
                "label": label,
                "model": found["model"],
                "corrected": found["corrected"],
            }
            | dict(zip(("ci_low", "ci_high"), found["ci"], strict=True))
            | field["per_label"].get(label, {})
            for name, field in self.to_dict().get("fields", {}).items()
            for label, found in field["shares"].items()
        ]
        return pd.DataFrame(rows)


def job_of(labelled: Labelled) -> JobResult:
    """Return the job behind a result."""
    if isinstance(labelled._job, DryRun):
        raise InputError("a dry run has no labels")
    return labelled._job
