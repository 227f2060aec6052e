"""Published claims set beside measured figures. Only ratios carry from one machine to another."""

from collections.abc import Iterator
from itertools import combinations
from typing import Literal

import msgspec

from evalkit.analysis.decide.ranking import CLOSE
from evalkit.analysis.decide.scaling import scaling_step
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.model import Analysis

_SHARE_POINTS = 0.05


class Claim(msgspec.Struct, kw_only=True):
    kind: str
    about: list[Figures]  # the original's; a ranking and a stretch of scaling have two
    published: float | str | None
    measured: float | str | None
    verdict: Literal["holds", "fails", "not_measured"]


def _claim(
    kind: str,
    about: list[Figures],
    published: float | str,
    measured: float | str | None,
    holds: bool,
) -> Claim:
    claim = Claim(kind=kind, about=about, published=published, measured=measured, verdict="fails")
    if measured is None or holds:
        claim.verdict = "not_measured" if measured is None else "holds"
    return claim


def _near(
    kind: str, about: list[Figures], published: float, got: float | None, tolerance: float
) -> Claim:
    return _claim(kind, about, published, got, abs((got or 0) / published - 1) <= tolerance)


def _length(one: Figures) -> int | None:
    return one.prompt_tokens if isinstance(one, DecodeFigures) else None


class Claims:
    def __init__(self, published: Analysis, measured: Analysis, tolerance: float) -> None:
        self._published = published
        self._measured = measured
        self._tolerance = tolerance

    def all(self, *, same_hardware: bool) -> list[Claim]:
        claims = [*self._rankings(), *self._speedups(), *self._scaling(), *self._labels()]
        for one in self._published.conditions:
            if same_hardware and one.rate:
                claims.append(_near("rate", [one], one.rate, self._rate(one), self._tolerance))
        return claims

    def _twin(self, one: Figures) -> Figures | None:
        """A published figure that names no prompt length is met by any."""
        matching_fields = (
            other
            for other in self._measured.conditions
            if (other.backend, other.condition.load) == (one.backend, one.condition.load)
            and _length(one) in (None, _length(other))
            and (isinstance(one, DecodeFigures) or one.condition.variant == other.condition.variant)
        )
        return next(matching_fields, None)

    def _rate(self, one: Figures) -> float | None:
        twin = self._twin(one)
        return twin.rate if twin else None

    def _ratio(self, a: Figures, b: Figures) -> float | None:
        above, below = self._rate(a), self._rate(b)
        return above / below if above is not None and below else None

    def _rankings(self) -> Iterator[Claim]:
        for pair in combinations(self._published.conditions, 2):
            fast, slow = sorted(pair, key=lambda one: -(one.rate or 0))
            same_load = fast.condition.on(slow.backend) == slow.condition
            if same_load and slow.rate and (lead := (fast.rate or 0) / slow.rate) > 1 + CLOSE:
                ratio = self._ratio(fast, slow)
                yield _claim("ranking", [fast, slow], lead, ratio, (ratio or 0) > 1)

    def _speedups(self) -> Iterator[Claim]:
        baselines: dict[str, Figures] = {}
        for one in self._published.conditions:
            # A decode run has a baseline for each prompt length.
            baseline = baselines.setdefault(
                one.condition.variant * isinstance(one, DecodeFigures), one
            )
            if one is not baseline and one.rate and baseline.rate:
                stated = one.speedup if isinstance(one, ClassificationFigures) else None
                speedup, got = stated or one.rate / baseline.rate, self._ratio(one, baseline)
                yield _near("speedup", [one], speedup, got, self._tolerance)

    def _scaling(self) -> Iterator[Claim]:
        for series in self._published.scaling:
            levels = {
                one.concurrency: one
                for one in self._published.conditions
                if one.condition.setup == series.setup
            }
            for kind, low, high in series.stretches():
                if kind in ("queueing", "scales"):
                    yield self._still_does(kind, levels[low], levels[high])

    def _still_does(self, kind: str, low: Figures, high: Figures) -> Claim:
        first, second = self._twin(low), self._twin(high)
        got = scaling_step(first, second).kind if first and second else None
        # A gain that was only just enough to count as scaling may now fall just short.
        gain, stated = self._ratio(high, low) or 0, (high.rate or 0) / (low.rate or 1)
        nearly = kind == "scales" and got == "slows" and gain >= stated * (1 - self._tolerance)
        measured = None if got == "client_bound" else got
        return _claim("scaling", [low, high], kind, measured, got == kind or nearly)

    def _labels(self) -> Iterator[Claim]:
        published, measured = self._published.classified, self._measured.classified
        same_baseline = bool(published and measured) and self._twin(published[0]) is measured[0]
        for one in published:
            twin = self._twin(one)
            got = twin if isinstance(twin, ClassificationFigures) else None
            shares = [("validity", one.valid_share, got.valid_share if got else None)]
            if one.agreement and one is not published[0]:
                agreed = got.agreement.share if got and got.agreement and same_baseline else None
                shares.append(("agreement", one.agreement.share, agreed))
            for kind, stated, share in shares:
                if stated is not None:
                    holds = round(stated - (share or 0), 9) <= _SHARE_POINTS
                    yield _claim(kind, [one], stated, share, holds)
