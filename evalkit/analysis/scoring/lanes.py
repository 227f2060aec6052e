"""Lanes: the slots that one worker keeps on one replica. Each is a closed loop of its own."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from statistics import fmean
from typing import TypeVar

from evalkit.record.facts import ClientFacts, Response
from evalkit.record.rules import replica_of

K = TypeVar("K", bound=Hashable)
Lane = tuple[int, int]  # worker, replica
Lanes = dict[Lane, list[Response]]

INSTANT_S = 1e-6
_FITTING_STEPS = 20


def lanes_of(responses: Iterable[Response]) -> Lanes:
    lanes = defaultdict(list)
    for response in responses:
        lanes[response.worker, response.replica].append(response)
    return lanes


def slots_of(clients: list[ClientFacts], replicas: int) -> dict[Lane, float]:
    """A slot whose lead-in never returned is not counted."""
    lanes: dict[Lane, float] = {}
    first = 0
    for client in sorted(clients, key=lambda one: one.worker):
        own = Counter(replica_of(first + slot, replicas) for slot in range(client.slots))
        working = 1 - client.stalled_slots / client.slots
        lanes |= {(client.worker, replica): slots * working for replica, slots in own.items()}
        first += client.slots
    return lanes


def mean_slot_times(own: Lanes, padding: Lanes) -> dict[Lane, float]:
    """What a lane would take on all of its worker's requests, not on the few that fell to it."""
    several = len({replica for _, replica in own}) > 1
    lengths = _log_lengths([*own.items(), *padding.items()]) if several else {}
    sent = [(lane, one) for lane, responses in own.items() for one in responses]
    paces = _means((lane, _log_time(one) - lengths.get(one.items, 0)) for lane, one in sent)
    stretches = _means((one.worker, math.exp(_log_time(one) - paces[lane])) for lane, one in sent)
    return {lane: math.exp(pace) * stretches[lane[0]] for lane, pace in paces.items()}


def _log_lengths(lanes: list[tuple[Lane, list[Response]]]) -> dict[tuple[str, ...], float]:
    """Fits time = the lane's pace times the request's length. Padding gives the overlap."""
    times = [(lane, r.items, _log_time(r)) for lane, sent in lanes for r in sent if not r.failure]
    lengths = {items: 0.0 for _, items, _ in times}
    for _ in range(_FITTING_STEPS):
        paces = _means((lane, time - lengths[items]) for lane, items, time in times)
        lengths = _means((items, time - paces[lane]) for lane, items, time in times)
    return lengths


def _log_time(response: Response) -> float:
    return math.log(response.slot_s or INSTANT_S)


def _means(pairs: Iterable[tuple[K, float]]) -> dict[K, float]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return {key: fmean(values) for key, values in groups.items()}
