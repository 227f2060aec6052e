"""Sections that quote the items whose labels differ: steady differences, then unsteady ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from evalkit.analysis.comparison.changed_rows import ChangedRow
from evalkit.analysis.gate.model import Gate
from evalkit.analysis.model import Analysis
from evalkit.report.changed_rows import GivenLabel, given_labels, spelled_out, tune_keys, unanswered
from evalkit.report.document import Block, Entry, Paragraph, Point, Section, at_most
from evalkit.store.conditions import Condition, Load, Setup
from evalkit.text import counted, listed, one_line

_MOST_SHOWN = 100
_MOST_IN_BRIEF = 3
_BRIEF_CHARS = 180
_PRIVATE = (
    "Rows of your queue are named by their place in its file, and their text is left out. "
    "`evalkit report RUN --responses` lists it."
)
_VARYING = "These items get different labels from one pass to the next, even from the same setup."


def flip_sections(report: Analysis) -> Iterator[Section]:
    """Yield a race's sections on the items that conditions label differently."""
    loads = _loads_by_setup([figures.condition for figures in report.conditions])
    flips = report.flips
    has_fields = any(len(c.fields) > 1 for c in report.classified)
    chosen = {report.baseline, report.recommendation and report.recommendation.best.condition}
    answers = {(flip.id, flip.field): given_labels(flip) for flip in flips}

    def entry(flip: ChangedRow) -> Entry:
        sides = sorted(answers[flip.id, flip.field], key=lambda given: -len(given.conditions))
        title = f"Item {flip.id}, {flip.columns[0].field.path}" if has_fields else f"Item {flip.id}"
        points = [
            *_reference_label_points(flip.reference_label),
            *(_label_point(given, loads) for given in sides),
        ]
        if without := unanswered(flip):
            names = _condition_names(without, loads)
            points.append(Point("No valid answer", f"From {names}."))
        return Entry(title, quote=flip.text, points=points)

    def priority(flip: ChangedRow) -> tuple[bool, int]:
        """Sort first the items where the recommended condition and the baseline differ."""
        sides = sum(
            not chosen.isdisjoint(given.conditions) for given in answers[flip.id, flip.field]
        )
        return sides < 2, max(len(given.conditions) for given in answers[flip.id, flip.field])

    ordered = sorted(flips, key=priority)
    if steady := [entry(flip) for flip in ordered if flip.is_steady]:
        yield Section(f"Items whose labels differ ({len(steady):,})", _listed(steady))
    yield from _varying_section([entry(flip) for flip in ordered if not flip.is_steady])


def _listed(entries: Sequence[Entry], *, brief: bool = False) -> list[Block]:
    """Return the first entries, and a note if the text of any is left out."""
    shown = at_most(entries, _MOST_IN_BRIEF if brief else _MOST_SHOWN, brief=brief)
    is_private = any(entry.quote is None for entry in entries)
    return [Paragraph(_PRIVATE, aside=True), *shown] if is_private else shown


def _varying_section(entries: list[Entry]) -> Iterator[Section]:
    """Yield the section on items whose label varies between passes, if there are any."""
    if entries:
        blocks = [Paragraph(_VARYING, aside=True), *_listed(entries)]
        yield Section(f"Items that vary between passes ({len(entries):,})", blocks)


def _reference_label_points(label: str | None) -> list[Point]:
    return [] if label is None else [Point("Reference label", label)]


def _loads_by_setup(conditions: Sequence[Condition]) -> dict[Setup, list[Load]]:
    loads = defaultdict(list)
    for condition in conditions:
        loads[condition.setup].append(condition.load)
    return loads


def _condition_names(conditions: Sequence[Condition], all_loads: dict[Setup, list[Load]]) -> str:
    """List conditions in words. A setup that is there at all its loads is named alone."""
    names = []
    for setup, (first, *others) in _loads_by_setup(conditions).items():
        loads = "/".join([str(first), *(f"{load.size:g}" for load in others)])
        names.append(str(setup) if [first, *others] == all_loads[setup] else f"{setup} at {loads}")
    return listed(names, len(names))


def _label_point(given: GivenLabel, loads: dict[Setup, list[Load]]) -> Point:
    """Return a point that says which conditions gave a label, with one's rationale."""
    sometimes = set(given.only_sometimes)
    always = [condition for condition in given.conditions if condition not in sometimes]
    sentences = [f"From {_condition_names(always, loads)}."] if always else []
    if sometimes:
        sentences.append(f"In some passes from {_condition_names(given.only_sometimes, loads)}.")
    if author := given.rationale_from:
        sentences.append(f"{author.setup} says: “{given.rationale}”")
    return Point(given.label, " ".join(sentences))


def tune_change_sections(
    changes: Sequence[ChangedRow], winner: Condition | None
) -> Iterator[Section]:
    """Yield a section for each setup of a tune that changed any row, the winner's first."""
    by_setup: defaultdict[Condition, list[Entry]] = defaultdict(list)
    for change in sorted(changes, key=lambda c: (c.candidate != winner, c.text is None)):
        keys = tune_keys(change)
        varies = " (another label when asked again)" if keys["baseline_varies"] else ""
        points = [
            *_reference_label_points(change.reference_label),
            Point("Baseline", keys["before"] + varies),
            Point("This setup", keys["after"]),
        ]
        by_setup[change.candidate].append(
            Entry(f"Row {change.id}", quote=change.text, points=points)
        )
    for condition, entries in by_setup.items():
        title = f"Rows changed by {condition} ({len(entries):,})"
        yield Section(title, _listed(entries), folded=condition != winner)


def change_sections(gate: Gate, *, brief: bool) -> Iterator[Section]:
    """Yield a gate's sections on the items whose labels changed."""
    by_item: defaultdict[str, list[ChangedRow]] = defaultdict(list)
    for change in sorted(gate.changes, key=lambda change: not change.is_steady):
        by_item[change.id].append(change)
    entries = [
        (changes[0].is_steady, _change_entry(changes, gate, brief)) for changes in by_item.values()
    ]
    if brief and entries:
        shown = _listed([entry for _, entry in entries], brief=True)
        yield Section(f"Changed items ({len(entries):,})", shown)
    if not brief and (real := [entry for steady, entry in entries if steady]):
        yield Section(f"Changed items ({len(real):,})", _listed(real), folded=False)
    if not brief:
        yield from _varying_section([entry for steady, entry in entries if not steady])


def _change_entry(changes: list[ChangedRow], gate: Gate, brief: bool) -> Entry:
    """Return one item's entry, with each field as in the first condition that changed it."""

    def side(topic: str, labels: list[str], rationale: str | None) -> Point:
        text = labels[0] if len(set(labels)) == 1 else f"{', '.join(labels)} (pass by pass)"
        return Point(topic, text + (f": “{rationale}”" if rationale and not brief else ""))

    fields = {change.field: change for change in reversed(changes)}
    has_fields = any(len(pair.fields) > 1 for pair in gate.pairs)
    points = list[Point]()
    for change in reversed(fields.values()):
        if has_fields:
            points.append(Point("Field", change.field))
        points += _reference_label_points(change.reference_label)
        sides = zip(("Before", "After"), change.columns, change.usual_labels, strict=True)
        for topic, column, usual in sides:
            labels = spelled_out(column.rows[change.id])
            points.append(side(topic, labels, change.rationale(column, usual)))
    first = changes[0]
    conditions = len({change.candidate for change in changes})
    title = f"Item {first.id}"
    if len(gate.pairs) > 1:
        title += f", in {first.candidate}"
        if conditions > 1:
            title += f" and {counted(conditions - 1, 'other setup')}"
    text = one_line(first.text, _BRIEF_CHARS) if brief and first.text else first.text
    return Entry(title, quote=text, points=points)
