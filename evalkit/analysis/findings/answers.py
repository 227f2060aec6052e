"""Findings about a backend's answers: invalid ones, changed labels and truncated prompts.

It also picks the examples of invalid answers.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from statistics import median

from evalkit.analysis.answers import AnswerTable
from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.decision import Decision, InvalidAnswer
from evalkit.analysis.figures import Figures
from evalkit.analysis.finding import Finding
from evalkit.analysis.remedies import DEFAULT_REMEDY, remedy_of
from evalkit.analysis.scoring import ItemResult, ScoredPass
from evalkit.analysis.words import items_needed, join_loads
from evalkit.store.race import Condition, Setup
from evalkit.text import counted, one_line, percent, sentence, shorten_middle

_MAX_WHOLE_ANSWER_CHARS = 600
_CONTEXT_CHARS = 120
_POSITION = re.compile(r"\(char (\d+)\)")  # as the json module gives it
_QUOTED = re.compile(r"""["']([^"']+)""")
_BLANKS = re.compile(r"\s{12,}")
_VISIBLE = str.maketrans({"\n": "↵", "\r": "␍", "\t": "⇥"})

_NOT_INVALID = ("valid", "answered", "not_sent")  # a backlog has a finding of its own
_MAX_INVALID_SHARE = 0.01
_EXAMPLE_CHARS = 300
_CAUSE_CHARS = 60
_MAX_CAUSES_PER_OUTCOME = 5
_NUMBERS_AND_IDS = re.compile(r"""(?<!HTTP )\b\w*\d[\w.-]*|^"[^"]*"|^'[^']*'""")


_ONE_LABEL_SHARE = 0.9
_DOMINANT_REFERENCE_SHARE = 0.75
_MIN_ITEMS_FOR_ONE_LABEL = 20


def _excerpt_around_error(text: str, cause: str) -> str:
    """Excerpt an answer: its start, its end and the place that `cause` names.

    White space is made visible.
    """
    if len(_collapse_blanks(text)) <= _MAX_WHOLE_ANSWER_CHARS:
        return _collapse_blanks(text).translate(_VISIBLE)
    at = _error_position(text, cause)
    spans = [[0, _CONTEXT_CHARS]]
    ending = len(text.rstrip()) - _CONTEXT_CHARS
    for start, end in sorted([(at - _CONTEXT_CHARS, at + _CONTEXT_CHARS), (ending, len(text))]):
        if start <= spans[-1][1]:
            spans[-1][1] = max(end, spans[-1][1])
        else:
            spans.append([start, end])
    return " […] ".join(_collapse_blanks(text[start:end]) for start, end in spans).translate(
        _VISIBLE
    )


def _error_position(text: str, cause: str) -> int:
    """Return the index in an answer that an error message points to, or 0 if it names none."""
    if position := _POSITION.search(cause):
        return int(position[1])
    if quoted := _QUOTED.search(cause):
        return max(text.find(quoted[1]), 0)
    return 0


def _collapse_blanks(text: str) -> str:
    """Replace each long run of white space with a note of its length."""
    return _BLANKS.sub(lambda run: f"[{len(run[0]):,} blank characters]", text)


def failure_findings(backend: ScoredBackend, conditions: Sequence[Figures]) -> Iterator[Finding]:
    """Yield a finding if over 1% of a condition's answers are invalid, or a pass was unsteady."""
    failing = []
    invalid = Counter[str]()
    for figures in conditions:
        bad = Counter({k: n for k, n in (figures.outcomes or {}).items() if k not in _NOT_INVALID})
        if bad.total() > _MAX_INVALID_SHARE * (figures.attempted or 0):
            failing.append(figures)
            invalid += bad
    sentences = []
    if failing:
        attempted = sum(figures.attempted or 0 for figures in failing)
        where = f", at {join_loads(figures.level for figures in failing)}" * (not backend.recording)
        kinds = ", ".join(f"{count:,} {outcome}" for outcome, count in invalid.most_common())
        sentences.append(
            f"No valid answer to {invalid.total():,} of {attempted:,} ({kinds}){where}."
        )
    unsteady = [scored.condition for scored in backend.passes if scored.failing and scored.padded]
    if unsteady:
        sentences.append(
            f"In {counted(len(unsteady), 'pass')} over 5% of all requests got no answer, so the "
            "rate there is simply the valid items divided by the time taken."
        )
    if affected := {*unsteady, *(figures.condition for figures in failing)}:
        in_order = [condition for condition in backend.conditions if condition in affected]
        yield Finding("failures", " ".join(sentences), backend.name, in_order, _remedies(backend))


def _remedies(backend: ScoredBackend) -> str:
    """Return the remedies for a backend's invalid answers, that of the commonest cause first."""
    invalid = _invalid_results(backend)
    remedies = Counter(remedy_of(result.parsed.outcome, cause) for _, result, cause in invalid)
    return " ".join(remedy for remedy, _ in remedies.most_common()) or DEFAULT_REMEDY


def _count_unwanted_reasoning(scored: ScoredPass) -> int:
    """Count the answers with reasoning, in a variant that turns it off."""
    if scored.variant.thinks:
        return 0
    return sum(r.thought and not r.answered_in_reasoning for r in scored.answered)


def _count_missing_reasoning(scored: ScoredPass) -> int:
    """Count a pass's answers if reasoning is on and none has any. An easy item may need none."""
    if not scored.variant.thinks or any(response.thought for response in scored.answered):
        return 0
    return len(scored.answered)


def _count_answered_in_reasoning(scored: ScoredPass) -> int:
    return sum(response.answered_in_reasoning for response in scored.answered)


def _count_schema_failures(scored: ScoredPass) -> int:
    return scored.outcomes["invalid_json"] + scored.outcomes["schema_violation"]


def _count_valid_without_label(scored: ScoredPass) -> int:
    return scored.valid - (len(scored.labels) - scored.labels.count(None))


# By code: how to count a pass's answers with the fault, and the message for that count.
_FAULTS: dict[str, tuple[Callable[[ScoredPass], int], str]] = {
    "thinking_on": (_count_unwanted_reasoning, "The model thought in {}, without being asked to."),
    "thinking_off": (
        _count_missing_reasoning,
        "The model thought in none of {}, although it should.",
    ),
    "answer_in_reasoning": (
        _count_answered_in_reasoning,
        "{} came as reasoning, with empty content.",
    ),
    "schema_not_enforced": (_count_schema_failures, "{} ended normally but broke the schema."),
    "no_label": (_count_valid_without_label, "No label in {}."),
}


def faulty_answers(backend: ScoredBackend) -> Iterator[Finding]:
    """Yield a finding for each kind of defect in a backend's answers."""
    for code, (count, message) in _FAULTS.items():
        counts = {key: sum(map(count, passes)) for key, passes in backend.conditions.items()}
        if answers := sum(counts.values()):
            affected = (condition for condition, faulty in counts.items() if faulty)
            noun = "valid answer" if code == "no_label" else "answer"
            yield Finding.on(affected, code, message.format(counted(answers, noun)))
    # A race has `failure_findings` for this.
    if backend.run.manifest.tune and not any(scored.valid for scored in backend.passes):
        for first in islice(examples(backend), 1):
            why = ": ".join(filter(None, [first.outcome, first.cause]))
            message = f"No answer was valid ({why})."
            conditions = list(backend.conditions)
            yield Finding("failures", message, backend.name, conditions, _remedies(backend))


def _invalid_results(backend: ScoredBackend) -> Iterator[tuple[ScoredPass, ItemResult, str]]:
    """Yield each invalid answer of a backend, with its pass and its cause."""
    for scored in backend.passes:
        if scored.outcomes.keys() <= set(_NOT_INVALID):
            continue
        for result in scored.results:
            if (outcome := result.parsed.outcome) not in _NOT_INVALID:
                yield scored, result, scored.variant.cause(result.response, outcome)


def examples(backend: ScoredBackend) -> Iterator[InvalidAnswer]:
    """Yield a backend's first example of each outcome and cause, the most frequent first."""
    found: dict[tuple[str, str], InvalidAnswer] = {}
    for scored, result, cause in _invalid_results(backend):
        key = result.parsed.outcome, _cause_key(cause)
        if key in found:
            found[key].count += 1
        else:
            found[key] = _example(backend, scored, result, cause)
    shown: Counter[str] = Counter()
    for example in sorted(found.values(), key=lambda example: -example.count):
        shown[example.outcome] += 1
        if shown[example.outcome] <= _MAX_CAUSES_PER_OUTCOME:
            yield example


def _cause_key(cause: str) -> str:
    """Return the start of a cause without its numbers and ids, so that like causes are equal."""
    return _NUMBERS_AND_IDS.sub("", cause)[:_CAUSE_CHARS]


def _example(
    backend: ScoredBackend, scored: ScoredPass, result: ItemResult, cause: str
) -> InvalidAnswer:
    """Return an invalid answer as an example, without any text if its row is private."""
    response = result.response
    text = response.text or response.reasoning
    if result.id in backend.run.private_ids:  # which an answer or an error may repeat
        text = ""
        cause = f"HTTP {response.status}" if (response.status or 0) >= 400 else ""
    return InvalidAnswer(
        condition=scored.condition,
        id=result.id,
        outcome=result.parsed.outcome,
        cause=shorten_middle(cause, _EXAMPLE_CHARS),
        text=text[:_EXAMPLE_CHARS],
        excerpt=_excerpt_around_error(text, cause),
    )


def findings_on_choice(
    decision: Decision, baseline: Condition | None, tables: Mapping[Condition, AnswerTable]
) -> Iterator[Finding]:
    """Yield findings on the labels that the recommended condition changes."""
    chosen = decision.condition
    labels = decision.labels
    if chosen not in tables:
        return
    matched = []
    if baseline:
        matched = tables[baseline].matched_with(tables[chosen])
    counts = ", ".join(
        f"{column.field.path} for {agreement.different:,}"
        for before, column in matched
        if (agreement := column.agreement_with(before)) and agreement.different
    )
    if counts:
        items = counted(len(tables[chosen].answers), "item")
        message = f"{chosen} differs from {baseline} in {counts} of {items}."
        yield Finding.on([chosen], "labels_differ", message)
    if decision.is_provisional and labels and labels.share and labels.rows_needed:
        size = f"{percent(labels.share)}, and at most {percent(labels.at_most or 0)},"
        enough = sentence(f"{items_needed(labels)} would tell")
        message = f"{chosen} changes {size} of the labels of {decision.reference}. {enough}"
        yield Finding.on([chosen], "panel_too_small", message)


def one_label_findings(tables: Mapping[Condition, AnswerTable]) -> Iterator[Finding]:
    """Yield a finding for each setup that gives nearly every item the same label."""
    seen: set[Setup] = set()
    for condition, table in tables.items():
        if condition.setup in seen:
            continue
        column = table.columns[0]
        if found := one_label(condition, column.usual, [*column.truth.values()]):
            seen.add(condition.setup)
            yield found


def one_label(
    condition: Condition, labels: Sequence[str | None], references: Sequence[str | None]
) -> Finding | None:
    """Return a finding if nearly all the labels are alike, and the references are not."""
    given = Counter(label for label in labels if label is not None)
    if given.total() < _MIN_ITEMS_FOR_ONE_LABEL:
        return None
    ((label, count),) = given.most_common(1)
    referenced = len(references) - references.count(None)
    if (
        count < _ONE_LABEL_SHARE * given.total()
        or references.count(label) > _DOMINANT_REFERENCE_SHARE * referenced
    ):
        return None
    share = percent(count / given.total())
    message = f"{condition.setup} gives {share} of items the label {one_line(label, 80)}."
    return Finding.on([condition], "one_label", message)


def truncation_findings(
    backend: ScoredBackend, others: Sequence[ScoredBackend]
) -> Iterator[Finding]:
    """Yield a finding if token counts are too low for the prompts, or far below other backends'."""
    panel = backend.run.panel
    if panel is None or not (counts := backend.prompt_counts):
        return
    omits_cached = backend.counts_only_fresh_tokens
    cut = {
        request.items[0]
        for request in panel.variant.shaped("default").requests(counts)
        if request.was_cut(counts[request.items[0]], cached_left_out=omits_cached)
        or (backend.engine == "ollama" and request.fills_the_context(counts[request.items[0]]))
    }
    if not omits_cached:
        digest = backend.run.manifest.requests_digest
        for other in others:
            if other is not backend and other.run.manifest.requests_digest == digest:
                cut |= _undercounted_items(counts, other.prompt_counts)
    if cut:
        message = (
            f"For {counted(len(cut), 'item')} the server counted far fewer tokens than the prompt "
            f"has words, or than another backend counted (item {min(cut)}: {counts[min(cut)]:,})."
        )
        yield Finding("prompt_truncated", message, backend.name)


def _undercounted_items(counts: dict[str, int], other_counts: dict[str, int]) -> set[str]:
    """Return the items whose token count is far below another backend's.

    Tokenizers and templates differ, so each ratio is compared with the median ratio.
    """
    ratios = {key: counts[key] / other_counts[key] for key in counts.keys() & other_counts.keys()}
    if not ratios:
        return set()
    usual = median(ratios.values())
    return {key for key, ratio in ratios.items() if ratio < 0.7 * min(usual, 1.0) or ratio < 0.4}
