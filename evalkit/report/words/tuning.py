"""A tune's verdict in words."""

import shlex
from collections.abc import Iterator

from msgspec.structs import replace

from evalkit.analysis.tuning.result import Tuning
from evalkit.analysis.tuning.verdict import TriedSetup
from evalkit.report.document import Opening, Point, points
from evalkit.report.words.caveats import how_sure
from evalkit.report.words.comparison import lost_labels, not_checked
from evalkit.report.words.names import IN_YOUR_CURRENCY, interval, no_longer_gives
from evalkit.store.tuning import TuneGoal
from evalkit.text import counted, duration, figure, percent

_REJECTED_SHOWN = 2


def tuning_opening(result: Tuning) -> Opening:
    """Return the headline and the main points of a tune's report."""
    winner = result.outcome.winner
    is_settled = result.verdict != "unconfirmed"
    if winner is None:
        headline = "Unconfirmed: the baseline was not measured"
    elif is_settled:
        headline = f"{'Use' if result.verdict == 'confirmed' else 'Stay with'} {winner.condition}"
    else:
        headline = "Unconfirmed: nothing faster is shown to keep your labels yet"
    lead = points(
        ("Speed", [*_speed(result)]),
        ("Labels", [*_labels(result)]),
        ("Tested on", [*_tested_on(result)]),
        ("How sure", [*_confidence(result)]),
        ("Not chosen", [*_not_chosen(result)]),
    )
    if is_settled and (command := next_command(result)):
        lead.append(Point("Next", command, is_command=True))
    is_clean = result.decision and not result.decision.caveats
    return Opening(headline, "good" if is_clean else "unsure", lead)


def _speed(result: Tuning) -> Iterator[str]:
    winner, baseline, rows = (
        result.outcome.winner,
        result.outcome.baseline,
        result.facts.queue_rows,
    )
    if not winner or not baseline:
        return
    if winner is baseline:
        yield f"The baseline labels {_rate(baseline)}."
    else:
        yield f"{_rate(winner)}, {figure(winner.speedup or 0)} times the baseline."
    if rows and winner.valid_per_s and baseline.valid_per_s:
        now, before = (duration(rows / setup.valid_per_s) for setup in (winner, baseline))
        yield f"Your {counted(rows, 'row')} take {now}{f', not {before}' if now != before else ''}."
    if (cost := winner.cost_per_1000) is not None:
        rows = rows or 1000
        yield f"{counted(rows, 'row')} cost {figure(cost * rows / 1000)} {IN_YOUR_CURRENCY}."


def _labels(result: Tuning) -> Iterator[str]:
    winner = result.outcome.winner
    if winner and winner is not result.outcome.baseline:
        bound = f"at most {percent(winner.changed_at_most or 0)}, with 95% confidence"
        yield f"It {_loss(winner, result.facts.aim)}: {bound}."
    elif result.verdict == "baseline":
        yield "Nothing faster kept the labels."
    if (decision := result.decision) and (labels := decision.labels):
        yield from not_checked(labels.unchecked_labels, labels.reference_failed, "the baseline")
        yield from no_longer_gives(decision.no_longer_given)
    if winner and result.facts.aim.keep == "labels":
        yield "Whether the baseline's own labels are right was not tested."


def _tested_on(result: Tuning) -> Iterator[str]:
    outcome, facts = result.outcome, result.facts
    if (winner := outcome.winner) and winner.confirming:
        source = result.queue_name or "the panel"
        yield f"{counted(winner.rows, 'row')} of {source} that the search never saw."
    spent = f"{duration(facts.spent_s)} of {duration(facts.budget_s)}"
    yield f"It tried {counted(len(outcome.tried), 'setup')} in {spent}."
    if outcome.baseline:
        yield f"The baseline is {outcome.baseline.condition}."


def _confidence(result: Tuning) -> Iterator[str]:
    outcome = result.outcome
    every = result.decision.caveats if result.decision else []
    caveats = [c for c in every if c.about != "nothing_confirmed"]  # the headline says that
    if caveats or result.verdict != "unconfirmed":
        yield from how_sure(caveats)
    if outcome.baseline and outcome.baseline_fault:
        missed = replace(outcome.baseline, standing=outcome.baseline_fault)
        yield f"The baseline itself misses a limit: {reason(missed, result.facts.aim)}."
    yield from _what_ran_out(result)


def _not_chosen(result: Tuning) -> Iterator[str]:
    rejected = result.outcome.rejected
    for setup in rejected[:_REJECTED_SHOWN]:
        speedup = f" is {figure(setup.speedup)} times the baseline, but" if setup.speedup else ":"
        yield f"{setup.condition}{speedup} {reason(setup, result.facts.aim)}."
    if more := rejected[_REJECTED_SHOWN:]:
        yield f"And {counted(len(more), 'more setup')}, in the table."


def next_command(result: Tuning) -> str | None:
    """Return the `evalkit label` command for the winner, with the user's files where known."""
    winner, backend = result.outcome.winner, result.backend
    if not winner or not backend:
        return None
    queue, race_file = result.facts.queue, result.facts.race_file
    paths = [queue.path or "QUEUE.csv", *filter(None, [race_file])]
    flags: list[tuple[str, str | None]] = [("--text", column) for column in queue.text]
    flags += [("--encoding", queue.encoding), ("--sheet", queue.sheet), ("--split", queue.split)]
    if not race_file:
        flags += [
            ("--backend", f"{winner.condition.backend}={','.join(backend.urls)}"),
            ("--model", backend.model),
            ("--api-key-env", backend.api_key_env),
        ]
    flags += [("--use", result.run), ("-o", "labelled.csv")]
    return shlex.join(
        [
            "evalkit",
            "label",
            *(f"./{path}" if path.startswith("-") else path for path in paths),
            *([] if queue.header else ["--no-header"]),
            *(part for flag, value in flags if value for part in (flag, value)),
        ]
    )


def reason(setup: TriedSetup, aim: TuneGoal) -> str:
    """Say why a setup was not chosen."""
    match setup.standing:
        case "labels" if setup.lost_labels and (setup.changed_in_source or 0) < aim.tolerance:
            return lost_labels(setup.lost_labels)
        case "labels":
            return f"it {_loss(setup, aim)}"
        case "invalid":
            return f"{percent(setup.invalid)} of its answers were not valid"
        case "p95":
            return f"its p95 latency was {figure(setup.latency_p95_s or 0)} s, over {aim.max_p95:g}"
        case "fields":
            return "it does not give every field"
        case "slower":
            return "it was no faster"
        case "undecided" if setup.changed is None:
            return "none of its fresh rows could be compared yet"
        case "undecided":
            return f"it {_loss(setup, aim)} on {counted(setup.rows, 'row')}, too few to settle it"
        case "untried":
            return "it was not tried on fresh rows"
    return setup.standing


def _rate(setup: TriedSetup) -> str:
    rate = f"{figure(setup.valid_per_s)} rows a second{interval(setup.valid_per_s_ci)}"
    return rate if setup.confirming else f"{rate} in a short trial"


def _loss(setup: TriedSetup, aim: TuneGoal) -> str:
    share = "an unknown share" if setup.changed is None else percent(setup.changed)
    text = f"changed {share} of labels" if aim.keep == "labels" else f"lost {share} in accuracy"
    if setup.changed_in_source and percent(setup.changed_in_source) != share:
        text += f" ({percent(setup.changed_in_source)} in the source's mix)"
    return text


def _what_ran_out(result: Tuning) -> Iterator[str]:
    short = result.outcome.shortfall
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
    elif any(finding.code in ("unusable", "rate_limited") for finding in result.findings):
        if not result.facts.searched_all:
            yield "A backend could not be measured, so the search is not complete: add --resume."
    elif result.outcome.winner and not result.facts.searched_all:
        yield "The search stopped to leave time for confirming; a larger --budget tries more."
