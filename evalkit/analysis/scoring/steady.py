"""The rate of a closed loop that is kept full: by slot time, and checked by a plain count."""

import math
from collections.abc import Sequence
from statistics import linear_regression
from typing import NamedTuple

from evalkit.analysis.scoring.lanes import INSTANT_S, lanes_of, mean_slot_times, slots_of
from evalkit.record.facts import ClientFacts, Response

_MATTERS = 0.03
_FEWEST_COUNTED = 3


class SteadyRate(NamedTuple):
    """In requests a second, whatever became of them."""

    by_slot_time: float
    by_count: float | None = None  # only where it disagrees
    slots_left_out: int = 0  # of replicas that had no scored request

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
    own_lanes, padding_lanes = lanes_of(own), lanes_of(padding)
    slot_s = mean_slot_times(own_lanes, padding_lanes)
    timed = counted = coarseness = left_out = 0.0
    for lane, slots in slots_of(clients, replicas).items():
        if not (sent := own_lanes.get(lane)):
            left_out += slots
            continue
        timed += (rate := slots / slot_s[lane])
        count = _count(sent, padding_lanes.get(lane, [])) or _Count(rate, 0)
        counted += count.rate
        coarseness += count.coarseness
    disagrees = abs(timed - counted) > max(coarseness, _MATTERS * timed)
    return SteadyRate(timed, counted if disagrees else None, round(left_out))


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
