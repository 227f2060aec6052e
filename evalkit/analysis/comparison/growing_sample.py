"""Bounds for a sample that grows until it decides, and the loop that grows it."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from evalkit.analysis.comparison.compare import Comparison, Verdict
from evalkit.analysis.comparison.disagreement import is_answered, valid_part
from evalkit.analysis.stats import betting
from evalkit.analysis.stats.betting import Observation

# Of the tolerance. A smaller change is confirmed sooner by new rows than by second answers.
_WORTH_REPEATING = 0.4
_FEWEST_CHANGES = 3
_NEAR_THE_TOLERANCE = 0.9  # a share over this much of it would take too many rows to confirm
_MOST_REQUESTS = 6000  # that any sample is grown to


@dataclass(frozen=True)
class GrowingSample:
    """Random rows in the order they were sent. The bound holds however often it is looked at.

    It is a betting confidence sequence, in which each request is one observation.
    """

    tolerance: float
    alpha: float  # the chance of a false "pass"
    packs: Sequence[Sequence[str]] | None = None  # each request's rows, unless it has only one
    weights: Mapping[str, float] | None = None  # by id, as a share of the heaviest possible row's
    margin: float = 0.5  # in standard errors, by which a share must be too high to fail
    is_census: bool = False  # it holds every row of its source, so its share is exact

    def bound_change(self, found: Comparison) -> Comparison:
        """Estimate the share of rows whose labels differ from the reference's first answer.

        Where the reference answered again and differed from itself, that is subtracted.
        """
        losses = {}
        for row, (reference, candidate) in found.pairs.items():
            first, *again = valid_part(reference)
            losses[row] = _share_unlike(first, candidate) - _share_unlike(first, again)
        return self.bound_loss(found, losses)

    def bound_loss(self, found: Comparison, losses: Mapping[str, float]) -> Comparison:
        """Estimate the mean of the rows' losses. Noise can make it negative."""
        observations = self._observations(losses)
        share = fmean([o.value for o in observations], [o.weight for o in observations])

        def bound() -> float:
            return max(0.0 if self.is_census else betting.at_most(observations, self.alpha), share)

        def rows_needed() -> int | None:
            more = betting.still_needed(observations, self.tolerance, self.alpha, _MOST_REQUESTS)
            return None if more is None else len(observations) + more

        return replace(
            found,
            verdict=self._verdict(observations, share, math.fsum(losses.values())),
            share=share,
            unweighted_share=fmean(observation.value for observation in observations),
            requests=len(observations),
            is_weighted=bool(self.weights),
            is_exact=self.is_census,
            find_bound=bound,
            find_rows_needed=rows_needed,
        )

    def _observations(self, losses: Mapping[str, float]) -> list[Observation]:
        """Return the mean loss of each request, since the rows of a pack change together."""
        observations = []
        for pack in self.packs or ([row] for row in losses):
            if rows := [row for row in pack if row in losses]:
                weights = [self.weights[row] if self.weights else 1.0 for row in rows]
                loss = fmean([losses[row] for row in rows], weights)
                observations.append(Observation(loss, fmean(weights)))
        return observations

    def _verdict(self, observations: list[Observation], share: float, rows_lost: float) -> Verdict:
        """Pass if the bound is under the tolerance, and fail if it is unlikely ever to be.

        A wrong "fail" costs only speed, so it takes much less evidence than a pass.
        """
        is_under = round(share, 9) < max(self.tolerance, 1e-9)
        if self.is_census:
            return "pass" if is_under else "fail"
        if is_under and betting.confirmed_after(observations, self.tolerance, self.alpha):
            return "pass"
        squares = sum((o.weight * (o.value - share)) ** 2 for o in observations)
        error = math.sqrt(squares) / sum(o.weight for o in observations)
        too_high = share - self.margin * error > _NEAR_THE_TOLERANCE * self.tolerance
        return "fail" if too_high and rows_lost >= _FEWEST_CHANGES else "inconclusive"


def _share_unlike(label: str | None, answers: Sequence[str | None]) -> float:
    return 1 - answers.count(label) / len(answers) if answers else 0.0


async def sample_until_decided(
    compare: Callable[[], Comparison],
    add_rows: Callable[[Comparison], Awaitable[bool]],
    repeat: Callable[[list[str]], Awaitable[object]],
    is_enough: Callable[[Comparison], bool],
) -> Comparison:
    """Add rows to a growing sample until it passes or fails, and return its last comparison.

    `add_rows` has both sides answer more rows, and returns false if there are none or no time.
    `repeat` has the reference answer some rows again. A pass ends the loop if it `is_enough`.
    """
    while (found := compare()).verdict != "fail":
        if (found.verdict == "pass" and is_enough(found)) or not await add_rows(found):
            break
        await measure_noise(compare, repeat)
    return found


async def measure_noise(
    compare: Callable[[], Comparison], repeat: Callable[[list[str]], Awaitable[object]]
) -> None:
    """Have the reference answer again where the labels differ, to measure its own noise.

    If that shows noise and leaves a change that matters, it answers every row again. A row without
    a second answer can only make a change look larger.
    """
    found = compare()
    once = _answered_once(found)
    if rows := [row for row in found.differing if row in once]:
        await repeat(rows)
        found = compare()
    matters = found.reference_noise and (found.share or 0) > _WORTH_REPEATING * found.tolerance
    if matters and (once := _answered_once(found)):
        await repeat(list(once))


def _answered_once(found: Comparison) -> dict[str, None]:
    """Return the rows that have one answer from the reference, and a valid one to compare."""
    pairs = found.pairs.items()
    return {row: None for row, (before, after) in pairs if len(before) == 1 and is_answered(after)}
