"""A history of runs in words."""

from collections import Counter
from collections.abc import Iterator

from evalkit.analysis.comparison.compare import Verdict
from evalkit.analysis.history import SPEED_MARGIN, History, HistoryEntry, Move
from evalkit.report.document import Opening, Tone, points
from evalkit.report.words import gate
from evalkit.text import counted, figure, listed, percent

MOVES: dict[Move, str] = {
    "labels": "labels changed",
    "validity": "fewer answers were valid",
    "slower": "it became slower",
    "faster": "it became faster",
    "server": "the server changed",
    "task": "the requests changed",
}
_VERDICTS: dict[Verdict, str] = {
    "pass": "passed",
    "fail": "failed",
    "inconclusive": "undecided",
}
_MOST_CHANGES = 3


def history_opening(history: History) -> Opening:
    """Build the opening of a history: the first run at which something moved, and the latest."""
    first, *later = history.entries
    tally = Counter(entry.gate.verdict for entry in later if entry.gate)
    if moved := history.first_moved:
        headline = f"First change at {moved.run}: {listed([MOVES[move] for move in moved.moved])}"
        if (changed := history.first_with("labels")) and changed is not moved:
            headline += f". Labels changed at {changed.run}"
    elif tally["inconclusive"]:
        headline = f"No change is shown since {first.run}, but not every run rules one out"
    elif not history.has_steady_speed:
        headline = f"The labels have not changed since {first.run}, but the speed may have"
    else:
        headline = f"Nothing has changed since {first.run}"
    is_clean = tally["pass"] == len(later) and not history.first_with("slower")
    is_clean &= history.has_steady_speed or bool(history.first_with("faster"))
    tone: Tone = "bad" if tally["fail"] else "good" if is_clean else "unsure"
    verdicts = listed([f"{tally[key]} {word}" for key, word in _VERDICTS.items() if tally[key]])
    dates = " to ".join(dict.fromkeys(entry.created[:10] for entry in (first, later[-1])))
    compared = f"{counted(len(later), 'run')} compared with {first.run}: {verdicts} ({dates})."
    return Opening(
        headline,
        tone,
        points(
            ("Runs", [compared, *_latest(later[-1])]),
            ("Labels", [*_labels(history)]),
            ("Speed", [*_speed(history)]),
            ("Server", [*_server(history)]),
        ),
    )


def _latest(entry: HistoryEntry) -> Iterator[str]:
    assert entry.gate
    verb = _VERDICTS[entry.gate.verdict].replace("undecided", "is undecided")
    yield f"The latest, {entry.run}, {verb}."


def _labels(history: History) -> Iterator[str]:
    """Yield sentences on the first run whose labels or validity failed, or on the worst bound."""
    if (failed := history.first_with("labels", "validity")) and failed.gate:
        yield f"The first to fail is {failed.run}."
        yield from gate.labels(failed.gate)
        return
    gates = (entry.gate for entry in history.entries if entry.gate)
    if undecided := next((found for found in gates if found.verdict != "pass"), None):
        yield f"The first that is undecided is {undecided.candidate_name}."
        yield gate.reason(undecided)
    else:
        bound = max(entry.labels.at_most or 0 for entry in history.entries if entry.labels)
        yield f"In every run, at most {percent(bound)} of labels changed (95% confidence)."


def _speed(history: History) -> Iterator[str]:
    """Yield sentences on the latest rate against the first, and on when the speed first moved."""
    first, *later = history.entries
    timed = [entry for entry in later if entry.valid_per_s is not None]
    if not timed or first.valid_per_s is None or not first.condition:
        yield "The runs have no rates that can be compared."
        return
    yield (
        f"{figure(timed[-1].valid_per_s or 0)} items a second in {timed[-1].run}, against "
        f"{figure(first.valid_per_s)} in {first.run}, for {first.condition.setup}."
    )
    yield from (
        [gate.WITHOUT_LONG_ROWS] if timed[-1].gate and timed[-1].gate.without_long_rows else []
    )
    moved = history.first_with("slower", "faster")
    if moved and (pair := moved.speed_change) and pair.rates:
        ratio = figure(pair.rates[1] / pair.rates[0])
        yield f"The first change is at {moved.run}: {pair.candidate} has {ratio} times its rate."
    elif history.has_steady_speed:
        yield f"Every run is within {percent(SPEED_MARGIN)} of the first."
    else:
        yield "The rates are too uncertain to tell a change from chance."


def _server(history: History) -> Iterator[str]:
    """Yield a sentence for each of the first runs at which a server or the task changed."""
    changed = [entry for entry in history.entries if entry.differences]
    for entry in changed[:_MOST_CHANGES]:
        yield f"At {entry.run}, {gate.differences_in_brief(entry.differences)}."
    if more := changed[_MOST_CHANGES:]:
        yield f"It changed again at {counted(len(more), 'later run')}."
    if not changed:
        yield "It reported the same software, weights and settings in every run."
