"""Items whose labels differ, whole: real differences first, and then what repeats explain."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from evalkit.analysis.gate.model import Change, Gate
from evalkit.analysis.model import Analysis, Flip, GivenLabel
from evalkit.report.document import Entry, Paragraph, Point, Section, at_most
from evalkit.store.conditions import Condition, Load, Setup
from evalkit.text import listed, one_line

_MOST_SHOWN, _MOST_IN_BRIEF, _BRIEF_CHARS = 100, 3, 180
_VARYING = "No side steadily gives these another label: their labels vary from pass to pass."


def flip_sections(report: Analysis) -> Iterator[Section]:
    loads = _by_setup([one.condition for one in report.conditions])
    flips, has_fields = report.flips, any(len(c.fields) > 1 for c in report.classified)
    chosen = {report.baseline, report.recommendation and report.recommendation.best.condition}

    def entry(flip: Flip) -> Entry:
        sides = sorted(flip.answers, key=lambda one: -len(one.conditions))
        title = f"Item {flip.id}, {flip.field}" if has_fields else f"Item {flip.id}"
        points = [*_reference(flip.reference), *(_side(one, loads) for one in sides)]
        return Entry(title, quote=flip.text, points=points)

    def urgency(flip: Flip) -> tuple[bool, int]:
        """First where the recommended condition parts from the baseline."""
        sides = sum(not chosen.isdisjoint(one.conditions) for one in flip.answers)
        return sides < 2, max(len(one.conditions) for one in flip.answers)

    ordered = sorted(flips, key=urgency)
    if real := [entry(one) for one in ordered if one.steady]:
        yield Section(f"Items whose labels differ ({len(real):,})", at_most(real, _MOST_SHOWN))
    yield from _varying([entry(one) for one in ordered if not one.steady])


def _varying(entries: list[Entry]) -> Iterator[Section]:
    if entries:
        blocks = [Paragraph(_VARYING, aside=True), *at_most(entries, _MOST_SHOWN)]
        yield Section(f"Items that vary between passes ({len(entries):,})", blocks)


def _reference(label: str | None) -> list[Point]:
    return [] if label is None else [Point("Reference", label)]


def _by_setup(conditions: Sequence[Condition]) -> dict[Setup, list[Load]]:
    loads = defaultdict(list)
    for one in conditions:
        loads[one.setup].append(one.load)
    return loads


def _named(conditions: Sequence[Condition], every: dict[Setup, list[Load]]) -> str:
    """A setup's name stands for all of its loads."""
    names = []
    for setup, (first, *others) in _by_setup(conditions).items():
        loads = "/".join([str(first), *(f"{one.size:g}" for one in others)])
        names.append(str(setup) if [first, *others] == every[setup] else f"{setup} at {loads}")
    return listed(names)


def _side(given: GivenLabel, loads: dict[Setup, list[Load]]) -> Point:
    sometimes = set(given.only_sometimes)
    always = [one for one in given.conditions if one not in sometimes]
    sentences = [f"From {_named(always, loads)}."] if always else []
    if sometimes:
        sentences.append(f"In some passes from {_named(given.only_sometimes, loads)}.")
    if author := given.rationale_from:
        sentences.append(f"{author.setup} says: “{given.rationale}”")
    return Point(given.label, " ".join(sentences))


def change_sections(gate: Gate, *, brief: bool) -> Iterator[Section]:
    by_item: defaultdict[str, list[Change]] = defaultdict(list)
    for change in sorted(gate.changes, key=lambda one: not one.steady):
        by_item[change.id].append(change)
    entries = [(own[0].steady, _changed(own, gate, brief)) for own in by_item.values()]
    if brief and entries:
        shown = at_most([entry for _, entry in entries], _MOST_IN_BRIEF, brief=True)
        yield Section(f"Changed items ({len(entries):,})", shown)
    if not brief and (real := [entry for steady, entry in entries if steady]):
        yield Section(f"Changed items ({len(real):,})", at_most(real, _MOST_SHOWN), folded=False)
    if not brief:
        yield from _varying([entry for steady, entry in entries if not steady])


def _changed(changes: list[Change], gate: Gate, brief: bool) -> Entry:
    """Of one item. Each field is shown for the first condition in which it changed."""

    def side(topic: str, labels: list[str], rationale: str | None) -> Point:
        text = labels[0] if len(set(labels)) == 1 else f"{', '.join(labels)} (pass by pass)"
        return Point(topic, text + (f": “{rationale}”" if rationale and not brief else ""))

    fields = {one.field: one for one in reversed(changes)}
    has_fields, points = any(len(pair.fields) > 1 for pair in gate.pairs), list[Point]()
    for one in reversed(fields.values()):
        if has_fields:
            points.append(Point("Field", one.field))
        points += _reference(one.reference)
        points.append(side("Before", one.before, one.before_rationale))
        points.append(side("After", one.after, one.after_rationale))
    first, conditions = changes[0], len({one.condition for one in changes})
    title = f"Item {first.id}"
    if len(gate.pairs) > 1:
        title += f", in {first.condition}"
        if conditions > 1:
            title += f" and {conditions - 1} more"
    text = one_line(first.text, _BRIEF_CHARS) if brief else first.text
    return Entry(title, quote=text, points=points)
