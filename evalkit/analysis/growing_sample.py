"""Bounds for a sample that grows until it decides, and the loop that grows it."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from evalkit.analysis.answers import is_answered, valid_part
from evalkit.analysis.betting import (
    Observation,
    betting_upper_bound,
    confirmed_after,
    observations_needed,
)
from evalkit.analysis.compare import (
    Comparison,
    Moves,
    Verdict,
    shift_by_row,
    sum_moves,
    total_variation,
    worst_verdict,
)

# A fraction of the tolerance. New rows confirm a smaller change sooner than second answers do.
_MIN_CHANGE_TO_REPEAT = 0.4
_MIN_CHANGED_ROWS_TO_FAIL = 3
_MAX_CONFIRMABLE_FRACTION = 0.9  # of the tolerance; more would take too many rows to confirm
_SHIFT_MARGIN = 1.645  # standard errors: it is a second chance for noise to fail a sample
_MAX_REQUESTS = 6000  # that any sample is grown to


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

    def bound_change(self, found: Comparison, moves: Sequence[Mapping[str, Moves]]) -> Comparison:
        """Estimate the share of rows whose labels differ from the reference's first answer.

        Where the reference answered again and differed from itself, that is subtracted. The shift
        in each field's label shares must then be under the tolerance too.
        """
        losses = {}
        for row, (reference, candidate) in found.pairs.items():
            first, *again = valid_part(reference)
            losses[row] = _share_unlike(first, candidate) - _share_unlike(first, again)
        beyond_noise = self.bound_loss(found, losses)
        if not (shifts := [self._bound_shift(found, of_field) for of_field in moves]):
            return beyond_noise
        every = [beyond_noise, *shifts]

        def rows_needed() -> int | None:
            needed = [each.rows_needed for each in every]
            if None in needed:
                return None
            return max(filter(None, needed))

        return replace(
            max(every, key=lambda each: each.share or 0),
            verdict=worst_verdict([each.verdict for each in every]),
            shift=max(0.0, *(each.share or 0 for each in shifts)),
            find_bound=lambda: max(each.at_most or 0 for each in every),
            find_rows_needed=rows_needed,
        )

    def bound_loss(self, found: Comparison, losses: Mapping[str, float]) -> Comparison:
        """Estimate the rows' mean loss, and bound it with the betting confidence sequence.

        Noise can make the mean negative.
        """
        observations = [
            Observation(sum(part * losses[row] for row, part in parts.items()), weight)
            for weight, parts in self._weighted_requests(losses)
        ]
        share = fmean([o.value for o in observations], [o.weight for o in observations])

        def rows_needed() -> int | None:
            more = observations_needed(observations, self.tolerance, self.alpha, _MAX_REQUESTS)
            return None if more is None else len(observations) + more

        is_exact = self.is_census and not found.reference_noise
        verdict: Verdict = "inconclusive"
        if self._is_confirmed(observations, share):
            verdict = "pass"
        elif is_exact or self._is_too_high(observations, share, math.fsum(losses.values())):
            verdict = "fail"
        return replace(
            found,
            verdict=verdict,
            share=share,
            unweighted_share=fmean(observation.value for observation in observations),
            requests=len(observations),
            is_weighted=bool(self.weights),
            is_exact=self.is_census,
            find_bound=lambda: self._bound(observations, share),
            find_rows_needed=rows_needed,
        )

    def _bound_shift(self, found: Comparison, moves: Mapping[str, Moves]) -> Comparison:
        """Estimate the shift in one field's label shares, with a betting bound on its size."""
        by_row = shift_by_row(moves)
        strict = replace(self, margin=max(self.margin, _SHIFT_MARGIN))
        estimate = strict.bound_loss(found, {row: by_row.get(row, 0.0) for row in found.pairs})
        observations = []
        for weight, parts in self._weighted_requests(found.pairs):
            net = sum_moves((part, moves[row]) for row, part in parts.items() if row in moves)
            net_moves = net if any(net.values()) else None
            observations.append(Observation(0.0, weight, net_moves))
        overall = sum_moves((o.weight, o.moves or {}) for o in observations)
        observed = total_variation(overall) / sum(o.weight for o in observations)
        if self._is_confirmed(observations, observed):
            estimate = replace(estimate, verdict="pass", find_rows_needed=lambda: len(observations))
        elif estimate.verdict == "pass":
            # The bound lags the estimate, by an unknown number of rows.
            longer = math.ceil(1.25 * len(observations))
            estimate = replace(estimate, verdict="inconclusive", find_rows_needed=lambda: longer)
        return replace(estimate, find_bound=lambda: self._bound(observations, observed))

    def _weighted_requests(self, rows: Collection[str]) -> Iterator[tuple[float, dict[str, float]]]:
        """Yield each request's weight, and each of its rows' share of it.

        A pack is one observation, because its rows change together.
        """
        for pack in self.packs or ([row] for row in rows):
            if self.weights:
                weights = {row: self.weights[row] for row in pack if row in rows}
            else:
                weights = {row: 1.0 for row in pack if row in rows}
            if total := sum(weights.values()):
                yield total / len(weights), {row: weight / total for row, weight in weights.items()}

    def _bound(self, observations: list[Observation], observed: float) -> float:
        """Return the betting upper bound, or the observed share if that is exact or larger."""
        if self.is_census:
            return max(0.0, observed)
        return max(betting_upper_bound(observations, self.alpha), observed)

    def _is_confirmed(self, observations: list[Observation], observed: float) -> bool:
        """Return whether the betting test, or a census, shows a share under the tolerance."""
        if round(observed, 9) >= max(self.tolerance, 1e-9):
            return False
        return self.is_census or bool(confirmed_after(observations, self.tolerance, self.alpha))

    def _is_too_high(self, observations: list[Observation], share: float, rows_lost: float) -> bool:
        """Return whether a one-sided z-test finds the share too high ever to be confirmed.

        A wrong "fail" costs only speed, so it takes much less evidence than a pass.
        """
        squares = sum((o.weight * (o.value - share)) ** 2 for o in observations)
        error = math.sqrt(squares) / sum(o.weight for o in observations)
        too_high = share - self.margin * error > _MAX_CONFIRMABLE_FRACTION * self.tolerance
        return too_high and rows_lost >= _MIN_CHANGED_ROWS_TO_FAIL


def _share_unlike(label: str | None, answers: Sequence[str | None]) -> float:
    """Return the share of the answers that differ from `label`, or 0 if there are none."""
    return 1 - answers.count(label) / len(answers) if answers else 0.0


async def sample_until_decided(
    compare: Callable[[], Comparison],
    add_rows: Callable[[Comparison], Awaitable[bool]],
    repeat: Callable[[list[str]], Awaitable[object]],
    is_enough: Callable[[Comparison], bool],
) -> Comparison:
    """Add rows to a growing sample until it passes or fails, and return its last comparison.

    `add_rows` has both sides answer more rows, and returns false if there are none or no time.
    `repeat` has the reference answer some rows again. A pass ends the loop once no label is in
    doubt, if it `is_enough` for the caller.
    """
    while (found := compare()).verdict != "fail":
        is_settled = found.verdict == "pass" and not found.labels_in_doubt and is_enough(found)
        if is_settled or not await add_rows(found):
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
    matters = found.reference_noise and (found.share or 0) > _MIN_CHANGE_TO_REPEAT * found.tolerance
    if matters and (once := _answered_once(found)):
        await repeat(list(once))


def _answered_once(found: Comparison) -> dict[str, None]:
    """Return the rows that have one answer from the reference, and a valid one to compare."""
    pairs = found.pairs.items()
    return {row: None for row, (before, after) in pairs if len(before) == 1 and is_answered(after)}
