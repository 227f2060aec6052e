"""The opening of a gate's report."""

import re
from collections.abc import Iterator

from evalkit.analysis.gate.checks import LabelCheck
from evalkit.analysis.gate.model import Gate, Pair
from evalkit.report.document import Opening, Tone, points
from evalkit.report.words import gate as words
from evalkit.text import counted, figure, listed, sentence

_WORST_FIRST = ("fail", "inconclusive", "pass")
_REST_OF_A_DIGEST = re.compile(r"(?<=\b[0-9a-f]{12})[0-9a-f]{28,}")
_HEADLINES = {
    "pass": "{new} keeps the labels of {old}",
    "fail": "Do not switch from {old} to {new}",
    "inconclusive": "It is not shown that {new} can replace {old}",
}


def gate_opening(gate: Gate) -> Opening:
    advice = _HEADLINES[gate.verdict].format(old=gate.baseline_name, new=gate.candidate_name)
    is_clean = gate.verdict == "pass" and not gate.findings and not gate.not_compared
    tone: Tone = "good" if is_clean else "bad" if gate.verdict == "fail" else "unsure"
    return Opening(
        f"Gate: {gate.verdict}. {advice}",
        tone,
        points(
            ("Speed", [*_speed(gate)]),
            ("Labels", [*labels(gate)]),
            ("Tested on", [*_tested_on(gate)]),
            ("How sure", [*sureness(gate)]),
        ),
    )


def _deciding(gate: Gate) -> tuple[Pair, str, LabelCheck]:
    every = ((pair, *field) for pair in gate.pairs for field in pair.label_checks.items())
    return min(every, key=lambda one: (_WORST_FIRST.index(one[2].verdict), -(one[2].effect or 0)))


def _where(gate: Gate, pair: Pair) -> str:
    return f"for {pair.candidate}, " * (len(gate.pairs) > 1)


def labels(gate: Gate) -> Iterator[str]:
    if not gate.pairs:
        return
    items, changed = counted(gate.items, "item"), len(gate.changed)
    steady = len({one.id for one in gate.changes if one.steady})
    anywhere = " in some condition" * (len(gate.pairs) > 1)
    if not changed:
        yield f"None of the {items} has another usual label."
    elif steady == changed:
        yield f"{changed:,} of {items} got another label{anywhere}."
    else:
        yield (
            f"{changed:,} of {items} got another label{anywhere}: {steady:,} every time, and "
            f"{changed - steady:,} where labels also vary from pass to pass."
        )
    pair, field, check = _deciding(gate)
    if check.effect is not None and not gate.rules.exact:
        field = f"in {field}, " * (len(pair.fields) > 1)
        yield sentence(f"{_where(gate, pair)}{field}{words.size_of(check)}")
    if fallen := next((one for one in gate.pairs if one.validity.verdict == "fail"), None):
        yield sentence(_where(gate, fallen) + words.check_reason(fallen.validity, gate.rules))


def _speed(gate: Gate) -> Iterator[str]:
    if judged := [(pair, pair.speed) for pair in gate.pairs if pair.speed]:
        pair, check = min(
            judged, key=lambda one: (_WORST_FIRST.index(one[1].verdict), one[1].ratio or 0)
        )
        yield sentence(_where(gate, pair) + words.check_reason(check, gate.rules))
    elif timed := [(pair, pair.rates) for pair in gate.pairs if pair.rates]:
        pair, (before, after) = max(timed, key=lambda one: one[1][0])
        rates = f"{figure(after)} items a second, against {figure(before)} before"
        yield sentence(_where(gate, pair) + rates)
        yield "Only --max-slowdown makes that count."


def _tested_on(gate: Gate) -> Iterator[str]:
    compared = f"{counted(gate.items, 'item')}, in {counted(len(gate.pairs), 'condition')}"
    if gate.pairs:
        before, after = (counted(one, "pass") for one in gate.pairs[0].passes)
        before = "the labels" if gate.against_references else before
        compared += f": {after} of {gate.candidate_name} (the candidate) against {before} of "
        compared += f"{gate.baseline_name} (the baseline)"
    yield f"{compared}."
    if gate.differences:
        differences = listed([words.difference(one) for one in gate.differences], 3)
        yield f"What differs: {_REST_OF_A_DIGEST.sub('', differences)}."


def sureness(gate: Gate) -> Iterator[str]:
    if doubt := words.doubt_about(gate):
        yield doubt
    if gate.pairs:
        yield sentence(words.judgement(_deciding(gate)[2], gate.rules))
    yield from words.notes(gate)
