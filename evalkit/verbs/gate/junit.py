"""Render a gate's result as JUnit XML, with a test case for each check of each condition."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree import ElementTree

from evalkit.analysis.compare import Verdict
from evalkit.render.document import SIMULATED
from evalkit.render.sections import spelled_out
from evalkit.text import one_line, printable, sentence
from evalkit.verbs.gate.report import check_reason
from evalkit.verbs.gate.result import Check, Gate, Pair

# CI systems show a skipped case as green, so an undecided check is an error.
_OUTCOME_TAGS = {"fail": "failure", "inconclusive": "error"}
_MAX_ITEMS_SHOWN = 20
_MAX_ITEM_CHARS = 200


class _Case(NamedTuple):
    """A test case. `group` is the condition or the backend that it is about."""

    group: str
    name: str
    verdict: Verdict
    reason: str
    details: tuple[str, ...] = ()


def as_junit(gate: Gate) -> str:
    """Render a gate as JUnit XML. Every case passes only if the gate does."""
    cases = list(_cases(gate))
    prefix = ""
    banners = []
    if gate.simulated:
        prefix = "SIMULATED "
        banners = [SIMULATED]
    tally = Counter(case.verdict for case in cases)
    counts = {"tests": len(cases), "failures": tally["fail"], "errors": tally["inconclusive"]}
    root = _element(None, "testsuites", name="evalkit gate", **counts)
    title = f"{prefix}evalkit gate: {gate.candidate_name} against {gate.baseline_name}"
    suite = _element(root, "testsuite", name=title, skipped=0, **counts)
    properties = _element(suite, "properties")
    _element(properties, "property", name="verdict", value=gate.verdict)
    for change in gate.differences:
        _element(properties, "property", name="difference", value=str(change))
    for case in cases:
        element = _element(suite, "testcase", classname=prefix + case.group, name=case.name)
        if case.verdict in _OUTCOME_TAGS:
            outcome = _element(
                element, _OUTCOME_TAGS[case.verdict], message=case.reason, type=case.verdict
            )
            outcome.text = printable("\n".join([*banners, case.reason, *case.details]))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _element(parent: ElementTree.Element | None, tag: str, **values: object) -> ElementTree.Element:
    """Return a new element, whose attributes hold only characters that XML allows."""
    element = ElementTree.Element(tag, {key: one_line(str(value)) for key, value in values.items()})
    if parent is not None:
        parent.append(element)
    return element


def _cases(gate: Gate) -> Iterator[_Case]:
    """Yield a case for each check, and for each thing that kept the gate from deciding."""
    differences = [f"What differs: {change!s}" for change in gate.differences]

    def case(pair: Pair, name: str, check: Check, items: Iterable[str] = ()) -> _Case:
        reason = sentence(check_reason(check, gate.rules))
        return _Case(str(pair.candidate), name, check.verdict, reason, (*differences, *items))

    for pair in gate.pairs:
        for field, check in pair.label_checks.items():
            name = "labels" if len(pair.fields) == 1 else f"labels of {field}"
            yield case(pair, name, check, _changed_items(gate, pair, field))
        yield case(pair, "validity", pair.validity)
        if pair.speed:
            yield case(pair, "speed", pair.speed)
    for condition in gate.unmeasured:
        reason = f"The candidate did not finish {condition}."
        yield _Case(str(condition), "finished", "inconclusive", reason)
    yield from dict.fromkeys(
        _Case(
            doubt.finding.backend or "",
            f"{doubt.finding.code} in the {doubt.side}",
            "inconclusive",
            str(doubt),
        )
        for doubt in gate.doubts
    )


def _changed_items(gate: Gate, pair: Pair, field: str) -> Iterator[str]:
    """Yield a line for each of the first items that changed in a field, or in any field."""
    changes = [
        change
        for change in gate.changes
        if change.candidate == pair.candidate
        and (change.field == field or field not in pair.fields)
    ]
    for change in changes[:_MAX_ITEMS_SHOWN]:
        before, after = ("/".join(dict.fromkeys(spelled_out(side))) for side in change.labels)
        line = f"Item {change.id}, {before} → {after}"
        if change.text:
            line += f": {one_line(change.text, _MAX_ITEM_CHARS)}"
        yield one_line(line)
    if more := changes[_MAX_ITEMS_SHOWN:]:
        yield f"And {len(more):,} more."
