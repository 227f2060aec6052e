"""Compute a history: gate each of a series of runs against the first, and mark what changed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median_low, variance
from typing import Literal, get_args

import msgspec

from evalkit.analysis.backends import ScoredBackend, require_distinct, score
from evalkit.analysis.compare import ALPHA, Comparison
from evalkit.analysis.statistics import Interval, log_t_interval, mean_rate, ratio_of, t_quantile
from evalkit.errors import InputError
from evalkit.store.race import Condition, Setting
from evalkit.store.reader import StoredRun
from evalkit.verbs.gate.result import (
    Difference,
    Gate,
    Pair,
    Rules,
    load_differences,
    server_differences,
    task_differences,
)
from evalkit.verbs.gate.steps import Baseline

Move = Literal["labels", "validity", "slower", "faster", "server", "task"]

# Rates vary more from week to week than from pass to pass, so a smaller change is not reported.
SPEED_MARGIN = 0.1
_SPEED_KEYS = (
    "condition",
    "valid_per_s",
    "valid_per_s_ci",
    "speed_ratio",
    "speed_ratio_ci",
    "speed_change",
)
_MAX_POOLED_VARIANCE_RATIO = 10  # to the median of the runs' variances


class HistoryEntry(msgspec.Struct, kw_only=True):
    """One run of a history.

    Labels and validity are those of the worst condition, and speed is that of `condition`.
    """

    run: str
    created: str
    simulated: bool
    gate: Gate | None = None  # against the first run, which has none
    moved: list[Move] = []  # labels, validity and speed since the first; the rest since the last
    condition: Condition | None = None
    valid_per_s: float | None = None
    valid_per_s_ci: Interval | None = None
    speed_ratio: float | None = None
    speed_ratio_ci: Interval | None = None
    speed_since: str | None = None  # the first run that was timed like this one
    labels: Comparison | None = None
    valid_share: float | None = None
    differences: list[Difference] = []  # from the run before
    speed_change: Pair | None = None  # a condition whose speed has moved; it is no JSON key


class History(msgspec.Struct, kw_only=True):
    """The entries of a series of runs, oldest first, and the rules that they were gated by."""

    entries: list[HistoryEntry]
    rules: Rules
    settings: dict[str, Setting]
    has_steady_speed: bool  # every rate that was compared is within the margin

    @property
    def simulated(self) -> bool:
        """Whether any run is of the simulator."""
        return any(entry.simulated for entry in self.entries)

    @property
    def first_moved(self) -> HistoryEntry | None:
        """The first run at which anything moved."""
        return next((entry for entry in self.entries if entry.moved), None)

    def first_with(self, *moves: Move) -> HistoryEntry | None:
        """Return the first run at which one of these things moved."""
        return next((entry for entry in self.entries if set(moves) & set(entry.moved)), None)


def in_order_of_time(runs: Sequence[StoredRun]) -> list[StoredRun]:
    """Sort runs by when they were begun. Those of the same second stay in the order given."""
    require_distinct(runs)
    if len(runs) < 2:
        raise InputError("a history needs two runs or more")
    return sorted(runs, key=lambda run: run.manifest.created)


def history_of(runs: Sequence[StoredRun], rules: Rules) -> History:
    """Gate each of the runs, which are in order of time, against the first."""
    baseline = Baseline(runs[0])
    names = _run_names(runs)
    gates = []
    for run in runs[1:]:
        try:
            gates.append(baseline.gate(run, rules))
        except InputError as error:
            raise InputError(f"{run.folder} does not fit this history: {error}") from None
    reported = _reported_condition(gates)
    entries = [_first_entry(names[0], baseline, gates, reported)]
    known = {backend.name: backend for backend in baseline.backends}
    sent_as: dict[Condition, Condition] = {}
    for before, run, name, gate in zip(runs, runs[1:], names[1:], gates, strict=False):
        gate.baseline_name = names[0]
        gate.candidate_name = name
        entry = _later_entry(name, run, gate, reported)
        server_changes = list(_server_changes(known, run, gate))
        task_changes = [*task_differences(before, run), *_load_changes(sent_as, gate)]
        entry.differences = server_changes + task_changes
        if server_changes:
            entry.moved.append("server")
        if any(change.kind == "task" for change in task_changes):
            entry.moved.append("task")
        entries.append(entry)
    for condition in dict.fromkeys(pair.baseline for gate in gates for pair in gate.pairs):
        _mark_speed_changes(entries[1:], condition)
    rates = filter(None, (pair.rates for gate in gates for pair in gate.pairs))
    is_steady = all(abs(after - before) <= SPEED_MARGIN * before for before, after in rates)
    is_steady &= _add_speeds_by_another_method(entries, runs, rules)
    for entry in entries:
        if entry.valid_per_s is not None:
            entry.speed_since = entry.speed_since or names[0]
        entry.moved = [move for move in get_args(Move) if move in entry.moved]
    settings = {name: value for run in runs for name, value in run.manifest.settings.items()}
    return History(entries=entries, rules=rules, settings=settings, has_steady_speed=is_steady)


def _add_speeds_by_another_method(
    entries: Sequence[HistoryEntry], runs: Sequence[StoredRun], rules: Rules
) -> bool:
    """Compare the speed among the runs that were not timed like the first.

    Returns whether it is steady among them.
    """
    others = [
        (entry, run)
        for entry, run in zip(entries, runs, strict=True)
        if run.manifest.race.method != runs[0].manifest.race.method and entry.valid_per_s is None
    ]
    if len(others) < 2:
        return True
    try:
        among_them = history_of([run for _, run in others], rules)
    except InputError:  # each shares something with the first run, but not with each other
        return True
    for (entry, _), timed in zip(others, among_them.entries, strict=True):
        for key in _SPEED_KEYS:
            setattr(entry, key, getattr(timed, key))
        entry.moved += [move for move in timed.moved if move in ("slower", "faster")]
        entry.speed_since = timed.speed_since and others[0][0].run
    return among_them.has_steady_speed


def _run_names(runs: Sequence[StoredRun]) -> list[str]:
    """Name the runs after their folders, or by their paths where two folders have one name."""
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        return [str(run.folder) for run in runs]
    return names


def _reported_condition(gates: Sequence[Gate]) -> Condition | None:
    """Choose the first run's condition whose speed is shown: the fastest that was compared."""
    timed = {pair.baseline: pair.rates[0] for gate in gates for pair in gate.pairs if pair.rates}
    return max(timed, key=timed.__getitem__, default=None)


def _first_entry(
    name: str, baseline: Baseline, gates: Sequence[Gate], reported: Condition | None
) -> HistoryEntry:
    """Describe the first run by the figures that the others are compared with."""
    pairs = [pair for gate in gates for pair in gate.pairs]
    entry = HistoryEntry(
        run=name,
        created=baseline.run.manifest.created,
        simulated=any(backend.simulated for backend in baseline.backends),
        condition=reported,
        valid_share=min((pair.validity.baseline for pair in pairs), default=None),
    )
    timed = (pair.pass_rates for pair in pairs if pair.baseline == reported and pair.rates)
    if rates := next(timed, None):
        _set_rate(entry, list(rates[0].values()))
    return entry


def _later_entry(name: str, run: StoredRun, gate: Gate, reported: Condition | None) -> HistoryEntry:
    """Describe a later run by its gate."""
    entry = HistoryEntry(
        run=name, created=run.manifest.created, simulated=gate.simulated, gate=gate
    )
    if not gate.pairs:
        return entry
    checks = [pair.all_fields for pair in gate.pairs]
    entry.labels = max(checks, key=lambda check: (check.at_most or 0, check.share or 0))
    entry.valid_share = min(pair.validity.candidate for pair in gate.pairs)
    if any(check.verdict == "fail" for pair in gate.pairs for check in pair.label_checks.values()):
        entry.moved.append("labels")
    if any(pair.validity.verdict == "fail" for pair in gate.pairs):
        entry.moved.append("validity")
    pair = next((pair for pair in gate.pairs if pair.baseline == reported), None)
    if pair and pair.pass_rates:
        before, after = pair.pass_rates
        ratio = ratio_of(after, before, interleaved=False)
        entry.condition = pair.candidate
        entry.speed_ratio = ratio.value
        entry.speed_ratio_ci = ratio.interval
        _set_rate(entry, list(after.values()))
    return entry


def _mark_speed_changes(later: Sequence[HistoryEntry], condition: Condition) -> None:
    """Mark the runs in which a condition's rate differs from the first's by over the margin.

    It is a t test on the logs of the rates, with the 5% risk shared among the runs. A few passes
    estimate their own variance poorly, so it is pooled over the runs. A run that is far noisier
    than most keeps its own variance.
    """
    # Each dict is keyed by the run's position in the history, where the first run is 0.
    pairs: dict[int, Pair] = {}
    rates: dict[int, Mapping[int, float]] = {}
    for number, entry in enumerate(later, 1):
        assert entry.gate
        for pair in reversed(entry.gate.pairs):
            if pair.baseline == condition and pair.pass_rates:
                pairs[number] = pair
                rates[0], rates[number] = pair.pass_rates
    logs = {
        number: [math.log(rate) for rate in by_pass.values()]
        for number, by_pass in rates.items()
        if len(by_pass) > 1 and min(by_pass.values()) > 0
    }
    if 0 not in logs or len(logs) < 2:
        return
    variances = {number: variance(values) for number, values in logs.items()}
    degrees = {number: len(values) - 1 for number, values in logs.items()}
    limit = _MAX_POOLED_VARIANCE_RATIO * median_low(variances.values())
    pooled = [number for number in logs if variances[number] <= limit]
    weights = [degrees[number] for number in pooled]
    variances |= dict.fromkeys(pooled, fmean([variances[number] for number in pooled], weights))
    degrees |= dict.fromkeys(pooled, sum(weights))
    level = 1 - ALPHA / 2 / (len(logs) - 1)
    for number in list(logs)[1:]:
        error = math.sqrt(sum(variances[side] / len(logs[side]) for side in (0, number)))
        margin = t_quantile(min(degrees[0], degrees[number]), level) * error
        change = fmean(logs[number]) - fmean(logs[0])
        if abs(change) - margin > math.log1p(SPEED_MARGIN):
            entry = later[number - 1]
            entry.moved.append("faster" if change > 0 else "slower")
            entry.speed_change = entry.speed_change or pairs[number]


def _set_rate(entry: HistoryEntry, rates: list[float]) -> None:
    entry.valid_per_s = mean_rate(rates)
    entry.valid_per_s_ci = log_t_interval(entry.valid_per_s, rates)


def _server_changes(
    known: dict[str, ScoredBackend], run: StoredRun, gate: Gate
) -> Iterator[Difference]:
    """Yield how a run's servers differ from when each was last seen, and update `known`.

    `known` holds them by their names in the first run.
    """
    backends = {backend.name: backend for backend in score([run])}
    for first, now in gate.backends:
        yield from server_differences(known[first], backends[now])
        if backends[now].facts.identity:
            known[first] = backends[now]


def _load_changes(sent_as: dict[Condition, Condition], gate: Gate) -> Iterator[Difference]:
    """Yield each condition's change of load since it was last sent, and update `sent_as`."""
    candidates = {pair.baseline: pair.candidate for pair in reversed(gate.pairs)}
    for first, now in candidates.items():
        yield from load_differences(sent_as.get(first, first), now)
        sent_as[first] = now
