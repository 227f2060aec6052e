"""Report parts that several verbs share: findings, changed rows, costs and explanations.

Changed rows are given both as sections and as JSON keys.
"""

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import msgspec

from evalkit.analysis.answers import ChangedRow, Labels
from evalkit.analysis.decision import Analysis, Decision
from evalkit.analysis.errors import WrongRow
from evalkit.analysis.finding import Finding, by_urgency, meaning_and_remedy
from evalkit.analysis.metrics import NO_LABEL
from evalkit.analysis.statistics import Row, group_by_key
from evalkit.analysis.words import IN_YOUR_CURRENCY, no_longer_gives, short_name
from evalkit.render.document import (
    Block,
    Bullets,
    Code,
    Document,
    Entry,
    Paragraph,
    Point,
    Section,
    TextColumn,
    first_entries,
    table,
)
from evalkit.store.costs import Spent
from evalkit.store.race import Condition, Load, Setup
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.text import counted, figure, listed, one_line, sentence

_ALWAYS_RELEVANT_CODES = (
    "incomplete_run",
    "start_failed",
    "unusable",
    "variant_skipped",
    "failures",
    "missing_answers",
    "unused_answers",
)
_OPENING_CODES = ("simulated", "labels_differ", "too_close", "panel_too_small")
_MAX_BRIEF_CODES = 4
_BRIEF_MESSAGE_CHARS = 240
_BRIEF_LOG_LINES = 6
_MAX_FINDINGS_PER_CODE = 12

_MAX_ITEMS_SHOWN = 100
_MAX_BRIEF_ITEMS = 3
BRIEF_ITEM_CHARS = 180
_PRIVATE_ROWS_NOTE = Paragraph(
    "Rows of your queue are named by their place in its file. Their text is private, and is left "
    "out unless `report` or `gate` is given --with-text.",
    aside=True,
)
_VARYING_ITEMS_NOTE = (
    "These items get different labels from one pass to the next, even from the same setup."
)

_MAX_BRIEF_CHARS = 200
_SHAPE_PHRASES = {
    "stop-early": "as usual, with each answer stopped after its label",
    "label-only": "for the label alone",
    "prefilled": "for the label alone, with the start of the JSON already written",
    "letter": "for one letter that stands for the label",
    "decision": "the server's decision route for each label's probability",
    "shuffled": "as usual, with the labels in another order in each pass",
}


def finding_sections(
    findings: Sequence[Finding], backends: Collection[str] | None = None, *, brief: bool
) -> Iterator[Section]:
    """Yield the sections of findings. In brief, only the relevant ones are shown.

    `backends` are those that the result depends on; by default, all.
    """
    # The banner already says that a run is simulated.
    shown = [finding for finding in by_urgency(findings) if finding.code != "simulated"]
    relevant = _group_by_code([each for each in shown if _is_relevant(each, backends)])
    others = _group_by_code([each for each in shown if not _is_relevant(each, backends)])
    if brief:
        if relevant:
            yield Section("Findings", list(_brief_finding_blocks(relevant)))
        return
    title = "Findings"
    if relevant:
        yield Section(title, [_finding_entry(kind) for kind in relevant], folded=False)
        title = "Other findings"
    if others:
        yield Section(title, [_finding_entry(kind) for kind in others])


def _is_relevant(finding: Finding, backends: Collection[str] | None) -> bool:
    """Return whether a finding affects the result, and is not already in the opening."""
    if backends is None:
        return True
    named = {finding.backend, *(condition.backend for condition in finding.conditions)}
    is_about_them = finding.backend is None or not named.isdisjoint(backends)
    return finding.code not in _OPENING_CODES and (
        is_about_them or finding.code in _ALWAYS_RELEVANT_CODES
    )


def _group_by_code(findings: list[Finding]) -> list[list[Finding]]:
    """Group consecutive findings that have the same code."""
    return [list(group) for _, group in groupby(findings, lambda finding: finding.code)]


def _message_with_backend(finding: Finding) -> str:
    """Return a finding's message, prefixed with its backend unless it names it."""
    if not finding.backend or finding.backend in finding.message.replace(",", "").split():
        return finding.message
    return f"{finding.backend}: {finding.message}"


def _brief_finding_blocks(kinds: list[list[Finding]]) -> Iterator[Block]:
    """Yield a short bullet for each of the first codes, and then a list of the other codes."""
    for first, *others in kinds[:_MAX_BRIEF_CODES]:
        message = one_line(_message_with_backend(first))
        is_shown_whole = first.code in ("unusable", "start_failed", "no_recommendation")
        if not is_shown_whole:
            message = textwrap.shorten(message, _BRIEF_MESSAGE_CHARS, placeholder=" …")
        names = [
            other.backend for other in others if other.backend and other.backend != first.backend
        ]
        if names:
            message += f" Also for {listed(list(dict.fromkeys(names)))}."
        yield Bullets([f"{message} {first.remedy} [{first.code}]"])
        if first.detail:
            yield Code("\n".join(first.detail.splitlines()[-_BRIEF_LOG_LINES:]))
    if more := [kind[0].code for kind in kinds[_MAX_BRIEF_CODES:]]:
        yield Paragraph(f"And {counted(len(more), 'more kind')}: {', '.join(more)}.", aside=True)


def _finding_entry(kind: list[Finding]) -> Entry:
    """Return one entry for the findings of one code: its meaning, messages and remedy."""
    code = kind[0].code
    shown = kind[:_MAX_FINDINGS_PER_CODE]
    meaning, _ = meaning_and_remedy(code)
    lines = [_message_with_backend(finding) for finding in shown]
    if more := len(kind) - len(shown):
        lines.append(f"And {more:,} more; the JSON has them all.")
    return Entry(
        f"{meaning} [{code}]",
        lines,
        points=[Point("Remedy", " ".join(dict.fromkeys(finding.remedy for finding in kind)))],
        code="\n\n".join(finding.detail for finding in shown if finding.detail) or None,
    )


class GivenLabel(msgspec.Struct, kw_only=True):
    """One of the labels that an item got in a race, and the conditions that gave it."""

    label: str
    rationale: str = ""
    rationale_from: Condition | None = None
    conditions: list[Condition] = []
    only_sometimes: list[Condition] = []  # those that also gave another label


def _given_labels(row: ChangedRow) -> list[GivenLabel]:
    """Group a row's sides by the valid labels that they gave."""
    by_label: dict[str, GivenLabel] = {}
    for column, labels in zip(row.columns, row.labels, strict=True):
        condition = column.table.condition
        valid = [label for label in dict.fromkeys(labels) if label is not None]
        for label in valid:
            given = by_label.setdefault(label, GivenLabel(label=label))
            given.conditions.append(condition)
            if len(valid) > 1:
                given.only_sometimes.append(condition)
            if not given.rationale and (rationale := row.rationale(column, label)):
                given.rationale = rationale
                given.rationale_from = condition
    return list(by_label.values())


def _unanswered_conditions(row: ChangedRow) -> list[Condition]:
    """Return the conditions that gave a row no valid answer."""
    sides = zip(row.columns, row.labels, strict=True)
    return [column.table.condition for column, labels in sides if set(labels) <= {None}]


def spelled_out(labels: Row) -> list[str]:
    """Return a side's label in each repeat, with words for an invalid answer."""
    return [NO_LABEL if label is None else label for label in labels]


def race_keys(row: ChangedRow) -> dict[str, Any]:
    """Return the JSON keys of a row, with the labels that all of a race's conditions gave."""
    return _item_keys(row) | {
        "field": row.columns[0].field.path,
        "steady": row.is_steady,
        "answers": [
            {
                "label": given.label,
                "rationale": given.rationale,
                "rationale_from": given.rationale_from and short_name(given.rationale_from),
                "conditions": list(map(short_name, given.conditions)),
                "only_sometimes": list(map(short_name, given.only_sometimes)),
            }
            for given in _given_labels(row)
        ],
        "unanswered": _unanswered_conditions(row),
    }


def gate_keys(row: ChangedRow) -> dict[str, Any]:
    """Return the JSON keys of a row, with one field's label in each pass, before and after."""
    before, after = map(spelled_out, row.labels)
    rationales = list(map(row.rationale, row.columns, row.usual_labels))
    return _item_keys(row) | {
        "condition": row.candidate,
        "field": row.field,
        "steady": row.is_steady,
        "before": before,
        "after": after,
        "before_rationale": rationales[0],
        "after_rationale": rationales[1],
    }


def tune_keys(row: ChangedRow) -> dict[str, Any]:
    """Return the JSON keys of a row, with each side's first answer in all of its fields."""
    (before, *again), (after,) = (column.table.answers[row.id] for column in row.columns)
    return _item_keys(row) | {
        "condition": row.candidate,
        "before": _labels_as_text(before),
        "after": _labels_as_text(after),
        "baseline_varies": any(labels and labels != before for labels in again),
    }


def _item_keys(row: ChangedRow) -> dict[str, Any]:
    return {"id": row.id, "text": row.text, "reference": row.reference_label}


def _labels_as_text(labels: Labels | None) -> str:
    """Return an answer's label, or its labels by field where it has several."""
    if not labels:
        return NO_LABEL
    if len(labels) == 1:
        return next(iter(labels.values())) or NO_LABEL
    return ", ".join(f"{field}: {label or NO_LABEL}" for field, label in labels.items())


def flip_sections(report: Analysis) -> Iterator[Section]:
    """Yield a race's sections on the items that conditions label differently."""
    loads = _loads_by_setup([figures.condition for figures in report.conditions])
    flips = report.flips
    has_fields = any(len(c.fields) > 1 for c in report.classified)
    chosen = {report.baseline, report.recommendation and report.recommendation.best.condition}
    answers = {(flip.id, flip.field): _given_labels(flip) for flip in flips}

    def entry(flip: ChangedRow) -> Entry:
        sides = sorted(answers[flip.id, flip.field], key=lambda given: -len(given.conditions))
        title = f"Item {flip.id}"
        if has_fields:
            title += f", {flip.columns[0].field.path}"
        points = [
            *reference_label_points(flip.reference_label),
            *(_label_point(given, loads) for given in sides),
        ]
        if without := _unanswered_conditions(flip):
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
        yield Section(f"Items whose labels differ ({len(steady):,})", item_blocks(steady))
    yield from varying_section([entry(flip) for flip in ordered if not flip.is_steady])


def item_blocks(entries: Sequence[Entry], *, brief: bool = False) -> list[Block]:
    """Return the first entries, and a note if the text of any is left out."""
    limit = _MAX_BRIEF_ITEMS if brief else _MAX_ITEMS_SHOWN
    shown = first_entries(entries, limit, brief=brief)
    if any(entry.quote is None for entry in entries):
        shown.insert(0, _PRIVATE_ROWS_NOTE)
    return shown


def with_command_for_texts(document: Document, command: str) -> Document:
    """Follow the first note on texts that are left out with the command that includes them."""
    sections = list(document.sections)
    for number, section in enumerate(sections):
        if _PRIVATE_ROWS_NOTE in section.blocks:
            blocks = list(section.blocks)
            blocks.insert(blocks.index(_PRIVATE_ROWS_NOTE) + 1, Code(command))
            sections[number] = replace(section, blocks=blocks)
            break
    return replace(document, sections=sections)


def wrong_sections(
    title: str, noun: str, rows: Sequence[WrongRow], *, brief: bool
) -> Iterator[Section]:
    """Yield the section on wrong rows, if there are any: their confusions, and then their texts."""
    if not rows:
        return
    confusions = Counter((row.reference, row.label or "no valid answer") for row in rows)
    commonest = confusions.most_common(_MAX_BRIEF_ITEMS if brief else _MAX_ITEMS_SHOWN)
    naming = [TextColumn("right label → given", lambda c: " → ".join(c[0]))]
    entries = [
        Entry(
            f"{noun} {row.id}: {row.reference}, but given {row.label or 'no valid answer'}",
            quote=row.text and (one_line(row.text, _MAX_BRIEF_CHARS) if brief else row.text),
        )
        for row in rows
    ]
    counts = table(commonest, naming, [(f"{noun.lower()}s", lambda c: f"{c[1]:,}")])
    yield Section(f"{title} ({len(rows):,})", [counts, *item_blocks(entries, brief=brief)])


def varying_section(entries: list[Entry]) -> Iterator[Section]:
    """Yield the section on items whose label varies between passes, if there are any."""
    if entries:
        blocks = [Paragraph(_VARYING_ITEMS_NOTE, aside=True), *item_blocks(entries)]
        yield Section(f"Items that vary between passes ({len(entries):,})", blocks)


def reference_label_points(label: str | None) -> list[Point]:
    return [] if label is None else [Point("Reference label", label)]


def _loads_by_setup(conditions: Sequence[Condition]) -> dict[Setup, list[Load]]:
    return group_by_key((condition.setup, condition.load) for condition in conditions)


def _condition_names(conditions: Sequence[Condition], all_loads: dict[Setup, list[Load]]) -> str:
    """List conditions in words. A setup that is there at all its loads is named alone."""
    names = []
    for setup, (first, *others) in _loads_by_setup(conditions).items():
        if [first, *others] == all_loads[setup]:
            names.append(str(setup))
        else:
            loads = "/".join([str(first), *(f"{load.size:g}" for load in others)])
            names.append(f"{setup} at {loads}")
    return listed(names, len(names))


def _label_point(given: GivenLabel, loads: dict[Setup, list[Load]]) -> Point:
    """Return a point that says which conditions gave a label, with one's rationale."""
    sometimes = set(given.only_sometimes)
    always = [condition for condition in given.conditions if condition not in sometimes]
    sentences = []
    if always:
        sentences.append(f"From {_condition_names(always, loads)}.")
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
        before = keys["before"]
        if keys["baseline_varies"]:
            before += " (another label when asked again)"
        points = [
            *reference_label_points(change.reference_label),
            Point("Baseline", before),
            Point("This setup", keys["after"]),
        ]
        by_setup[change.candidate].append(
            Entry(f"Row {change.id}", quote=change.text, points=points)
        )
    for condition, entries in by_setup.items():
        title = f"Rows changed by {condition} ({len(entries):,})"
        yield Section(title, item_blocks(entries), folded=condition != winner)


def spent_sentences(spent: Spent, subject: str = "It") -> Iterator[str]:
    """Yield the cost, if it is known, and what it leaves out."""
    if spent.cost is None:
        return
    yield f"{subject} cost {figure(spent.cost)} {IN_YOUR_CURRENCY}."
    if spent.requests_cut_off:
        yield f"That leaves out {counted(spent.requests_cut_off, 'request')} without token counts."
    if spent.requests_failed:
        failed = counted(spent.requests_failed, "request")
        yield f"It leaves out {failed} that got an error, which some servers bill."
    if spent.unpriced_cache_writes:
        yield (
            f"The server wrote {counted(spent.unpriced_cache_writes, 'token')} to its cache. They "
            "are priced as input, since price_per_million has no cache_write."
        )
    if spent.cost_at_most and (
        spent.requests_cut_off or spent.requests_failed or spent.unpriced_cache_writes
    ):
        yield f"The bill may be up to {figure(spent.cost_at_most)}."


def _shape_phrase(shape: str) -> str | None:
    """Complete "asks ..." for a shape, or return None if it is the default or unknown."""
    if packed := re.fullmatch(r"packed-([0-9]+)", shape):
        return f"about {packed[1]} items in each request"
    return _SHAPE_PHRASES.get(shape)


def _is_own_variant(decision: Decision) -> bool:
    """Return whether the chosen variant is the user's, and not the panel's task in some shape."""
    name = decision.condition.variant.removesuffix("confidence").removesuffix("no-").rstrip("+")
    return name not in ("", DEFAULT_VARIANT) and not _shape_phrase(name)


def in_plain_words(decision: Decision) -> list[str]:
    """Say what a chosen setup does, without its shape's name or the word concurrency."""
    load = decision.condition.load
    steps = []
    if decision.request and (asks := _shape_phrase(decision.request.variant.shape_name)):
        steps.append(f"ask {asks}")
    if _is_own_variant(decision):
        steps.insert(0, f"use the task of your variant {decision.condition.variant}")
    if not load.rate:
        steps.append(f"send {counted(load.concurrency, 'request')} at a time")
    sentences = no_longer_gives(decision.no_longer_given)
    if steps:
        sentences.insert(0, sentence(f"that is: {', and '.join(steps)}"))
    return sentences


def shapes_explained(conditions: Iterable[Condition]) -> str:
    """Explain each variant that is named after a shape."""
    variants = dict.fromkeys(condition.variant for condition in conditions)
    return " ".join(f"{name} asks {asks}." for name in variants if (asks := _shape_phrase(name)))


def baseline_explained(baseline: Condition, is_yours: bool = True) -> str:
    """Name the baseline, and say what that means."""
    if is_yours:
        return f"{baseline}, which stands for your present setup."
    return f"{baseline}."
