"""Estimate a pass's request rate, under a fixed concurrency or under an arrival rate.

Under a fixed concurrency, the steady rate is the slots divided by the mean time of a request, and
is checked against a count of completions. Under an arrival rate, the rate is the offered one unless
the server fell behind.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean, linear_regression, pvariance
from typing import NamedTuple

from msgspec.structs import replace

from evalkit.analysis.statistics import K, group_by_key
from evalkit.store.facts import ClientFacts, Response
from evalkit.store.race import replica_of

SlotGroup = tuple[int, int]  # worker, replica
SlotGroups = dict[SlotGroup, list[Response]]

INSTANT_S = 1e-6
_FITTING_STEPS = 20

_MIN_DISAGREEMENT_SHARE = 0.03  # between the rates by slot time and by count
_MIN_COMPLETIONS = 3
_STRAGGLER_FACTOR = 3  # a request's latency over that of its slowest copy

_MIN_SLOPE_STANDARD_ERRORS = 3
_BACKLOG_LATENCY_SLOPE = 0.1  # seconds of latency for each second
_BACKLOG_LATENCY_FACTOR = 4  # the longest latency over the shortest


def wall_s(responses: Sequence[Response]) -> float:
    """Return the seconds from the first request sent to the last response received."""
    ends = (response.sent_s + response.latency_s for response in responses)
    return max(ends) - min(response.sent_s for response in responses) or INSTANT_S


def slot_groups_of(responses: Iterable[Response]) -> SlotGroups:
    """Group responses by worker and replica."""
    return group_by_key(((response.worker, response.replica), response) for response in responses)


def _count_slots(clients: list[ClientFacts], replicas: int) -> dict[SlotGroup, float]:
    """Count the slots of each group, except those whose lead-in never returned."""
    groups: dict[SlotGroup, float] = {}
    first = 0
    for client in sorted(clients, key=lambda facts: facts.worker):
        by_replica = Counter(replica_of(first + slot, replicas) for slot in range(client.slots))
        working = 1 - client.stalled_slots / client.slots
        groups |= {
            (client.worker, replica): slots * working for replica, slots in by_replica.items()
        }
        first += client.slots
    return groups


def _mean_slot_times(timed: SlotGroups, padding: SlotGroups) -> dict[SlotGroup, float]:
    """Estimate each slot group's mean time for a request.

    The mean is over all of its worker's requests, and not only the few that the group sent.
    """
    lengths = {}
    if len({replica for _, replica in timed}) > 1:
        lengths = _log_lengths([*timed.items(), *padding.items()])
    sent = [(group, response) for group, responses in timed.items() for response in responses]
    paces = _mean_by_key(
        (group, _log_slot_time(response) - lengths.get(response.items, 0))
        for group, response in sent
    )
    stretches = _mean_by_key(
        (response.worker, math.exp(_log_slot_time(response) - paces[group]))
        for group, response in sent
    )
    return {group: math.exp(pace) * stretches[group[0]] for group, pace in paces.items()}


def _log_lengths(groups: list[tuple[SlotGroup, list[Response]]]) -> dict[tuple[str, ...], float]:
    """Fit time = the group's pace times the request's length, and return the log lengths.

    The fit is alternating least squares on log times. Padding supplies the requests that several
    groups have in common.
    """
    times = [
        (group, r.items, _log_slot_time(r)) for group, sent in groups for r in sent if not r.failure
    ]
    lengths = {items: 0.0 for _, items, _ in times}
    for _ in range(_FITTING_STEPS):
        paces = _mean_by_key((group, time - lengths[items]) for group, items, time in times)
        lengths = _mean_by_key((items, time - paces[group]) for group, items, time in times)
    return lengths


def _log_slot_time(response: Response) -> float:
    return math.log(response.slot_s or INSTANT_S)


def _mean_by_key(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    return {key: fmean(values) for key, values in group_by_key(pairs).items()}


class SteadyRate(NamedTuple):
    """Two estimates of a steady rate, in requests a second, failed ones included."""

    by_slot_time: float
    by_count: float | None = None  # only where it disagrees
    slots_left_out: int = 0  # of replicas that had no scored request
    stragglers: tuple[Response, ...] = ()  # with any, the rate is a count over the steady time

    @property
    def value(self) -> float:
        """The lower of the two estimates."""
        return min(self.by_slot_time, self.by_count or math.inf)


class _CountedRate(NamedTuple):
    """A rate from counting completions, with the error that their uneven arrival may cause."""

    rate: float
    uncertainty: float


def steady_rate(
    responses: Sequence[Response],
    padding: Sequence[Response],
    clients: list[ClientFacts],
    replicas: int,
) -> SteadyRate:
    """Estimate the steady rate from slot times, and check it against a count of completions.

    It is summed over slot groups, since fast ones take more than their share of the requests.
    """
    timed_groups = slot_groups_of(responses)
    padding_groups = slot_groups_of(padding)
    slot_s = _mean_slot_times(timed_groups, padding_groups)
    timed = counted = uncertainty = left_out = 0.0
    for group, slots in _count_slots(clients, replicas).items():
        if not (sent := timed_groups.get(group)):
            left_out += slots
            continue
        rate = slots / slot_s[group]
        timed += rate
        count = _rate_by_count(sent, padding_groups.get(group, [])) or _CountedRate(rate, 0)
        counted += count.rate
        uncertainty += count.uncertainty
    is_cut_short = any(client.filler_stopped for client in clients)
    if is_cut_short and (stragglers := _stragglers(responses, padding)):
        return SteadyRate(counted, None, round(left_out), stragglers)
    disagrees = abs(timed - counted) > max(uncertainty, _MIN_DISAGREEMENT_SHARE * timed)
    by_count = counted if disagrees else None
    return SteadyRate(timed, by_count, round(left_out))


def _stragglers(timed: Sequence[Response], padding: Sequence[Response]) -> tuple[Response, ...]:
    """Return the requests that outlasted the filler, although their copies in it were quick.

    An item whose copies are slow too is simply long, and its time belongs in the rate.
    """
    last_sent_s = max(response.sent_s for response in (*timed, *padding))
    usual_s: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for copy in padding:
        usual_s[copy.items] = max(usual_s[copy.items], copy.latency_s)
    return tuple(
        response
        for response in timed
        if response.sent_s + response.latency_s > last_sent_s
        and response.latency_s > _STRAGGLER_FACTOR * usual_s[response.items] > 0
    )


def _rate_by_count(timed: list[Response], padding: list[Response]) -> _CountedRate | None:
    """Fit the rate of completions by least squares, over the time when every slot was busy.

    The uncertainty is the range of the residuals, plus one request, over that time. Return None if
    there are too few completions.
    """
    if not padding:
        return None
    every = [*timed, *padding]
    full_from = max(
        (response.sent_s for response in padding if response.role == "lead-in"), default=0
    )
    full_until = max(response.sent_s for response in every)
    ends = sorted(
        response.sent_s + response.latency_s
        for response in every
        if response.failure != "abandoned"
    )
    ends = [end for end in ends if full_from <= end <= full_until + 1e-9]
    if len(ends) < _MIN_COMPLETIONS or (span_s := ends[-1] - ends[0]) < INSTANT_S:
        return None
    rate = linear_regression(ends, range(len(ends))).slope
    ahead = [number - rate * end for number, end in enumerate(ends)]
    return _CountedRate(rate, (max(ahead) - min(ahead) + 1) / span_s)


def from_due(response: Response) -> Response:
    """Return the response with its times counted from when the request was due, not sent."""
    if not (wait_s := response.late_s + response.held_s):
        return response
    response = replace(response)
    response.start_earlier(wait_s)
    return response


def was_cut(responses: Sequence[Response]) -> bool:
    """Return whether the pass was stopped before all of its requests were sent."""
    return any(response.failure == "unsent" for response in responses)


def backlog_grew(responses: Sequence[Response], padding: Sequence[Response]) -> bool:
    """Return whether the server fell behind: the pass was stopped, or latency kept rising."""
    if was_cut(responses):
        return True
    latencies = [response.latency_s for response in (*responses, *padding) if not response.failure]
    return _latency_slope(responses) > _BACKLOG_LATENCY_SLOPE and max(
        latencies
    ) > _BACKLOG_LATENCY_FACTOR * min(latencies)


def arrival_seconds(
    responses: Sequence[Response], padding: Sequence[Response], rate: float
) -> float:
    """Return the time the requests took to arrive or, if the server fell behind, to be answered."""
    sent = [response for response in responses if response.failure != "unsent"]
    if len(sent) == len(responses):
        return len(responses) / rate * (1 + _latency_slope(responses))
    ended = [response for response in (*sent, *padding) if response.failure != "abandoned"]
    return len(sent) * max(wall_s(ended) / len(ended), 1 / rate, INSTANT_S)


def _latency_slope(responses: Sequence[Response]) -> float:
    """Return the least-squares slope of latency over time, or 0 if under three standard errors."""
    answered = [
        (response.sent_s, response.latency_s) for response in responses if not response.failure
    ]
    if len(answered) < 5 or len({due for due, _ in answered}) < 2:
        return 0.0
    due, latency = zip(*answered, strict=True)
    slope = linear_regression(due, latency).slope
    variance = max(pvariance(latency) / pvariance(due) - slope**2, 0) / (len(due) - 2)
    is_rising = slope > max(_MIN_SLOPE_STANDARD_ERRORS * variance**0.5, 1e-6)
    return slope if is_rising else 0.0
