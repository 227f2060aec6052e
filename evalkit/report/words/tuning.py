"""A tune's verdict in words."""

import math
import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from evalkit.analysis.comparison.words import noise_allowed_for, not_checked
from evalkit.analysis.decide.caveats import label_warnings, speed_verdict
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.tuning.result import Tuning
from evalkit.analysis.tuning.verdict import TriedSetup, loss_in_words, why_not_chosen
from evalkit.analysis.words import (
    EXAMPLE_QUEUE,
    IN_YOUR_CURRENCY,
    interval,
    time_against,
)
from evalkit.report.document import Opening, Point, points
from evalkit.report.words.spending import spent_sentences
from evalkit.report.words.terms import baseline_explained, in_plain_words
from evalkit.text import counted, duration, figure, listed, percent

_STOPPED_BEFORE = 0.5  # of the budget
_REJECTED_SHOWN = 2
_NOT_TRIED_SHOWN = 8


def tuning_opening(result: Tuning) -> Opening:
    """Return the headline and the main points of a tune's report."""
    outcome = result.outcome
    decision = result.decision
    winner = outcome.winner
    baseline = outcome.baseline
    is_settled = result.verdict != "unconfirmed"
    tested = "Tested on", [*_tested_on(result)]
    if not winner or not baseline or not decision:
        lead = points(("Next", ["Add --resume and a larger --budget."]))
        return Opening("Unconfirmed: the baseline was not measured", "unsure", lead, points(tested))
    if is_settled:
        headline = f"{'Use' if result.verdict == 'confirmed' else 'Stay with'} {winner.condition}"
    else:
        headline = "Unconfirmed: no faster setup is shown to give the same labels yet"
    is_baseline = winner is baseline
    to_settle = [*_what_ran_out(result)]
    lead = points(
        ("", in_plain_words(decision) if is_settled else []),
        ("Time", [*_time(result, winner, baseline)]),
        ("Labels", [*_labels(result, winner), *_accuracy_in_brief(winner, decision.caveats)]),
        ("Speed", [*speed_verdict(_speed(winner, is_baseline), decision.caveats)]),
        ("Baseline", [*_baseline(result, baseline)]),
        ("Warning", [*_baseline_fault(result, baseline)]),
        ("Next", [] if is_settled else to_settle or [*_not_tried(result)][-1:]),
    )
    if command := next_command(result):
        lead.append(Point("Next" if is_settled else "Label now", command, is_command=True))
    details = points(
        ("Rate", [f"{_rate(winner)}."]),
        ("Accuracy", [*_accuracy(result, winner, baseline)]),
        ("Answers", [*_answers(result)]),
        tested,
        ("Stored", [*_stored(result)]),
        ("Not chosen", [*_not_chosen(result), *(to_settle if is_settled else [])]),
        ("Not tried", [*_not_tried(result)]),
    )
    return Opening(headline, "unsure" if decision.caveats else "good", lead, details)


def _time(result: Tuning, winner: TriedSetup, baseline: TriedSetup) -> Iterator[str]:
    """Yield the time and the cost of the user's queue, or else of 10,000 rows."""
    queue = result.facts.queue_rows
    rows = queue or EXAMPLE_QUEUE
    named = f"Your {counted(rows, 'row')}" if queue else f"{rows:,} such rows"
    if winner.valid_per_s and baseline.valid_per_s:
        now_s = rows / winner.valid_per_s
        before_s = rows / baseline.valid_per_s
        yield f"{named} take {time_against(now_s, before_s)}."
        if queue and winner is not baseline and before_s - now_s < result.facts.spent_s:
            yield "On this file, tuning took longer than it saves."
    if (cost := winner.cost_per_1000) is not None:
        yield f"{named} cost {figure(cost * rows / 1000)} {IN_YOUR_CURRENCY}."


def _speed(winner: TriedSetup, is_baseline: bool) -> str:
    rate = f"{figure(winner.valid_per_s)} rows a second"
    if is_baseline:
        return f"the baseline labels {rate}"
    return f"{rate}, {figure(winner.speedup or 0)} times the baseline's rate"


def _labels(result: Tuning, winner: TriedSetup) -> Iterator[str]:
    """Yield whether the winner gives the baseline's labels, or its accuracy, with the bound."""
    aim = result.facts.aim
    at_most = percent(winner.changed_at_most or 0)
    if winner is not result.outcome.baseline:
        is_net = aim.keep == "labels" and result.evidence.baseline_is_noisy
        net = ", beyond those that vary by themselves" if is_net else ""
        rows = counted(winner.rows, "test row")
        yield f"Confirmed: on {rows}, it {loss_in_words(winner, aim)}{net}."
        would = "would differ from the baseline's" if aim.keep == "labels" else "would be lost"
        yield f"In a long queue, at most {at_most} {would}."
        yield from noise_allowed_for(winner.labels)
    elif result.verdict == "baseline":
        yield "Unchanged: this is the baseline, which is your own task."
        yield f"It found nothing faster within the --tolerance of {percent(aim.tolerance)}."
    else:
        yield "Unchanged, as long as you stay with the baseline."


def _accuracy_in_brief(winner: TriedSetup, caveats: Sequence[Finding]) -> Iterator[str]:
    """Yield how often the labels are right, and any warning on them."""
    if winner.accuracy is None:
        yield "Whether they are right was not tested."
    elif all(caveat.code != "inaccurate" for caveat in caveats):
        yield f"{percent(winner.accuracy)} are right, by the panel's reference labels."
    yield from label_warnings(caveats)


def _accuracy(result: Tuning, winner: TriedSetup, baseline: TriedSetup) -> Iterator[str]:
    """Yield how often the baseline, whose labels are the ones to keep, is right."""
    if baseline.accuracy is not None:
        yield (
            f"The baseline is right on {percent(baseline.accuracy)} of "
            f"{counted(baseline.accuracy_items, 'item')} of the panel"
            f"{interval(baseline.accuracy_ci, percent)}."
        )
        if winner is not baseline and winner.accuracy is not None:
            yield f"The winner is right on {percent(winner.accuracy)}."
    elif not result.has_references:
        yield "Unknown. If you have a column of right answers, see `evalkit freeze --label`."


def _baseline(result: Tuning, baseline: TriedSetup) -> Iterator[str]:
    """Name the baseline, unless the headline does, and say if the concurrency changes labels."""
    if result.facts.reference_load:
        yield (
            f"{baseline.condition}. This server's labels depend on the concurrency, so the lowest "
            "is the one to match. Labels that you made at another may differ."
        )
    elif result.verdict != "baseline":
        yield baseline_explained(baseline.condition)


def _answers(result: Tuning) -> Iterator[str]:
    """Yield what the comparison left unchecked."""
    if (decision := result.decision) and (labels := decision.labels or decision.accuracy):
        yield from not_checked(labels.unchecked_labels, labels.reference_failed, "the baseline")


def _tested_on(result: Tuning) -> Iterator[str]:
    """Yield the rows, the time and the baseline that the verdict rests on."""
    outcome = result.outcome
    facts = result.facts
    if (winner := outcome.winner) and winner.confirming:
        source = facts.queue.name or "the panel"
        yield f"{counted(winner.rows, 'row')} of {source} that were not used to choose the setup."
        yield "Bounds hold with 95% confidence."
    spent = f"{duration(facts.spent_s)}, of a budget of {duration(facts.budget_s)}"
    yield f"The tune tried {counted(len(outcome.tried), 'setup')} in {spent}."
    if outcome.baseline:
        is_best = outcome.baseline.condition == facts.baseline and not facts.reference_load
        where = ", at its best concurrency" if is_best else ""
        yield f"The baseline is the first backend with your own task{where}."
    yield from spent_sentences(result.spent, "The tune")


def _stored(result: Tuning) -> Iterator[str]:
    if result.stored_rows:
        yield f"The tune's folder holds the text of {result.stored_rows:,} of your rows."


def _baseline_fault(result: Tuning, baseline: TriedSetup) -> Iterator[str]:
    if fault := result.outcome.baseline_fault:
        missed = replace(baseline, status=fault)
        yield f"The baseline itself misses a limit: {why_not_chosen(missed, result.facts.aim)}."


def _not_chosen(result: Tuning) -> Iterator[str]:
    rejected = result.outcome.rejected
    for setup in rejected[:_REJECTED_SHOWN]:
        speedup = f" is {figure(setup.speedup)} times as fast, but" if setup.speedup else ":"
        yield f"{setup.condition}{speedup} {why_not_chosen(setup, result.facts.aim)}."
    if more := rejected[_REJECTED_SHOWN:]:
        yield f"And {counted(len(more), 'more setup')}, in the table."


def _not_tried(result: Tuning) -> Iterator[str]:
    """Yield the setups that the search did not reach, and how to have them tried."""
    facts = result.facts
    names = list(map(str, result.not_tried))
    if facts.searched_all or not result.outcome.winner:
        return
    if any(finding.code in ("unusable", "rate_limited") for finding in result.findings):
        yield "A backend could not be measured, so the search is not complete: add --resume."
        return
    yield f"{listed(names, _NOT_TRIED_SHOWN) if names else 'Some concurrencies or settings'}."
    if facts.stopped_for_no_gain:
        yield "The search stopped, as it would have taken longer than it could save."
    yield _how_to_resume(2 * facts.budget_s)


def _how_to_resume(total_s: float) -> str:
    budget = f"--budget {math.ceil(total_s / 60) + 1}m"
    return f"To go on, repeat the command with --resume {budget}, which includes the time so far."


def next_command(result: Tuning) -> str | None:
    """Return the `evalkit label` command for the winner, with the user's files where known."""
    winner = result.outcome.winner
    backend = result.backend
    if not winner or not backend:
        return None
    queue = result.facts.queue
    race_file = result.facts.race_file
    paths = [queue.path or "QUEUE.csv", *filter(None, [race_file])]
    flags: list[tuple[str, str | None]] = [("--text", column) for column in queue.text]
    flags += [("--encoding", queue.encoding), ("--sheet", queue.sheet), ("--split", queue.split)]
    if not race_file:
        name = winner.condition.backend
        addresses = ",".join(backend.urls)
        flags += [
            (
                "--backend",
                addresses
                if f"//{name}/" in f"{addresses}/" or name == addresses
                else f"{name}={addresses}",
            ),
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


def _rate(setup: TriedSetup) -> str:
    rate = f"{figure(setup.valid_per_s)} rows a second{interval(setup.valid_per_s_ci)}"
    return rate if setup.confirming else f"{rate} in a short trial"


def _what_ran_out(result: Tuning) -> Iterator[str]:
    """Yield how many more rows or how much more time would decide, and how to give them."""
    short = result.outcome.shortfall
    facts = result.facts
    it = "an even faster setup" if result.verdict == "confirmed" else "a faster setup"
    looser = "tune again with a larger --tolerance"
    if short and short.of == "rows":
        if not short.more_rows:
            yield f"The rows ran out, and more are unlikely to confirm {it}: {looser}."
            return
        if facts.queue_rows:
            more = (
                "Give a longer file with --rows, or "
                if facts.queue_rows == facts.drawn_rows
                else "To accept it, "
            )
        else:
            more = (
                "Freeze a larger panel, or "
                if facts.aim.keep == "accuracy"
                else "Give your queue with --rows, or "
            )
        yield f"The rows ran out: about {short.more_rows:,} more could confirm {it}."
        yield f"{more}{looser}."
    elif short and facts.spent_s < _STOPPED_BEFORE * facts.budget_s and result.spent.cost:
        yield "It was stopped before its time was up. Add --resume, and raise any --max-cost."
    elif short and short.more_s:
        more = f"about {duration(short.more_s)} more could confirm {it}"
        yield f"The time ran out: {more}. {_how_to_resume(facts.spent_s + short.more_s)}"
    elif short:
        yield f"The time ran out, and more is unlikely to confirm {it}: {looser}."
