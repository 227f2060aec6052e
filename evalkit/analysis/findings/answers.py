"""Findings about a backend's answers, and an example of each kind of invalid one."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import InvalidAnswer
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.text import both_ends

_WHOLE_CHARS, _END_CHARS = 600, 120
_POSITION = re.compile(r"\(char (\d+)\)")  # as the json module gives it
_QUOTED = re.compile(r"""["']([^"']+)""")
_BLANKS = re.compile(r"\s{12,}")
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})


def around_its_fault(text: str, cause: str) -> str:
    """Its opening, its end, and the place that the cause names. White space is made visible."""
    if len(_shortened(text)) <= _WHOLE_CHARS:
        return _shortened(text).translate(_VISIBLE)
    at, spans = _fault_at(text, cause), [[0, _END_CHARS]]
    ending = len(text.rstrip()) - _END_CHARS
    for start, end in sorted([(at - _END_CHARS, at + _END_CHARS), (ending, len(text))]):
        if start <= spans[-1][1]:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
    return " […] ".join(_shortened(text[start:end]) for start, end in spans).translate(_VISIBLE)


def _fault_at(text: str, cause: str) -> int:
    if position := _POSITION.search(cause):
        return int(position[1])
    return max(text.find(quoted[1]), 0) if (quoted := _QUOTED.search(cause)) else 0


def _shortened(text: str) -> str:
    return _BLANKS.sub(lambda run: f"[{len(run[0]):,} blank characters]", text)


_NO_FAULT = ("valid", "answered", "not_sent")  # a backlog has a finding of its own
_TOLERATED_SHARE = 0.01
_EXAMPLE_CHARS = 300


class Failures(Finding, frozen=True, kw_only=True):
    code: str = "failures"
    invalid: list[tuple[Figures, Counter[str]]]
    unsteady_passes: int


class FaultyAnswers(Finding, frozen=True, kw_only=True):
    """Its code says what is wrong with them."""

    answers: int


class UnreachableLabels(Finding, frozen=True, kw_only=True):
    code: str = "unreachable_labels"
    labels: list[str]


def failures(backend: ScoredBackend, own: Sequence[Figures]) -> Iterator[Finding]:
    invalid = []
    for one in own:
        bad = Counter({k: n for k, n in (one.outcomes or {}).items() if k not in _NO_FAULT})
        if bad.total() > _TOLERATED_SHARE * (one.attempted or 0):
            invalid.append((one, bad))
    unsteady = [one.condition for one in backend.passes if one.failing and one.padded]
    if affected := {*unsteady, *(one.condition for one, _ in invalid)}:
        yield Failures(
            backend=backend.name,
            conditions=[one for one in backend.conditions if one in affected],
            invalid=invalid,
            unsteady_passes=len(unsteady),
        )


def _thought(one: ScoredPass) -> int:
    if one.variant.thinks:
        return 0
    return sum(r.thought and not r.answered_in_reasoning for r in one.answered)


def _never_thought(one: ScoredPass) -> int:
    """A model may well answer an easy item at once, but not every item."""
    is_off = one.variant.thinks and not any(response.thought for response in one.answered)
    return len(one.answered) * is_off


def _misplaced(one: ScoredPass) -> int:
    return sum(response.answered_in_reasoning for response in one.answered)


def _broke_the_schema(one: ScoredPass) -> int:
    return one.outcomes["invalid_json"] + one.outcomes["schema_violation"]


def _unlabelled(one: ScoredPass) -> int:
    return one.valid - (len(one.labels) - one.labels.count(None))


_FAULTS: dict[str, Callable[[ScoredPass], int]] = {
    "thinking_on": _thought,
    "thinking_off": _never_thought,
    "answer_in_reasoning": _misplaced,
    "schema_not_enforced": _broke_the_schema,
    "no_label": _unlabelled,
}


def faulty_answers(backend: ScoredBackend) -> Iterator[Finding]:
    for code, count in _FAULTS.items():
        counts = {key: sum(map(count, passes)) for key, passes in backend.conditions.items()}
        if answers := sum(counts.values()):
            affected = [condition for condition, faulty in counts.items() if faulty]
            yield FaultyAnswers(
                code=code, backend=backend.name, conditions=affected, answers=answers
            )


def examples(backend: ScoredBackend) -> Iterator[InvalidAnswer]:
    shown = set(_NO_FAULT)
    for one in backend.passes:
        for outcome in sorted(set(one.outcomes) - shown):
            shown.add(outcome)
            result = next(result for result in one.results if result.parsed.outcome == outcome)
            response = result.response
            text, cause = response.text or response.reasoning, one.variant.cause(response, outcome)
            yield InvalidAnswer(
                condition=one.condition,
                id=result.id,
                outcome=outcome,
                cause=both_ends(cause, _EXAMPLE_CHARS),
                text=text[:_EXAMPLE_CHARS],
                excerpt=around_its_fault(text, cause),
            )
