"""The section on requests that gave no valid answer, with an example of each outcome."""

from collections.abc import Iterator

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.answers import remedy_of
from evalkit.analysis.model import Analysis, InvalidAnswer
from evalkit.report.columns import CONDITION, WORKLOAD, TextColumn, table
from evalkit.report.document import Entry, Point, Section, at_most
from evalkit.task.answers import OUTCOMES
from evalkit.text import counted

_MOST_EXAMPLES = 40


def outcome_sections(report: Analysis) -> Iterator[Section]:
    """Yield the section on failures, if there were any."""
    if report.examples:
        rows = table(
            report.conditions,
            [WORKLOAD, *CONDITION],
            [TextColumn("outcomes", _describe_outcome_counts)],
        )
        examples = at_most([_example_entry(example) for example in report.examples], _MOST_EXAMPLES)
        yield Section("Failures by cause", [*examples, rows])


def _describe_outcome_counts(condition: Figures) -> str:
    outcomes = condition.outcomes or {}
    order = ("answered", *reversed(OUTCOMES))
    return ", ".join(f"{outcomes[name]:,} {name}" for name in order if name in outcomes)


def _example_entry(example: InvalidAnswer) -> Entry:
    points = [Point("Cause", example.cause), Point("Remedy", remedy_of(example) or "")]
    return Entry(
        f"{example.outcome} from {example.condition.backend}, {counted(example.count, 'time')}",
        [f"For example, item {example.id} with {example.condition}."],
        quote=example.excerpt or None,
        points=[point for point in points if point.text],
    )
