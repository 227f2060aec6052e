"""Findings about a backend's answers, and an example of each kind of invalid one."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from evalkit.analysis.figures.model import Figures
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.model import InvalidAnswer
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.analysis.scoring.passes import ItemResult, ScoredPass
from evalkit.text import shorten_middle

_WHOLE_CHARS, _END_CHARS = 600, 120
_POSITION = re.compile(r"\(char (\d+)\)")  # as the json module gives it
_QUOTED = re.compile(r"""["']([^"']+)""")
_BLANKS = re.compile(r"\s{12,}")
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})


def excerpt_around_error(text: str, cause: str) -> str:
    """Excerpt an answer: its start, its end and the place that `cause` names.

    White space is made visible.
    """
    if len(_shortened(text)) <= _WHOLE_CHARS:
        return _shortened(text).translate(_VISIBLE)
    at, spans = _error_position(text, cause), [[0, _END_CHARS]]
    ending = len(text.rstrip()) - _END_CHARS
    for start, end in sorted([(at - _END_CHARS, at + _END_CHARS), (ending, len(text))]):
        if start <= spans[-1][1]:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
    return " […] ".join(_shortened(text[start:end]) for start, end in spans).translate(_VISIBLE)


def _error_position(text: str, cause: str) -> int:
    """Return the index in an answer that an error message points to, or 0 if it names none."""
    if position := _POSITION.search(cause):
        return int(position[1])
    return max(text.find(quoted[1]), 0) if (quoted := _QUOTED.search(cause)) else 0


def _shortened(text: str) -> str:
    """Replace each long run of white space with a note of its length."""
    return _BLANKS.sub(lambda run: f"[{len(run[0]):,} blank characters]", text)


_NOT_INVALID = ("valid", "answered", "not_sent")  # a backlog has a finding of its own
_TOLERATED_SHARE = 0.01
_EXAMPLE_CHARS, _CAUSE_CHARS = 300, 60
_MOST_CAUSES = 5  # of one outcome
_PARTICULARS = re.compile(r"""(?<!HTTP )\b\w*\d[\w.-]*|^"[^"]*"|^'[^']*'""")


class Failures(Finding, frozen=True, kw_only=True):
    """Over 1% of a condition's answers are invalid, or failures prevented a steady state."""

    code: str = "failures"
    invalid: list[tuple[Figures, Counter[str]]]
    unsteady_passes: int
    examples: list[InvalidAnswer]


class FaultyAnswers(Finding, frozen=True, kw_only=True):
    """Some answers have a defect, which the finding's code names."""

    answers: int


class UnreachableLabels(Finding, frozen=True, kw_only=True):
    """The panel has reference labels that its schema does not allow as answers."""

    code: str = "unreachable_labels"
    labels: list[str]


def failures(backend: ScoredBackend, conditions: Sequence[Figures]) -> Iterator[Finding]:
    """Yield a finding if any of a backend's conditions has too many failed or invalid answers."""
    invalid = []
    for figures in conditions:
        bad = Counter({k: n for k, n in (figures.outcomes or {}).items() if k not in _NOT_INVALID})
        if bad.total() > _TOLERATED_SHARE * (figures.attempted or 0):
            invalid.append((figures, bad))
    unsteady = [scored.condition for scored in backend.passes if scored.failing and scored.padded]
    if affected := {*unsteady, *(figures.condition for figures, _ in invalid)}:
        yield Failures(
            backend=backend.name,
            conditions=[condition for condition in backend.conditions if condition in affected],
            invalid=invalid,
            unsteady_passes=len(unsteady),
            examples=list(examples(backend)),
        )


def _unwanted_reasoning(scored: ScoredPass) -> int:
    """Count the answers with reasoning, in a variant that turns it off."""
    if scored.variant.thinks:
        return 0
    return sum(r.thought and not r.answered_in_reasoning for r in scored.answered)


def _missing_reasoning(scored: ScoredPass) -> int:
    """Count a pass's answers if reasoning is on and none has any. An easy item may need none."""
    is_off = scored.variant.thinks and not any(response.thought for response in scored.answered)
    return len(scored.answered) if is_off else 0


def _count_answered_in_reasoning(scored: ScoredPass) -> int:
    return sum(response.answered_in_reasoning for response in scored.answered)


def _count_schema_failures(scored: ScoredPass) -> int:
    return scored.outcomes["invalid_json"] + scored.outcomes["schema_violation"]


def _count_valid_without_label(scored: ScoredPass) -> int:
    return scored.valid - (len(scored.labels) - scored.labels.count(None))


_FAULTS: dict[str, Callable[[ScoredPass], int]] = {
    "thinking_on": _unwanted_reasoning,
    "thinking_off": _missing_reasoning,
    "answer_in_reasoning": _count_answered_in_reasoning,
    "schema_not_enforced": _count_schema_failures,
    "no_label": _count_valid_without_label,
}


def faulty_answers(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding for each kind of defect in a backend's answers."""
    for code, count in _FAULTS.items():
        counts = {key: sum(map(count, passes)) for key, passes in backend.conditions.items()}
        if answers := sum(counts.values()):
            affected = [condition for condition, faulty in counts.items() if faulty]
            yield FaultyAnswers(
                code=code, backend=backend.name, conditions=affected, answers=answers
            )


def examples(backend: ScoredBackend) -> Iterator[InvalidAnswer]:
    """Yield a backend's first example of each outcome and cause, the most frequent first."""
    found: dict[tuple[str, str], InvalidAnswer] = {}
    for scored in backend.passes:
        has_invalid = scored.outcomes.keys() - set(_NOT_INVALID)
        for result in scored.results if has_invalid else ():
            if (outcome := result.parsed.outcome) in _NOT_INVALID:
                continue
            cause = scored.variant.cause(result.response, outcome)
            if known := found.get(key := (outcome, _without_particulars(cause))):
                known.count += 1
            else:
                found[key] = _example(backend, scored, result, cause)
    shown: Counter[str] = Counter()
    for example in sorted(found.values(), key=lambda example: -example.count):
        shown[example.outcome] += 1
        if shown[example.outcome] <= _MOST_CAUSES:
            yield example


def _without_particulars(cause: str) -> str:
    """Return the start of a cause without its numbers and ids, so that like causes are equal."""
    return _PARTICULARS.sub("", cause)[:_CAUSE_CHARS]


def _example(
    backend: ScoredBackend, scored: ScoredPass, result: ItemResult, cause: str
) -> InvalidAnswer:
    response = result.response
    text = response.text or response.reasoning
    if result.id in backend.run.private_ids:  # which an answer or an error may repeat
        text, cause = "", f"HTTP {response.status}" if (response.status or 0) >= 400 else ""
    return InvalidAnswer(
        condition=scored.condition,
        id=result.id,
        outcome=result.parsed.outcome,
        cause=shorten_middle(cause, _EXAMPLE_CHARS),
        text=text[:_EXAMPLE_CHARS],
        excerpt=excerpt_around_error(text, cause),
    )
