"""A tune's result as a document and as JSON."""

import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from evalkit.analysis.findings.caveats import label_warnings, speed_verdict
from evalkit.analysis.findings.finding import Finding, by_urgency
from evalkit.analysis.words import (
    EXAMPLE_QUEUE,
    IN_YOUR_CURRENCY,
    interval,
    noise_allowed_for,
    not_checked,
    time_against,
)
from evalkit.render.charts import Chart
from evalkit.render.document import (
    SIMULATED,
    Column,
    Document,
    Opening,
    Point,
    Section,
    Tone,
    condition_columns,
    count,
    number,
    points,
    share,
    verdict_table,
    with_notes,
)
from evalkit.render.json import Keys, backend_keys, decision_keys, fields_except, noise_keys, view
from evalkit.render.sections import (
    baseline_explained,
    finding_sections,
    in_plain_words,
    shapes_explained,
    spent_sentences,
    tune_change_sections,
    tune_keys,
)
from evalkit.text import counted, duration, figure, listed, percent
from evalkit.verbs.race.charts import Axes, frontier_chart, setup_points
from evalkit.verbs.race.report import chart_section, launch_sections, program_sections
from evalkit.verbs.tune.result import TriedSetup, Tuning, loss_in_words, why_not_chosen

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


_OTHER_VERDICTS: dict[str, tuple[str, Tone]] = {
    "baseline": ("baseline", "plain"),
    "confirmed": ("confirmed, but slower", "plain"),
    "slower": ("slower", "plain"),
    "undecided": ("undecided", "unsure"),
    "untried": ("labels not tested", "unsure"),
}


def tuning_document(result: Tuning, *, brief: bool) -> Document:
    """Build the document of a tune."""
    opening = tuning_opening(result)
    return Document(
        title=f"evalkit tune: {Path(result.run).name}",
        banners=[SIMULATED] if result.simulated else [],
        opening=opening,
        sections=list(_sections(result, opening, brief)),
        last_line=f"evalkit report {shlex.quote(result.run)} -o tune.html lists the changed rows."
        if brief and result.changes
        else None,
    )


def _sections(result: Tuning, opening: Opening, brief: bool) -> Iterator[Section]:
    winner = result.outcome.winner
    tried = sorted(result.outcome.tried, key=lambda setup: -setup.valid_per_s)
    if tried:
        yield _every_setup(result, tried, brief)
    if not brief:
        yield from chart_section("At a glance", _charts(result, tried), folded=False)
    yield from finding_sections(
        result.findings, [winner.condition.backend] if winner else None, brief=brief
    )
    yield from opening.detail_sections()
    if not brief:
        yield from tune_change_sections(result.changes, winner.condition if winner else None)
    yield from launch_sections(result.decision)
    yield from program_sections(result.decision)


def _every_setup(result: Tuning, tried: list[TriedSetup], brief: bool) -> Section:
    outcome = result.outcome

    def verdict(setup: TriedSetup) -> tuple[str, Tone]:
        if setup is outcome.winner and result.verdict != "unconfirmed":
            return "baseline; use this" if setup is outcome.baseline else "use this", "good"
        if setup.violations:
            return setup.violations[0].verdict, "bad"
        return _OTHER_VERDICTS[setup.status]

    columns: list[Column] = [
        ("rows/s", lambda t: number(t.valid_per_s)),
        ("speed-up", lambda t: number(t.speedup)),
        ("changed" if result.facts.aim.keep == "labels" else "lost", lambda t: share(t.changed)),
        ("cost/1,000", lambda t: number(t.cost_per_1000)),
        ("rows", lambda t: f"{count(t.rows)}{'' if t.confirming else '*'}"),
    ]
    naming = condition_columns(lambda setup: setup.condition, () if brief else tried)
    chosen = outcome.winner if result.verdict != "unconfirmed" else None
    notes = {
        "changed": "Changed is the share of labels that differ from the baseline's"
        + (", less those that vary by themselves." if result.evidence.baseline_is_noisy else "."),
        "lost": "Lost is accuracy, against the baseline's.",
    }
    is_rough = not all(setup.confirming for setup in tried)
    blocks = with_notes(
        verdict_table(tried, naming, verdict, columns, chosen),
        notes,
        "* marks a short trial, whose figures are rough." if is_rough else "",
        shapes_explained(setup.condition for setup in tried),
    )
    return Section("Every setup tried", blocks, folded=False)


def _charts(result: Tuning, tried: list[TriedSetup]) -> Iterator[Chart]:
    aim = result.facts.aim
    kept = {setup.condition: 1 - setup.changed for setup in tried if setup.changed is not None}
    title = "same labels" if aim.keep == "labels" else "accuracy kept"
    axes = Axes("rows a second", title, 1 - aim.tolerance)
    decision = result.decision
    if decision:
        # The baseline is marked as such even where it wins.
        points = setup_points(
            tried, kept, {decision.condition: "chosen", decision.baseline: "baseline"}
        )
        yield from frontier_chart(points, axes, "SIMULATED" if result.simulated else None)


def tuning_json(result: Tuning) -> Any:
    """Return a tune's result as the data that `--json` prints."""
    outcome = result.outcome
    facts = result.facts
    winner = result.outcome.winner
    failed = [
        backend_keys(name, result.settings)
        | {"variant": None, "reason": "it could not be started or used"}
        for name in result.unusable
    ]
    decided = decision_keys(result.decision) if result.decision else {}
    at_the_top = {key: decided.pop(key, None) for key in ("launch_command", "request")}
    keys = {
        "verdict": outcome.verdict,
        "simulated": result.simulated,
        "recommendation": decided or None,
        "winner": winner and _setup_keys(winner),
        "baseline": outcome.baseline and _setup_keys(outcome.baseline),
        "rejected": [
            {"condition": setup.condition, "reason": why_not_chosen(setup, facts.aim)}
            for setup in outcome.rejected
        ]
        + failed,
        "no_longer_given": result.decision.no_longer_given if result.decision else [],
        "queue_rows": facts.queue_rows,
        "stored_rows": result.stored_rows,
        "queue_hours": facts.queue_rows / winner.valid_per_s / 3600
        if facts.queue_rows and winner and winner.valid_per_s
        else None,
        **at_the_top,
        "next_command": next_command(result),
        "shortfall": outcome.shortfall,
        "searched_all": facts.searched_all,
        "not_tried": result.not_tried,
        "load_changes_labels": facts.reference_load is not None,
        "aim": facts.aim,
        "budget_s": facts.budget_s,
        "spent_s": facts.spent_s,
        **msgspec.structs.asdict(result.spent),
        "tried": list(map(_setup_keys, outcome.tried)),
        "changes": list(map(tune_keys, result.changes)),
        "findings": by_urgency(result.findings),
        "run": result.run,
    }
    return view(keys, result.settings)


def _setup_keys(setup: TriedSetup) -> Keys:
    hidden = ("status", "labels", "violations", "confirmed_by", "accuracy_loss")
    return fields_except(setup, *hidden) | {
        "standing": setup.status,
        "changed": setup.changed,
        "changed_in_source": setup.changed_in_source,
        "changed_at_most": setup.changed_at_most,
        **noise_keys(setup.labels),
        "lost_labels": setup.labels.lost_labels if setup.labels else [],
    }
