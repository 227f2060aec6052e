"""A tune's verdict in words."""

import re
import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from evalkit.analysis.tuning.result import Tuning
from evalkit.analysis.tuning.verdict import Tried
from evalkit.record.tuning import Aim
from evalkit.text import counted, duration, figure, percent

_REJECTED_SHOWN = 3


def headline(result: Tuning) -> str:
    winner = result.decision.winner
    if winner is None:
        return "Unconfirmed: the baseline was not measured"
    if result.verdict == "unconfirmed":
        return "Unconfirmed: nothing faster is shown to keep your labels yet"
    return f"{'Use' if result.verdict == 'confirmed' else 'Stay with'} {winner.condition}"


def lead(result: Tuning) -> Iterator[str]:
    decision, facts = result.decision, result.facts
    winner, baseline = decision.winner, decision.baseline
    if winner and baseline:
        yield from _about(winner, baseline, result)
    if baseline and decision.baseline_fault:
        missed = reason(replace(baseline, standing=decision.baseline_fault), facts.aim)
        yield f"The baseline itself misses a limit: {missed}."
    if result.no_longer_given:
        yield f"It no longer gives: {', '.join(result.no_longer_given)}."
    for one in decision.rejected[:_REJECTED_SHOWN]:
        speedup = f", {figure(one.speedup)} times the baseline" if one.speedup else ""
        yield f"Not chosen: {one.condition}{speedup}: {reason(one, facts.aim)}."
    if more := decision.rejected[_REJECTED_SHOWN:]:
        yield f"And {counted(len(more), 'more setup')}, in the table."
    yield from _what_ran_out(result)
    yield f"It took {duration(facts.spent_s)} of {duration(facts.budget_s)}."
    if winner and result.verdict != "unconfirmed":
        yield f"Next: {next_command(result)}"


def next_command(result: Tuning) -> str | None:
    """It names the user's own files, as far as a run knows them."""
    winner, backend = result.decision.winner, result.backend
    if not winner or not backend:
        return None
    servers = [result.facts.race_file or ""]
    if not result.facts.race_file:
        servers = ["--backend", f"{winner.condition.backend}={','.join(backend.urls)}"]
        for flag, value in (("--model", backend.model), ("--api-key-env", backend.api_key_env)):
            servers += [flag, value] if value else []
    # A sheet, a split or a packed file is named in brackets after its source.
    queue = re.sub(r" \(.*\)$", "", result.queue_name or "QUEUE.csv")
    queue = f"./{queue}" if queue.startswith("-") else queue
    return shlex.join(
        ["evalkit", "label", queue, *servers, "--use", result.run, "-o", "labelled.csv"]
    )


def _about(winner: Tried, baseline: Tried, result: Tuning) -> Iterator[str]:
    if winner is baseline:
        yield f"The baseline, {baseline.condition}, labels {_rate(baseline)}."
    else:
        speedup = figure(winner.speedup or 0)
        yield f"It labels {_rate(winner)}, {speedup} times {baseline.condition}."
    if (rows := result.facts.queue_rows) and winner.valid_per_s and baseline.valid_per_s:
        now, before = (duration(rows / one.valid_per_s) for one in (winner, baseline))
        yield f"Your {counted(rows, 'row')} take {now}{f', not {before}' * (now != before)}."
    if (cost := winner.cost_per_1000) is not None:
        rows = result.facts.queue_rows or 1000
        total = figure(cost * rows / 1000)
        yield f"{counted(rows, 'row')} cost {total}, in the currency of your prices."
    if winner is not baseline:
        yield (
            f"On {counted(winner.rows, 'row')} that the search never saw, it "
            f"{_loss(winner, result.facts.aim)}: at most {percent(winner.changed_at_most or 0)}, "
            "with 95% confidence."
        )
    elif result.verdict == "baseline":
        yield "Nothing faster kept the labels."


def reason(one: Tried, aim: Aim) -> str:
    match one.standing:
        case "labels":
            return f"it {_loss(one, aim)}"
        case "invalid":
            return f"{percent(one.invalid)} of its answers were not valid"
        case "p95":
            return f"its p95 latency was {figure(one.latency_p95_s or 0)} s, over {aim.max_p95:g}"
        case "fields":
            return "it does not give every field"
        case "slower":
            return "it was no faster"
        case "undecided":
            return f"it {_loss(one, aim)} on {counted(one.rows, 'row')}, too few to settle it"
        case "untried":
            return "it was not tried on fresh rows"
    return one.standing


def _rate(one: Tried) -> str:
    interval = one.valid_per_s_ci
    known = f" (95% interval {figure(interval[0])} to {figure(interval[1])})" if interval else ""
    return f"{figure(one.valid_per_s)} rows a second{known}" + (
        "" if one.confirming else " in a short trial"
    )


def _loss(one: Tried, aim: Aim) -> str:
    share = "an unknown share" if one.changed is None else percent(one.changed)
    return f"changed {share} of labels" if aim.keep == "labels" else f"lost {share} in accuracy"


def _what_ran_out(result: Tuning) -> Iterator[str]:
    short = result.decision.shortfall
    it = "a faster setup" if result.verdict == "confirmed" else "it"
    if short and short.of == "rows":
        more = (
            f"about {short.more_rows:,} more would settle {it}"
            if short.more_rows
            else f"no number may settle {it}"
        )
        yield f"The rows ran out: {more}. Give more with --rows, or a larger --tolerance."
    elif short:
        more = (
            f"about {duration(short.more_s)} more" if short.more_s else "only a larger --tolerance"
        )
        yield f"The time ran out: {more} would settle {it}. Add --resume and a larger --budget."
    elif result.decision.winner and not result.facts.searched_all:
        yield "The time ran out before the search had tried everything; a larger --budget would."
