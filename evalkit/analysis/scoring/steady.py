"""The rate of a closed loop that is kept full: by slot time, and checked by a plain count."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from statistics import fmean, linear_regression
from typing import NamedTuple, TypeVar

from evalkit.store.facts import ClientFacts, Response
from evalkit.store.rules import replica_of

K = TypeVar("K", bound=Hashable)
SlotGroup = tuple[int, int]  # worker, replica
SlotGroups = dict[SlotGroup, list[Response]]

INSTANT_S = 1e-6
_FITTING_STEPS = 20


def slot_groups_of(responses: Iterable[Response]) -> SlotGroups:
    groups = defaultdict(list)
    for response in responses:
        groups[response.worker, response.replica].append(response)
    return groups


def slots_of(clients: list[ClientFacts], replicas: int) -> dict[SlotGroup, float]:
    """A slot whose lead-in never returned is not counted."""
    groups: dict[SlotGroup, float] = {}
    first = 0
    for client in sorted(clients, key=lambda one: one.worker):
        own = Counter(replica_of(first + slot, replicas) for slot in range(client.slots))
        working = 1 - client.stalled_slots / client.slots
        groups |= {(client.worker, replica): slots * working for replica, slots in own.items()}
        first += client.slots
    return groups


def mean_slot_times(own: SlotGroups, padding: SlotGroups) -> dict[SlotGroup, float]:
    """What a lane would take on all of its worker's requests, not on the few that fell to it."""
    several = len({replica for _, replica in own}) > 1
    lengths = _log_lengths([*own.items(), *padding.items()]) if several else {}
    sent = [(group, one) for group, responses in own.items() for one in responses]
    paces = _means((group, _log_time(one) - lengths.get(one.items, 0)) for group, one in sent)
    stretches = _means((one.worker, math.exp(_log_time(one) - paces[group])) for group, one in sent)
    return {group: math.exp(pace) * stretches[group[0]] for group, pace in paces.items()}


def _log_lengths(groups: list[tuple[SlotGroup, list[Response]]]) -> dict[tuple[str, ...], float]:
    """Fits time = the lane's pace times the request's length. Padding gives the overlap."""
    times = [
        (group, r.items, _log_time(r)) for group, sent in groups for r in sent if not r.failure
    ]
    lengths = {items: 0.0 for _, items, _ in times}
    for _ in range(_FITTING_STEPS):
        paces = _means((group, time - lengths[items]) for group, items, time in times)
        lengths = _means((items, time - paces[group]) for group, items, time in times)
    return lengths


def _log_time(response: Response) -> float:
    return math.log(response.slot_s or INSTANT_S)


def _means(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return {key: fmean(values) for key, values in groups.items()}


_MATTERS = 0.03
_FEWEST_COUNTED = 3
_TIMES_ITS_COPIES = 3


class SteadyRate(NamedTuple):
    """In requests a second, whatever became of them."""

    by_slot_time: float
    by_count: float | None = None  # only where it disagrees
    slots_left_out: int = 0  # of replicas that had no scored request
    stragglers: tuple[Response, ...] = ()  # with any, the rate is a count over the steady time

    @property
    def value(self) -> float:
        return min(self.by_slot_time, self.by_count or math.inf)


class _Count(NamedTuple):
    rate: float
    coarseness: float


def steady_rate(
    own: Sequence[Response], padding: Sequence[Response], clients: list[ClientFacts], replicas: int
) -> SteadyRate:
    """Lane by lane, since quick ones take more than their slots' share of the requests."""
    timed_groups, padding_groups = slot_groups_of(own), slot_groups_of(padding)
    slot_s = mean_slot_times(timed_groups, padding_groups)
    timed = counted = coarseness = left_out = 0.0
    for group, slots in slots_of(clients, replicas).items():
        if not (sent := timed_groups.get(group)):
            left_out += slots
            continue
        timed += (rate := slots / slot_s[group])
        count = _count(sent, padding_groups.get(group, [])) or _Count(rate, 0)
        counted += count.rate
        coarseness += count.coarseness
    is_cut_short = any(client.filler_stopped for client in clients)
    if is_cut_short and (stragglers := _stragglers(own, padding)):
        return SteadyRate(counted, None, round(left_out), stragglers)
    disagrees = abs(timed - counted) > max(coarseness, _MATTERS * timed)
    return SteadyRate(timed, counted if disagrees else None, round(left_out))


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
        and response.latency_s > _TIMES_ITS_COPIES * usual_s[response.items] > 0
    )


def _count(own: list[Response], padding: list[Response]) -> _Count | None:
    """All that came back while every slot was busy. Its coarseness is how unevenly it came."""
    if not padding:
        return None
    every = [*own, *padding]
    full_from = max((one.sent_s for one in padding if one.role == "lead-in"), default=0)
    full_until = max(one.sent_s for one in every)
    ends = sorted(one.sent_s + one.latency_s for one in every if one.failure != "abandoned")
    ends = [end for end in ends if full_from <= end <= full_until + 1e-9]
    if len(ends) < _FEWEST_COUNTED or (span_s := ends[-1] - ends[0]) < INSTANT_S:
        return None
    rate = linear_regression(ends, range(len(ends))).slope
    ahead = [number - rate * end for number, end in enumerate(ends)]
    return _Count(rate, (max(ahead) - min(ahead) + 1) / span_s)
