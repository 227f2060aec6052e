"""A labelling job's summary as a document and as JSON."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

from evalkit.analysis.compare import Comparison
from evalkit.analysis.words import IN_YOUR_CURRENCY, no_longer_gives, noise_allowed_for
from evalkit.render.document import (
    SIMULATED,
    Block,
    Document,
    Entry,
    Opening,
    Paragraph,
    Point,
    Section,
    TableColumn,
    TextColumn,
    Tone,
    number,
    points,
    share,
    share_span,
    table,
)
from evalkit.render.json import comparison_keys, fields_except, view
from evalkit.render.sections import spent_sentences
from evalkit.store.journal import ShapeTrial
from evalkit.text import counted, duration, figure, listed, one_line, percent, roughly, sentence
from evalkit.verbs.label.result import STUDENT, CascadeResult, DryRun, JobResult

_NEGLIGIBLE_SHARE = 0.0005
_JOB_VERDICTS = {"pass": "kept", "fail": "changed", "inconclusive": "undecided"}
_MAX_CAUSE_CHARS = 2000  # more than is kept of a server's message
_MAX_LABELS_SHOWN = 12
_NOTABLE_LOSS_SHARE = 0.1  # a label that loses this much is always shown
_HOW_RIGHT = "To learn how right the model is, run evalkit review."
_LONG_JOB_S = 60
_MIN_WRITING_SHARE = 0.05
_MIN_FORECAST_SHOWN_S = 10  # less is mostly the time to start
_WHY_NOT_CHECKED = {
    "no_run": "only --use and --tolerance compare labels",
    "skipped": "the check was turned off",
    "is_reference": "this setup is the baseline itself",
    "confirmed_concurrency": "the run confirmed that this concurrency gives the baseline's labels",
    "chosen_for_accuracy": "the setup was chosen for its accuracy, and not for equal labels",
    "no_reference": "the server to compare with, {reference}, was not given",
    "rows": "it has no row with text",
}


def labelling_document(job: JobResult, *, brief: bool) -> Document:
    """Build the summary of a labelling job. It ends with the bound on changed labels."""
    banners = [SIMULATED] if job.simulated else []
    if job.check and job.is_stopped:
        return Document("evalkit label", banners, _stopped_opening(job, job.check))
    sections = []
    if job.valid != job.rows:
        sections.append(_left_empty(job))
    sections += [_label_counts(job, field, brief) for field, counts in job.labels.items() if counts]
    if job.tried:
        sections.append(_shapes_tried(job.tried))
    bound = [Paragraph(line) for line in _bound_lines(job)]
    sections.append(Section("Changed labels", bound, folded=False))
    opening = Opening(_headline(job), _tone(job), _summary(job))
    return Document("evalkit label", banners, opening, sections)


def _stopped_opening(job: JobResult, check: Comparison) -> Opening:
    """Build the opening of a job that its check stopped: what was found, and what to do."""
    how = "changes" if check.verdict == "fail" else "is not shown to keep"
    headline = f"Stopped, and wrote nothing: {job.condition} {how} the labels of this file"
    lines = [
        *_check_lines(job, check),
        _remedy(check),
        *spent_sentences(job.spent),
        *(f"Warning: {sentence(warning)}" for warning in job.warnings),
        *job.notes,
    ]
    return Opening(headline, "bad", [Point("", line) for line in lines])


def _headline(job: JobResult) -> str:
    """Say how many rows were labelled, and into which file."""
    rows = counted(job.rows, "row")
    if job.is_limited:
        rows = f"the first {rows}"
    elif job.valid == job.rows:
        rows = f"all {rows}"
    if job.valid != job.rows:
        rows = f"{job.valid:,} of {rows}"
    if job.output:
        return f"Labelled {rows} into {job.output}"
    return f"Labelled {rows}"


def _tone(job: JobResult) -> Tone:
    if job.exit_code:
        return "bad"
    return "good" if job.valid == job.rows and not job.warnings else "unsure"


def _summary(job: JobResult) -> list[Point]:
    """Return the points under the headline: time, labels, requests and what to do next."""
    added = (
        f"Added {', '.join(job.added_columns)}. A valid answer is well-formed, but may be wrong."
    )
    return points(
        ("Time", [_time_taken(job), *spent_sentences(job.spent), *_what_tolerance_might_save(job)]),
        ("Labels", [*_label_verdict(job)]),
        ("Requests", [*_requests(job)]),
        ("Columns", [added, *no_longer_gives(job.no_longer_given)]),
        *(("Warning", [sentence(warning)]) for warning in job.warnings),
        ("Notes", job.notes),
        ("Next", [_next_step(job)]),
    )


def _requests(job: JobResult) -> Iterator[str]:
    """Yield how many requests were sent, and how many were saved by reuse or by a cascade."""
    sent = job.this_call.requests
    if job.cascade and job.cascade.first_stage != STUDENT:
        yield f"Sent {sent:,} to both models ({job.condition})."
    elif job.is_batch:
        yield f"Sent {sent:,} in batches ({job.condition.setup})."
    else:
        yield f"Sent {sent:,} ({job.condition})."
    if job.requests > sent:
        yield f"With earlier calls, that is {job.requests:,}."
    if job.repeated_requests:
        yield f"Another {job.repeated_requests:,} checked that the model is the same."
    if job.reused:
        yield f"Reused {counted(job.reused, 'answer')}."
    if job.cascade:
        yield _cascade_saving(job.cascade)


def _time_taken(job: JobResult) -> str:
    """Say how long this call took and at what rate, then the whole job's time and its forecast."""
    call = job.this_call
    took = f"It took {duration(call.spent_s)}"
    labelling_s = call.spent_s - call.checking_s
    if call.checking_s >= 1:
        took += f": {duration(call.checking_s)} for the check, and {duration(labelling_s)} to label"
    is_resumed = job.spent_s > call.spent_s
    rows = job.valid - job.reused if is_resumed else job.valid
    if labelling_s and rows:
        took += f", at {figure(rows / labelling_s)} rows a second"
        if job.reused and not is_resumed:
            took += ", with the reused answers"
    if is_resumed:
        took += f". With earlier calls, it took {duration(job.spent_s)}"
    if job.forecast_s and job.forecast_s >= _MIN_FORECAST_SHOWN_S:
        took += f". The forecast was {duration(job.forecast_s)}"
    return f"{took}."


def _what_tolerance_might_save(job: JobResult) -> Iterator[str]:
    """Yield for a long job how much of its time went to tokens that a label does not need."""
    if job.writing_share is None or job.spent_s < _LONG_JOB_S:
        return
    if job.writing_share < _MIN_WRITING_SHARE:  # as where a server sends each answer in one piece
        yield "With --tolerance 5%, shorter answers or a student might save time."
        return
    saving = duration(job.writing_share * job.spent_s)
    yield (
        f"With --tolerance 5%, shorter answers might save up to {saving}, and a student more. "
        f"That is a guess: one request spent {job.writing_share:.0%} of its time writing."
    )


def _shapes_tried(tried: dict[str, ShapeTrial]) -> Section:
    """Return the table of the shapes that `--tolerance` tried."""
    naming = [TextColumn("shape", str), TextColumn("result", lambda name: tried[name].status)]
    columns: list[TableColumn] = [
        ("speed-up", lambda name: number(tried[name].speedup)),
        ("changed", lambda name: share(tried[name].changed)),
        ("rows", lambda name: f"{tried[name].rows:,}" if tried[name].rows else None),
    ]
    notes = [f"{name}: {sentence(trial.reason)}" for name, trial in tried.items() if trial.reason]
    blocks: list[Block] = [table(list(tried), naming, columns)]
    blocks += [Paragraph(note, aside=True) for note in notes]
    return Section("Shapes tried", blocks, folded=False)


def _label_verdict(job: JobResult) -> Iterator[str]:
    """Yield in brief whether the labels can be trusted."""
    if job.exit_code:
        yield (
            f"Only {percent(job.valid_share)} of the rows with text have a valid answer, and "
            f"--min-valid asks for {percent(job.min_valid)}."
        )
    if job.reviewed:
        yield f"A reviewer's labels are kept on {counted(job.reviewed, 'row')}."
    if job.basis == "construction" and not job.changed_at_most:
        yield f"No shortcut that could change them was taken. {_HOW_RIGHT}"
    elif job.changed_at_most is None:
        yield _HOW_RIGHT
    else:
        against = f"those of {job.reference}" if job.check else "the model's own"
        yield f"Checked: at most {percent(job.changed_at_most)} differ from {against}."


def _next_step(job: JobResult) -> str:
    if job.output is None:
        return "`.to_pandas()` gives the rows."
    if job.is_limited:
        return (
            "If many are wrong, try a --prompt of your own. If not, the same command with "
            "--resume, and without --limit, labels the rest."
        )
    if job.worth_retrying:
        rows = counted(job.worth_retrying, "row")
        return f"The same command with --resume tries again for the {rows} whose failure may pass."
    if job.outcomes.keys() - {"valid", "no_text"}:
        return "The same request would fail again. Follow a remedy below, and add --resume."
    return f"Keep {job.journal} if the file will grow: --resume then asks only for new rows."


def _bound_lines(job: JobResult) -> Iterator[str]:
    """Yield what is known of changed labels, ending with the bound; or say why there is none."""
    check = job.check
    if check:
        yield from _check_lines(job, check)
    elif job.basis == "construction" and job.reference:
        how = ", and stopped after its label" * (job.condition.variant != job.reference.variant)
        yield f"None: each row was sent your own request{how}."
    elif job.changed_at_most is None:
        reason = _WHY_NOT_CHECKED[job.basis].format(reference=job.reference)
        not_checked = "The setup was not checked" if job.cascade else "Not checked"
        yield f"{not_checked}: {reason}."
    if job.cascade:
        yield from _cascade_bound_lines(job, job.cascade)
    elif job.changed_at_most is not None and check and not check.is_exact:
        bound = percent(job.changed_at_most)
        yield f"At most {bound} of the file's labels differ, with 95% confidence."


def _check_lines(job: JobResult, check: Comparison) -> Iterator[str]:
    """Yield what the comparison with the reference found."""
    if job.stands_in:
        yield "The baseline's server was not given, so this one was asked the baseline's task."
    if check.reference_failed:
        yield f"Left out {counted(check.reference_failed, 'row')} that the baseline failed."
    if check.unchecked_labels and not check.is_exact and not job.is_stopped:
        yield f"These labels are too rare to check one by one: {listed(check.unchecked_labels)}."
    for lost in check.lost_labels:
        yield f"The label {lost.label} is lost: {lost.lost} of its {lost.items} rows got another."
    if check.verdict == "inconclusive":
        for doubted in check.labels_in_doubt:
            if doubted.lost > 1:
                yield (
                    f"The label {doubted.label} may be lost: {doubted.lost} of its {doubted.items} "
                    "rows got another."
                )
    if check.share is None:
        return
    rows = counted(check.rows, "random row")
    if check.is_exact:
        rows = f"all {counted(check.rows, 'row')}"
    where = "In the tune on this file" if job.basis == "tune" else "In this file"
    changed = percent(max(check.share, 0))
    text = f"{where}, {changed} of {rows} got a different label from {job.reference}"
    if check.reference_noise:
        text += ", beyond those that vary by themselves"
    yield f"{text}."
    yield from noise_allowed_for(check)


def _remedy(check: Comparison) -> str:
    """Say what to do about a check that stopped the job."""
    limit = f"The tolerance is {percent(check.tolerance)}. "
    if check.verdict == "inconclusive" and not check.tolerance:
        limit += "No sample of rows can show that no label changes. "
    elif check.verdict == "inconclusive" and (check.at_most or 0) >= check.tolerance:
        limit += "The change is too near it to tell. "
    return (
        f"{limit}Tune on this file with --rows, raise --tolerance, or accept it with --no-verify."
    )


def _first_stage_name(cascade: CascadeResult) -> str:
    return "the student" if cascade.first_stage == STUDENT else cascade.first_stage


def _cascade_saving(cascade: CascadeResult) -> str:
    """Say how the rows were divided, and what that saved or cost."""
    name = _first_stage_name(cascade)
    if rows := cascade.first_stage_rows:
        line = (
            f"The first stage, {name}, labelled {counted(rows, 'row')} "
            f"({percent(rows / cascade.rows)}), which spared the model "
            f"{counted(cascade.requests_saved, 'request')}."
        )
    elif cascade.sample:
        line = f"The model labelled every row, as {name} differs from it too often."
    else:
        line = f"The model labelled every row, as {name} was of no use on these."
    if cascade.saved_s is None or abs(cascade.saved_s) < 1:
        return line
    how = "less" if cascade.saved_s > 0 else "longer"
    return f"{line} The job took {roughly(abs(cascade.saved_s))} {how} than without a cascade."


def _cascade_bound_lines(job: JobResult, cascade: CascadeResult) -> Iterator[str]:
    """Yield how far the first stage's labels are from the model's, ending with the bound."""
    sample = counted(cascade.sample, "random row")
    own = f"the rows that {_first_stage_name(cascade)} labelled"
    if not cascade.first_stage_rows:
        yield "The cascade changed no label."
    elif cascade.first_stage_differs is None or cascade.changed is None:
        yield f"A sample of {sample} does not show how many of {own} differ."
    elif cascade.first_stage_differs < _NEGLIGIBLE_SHARE:
        yield f"A sample of {sample} shows no sign that {own} differ from the model's labels."
    else:
        yield (
            f"By a sample of {sample}, about {percent(cascade.first_stage_differs)} of {own} "
            f"differ from the model's labels. That is {percent(cascade.changed)} of all rows."
        )
    bound = cascade.changed_at_most
    against = job.condition
    if job.changed_at_most is not None:
        bound = job.changed_at_most
        if job.check and job.reference:
            against = job.reference
    if bound:
        yield (
            f"At most {percent(bound)} of the file's labels differ from those of {against}, with "
            "95% confidence."
        )


def _left_empty(job: JobResult) -> Section:
    """Return the rows that have no label, by outcome, with the first cause and its remedy."""
    entries: list[Block] = []
    for example in job.examples:
        found = [Point("Cause", one_line(example.cause, _MAX_CAUSE_CHARS))]
        if example.remedy:
            found.append(Point("Remedy", example.remedy))
        title = f"{example.outcome}: {counted(job.outcomes[example.outcome], 'row')}"
        entries.append(Entry(title, [f"The first is row {example.row:,}."], points=found))
    return Section("Left empty", entries, folded=False)


def _label_counts(job: JobResult, field: str, brief: bool) -> Section:
    """Return the table of a field's labels, with the share of each that a cascade lost."""
    lost = {}
    intervals = {}
    if job.cascade:
        lost = job.cascade.label_loss.get(field, {})
        intervals = job.cascade.label_loss_ci.get(field, {})
    counts = job.tags.get(field) or job.labels[field]
    rows = list(islice(counts, _MAX_LABELS_SHOWN if brief else None))
    rows += [
        label
        for label in counts
        if label not in rows and (lost.get(label) or 0) >= _NOTABLE_LOSS_SHARE
    ]
    columns: list[TableColumn] = [
        ("rows", lambda label: f"{counts[label]:,}"),
        ("share", lambda label: percent(counts[label] / job.valid)),
        ("lost", lambda label: share_span(intervals.get(label))),
    ]
    blocks: list[Block] = [table(rows, [TextColumn(field, str)], columns)]
    if lost:
        note = "Lost: of the rows that the model would give this label, how many got another."
        blocks.append(Paragraph(f"{note} It is a 95% interval.", aside=True))
    if more := len(counts) - len(rows):
        blocks.append(Paragraph(f"And {more:,} more; --json has them all.", aside=True))
    return Section("Tag counts" if field in job.tags else "Label counts", blocks, folded=False)


def labelling_json(job: JobResult) -> Any:
    """Return a job's summary as the data that `--json` prints."""
    found = job.check
    check = {
        "basis": job.basis,
        "verdict": found and _JOB_VERDICTS[found.verdict],
        "reference": job.reference,
        "stands_in": job.stands_in,
        "tolerance": found and found.tolerance,
        "is_exact": bool(found and found.is_exact),
        "lost_labels": found.lost_labels if found else [],
        "labels_in_doubt": found.labels_in_doubt if found and found.verdict != "fail" else [],
        **comparison_keys(found),
    }
    keys = {
        **fields_except(
            job, "reviewed_as", "written", "settings", "spent", "basis", "reference", "stands_in"
        ),
        **fields_except(job.spent),
        "check": check,
        "tried": [
            {"variant": name, **fields_except(trial, "form")} for name, trial in job.tried.items()
        ],
        "changed_at_most": job.changed_at_most,
    }
    return view(keys, job.settings)


def dry_run_document(run: DryRun, *, brief: bool) -> Document:
    """Build the summary of what a job would send and cost."""
    found = run.estimate
    headline = f"Dry run: {counted(run.rows, 'row')} need {counted(found.requests, 'request')}"
    if run.estimated_cost is not None:
        headline += f", for about {figure(run.estimated_cost)} {IN_YOUR_CURRENCY}"
    prompts = counted(found.distinct, "distinct prompt")
    rows = f"They have {prompts}, of which {found.answered:,} are answered already."
    tokens = "Unknown, as no preflight has counted any."
    if found.prompt_tokens is not None:
        tokens = (
            f"About {found.prompt_tokens:,} in and {found.output_tokens:,} out. The second figure "
            "is from two answers, so it is rough if their length varies."
        )
    lead = points(
        ("Rows", [rows]),
        ("Tokens", [tokens]),
        ("Cost", [*_estimated_costs(run)]),
        *(("Warning", [sentence(warning)]) for warning in run.warnings),
        (
            "Sent",
            ["Only a few test requests. Nothing is written.", *spent_sentences(run.spent)],
        ),
    )
    return Document(
        "evalkit label", [SIMULATED] if run.simulated else [], Opening(headline, "plain", lead)
    )


def _estimated_costs(run: DryRun) -> Iterator[str]:
    """Yield a dry run's cost with and without batches, and what it leaves out."""
    found = run.estimate
    if found.cost_without_batch is None or found.cost_with_batch is None:
        yield "Unknown." if run.is_priced else "Give --price IN,OUT for an estimate."
        return
    usual, in_batches = map(figure, (found.cost_without_batch, found.cost_with_batch))
    yield f"About {usual}, or {in_batches} with --batch."
    yield "That includes the requests that test the server and the model."
    if run.may_cost_less:
        yield "That is before any saving by a search or a cascade."
    if run.may_cost_more:
        yield "The check of the setup adds 120 requests or more."


def dry_run_json(run: DryRun) -> Any:
    """Return a dry run as the data that `--json` prints."""
    own = {"simulated": run.simulated, "rows": run.rows, "estimated_cost": run.estimated_cost}
    return own | fields_except(run.estimate) | {"cost": run.spent.cost, "warnings": run.warnings}
