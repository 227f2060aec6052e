"""Score responses and passes: each item's result, its time, and the model that answered.

It also checks responses for signs of another model, a buffered stream or a reused prompt.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from os.path import commonprefix
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from evalkit.analysis.rates import SteadyRate, arrival_seconds, from_due, steady_rate, wall_s
from evalkit.store.facts import PADDING, Response
from evalkit.store.passes import Pass
from evalkit.store.race import Condition, is_failing
from evalkit.task.answers import ParsedAnswer
from evalkit.task.request import Request
from evalkit.task.variant import TaskVariant, Variant

_DATE = re.compile(r"-\d{4}-?\d\d-?\d\d$")
_PREFIX_OR_SUFFIX = re.compile(rf".*/|:latest$|{_DATE.pattern}")

_MIN_SECONDS_PER_TOKEN = 0.00025  # no model is faster
_MIN_GENERATION_SHARE = 0.05  # of the latency
_MIN_CHUNKS = 4
_MIN_TOKENS = 8
MAX_TOKENS_PER_CHUNK = 32  # even under speculation

_MAX_REUSED_SHARE = 0.05


def normalised_model(model: str) -> str:
    """Normalise a model's name, dropping a provider's prefix, `:latest` and a date."""
    return _PREFIX_OR_SUFFIX.sub("", model.lower())


def expected_model(asked_for: str | None, replies: Iterable[Response]) -> str | None:
    """Return the model that replies should name: the one asked for or, for an alias, the first."""
    named = dict.fromkeys(reply.model for reply in replies if reply.model and not reply.failure)
    for model in named:
        if normalised_model(model) == normalised_model(asked_for or ""):
            return model
    return next(iter(named), None)


def is_other_model(response: Response, expected: str | None) -> bool:
    """Return whether a response names a model other than the expected one."""
    return bool(
        expected
        and response.model not in ("", expected)
        and normalised_model(response.model) != normalised_model(expected)
    )


def is_other_snapshot(model: str, expected: str) -> bool:
    """Return whether two names are of one model, but end in different dates."""
    dates = [_DATE.search(name) for name in (model, expected)]
    is_dated_apart = len({date[0].replace("-", "") for date in dates if date}) == 2
    return is_dated_apart and normalised_model(model) == normalised_model(expected)


def failed_if_other_model(response: Response, expected: str | None) -> Response:
    """Return the response, marked as failed if another model wrote it."""
    if response.failure or not is_other_model(response, expected):
        return response
    return replace(response, failure="server", error=f"{response.model} answered, not {expected}")


def generation_s(response: Response) -> float:
    """Return the seconds from a response's first token to its last."""
    return (response.last_token_s or 0) - (response.first_token_s or 0)


def _came_at_once(response: Response) -> bool | None:
    """Return whether a streamed answer arrived all at once, or None if it is too short to tell."""
    if response.first_token_s is None or response.last_token_s is None:
        return None
    tokens = response.output_tokens or max(response.chunks, len(response.text) // 4)
    tokens -= response.reasoning_tokens or 0  # which may be hidden
    in_pieces = response.chunks >= _MIN_CHUNKS and tokens >= _MIN_TOKENS
    if not in_pieces and tokens < MAX_TOKENS_PER_CHUNK:
        return None
    span_s = generation_s(response)
    return span_s < min(_MIN_SECONDS_PER_TOKEN * tokens, _MIN_GENERATION_SHARE * response.latency_s)


def _is_buffered(responses: Sequence[Response]) -> bool:
    """Return whether most streamed answers arrived all at once, as through a buffering proxy."""
    verdicts = [_came_at_once(response) for response in responses if not response.failure]
    return verdicts.count(True) > verdicts.count(False)


def _without_token_times(response: Response) -> Response:
    """Return a copy of the response without its token timings."""
    return replace(
        response, first_token_s=None, first_answer_s=None, last_token_s=None, median_gap_s=None
    )


class ItemResult(msgspec.Struct, frozen=True, gc=False):
    """One item's parsed answer, and the responses that gave its label and its timing."""

    id: str
    response: Response  # which other items may share
    timed: Response  # the same, unless a marked copy was timed in its place
    parsed: ParsedAnswer

    @property
    def confidence(self) -> float | None:
        """The confidence of its label, if it has one."""
        if self.parsed.outcome != "valid" or not self.response.confidences:
            return None
        return self.response.confidences[self.response.items.index(self.id)]


@dataclass(frozen=True)
class ScoredPass:
    """A stored pass with its answers parsed and its rate computed, each on first use."""

    condition: Condition  # under the name that its backend has in this analysis
    variant: Variant
    facts: Pass
    padded: bool
    replicas: int
    model: str | None  # as the backend's own replies name it

    @property
    def round(self) -> int:
        """The number of the round that the pass belongs to."""
        return self.facts.start.round

    @cached_property
    def responses(self) -> list[Response]:
        """The requests that were timed: the scored ones, or marked copies of them."""
        timed = [
            failed_if_other_model(response, self.model)
            for response in self.facts.copies or self.facts.scored
        ]
        if self.condition.load.rate:
            timed = [from_due(response) for response in timed]
        if self.buffered:
            timed = [_without_token_times(response) for response in timed]
        return timed

    @cached_property
    def scored(self) -> list[Response]:
        """The unmarked requests, which give the labels, in the order of `responses`.

        If more timed copies than unmarked requests failed, the extra failed copies replace their
        unmarked requests.
        """
        if not self.facts.copies:
            return self.responses
        by_items = {
            reply.items: failed_if_other_model(reply, self.model) for reply in self.facts.scored
        }
        only_timed = [c for c in self.responses if c.failure and not by_items[c.items].failure]
        only_scored = sum(bool(by_items[copy.items].failure) for copy in self.answered)
        by_items |= {copy.items: copy for copy in only_timed[only_scored:]}
        return [by_items[copy.items] for copy in self.responses]

    @cached_property
    def buffered(self) -> bool:
        """Whether the streamed answers arrived all at once."""
        return _is_buffered(self.facts.copies or self.facts.scored)

    @cached_property
    def padding(self) -> list[Response]:
        """The unscored requests that kept the load up before and after the timed ones."""
        return [
            failed_if_other_model(response, self.model)
            for response in self.facts.unscored
            if response.role in PADDING
        ]

    @cached_property
    def results(self) -> list[ItemResult]:
        """The result of each item, in the order of the items' ids."""
        results = (
            ItemResult(item, response, timed, parsed)
            for response, timed in zip(self.scored, self.responses, strict=True)
            for item, parsed in zip(response.items, self.variant.read(response), strict=True)
        )
        return sorted(results, key=attrgetter("id"))

    @cached_property
    def labels(self) -> list[str | None]:
        """The label of each item, in the order of `results`."""
        return [result.parsed.label for result in self.results]

    @cached_property
    def outcomes(self) -> Counter[str]:
        """The number of items with each outcome."""
        return Counter(result.parsed.outcome for result in self.results)

    @property
    def valid(self) -> int:
        """The number of items with a valid answer."""
        return self.outcomes["valid"]

    @cached_property
    def answered(self) -> list[Response]:
        """The timed requests that got a whole answer."""
        return [response for response in self.responses if not response.failure]

    @cached_property
    def failing(self) -> bool:
        """Whether so many requests failed that the pass has no steady state."""
        sent = len(self.responses)
        lost = sent - len(self.answered)
        more_sent, more_lost = self.facts.unrecorded
        ended = [response.failure for response in self.padding if response.failure != "abandoned"]
        more_sent += len(ended)
        more_lost += sum(map(bool, ended))
        return is_failing(lost, sent) or is_failing(lost + more_lost, sent + more_sent)

    @property
    def steady(self) -> bool:
        """Whether the pass was padded and not failing, so that it has a steady state."""
        return (
            self.padded and self.facts.start.timing in ("padded", "own_rows") and not self.failing
        )

    @cached_property
    def steady_rate(self) -> SteadyRate | None:
        """The request rate in the steady state, or None if there was none."""
        return self.steady_rate_without(())

    def steady_rate_without(self, items: Collection[str]) -> SteadyRate | None:
        """Return the steady rate of the requests that hold none of `items`."""
        if not self.steady:
            return None
        timed = self.responses
        padding = self.padding
        if self.facts.start.timing == "own_rows" and (slots := self.condition.concurrency) > 1:
            sent = sorted(timed, key=attrgetter("sent_s"))
            timed = sent[slots:-slots]
            lead_ins = sent[:slots]
            padding = [replace(response, role="lead-in") for response in lead_ins] + sent[-slots:]
        if items and (others := [r for r in timed if not any(item in items for item in r.items)]):
            timed = others
            padding = []  # a count of answers would include those that are left out
        # A stalled request that was given up says nothing of how long the others take.
        timed = [r for r in timed if not (r.stalled and r.failure)] or timed
        return steady_rate(timed, padding, self.facts.end.clients, self.replicas)

    def valid_rate_without(self, items: Collection[str]) -> float:
        """Return the valid answers a second, leaving out any of `items` if the pass was steady."""
        if items:
            left_out = {result.id for result in self.results}.intersection(items)
            if left_out and (steady := self.steady_rate_without(left_out)):
                return steady.value * self.valid / len(self.responses)
        return self.valid / self.seconds

    @cached_property
    def seconds(self) -> float:
        """The time that this pass's items took; every rate is a count over it."""
        if offered := self.condition.load.rate:
            return arrival_seconds(self.responses, self.padding, offered)
        if self.steady_rate:
            return len(self.responses) / self.steady_rate.value
        return wall_s(self.responses)


def is_item_reuse(reused: int, answers: int) -> bool:
    """Return whether enough answers reused their item's text to affect the rate.

    One does not, as a slot may still hold the last prompt that it was sent.
    """
    return reused > max(_MAX_REUSED_SHARE * answers, 1)


def reused_answers(requests: Iterable[Request], answers: Sequence[Response]) -> int:
    """Count the answers for which over half of the item's own text was cached."""
    if not any(answer.cached_tokens for answer in answers):
        return 0
    shares = _unique_shares(requests)
    return sum(
        answer.prompt_tokens - answer.cached_tokens
        < shares.get(answer.items, 0) * answer.prompt_tokens / 2
        for answer in answers
        if answer.prompt_tokens and answer.cached_tokens
    )


def _unique_shares(requests: Iterable[Request]) -> dict[tuple[str, ...], float]:
    """Return, for each request, the share of its messages that no other request begins with."""
    ordered = sorted(requests, key=lambda request: request.prompt)
    shares = {}
    for index, request in enumerate(ordered):
        neighbours = ordered[max(index - 1, 0) : index] + ordered[index + 1 : index + 2]
        prefixes = (commonprefix([request.prompt, other.prompt]) for other in neighbours)  # noqa: RUF071
        unshared = request.prompt[max(map(len, prefixes), default=0) :]
        shares[request.items] = len(unshared.encode()) / max(request.size, 1)
    return shares


class Prediction(NamedTuple):
    """The outcome of one row in one request."""

    row: str
    outcome: str
    answer: Any = None  # if it is valid, laid out as in the task's schema
    cause: str = ""  # if it is not
    confidence: float | None = None


def predictions_in(response: Response, variant: TaskVariant) -> list[Prediction]:
    """Read a response into a prediction for each of its rows."""
    outcomes = [parsed.outcome for parsed in variant.read(response)]
    answers = variant.values(response) if "valid" in outcomes else [None] * len(outcomes)
    confidences = response.confidences or [None] * len(outcomes)
    rows = zip(response.items, outcomes, answers, confidences, strict=True)
    predictions = []
    for row, outcome, answer, confidence in rows:
        if outcome == "valid":
            predictions.append(Prediction(row, outcome, answer, confidence=confidence))
        else:
            predictions.append(Prediction(row, outcome, cause=variant.cause(response, outcome)))
    return predictions
