"""Find a job's concurrency while it runs, and keep adjusting it.

The controller measures the rate of answers in windows, each at one level. It first climbs for as
long as the rate grows with the level. It then settles at the lowest level within 5% of the best.
It probes the neighbouring levels again when the rate changes, when the server shows overload, and
now and then.
"""

import asyncio
import math
from collections.abc import Generator
from dataclasses import dataclass

from evalkit import clock
from evalkit.analysis.rates import INSTANT_S
from evalkit.analysis.statistics import MARGIN
from evalkit.execution.failures import is_overload
from evalkit.store.facts import Response
from evalkit.store.race import MAX_FLAT_SLOPE

START_CONCURRENCY = 8
MAX_PER_REPLICA = 512
_DOUBLING = 2.0
_MIN_STEP = 1.04  # the finest ratio between two levels, next to a rate limit
_QUEUEING_RATIO = 1.8  # of a latency to that of one request alone
_LINEAR_GAIN_SHARE = 0.9  # of a step's ratio; such a gain makes the next step twice as large
_MAX_OVERLOAD_SHARE = 0.5  # of a window's replies; more lowers the level, whatever the rate
_LIMIT_OVERLOAD_SHARE = 0.15  # more shows a limit of the server, so no higher level is tried
_MIN_OVERLOADS = 3
_HOPELESS_SHARE = 0.7  # of the rate that a lower level must reach
# A window has whole rounds of answers, one from each slot. A slow server's has fewer.
_WINDOW_ROUNDS = 2
_WINDOW_ANSWERS = 48
_SLOW_WINDOW_ANSWERS = 8
_SLOW_WINDOW_S = 10
_MIN_WINDOW_S = 0.25
_MIN_OVERLOADED_WINDOW_S = 4  # since waits make its answers uneven
_REST_WINDOW_LENGTH = 3  # times a probe's
_FIRST_REST_WINDOWS = 3
_MAX_REST_WINDOWS = 24
_RATE_CHANGE_RATIO = 1.3  # that ends a rest


@dataclass
class _Window:
    """The replies at one level, from which its rate is measured."""

    level: int
    warm_up: int = 0  # replies still to be left out, as they were sent at another level
    length: int = 1  # times the usual; 0 is a single round
    began: float = 0.0
    hopeless_rate: float = 0.0  # under which it is ended early
    elapsed_s: float = 0.0
    answers: int = 0
    overloads: int = 0
    slot_s: float = 0.0
    latency_s: float = 0.0  # summed over the answers

    @property
    def rate(self) -> float:
        """Answers a second, by Little's law, which does not depend on where a window is cut.

        They are counted instead in a single round, which has no warm-up, and where requests wait.
        """
        busy_s = self.slot_s / self.level
        if self.overloads or not self.length:
            busy_s = self.elapsed_s
        return self.answers / max(busy_s, INSTANT_S)

    @property
    def mean_latency_s(self) -> float:
        return max(self.latency_s / self.answers, INSTANT_S)

    @property
    def overload_share(self) -> float:
        """The share of its replies that show overload, of at least a round."""
        return self.overloads / max(self.answers + self.overloads, self.level)

    @property
    def is_at_a_limit(self) -> bool:
        return self.overload_share > _LIMIT_OVERLOAD_SHARE

    @property
    def is_overloaded(self) -> bool:
        return self.overloads >= _MIN_OVERLOADS and self.overload_share >= _MAX_OVERLOAD_SHARE

    @property
    def is_complete(self) -> bool:
        """Whether it has enough answers. With none at all, the fault is not the level's."""
        if self.answers and self.is_overloaded:
            return True
        has_a_round = self.answers >= max(self.level, _SLOW_WINDOW_ANSWERS)
        if has_a_round and not self.overloads and self.rate < self.hopeless_rate:
            return True
        if self.answers < max(self.length * _WINDOW_ROUNDS, 1) * self.level:
            return False
        wanted = _SLOW_WINDOW_ANSWERS if self.elapsed_s > _SLOW_WINDOW_S else _WINDOW_ANSWERS
        min_s = _MIN_OVERLOADED_WINDOW_S if self.overloads else _MIN_WINDOW_S
        return self.elapsed_s >= self.length * min_s and self.answers >= self.length * wanted


_Steps = Generator[_Window, None, _Window]


class ConcurrencyController:
    """Sets a job's concurrency from its responses. Give it each one with `note`."""

    def __init__(self, start: int, levels: range, alone_s: float, timeout_s: float) -> None:
        """`alone_s` is the latency of one request on an idle server."""
        self.levels = levels
        self.settled = self._within_limits(start)  # the level in use, apart from probes
        self.rate: float | None = None  # of requests at that level, once the climb has ended
        self._alone_s = alone_s
        self._timeout_s = timeout_s
        self._step = _DOUBLING
        self._latencies_s: dict[int, float] = {}  # the latest mean at each level
        self._changed = asyncio.Event()
        self._steps = self._control()
        self._window = next(self._steps)

    @property
    def level(self) -> int:
        """The number of requests to keep in flight now."""
        return self._window.level

    async def next_level(self, known: int) -> int:
        """Return the level as soon as it is not the `known` one."""
        while self.level == known:
            self._changed.clear()
            await self._changed.wait()
        return self.level

    def restart_window(self) -> None:
        """Forget the current window's replies, since the slots have been idle."""
        window = self._window
        window.began = clock.now()
        window.warm_up = window.level if window.length else 0
        window.answers = window.overloads = 0
        window.slot_s = window.latency_s = 0.0

    def note(self, response: Response) -> None:
        """Count a response to one of the job's rows, and change the level if a window is done."""
        window = self._window
        if response.failure:
            window.overloads += is_overload(response)
        if response.role == "scored":  # its slot time includes any earlier tries
            if window.warm_up:
                window.warm_up -= 1
                window.overloads = 0
                window.began = clock.now()
                return
            window.slot_s += response.slot_s
            if not response.failure:
                window.answers += 1
                window.latency_s += response.latency_s
        window.elapsed_s = clock.now() - window.began
        if window.is_complete:
            self._latencies_s[window.level] = window.mean_latency_s
            self._window = next(self._steps)
            self._changed.set()

    def _control(self) -> Generator[_Window, None, None]:
        """Yield the windows to measure, without end. Each is complete when this resumes."""
        yield from self._climb()
        rest = _FIRST_REST_WINDOWS
        here = yield from self._measure(self.settled)
        while True:
            before = self._settle(here)
            here = yield from self._descend(here)
            if here is before and not here.is_at_a_limit:
                here = yield from self._ascend(here)
            rest = min(2 * rest, _MAX_REST_WINDOWS) if here is before else _FIRST_REST_WINDOWS
            here = yield from self._rest(here, rest)

    def _climb(self) -> Generator[_Window, None, None]:
        """Raise the level after each round, while the rate grows without overload."""
        here = _Window(self.settled, length=0, began=clock.now())
        yield here
        if here.mean_latency_s > _QUEUEING_RATIO * self._alone_s:
            return
        step = _DOUBLING
        while not here.is_overloaded and (level := self._higher_level(here, step)) > here.level:
            higher = _Window(level, length=0, began=clock.now())
            yield higher
            gain = higher.rate / here.rate
            ratio = level / here.level
            if higher.is_overloaded or gain < ratio**MAX_FLAT_SLOPE:
                return
            self.settled = level
            if gain < math.sqrt(ratio):
                return
            step = _DOUBLING**2 if gain >= _LINEAR_GAIN_SHARE * ratio else _DOUBLING
            here = higher

    def _descend(self, here: _Window) -> _Steps:
        """Lower the level while the server is overloaded, or the rate holds."""
        best_rate = 0.0
        max_step = _DOUBLING
        while True:
            step = min(max(self._step, 1 + here.overload_share / _MAX_OVERLOAD_SHARE), max_step)
            level = self._within_limits(min(round(here.level / step), here.level - 1))
            if not here.is_overloaded:
                best_rate = max(best_rate, here.rate)
            needed = best_rate * (1 - MARGIN) ** math.log2(step)
            if level == here.level or not (here.is_at_a_limit or self._may_reach(level, needed)):
                return here
            lower = yield from self._measure(level, hopeless_rate=_HOPELESS_SHARE * needed)
            is_limit_between = here.is_at_a_limit and not lower.overloads
            if lower.rate >= needed or here.is_overloaded:
                here = self._settle(lower)
                if is_limit_between:
                    self._step = math.sqrt(step)
                    return (yield from self._ascend(here))
            elif is_limit_between and step > _MIN_STEP and level < here.level - 1:
                max_step = math.sqrt(step)
            else:
                return here

    def _ascend(self, here: _Window) -> _Steps:
        """Raise the level while that adds to the rate, in finer steps once it meets overload."""
        gains = 0
        step = self._step
        while (level := self._higher_level(here, step)) > here.level:
            higher = yield from self._measure(level)
            ratio = level / here.level
            if higher.overload_share > here.overload_share + MARGIN:
                ratio = _DOUBLING  # it must then gain as much as a whole step
            if not higher.is_overloaded and higher.rate >= here.rate * ratio**MAX_FLAT_SLOPE:
                here = self._settle(higher)
                gains += 1
                if gains > 1:
                    self._step = min(self._step**2, _DOUBLING)
            elif higher.overloads and self._step > _MIN_STEP and level > here.level + 1:
                self._step = math.sqrt(self._step)
                gains = 0
            elif not higher.overloads and step == _DOUBLING and level < START_CONCURRENCY:
                # On a CPU, a batch of two may be no faster than one, where a larger one is.
                step = START_CONCURRENCY / here.level
                continue
            else:
                break
            step = self._step
        return here

    def _rest(self, here: _Window, windows: int) -> _Steps:
        """Stay at a level for so many long windows, or until its rate changes. Return the last."""
        for _ in range(windows):
            latest = yield from self._measure(here.level, _REST_WINDOW_LENGTH)
            change = max(latest.rate / here.rate, here.rate / latest.rate)
            is_worse = latest.is_overloaded or latest.is_at_a_limit > here.is_at_a_limit
            if is_worse or change > _RATE_CHANGE_RATIO:
                break
            self.rate = latest.rate
        return latest

    def _measure(self, level: int, length: int = 1, hopeless_rate: float = 0.0) -> _Steps:
        """Measure a level, once the requests that were sent at the last one are back."""
        warm_up = 0 if level == self.level else max(level, self.level)
        window = _Window(level, warm_up, length, clock.now(), hopeless_rate)
        yield window
        return window

    def _settle(self, window: _Window) -> _Window:
        self.settled = window.level
        self.rate = window.rate
        return window

    def _higher_level(self, here: _Window, step: float) -> int:
        """Return the next level up, unless the requests that wait there might time out."""
        if 2 * step * here.mean_latency_s > self._timeout_s:
            return here.level
        return self._within_limits(max(round(here.level * step), here.level + 1))

    def _may_reach(self, level: int, rate: float) -> bool:
        """Return whether a level might give a rate, by the latency that was seen at or below it."""
        nearest = max((seen for seen in self._latencies_s if seen <= level), default=None)
        return nearest is None or level / self._latencies_s[nearest] >= rate

    def _within_limits(self, level: int) -> int:
        return min(max(level, self.levels[0]), self.levels[-1])
