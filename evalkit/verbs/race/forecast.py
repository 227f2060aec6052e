"""Estimate the time and cost of a queue from each item's service time in a race.

A panel's mix of labels may differ from that of the user's file, and some labels take longer than
others. So each pass's rate is weighted to the file's mix. That needs the time for which the server
worked on each item, apart from the time for which the item waited in the server's queue.
"""

from collections import defaultdict
from statistics import fmean

import numpy as np

from evalkit.analysis.backends import Mix, ScoredBackend, source_mix
from evalkit.analysis.decision import Forecast
from evalkit.analysis.figures import Figures
from evalkit.analysis.metrics import cost_per_1000
from evalkit.analysis.rates import slot_groups_of
from evalkit.analysis.scoring import ScoredPass
from evalkit.analysis.statistics import log_t_interval, mean_rate
from evalkit.store.facts import Response
from evalkit.store.race import HELD_SHARE, Condition

Times = list[list[float]]  # for each pass, by item in order of id

_SAME_MIX_DISTANCE = 0.02  # under this, the panel's mix of labels counts as the file's
_MAX_FIRST_TOKEN_SHARE = 0.2  # of the latency: so small a share can hide little waiting
_MAX_PREFILL_RATIO = 1.1  # to the prefill time without a queue, for requests that did not wait
# For fitting a first-come, first-served queue:
_JITTER_S = 0.005
_MAX_OUT_OF_TURN_SHARE = 0.02  # of requests, which began to write before the fit gives them a slot
_MIN_REPEATED_REQUESTS = 5
_MAX_UNEXPLAINED_SHARE = 0.1  # of the service times' variance, or of their mean


def forecast(figures: Figures, backend: ScoredBackend | None, items: int) -> Forecast:
    """Estimate the hours and cost until `items` have a valid answer, if invalid ones are resent."""
    result = Forecast(items=items, pass_rates=figures.pass_rates)
    passes = backend.conditions[figures.condition] if backend else []
    weights = None
    if backend and (mix := source_mix(backend.run.panel)):
        times: Times | None
        if mix.distance < _SAME_MIX_DISTANCE:
            times = _slot_times(passes)
        else:
            times = _service_times(backend, figures.condition)
        if times is None:
            return Forecast(items=items, withheld=True)
        weights = mix.weights
        result.pass_rates = {
            scored.round: _weighted_rate(scored, served_s, mix)
            for scored, served_s in zip(passes, times, strict=True)
        }
        result.weighted = True
        result.unlike_the_panel = mix.left_out
    by_pass = list(result.pass_rates.values())
    if not (rate := mean_rate(by_pass)):
        return result
    result.hours = items / rate / 3600
    result.hours_ci = log_t_interval(result.hours, by_pass)
    if backend and (cost := cost_per_1000(backend.config, passes, rate, weights)) is not None:
        result.cost = cost * items / 1000
        costs = [
            cost_per_1000(backend.config, [scored], pass_rate, weights)
            for scored, pass_rate in zip(passes, by_pass, strict=True)
        ]
        result.cost_ci = log_t_interval(result.cost, costs)
    return result


def _weighted_rate(scored: ScoredPass, served_s: list[float], mix: Mix) -> float:
    """Return a pass's valid items a second, with its items weighted to the source's mix."""
    weights = mix.weights
    valid = sum(
        w for w, r in zip(weights, scored.results, strict=True) if r.parsed.outcome == "valid"
    )
    weighted_s = sum(w * seconds for w, seconds in zip(weights, served_s, strict=True))
    return valid and valid / (scored.seconds * weighted_s / sum(served_s))


def _service_times(backend: ScoredBackend, condition: Condition) -> Times | None:
    """Return each item's service time in each pass, or None if it cannot be told from waiting."""
    passes = backend.conditions[condition]
    if sum(r.held_s - HELD_SHARE * r.slot_s for scored in passes for r in scored.responses) > 0:
        return [[1.0] * len(scored.results) for scored in passes]  # a rate limit counts each alike
    if _had_no_queue(passes):
        return _slot_times(passes)
    for other, unqueued in backend.conditions.items():
        if other.setup == condition.setup and _had_no_queue(unqueued):
            return _with_prefill_from(unqueued, passes)
    return _first_come_first_served(passes)


def _slot_times(passes: list[ScoredPass]) -> Times:
    """Return the time that each item held a client slot, in each pass."""
    return [[result.timed.slot_s for result in scored.results] for scored in passes]


def _writing_s(response: Response) -> float:
    """Return the seconds from the first token to the end of a reply, or 0 if that is unknown."""
    return response.latency_s - (response.first_token_s or response.latency_s)


def _had_no_queue(passes: list[ScoredPass]) -> bool:
    """Return whether requests hardly waited: slots sufficed, or first tokens came early."""
    first = passes[0]
    if first.condition.concurrency <= (first.facts.start.server_slots or first.replicas):
        return True
    answers = [response for scored in passes for response in scored.answered]
    whole_s = sum(response.latency_s for response in answers)
    return sum(map(_writing_s, answers)) >= (1 - _MAX_FIRST_TOKEN_SHARE) * whole_s


def _with_prefill_from(unqueued: list[ScoredPass], passes: list[ScoredPass]) -> Times:
    """Estimate service times, taking the time to the first token from passes without a queue."""
    by_item = zip(*(scored.results for scored in unqueued), strict=True)
    prefill_s = [fmean(r.timed.slot_s - _writing_s(r.timed) for r in row) for row in by_item]
    here = (r.timed.slot_s - _writing_s(r.timed) for scored in passes for r in scored.results)
    if fmean(here) < _MAX_PREFILL_RATIO * fmean(prefill_s):
        return _slot_times(passes)
    return [
        [
            start_s + _writing_s(r.timed)
            for start_s, r in zip(prefill_s, scored.results, strict=True)
        ]
        for scored in passes
    ]


def _first_come_first_served(passes: list[ScoredPass]) -> Times | None:
    """Estimate service times by fitting a first-come, first-served queue.

    With n slots, the kth request starts when the (k - n)th answer ends. The fit is accepted only
    if, for some n, each item takes about the same time whenever it is sent.
    """
    if any(scored.facts.unrecorded[0] or len(scored.facts.end.clients) > 1 for scored in passes):
        return None
    queues = [
        sorted(group, key=lambda response: response.sent_s)
        for scored in passes
        for group in slot_groups_of(
            r for r in scored.responses + scored.padding if not r.failure
        ).values()
    ]
    answers = [response for queue in queues for response in queue]
    numbers: defaultdict[object, int] = defaultdict(lambda: len(numbers))
    items = np.array([numbers[response.items] for response in answers], dtype=int)
    if (repeats := len(answers) - len(numbers)) < _MIN_REPEATED_REQUESTS:
        return None
    timestamps = [np.array([_start_and_end(response) for response in queue]).T for queue in queues]
    writing = np.array([_writing_s(response) for response in answers])
    fits = []
    for slots in range(1, passes[0].condition.concurrency + 1):
        served = np.concatenate(
            [_times_in_fifo_queue(sent, ended, slots) for sent, ended in timestamps]
        )
        if np.mean(served < writing - _JITTER_S) <= _MAX_OUT_OF_TURN_SHARE:
            item_means = np.bincount(items, served) / np.bincount(items)
            fits.append((float(np.sum((served - item_means[items]) ** 2)) / repeats, slots, served))
    variance, slots, served = min(fits, key=lambda fit: fit[:2])
    # Waiting behind n others would shrink the spread of unequal items by the square root of n.
    all_alike = np.sqrt(variance * slots) < _MAX_UNEXPLAINED_SHARE * served.mean()
    if not all_alike and variance > _MAX_UNEXPLAINED_SHARE * served.var():
        return None
    known = {id(response): max(float(s), 0) for response, s in zip(answers, served, strict=True)}
    return [[known.get(id(r.timed), r.timed.slot_s) for r in scored.results] for scored in passes]


def _start_and_end(response: Response) -> tuple[float, float]:
    return response.sent_s, response.sent_s + response.latency_s


def _times_in_fifo_queue(sent: np.ndarray, ended: np.ndarray, slots: int) -> np.ndarray:
    """Return each request's service time in a first-come, first-served queue with `slots`."""
    freed = np.concatenate([np.zeros(slots), np.sort(ended)])[: len(sent)]
    served: np.ndarray = ended - np.maximum(sent, freed)
    return served
