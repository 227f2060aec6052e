"""The summary of a new panel that `evalkit freeze` prints."""

import math
import shlex
import textwrap
from collections import Counter
from typing import Any

from rich.cells import cell_len, set_cell_size

from evalkit.analysis.backends import effective_rows, source_mix
from evalkit.analysis.compare import ALPHA
from evalkit.analysis.words import from_to
from evalkit.data.freeze.steps import Frozen
from evalkit.data.panel import LoadedPanel
from evalkit.task.task import TASK_FILE
from evalkit.text import counted, one_line, percent, printable

WIDTH = 100
MAX_TABLE_ROWS = 12
MAX_PROMPT_LINES = 14
_NAME_COLUMNS_CHARS = 72  # of the label and the stratum together


def summary_json(frozen: Frozen) -> dict[str, Any]:
    """Return the summary that `evalkit freeze --json` prints."""
    origin = frozen.panel.origin
    keys = ("digest", "items", "labels", "strata", "skipped")
    return {key: getattr(origin, key) for key in keys}


def summary_text(frozen: Frozen) -> str:
    """Return the summary as text: what was drawn, a sample prompt and the next step."""
    panel = frozen.panel
    origin = panel.origin
    how = f"{origin.sampling}, seed {origin.seed}"
    if origin.sampling == "all":
        how = "every row"
    at = f" at {origin.revision}" if origin.revision else ""
    facts = [
        f"Froze {counted(origin.items, 'item')} into {panel.folder} ({how}; "
        f"digest {origin.digest[:12]}).",
        f"Read {counted(frozen.rows_read, 'row')} of {origin.source}{at}.",
        *(f"Skipped {counted(count, 'row')}: {why}." for why, count in origin.skipped.items()),
        *frozen.notes,
    ]
    advice = [_describe_best_bound(panel)]
    if frozen.has_a_given_task:
        advice.append("Next, tune on your queue:")
    else:
        task_file = panel.folder / TASK_FILE
        advice.append(f"Next, say what the labels mean in {task_file}, then tune on your queue:")
    folder = shlex.quote(str(panel.folder))
    command = f"  evalkit tune --panel {folder} --backend URL --rows FILE"
    first = panel.items[0].id
    sections = [
        _wrap_sentences(facts),
        _count_table(panel),
        ["Rubric:", *_excerpt(panel.variant.task.rubric)],
        [f"Prompt of item {one_line(first, 60)}:", *_excerpt(panel.variant.prompts[first])],
        [*_wrap_sentences(advice), printable(command)],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _describe_best_bound(panel: LoadedPanel) -> str:
    """Describe the Clopper-Pearson bound on changed labels that the panel gives if none change."""
    items = len(panel.items)
    rows: float = items
    if mix := source_mix(panel):
        rows = effective_rows(mix.weights, mix.largest_absent)
    text = counted(items, "item")
    if int(rows) < items:
        text += f", worth {counted(int(rows), 'random row')} of your file,"
    more = "--sampling proportional" if rows < items / 3 else "more items"
    bound = math.ceil(1000 * (1 - ALPHA ** (1 / rows))) / 1000
    return (
        f"{text} can show that fewer than {percent(bound)} of labels change "
        f"(95% confidence). A smaller limit needs {more}."
    )


def _wrap_sentences(sentences: list[str]) -> list[str]:
    wrapper = textwrap.TextWrapper(
        WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    return [line for sentence in sentences for line in wrapper.wrap(one_line(sentence))]


def _excerpt(text: str) -> list[str]:
    """Return the first lines of a prompt, wrapped and marked as a quotation."""
    lines = [
        line
        for paragraph in printable(text[: WIDTH * MAX_PROMPT_LINES * 2]).splitlines()
        for line in textwrap.wrap(paragraph, WIDTH - 4) or [""]
    ]
    if len(lines) > MAX_PROMPT_LINES:
        lines[MAX_PROMPT_LINES:] = [f"... ({len(text):,} characters in all)"]
    return [f"  | {line}".rstrip() for line in lines]


def _count_table(panel: LoadedPanel) -> list[str]:
    """Return the lines of a table of items and source rows, by label and stratum."""
    origin = panel.origin
    drawn = Counter(map(origin.cell_of, panel.items))
    shown = []
    if origin.labels and not origin.has_sets:
        shown.append("label")
    if origin.strata:
        shown.append("stratum")
    if not shown:
        return []
    rows = [[*shown, "items", "source rows"]]
    cells = origin.source_cells
    if len(cells) > MAX_TABLE_ROWS:
        cells = sorted(cells, key=lambda cell: -cell.rows)
    name_chars = _NAME_COLUMNS_CHARS // len(shown)
    for cell in cells[:MAX_TABLE_ROWS]:
        group = {"label": cell.label, "stratum": cell.stratum}
        names = [one_line(group[key] or "(none)", name_chars) for key in shown]
        rows.append([*names, f"{drawn[cell.label, cell.stratum]:,}", f"{cell.rows:,}"])
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for *names, items, source_rows in rows:
        padded = list(map(set_cell_size, names, widths))
        padded += [items.rjust(widths[-2]), source_rows.rjust(widths[-1])]
        lines.append("  " + "  ".join(padded))
    if rest := [drawn[cell.label, cell.stratum] for cell in cells[MAX_TABLE_ROWS:]]:
        span = from_to(f"{min(rest):,}", f"{max(rest):,}")
        lines.append(f"  ... and {len(rest):,} more, with {span} items each; --json lists them all")
    return lines
