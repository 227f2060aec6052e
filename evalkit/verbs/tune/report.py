"""A tune's result as a document and as JSON.

The opening is the one that a race has, with the tune's own points: what ran out, what was not
tried, and the command that labels the queue.
"""

import math
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from evalkit.analysis.decision import Forecast
from evalkit.analysis.finding import Finding, by_urgency
from evalkit.analysis.words import interval
from evalkit.render.charts import Chart
from evalkit.render.document import (
    SIMULATED,
    Document,
    Opening,
    Point,
    Section,
    TableColumn,
    Tone,
    condition_columns,
    number,
    points,
    share,
    verdict_table,
    with_notes,
)
from evalkit.render.json import Keys, backend_keys, decision_keys, fields_except, noise_keys, view
from evalkit.render.sections import (
    finding_sections,
    shapes_explained,
    spent_sentences,
    tune_change_sections,
    tune_keys,
)
from evalkit.text import counted, duration, figure, listed, percent, roughly
from evalkit.verbs.race.charts import Axes, frontier_chart, setup_points
from evalkit.verbs.race.opening import OpeningFacts, decision_opening, first_rejected
from evalkit.verbs.race.report import chart_section, launch_sections, program_sections
from evalkit.verbs.tune.evidence import can_sample_confirm
from evalkit.verbs.tune.result import TriedSetup, Tuning, loss_in_words, why_not_chosen

_EARLY_STOP_BUDGET_SHARE = 0.5  # a tune that spent less than this did not run out of time
_MAX_NOT_TRIED_SHOWN = 8
_OTHER_VERDICTS: dict[str, tuple[str, Tone]] = {
    "baseline": ("baseline", "plain"),
    "confirmed": ("confirmed, but slower", "plain"),
    "slower": ("slower", "plain"),
    "undecided": ("undecided", "unsure"),
    "untried": ("labels not tested", "unsure"),
}


def _opening(result: Tuning) -> Opening:
    """Build the opening of a tune's report: the shared one, with the tune's own sentences."""
    winner = result.outcome.winner
    baseline = result.outcome.baseline
    decision = result.decision
    tested = [*_tested_on(result)]
    if not winner or not baseline or not decision:
        headline = "Unconfirmed: the baseline was not measured"
        lead = points(("Next", _how_to_mend(result) or ["Add --resume and a larger --budget."]))
        return Opening(headline, "unsure", lead, points(("Tested on", tested)))
    is_settled = result.verdict != "unconfirmed"
    not_chosen = [*_not_chosen(result)]
    not_tried = [*_not_tried(result)]
    next_step = []
    if is_settled:
        not_chosen += _what_ran_out(result)
    else:
        next_step = _how_to_mend(result) or [*_what_ran_out(result)] or not_tried[-1:]
    facts = OpeningFacts(
        decision=decision,
        best=winner,
        baseline=baseline,
        forecast=_forecast(result, winner),
        baseline_forecast=_forecast(result, baseline),
        noun="row",
        verb="Use" if result.verdict == "confirmed" else "Stay with",
        changes=_changed_test_rows(result, winner),
        is_present_setup=not result.facts.reference_load,
    )
    opening = decision_opening(
        facts,
        {
            "Time": _net_loss_of_time(result, winner, baseline),
            "Labels": [*_nothing_faster(result), *_accuracy_in_brief(winner, decision.caveats)],
            "Baseline": _concurrency_changes_labels(result),
            "Warning": _baseline_fault(result, baseline),
            "Next": next_step,
            "Rate": [] if winner.confirming else ["That is from a short trial."],
            "Accuracy": _accuracy(result, winner, baseline),
            "Tested on": tested,
            "Stored": _stored_rows(result),
            "Not chosen": not_chosen,
            "Not tried": not_tried,
        },
    )
    if command := _label_command(result):
        topic = "Next" if is_settled else "Label now"
        opening.points.append(Point(topic, command, is_command=True))
    return opening


def _how_to_mend(result: Tuning) -> list[str]:
    """Say what to do if the baseline gave no valid answer, which more time would not change."""
    for finding in result.findings:
        if finding.code != "failures":
            continue
        if any(map(result.evidence.is_reference, finding.conditions)):
            return [finding.message, finding.remedy, "Then tune again, into a new folder."]
    return []


def _forecast(result: Tuning, setup: TriedSetup) -> Forecast | None:
    """Return the time and cost of the queue with a setup, or None without a queue or a rate."""
    rows = result.facts.queue_rows
    if not rows or not setup.valid_per_s:
        return None
    forecast = Forecast(items=rows, hours=rows / setup.valid_per_s / 3600)
    if setup.cost_per_1000 is not None:
        forecast.cost = setup.cost_per_1000 * rows / 1000
    return forecast


def _net_loss_of_time(result: Tuning, winner: TriedSetup, baseline: TriedSetup) -> Iterator[str]:
    """Yield a note if the tune took longer than the winner saves on the queue."""
    rows = result.facts.queue_rows
    if rows and winner is not baseline and winner.valid_per_s and baseline.valid_per_s:
        saved_s = rows / baseline.valid_per_s - rows / winner.valid_per_s
        if saved_s < result.facts.spent_s:
            yield "On this file, tuning took longer than it saves."


def _changed_test_rows(result: Tuning, winner: TriedSetup) -> str:
    """Return a clause on the labels that the winner changed, or the accuracy that it lost."""
    aim = result.facts.aim
    rows = counted(winner.rows, "test row")
    text = f"against the baseline on {rows}, it {loss_in_words(winner, aim)}"
    if aim.keep == "labels" and result.evidence.baseline_is_noisy:
        text += ", beyond those that vary by themselves"
    return text


def _nothing_faster(result: Tuning) -> Iterator[str]:
    if not can_sample_confirm(result.facts.aim):
        yield (
            "No sample of rows can show that no label changes, so at a --tolerance of 0 it tried "
            "no setup that would need one. To try those, give a tolerance such as 1%."
        )
    elif result.verdict == "baseline":
        tolerance = percent(result.facts.aim.tolerance)
        yield f"It found nothing faster within the --tolerance of {tolerance}."


def _accuracy_in_brief(winner: TriedSetup, caveats: Sequence[Finding]) -> Iterator[str]:
    """Yield how often the labels are right, unless a warning says so already."""
    if winner.accuracy is None:
        yield "Whether they are right was not tested."
    elif all(caveat.code != "inaccurate" for caveat in caveats):
        yield f"{percent(winner.accuracy)} are right, by the panel's reference labels."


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


def _concurrency_changes_labels(result: Tuning) -> Iterator[str]:
    if result.facts.reference_load:
        yield (
            "This server's labels depend on the concurrency, so the lowest is the one to match. "
            "Labels that you made at another may differ."
        )


def _tested_on(result: Tuning) -> Iterator[str]:
    """Yield the rows, the time and the baseline that the verdict rests on."""
    outcome = result.outcome
    facts = result.facts
    if (winner := outcome.winner) and winner.confirming:
        source = facts.queue.name or "the panel"
        yield f"{counted(winner.rows, 'row')} of {source} that were not used to choose the setup."
        if winner.labels:
            yield "Bounds hold with 95% confidence."
    spent = f"{duration(facts.spent_s)}, of a budget of {duration(facts.budget_s)}"
    yield f"The tune tried {counted(len(outcome.tried), 'setup')} in {spent}."
    if outcome.baseline:
        text = "The baseline is the first backend with your own task"
        if outcome.baseline.condition == facts.baseline and not facts.reference_load:
            text += ", at its best concurrency"
        yield f"{text}."
    yield from spent_sentences(result.spent, "The tune")


def _stored_rows(result: Tuning) -> Iterator[str]:
    if result.stored_rows:
        yield f"The tune's folder holds the text of {result.stored_rows:,} of your rows."


def _baseline_fault(result: Tuning, baseline: TriedSetup) -> Iterator[str]:
    if fault := result.outcome.baseline_fault:
        missed = replace(baseline, status=fault)
        yield f"The baseline itself misses a limit: {why_not_chosen(missed, result.facts.aim)}."


def _not_chosen(result: Tuning) -> Iterator[str]:
    """Say why the first few setups that seemed faster than the winner were not chosen."""
    sentences = []
    for setup in result.outcome.rejected:
        why = why_not_chosen(setup, result.facts.aim)
        if setup.speedup:
            speedup = figure(setup.speedup)
            sentences.append(f"{setup.condition} is {speedup} times as fast, but {why}.")
        else:
            sentences.append(f"{setup.condition}: {why}.")
    return first_rejected(sentences)


def _not_tried(result: Tuning) -> Iterator[str]:
    """Yield the setups that the search did not reach, and how to have them tried."""
    facts = result.facts
    if facts.searched_all or not result.outcome.winner or _how_to_mend(result):
        return
    # A rate limit that only made requests wait has conditions, and stopped no backend.
    of_backends = {finding.code for finding in result.findings if not finding.conditions}
    if of_backends & {"unusable", "rate_limited"}:
        yield "A backend could not be measured, so the search is not complete: add --resume."
        return
    if names := list(map(str, result.not_tried)):
        yield f"{listed(names, _MAX_NOT_TRIED_SHOWN)}."
    else:
        yield "Some concurrencies or settings."
    if facts.stopped_for_no_gain:
        yield "The search stopped, as it would have taken longer than it could save."
    yield _how_to_resume(2 * facts.budget_s)


def _how_to_resume(total_s: float) -> str:
    budget = f"--budget {math.ceil(total_s / 60) + 1}m"
    return f"To go on, repeat the command with --resume {budget}, which includes the time so far."


def _label_command(result: Tuning) -> str | None:
    """Return the `evalkit label` command for the winner, with the user's files where known."""
    winner = result.outcome.winner
    backend = result.backend
    if not winner or not backend or (winner is result.outcome.baseline and _how_to_mend(result)):
        return None
    queue = result.facts.queue
    race_file = result.facts.race_file
    paths = [queue.path or "QUEUE.csv", *filter(None, [race_file])]
    flags: list[tuple[str, str | None]] = [("--text", column) for column in queue.text]
    flags += [("--encoding", queue.encoding), ("--sheet", queue.sheet), ("--split", queue.split)]
    if not race_file:
        name = winner.condition.backend
        addresses = ",".join(backend.urls)
        if f"//{name}/" not in f"{addresses}/" and name != addresses:
            addresses = f"{name}={addresses}"
        flags += [
            ("--backend", addresses),
            ("--model", backend.model),
            ("--api-key-env", backend.api_key_env),
        ]
    flags += [("--use", result.run), ("-o", "labelled.csv")]
    words = ["evalkit", "label"]
    for path in paths:
        if path.startswith("-"):  # it would be read as an option
            path = f"./{path}"
        words.append(path)
    if not queue.header:
        words.append("--no-header")
    for flag, value in flags:
        if value:
            words += [flag, value]
    return shlex.join(words)


def _what_ran_out(result: Tuning) -> Iterator[str]:
    """Yield how many more rows or how much more time would decide, and how to give them."""
    if not (short := result.outcome.shortfall):
        return
    facts = result.facts
    faster = "an even faster setup" if result.verdict == "confirmed" else "a faster setup"
    looser = "tune again with a larger --tolerance"
    if short.of == "rows" and not short.more_rows:
        yield f"The rows ran out, and more are unlikely to confirm {faster}: {looser}."
    elif short.of == "rows":
        yield f"The rows ran out: about {short.more_rows:,} more could confirm {faster}."
        if facts.queue_rows and facts.queue_rows == facts.drawn_rows:
            yield f"Give a longer file with --rows, or {looser}."
        elif facts.queue_rows:
            yield f"To accept it, {looser}."
        elif facts.aim.keep == "accuracy":
            yield f"Freeze a larger panel, or {looser}."
        else:
            yield f"Give your queue with --rows, or {looser}."
    elif facts.spent_s < _EARLY_STOP_BUDGET_SHARE * facts.budget_s and result.spent.cost:
        yield "It was stopped before its time was up. Add --resume, and raise any --max-cost."
    elif short.more_s:
        more = f"{roughly(short.more_s)} more could confirm {faster}"
        yield f"The time ran out: {more}. {_how_to_resume(facts.spent_s + short.more_s)}"
    else:
        yield f"The time ran out, and more is unlikely to confirm {faster}: {looser}."


def tuning_document(result: Tuning, *, brief: bool) -> Document:
    """Build the document of a tune."""
    opening = _opening(result)
    last_line = None
    if brief and result.changes:
        last_line = f"evalkit report {shlex.quote(result.run)} -o tune.html lists the changed rows."
    return Document(
        title=f"evalkit tune: {Path(result.run).name}",
        banners=[SIMULATED] if result.simulated else [],
        opening=opening,
        sections=list(_sections(result, opening, brief)),
        last_line=last_line,
    )


def _sections(result: Tuning, opening: Opening, brief: bool) -> Iterator[Section]:
    """Yield the sections under the opening. `brief` leaves out the chart and the changed rows."""
    winner = result.decision.condition if result.decision else None
    tried = sorted(result.outcome.tried, key=lambda setup: -setup.valid_per_s)
    if tried:
        yield _every_setup(result, tried, brief)
    if not brief:
        yield from chart_section("At a glance", _charts(result, tried), folded=False)
    backends = [winner.backend] if winner else None
    yield from finding_sections(result.findings, backends, brief=brief)
    yield from opening.detail_sections()
    if not brief:
        yield from tune_change_sections(result.changes, winner)
    yield from launch_sections(result.decision)
    yield from program_sections(result.decision)


def _every_setup(result: Tuning, tried: list[TriedSetup], brief: bool) -> Section:
    """Return the table of the setups that were tried, with a verdict on each."""
    chosen = None if result.verdict == "unconfirmed" else result.outcome.winner

    def verdict(setup: TriedSetup) -> tuple[str, Tone]:
        if setup is chosen and setup is result.outcome.baseline:
            return "baseline; use this", "good"
        if setup is chosen:
            return "use this", "good"
        if setup.violations:
            return setup.violations[0].verdict, "bad"
        return _OTHER_VERDICTS[setup.status]

    def rows(setup: TriedSetup) -> str:
        return f"{setup.rows:,}" if setup.confirming else f"{setup.rows:,}*"

    loss_heading = "changed" if result.facts.aim.keep == "labels" else "lost"
    columns: list[TableColumn] = [
        ("rows/s", lambda t: number(t.valid_per_s)),
        ("speed-up", lambda t: number(t.speedup)),
        (loss_heading, lambda t: share(t.changed)),
        ("cost/1,000", lambda t: number(t.cost_per_1000)),
        ("rows", rows),
    ]
    naming = condition_columns(lambda setup: setup.condition, () if brief else tried)
    changed = "Changed is the share of labels that differ from the baseline's"
    if result.evidence.baseline_is_noisy:
        changed += ", less those that vary by themselves"
    notes = {"changed": f"{changed}.", "lost": "Lost is accuracy, against the baseline's."}
    if not all(setup.confirming for setup in tried):
        notes["rows"] = "* marks a short trial, whose figures are rough."
    blocks = with_notes(
        verdict_table(tried, naming, verdict, columns, chosen),
        notes,
        shapes_explained(setup.condition for setup in tried),
    )
    return Section("Every setup tried", blocks, folded=False)


def _charts(result: Tuning, tried: list[TriedSetup]) -> Iterator[Chart]:
    """Yield the chart of each setup's speed against the labels or the accuracy that it keeps."""
    if not (decision := result.decision):
        return
    aim = result.facts.aim
    kept = {setup.condition: 1 - setup.changed for setup in tried if setup.changed is not None}
    title = "same labels" if aim.keep == "labels" else "accuracy kept"
    axes = Axes("rows a second", title, 1 - aim.tolerance)
    # The baseline is marked as such even where it wins.
    setups = setup_points(
        tried, kept, {decision.condition: "chosen", decision.baseline: "baseline"}
    )
    yield from frontier_chart(setups, axes, "SIMULATED" if result.simulated else None)


def tuning_json(result: Tuning) -> Any:
    """Return a tune's result as the data that `--json` prints."""
    outcome = result.outcome
    facts = result.facts
    winner = outcome.winner
    forecast = winner and _forecast(result, winner)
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
        "queue_hours": forecast and forecast.hours,
        **at_the_top,
        "next_command": _label_command(result),
        "shortfall": outcome.shortfall,
        "searched_all": facts.searched_all,
        "not_tried": result.not_tried,
        "load_changes_labels": facts.reference_load is not None,
        "aim": facts.aim,
        "budget_s": facts.budget_s,
        "spent_s": facts.spent_s,
        **fields_except(result.spent),
        "tried": list(map(_setup_keys, outcome.tried)),
        "changes": list(map(tune_keys, result.changes)),
        "findings": by_urgency(result.findings),
        "run": result.run,
    }
    return view(keys, result.settings)


def _setup_keys(setup: TriedSetup) -> Keys:
    """Return the JSON keys of one setup."""
    hidden = ("status", "labels", "violations", "confirmed_by", "accuracy_loss")
    return fields_except(setup, *hidden) | {
        "standing": setup.status,
        "changed": setup.changed,
        "changed_in_source": setup.changed_in_source,
        "changed_at_most": setup.changed_at_most,
        **noise_keys(setup.labels),
        "lost_labels": setup.labels.lost_labels if setup.labels else [],
    }
