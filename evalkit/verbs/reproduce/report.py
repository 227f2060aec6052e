"""Render a reproduction as a document and as JSON."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from evalkit.analysis.finding import by_urgency
from evalkit.analysis.findings.caveats import finding_caveats, speed_doubts
from evalkit.analysis.words import EXAMPLE_QUEUE
from evalkit.render.document import (
    SIMULATED,
    Bullets,
    Document,
    Opening,
    Section,
    TableColumn,
    TextColumn,
    Tone,
    points,
    verdict_table,
)
from evalkit.render.json import Keys, fields_except, view
from evalkit.render.sections import finding_sections
from evalkit.text import counted, duration, figure, percent, sentence
from evalkit.verbs.gate.report import (
    WITHOUT_LONG_ROWS,
    gate_json,
    gate_notes,
    gate_reason,
    gate_sections,
    label_sentences,
    statistics_sentences,
    why_undecided,
)
from evalkit.verbs.race.opening import tested_on
from evalkit.verbs.race.report import failure_sections
from evalkit.verbs.race.tables import pass_count_sections
from evalkit.verbs.reproduce.claims import Claim
from evalkit.verbs.reproduce.result import Part, Reproduction

# By verdict: the headline for real servers, and that for the simulator.
_HEADLINES = {
    "reproduced": ("Reproduced: {}", "The simulation matches {}"),
    "not_reproduced": ("Not reproduced: {}", "The simulation does not match {}"),
    "inconclusive": ("Inconclusive: {}", "The simulation may match {}"),
}
_TONES: dict[str, Tone] = {"reproduced": "good", "not_reproduced": "bad", "inconclusive": "unsure"}
_ACCURACY_WORDS = {"holds": "is within", "fails": "is over", "undecided": "may be over"}
_OTHER_OUTCOMES = {
    "explained": "differ only by invalid replies",
    "fails": "failed",
    "not_measured": "could not be measured",
    "undecided": "undecided",
}
_CLAIM_WORDS = {
    "speedup": "speed-up",
    "accuracy_loss": "loss of accuracy",
    "items": "count of items",
    "identical_replies": "count of identical replies",
    "identical_labels": "count of identical labels",
    "right": "count of right answers",
}
_SHARE_KINDS = ("validity", "agreement", "accuracy_loss", "accuracy", "stability")


def _opening(result: Reproduction) -> Opening:
    """Build the opening of a reproduction's report."""
    doubts = []
    if result.speed:
        conditions = [figures.condition for figures in result.measured.conditions]
        doubts = speed_doubts([*finding_caveats(result.measured.findings, conditions)])
    tone = _TONES[result.verdict]
    differences = [*_deviation_sentences(result)]
    has_caveats = result.simulated or differences or doubts
    if tone == "good" and has_caveats:
        tone = "unsure"
    statistics: list[str] = []
    notes: list[str] = []
    if result.gate:
        statistics += statistics_sentences(result.gate)
        notes += gate_notes(result.gate)
    if_real, if_simulated = _HEADLINES[result.verdict]
    headline = if_simulated if result.simulated else if_real
    headline = headline.format(result.original)
    if result.verdict != "reproduced" and (limits := _limits_of_the_test(result)):
        headline = f"{sentence(limits)} {headline}"
        tone = "unsure"
    return Opening(
        headline,
        tone,
        points(
            ("Not the same", differences),
            ("Study", [*_table_sentences(result)]),
            ("Labels", [*_label_sentences(result), *_item_by_item_sentences(result)]),
            ("Speed", [*_speed_sentences(result), *doubts]),
            ("Time", [*_queue_time_sentence(result)]),
            ("Undecided", [*_why_undecided(result)]),
        ),
        points(
            ("Statistics", statistics),
            ("Tested on", [*tested_on(result.measured), f"The new run is in {result.run}."]),
            ("Notes", [*notes, *_other_notes(result)]),
        ),
    )


def _limits_of_the_test(result: Reproduction) -> str:
    """Return a clause that says so if the model is another, or most claims were not measured."""
    clauses = ["this ran on another model"] if result.other_models else []
    claims = result.claims
    measured = sum(claim.verdict != "not_measured" for claim in claims)
    if 2 * measured < len(claims):
        clauses.append(f"{measured:,} of {counted(len(claims), 'claim')} could be measured")
    return ", and ".join(clauses)


def _table_sentences(result: Reproduction) -> Iterator[str]:
    """Yield sentences on whether a study's own answers give its published counts."""
    if not result.table:
        return
    first, *failed = _part_sentences(result.table)
    yield f"Against the study's own answers, {first}"
    yield from failed
    if any(claim.invalid for claim in result.table.claims):
        invalid = sum(
            (f.attempted or 0) - (f.valid or 0) for f in result.measured.classified if f.recorded
        )
        yield (
            f"Of its replies, {invalid:,} do not fit the schema, so they get no label here. "
            "The study may have counted them, which would explain those differences."
        )


def _item_by_item_sentences(result: Reproduction) -> Iterator[str]:
    """Yield how often each live backend gives a study's own answer to an item."""
    for figures in result.measured.classified if result.table else ():
        if not figures.recorded and (same := figures.agreement):
            items = counted(same.same + same.different + same.missing, "item")
            yield f"{figures.backend} gives the study's usual answer to {same.same:,} of {items}."
    if result.table and not result.labels:
        yield "No backend was given. Add --backend to compare yours with the study, item by item."


def _speed_sentences(result: Reproduction) -> Iterator[str]:
    """Yield sentences on the claims about speed; for a tune, on its one speed-up."""
    if not result.since_the_tune or not result.speed:
        yield from _part_sentences(result.speed)
        return
    speedup, *rates = result.speed.claims
    if speedup.measured is None:
        yield "The speed-up could not be measured."
    else:
        holds = "holds" if speedup.verdict == "holds" else "does not hold"
        now = _format_value(speedup, speedup.measured)
        was = _format_value(speedup, speedup.published)
        yield (
            f"The speed-up {holds}: {_subject(speedup)} is {now} times as fast as the baseline, "
            f"against {was} in the tune."
        )
    yield from _failed_claim_sentences(rates)
    if result.since_the_tune.without_long_rows:
        yield WITHOUT_LONG_ROWS


def _label_sentences(result: Reproduction) -> Iterator[str]:
    """Yield sentences on the labels; for a tune, against the baseline and against the tune's."""
    if not (since := result.since_the_tune):
        if result.gate:
            yield from label_sentences(result.gate)
        else:
            yield from _part_sentences(result.labels)
        return
    assert result.labels
    if result.gate:
        yield from label_sentences(result.gate, "a different label from the baseline's")
    for claim in result.labels.claims:
        loss = _format_value(claim, claim.measured)
        yield (
            f"The winner loses {loss} in accuracy against the baseline, "
            f"which {_ACCURACY_WORDS[claim.verdict]} the tune's tolerance."
        )
    changed = f"{len(since.changed):,} of {counted(since.items, 'row')}"
    if since.verdict == "fail":
        yield f"But these servers do not answer as the tune's did: {changed} have another label."
    else:
        yield f"Since the tune, the winner's own label has changed on {changed}."


def _part_sentences(part: Part | None) -> Iterator[str]:
    """Yield the reason for a part's verdict, and its first two failed claims."""
    if part:
        yield _part_reason(part)
        yield from _failed_claim_sentences(part.claims)


def _failed_claim_sentences(claims: list[Claim]) -> Iterator[str]:
    """Yield a sentence for each of the first two claims that failed."""
    for claim in [claim for claim in claims if claim.verdict == "fails"][:2]:
        was = _format_value(claim, claim.published)
        now = _format_value(claim, claim.measured)
        yield f"The {_kind_in_words(claim)} of {_subject(claim)} is {now}, not {was}."


def _queue_time_sentence(result: Reproduction) -> Iterator[str]:
    """Yield how long a queue takes with the fastest classification condition measured, if any."""
    best = max(result.measured.classified, key=lambda figures: figures.rate, default=None)
    if best and best.rate:
        time = duration(EXAMPLE_QUEUE / best.rate)
        yield f"{EXAMPLE_QUEUE:,} such items take {time} here ({best.condition})."


def _why_undecided(result: Reproduction) -> Iterator[str]:
    """Yield why the labels have no verdict, or that there was nothing to check."""
    if not _parts(result):
        yield _reason(result)
    elif result.labels and result.gate and result.labels.verdict == "inconclusive":
        yield from [*why_undecided(result.gate)] or [_part_reason(result.labels)]


def _parts(result: Reproduction) -> dict[str, Part]:
    """Return the parts that were checked, labels and speed, by their titles."""
    return {
        name: part
        for name, part in (
            ("Study", result.table),
            ("Labels", result.labels),
            ("Speed", result.speed),
        )
        if part
    }


def _reason(result: Reproduction) -> str:
    """Explain a reproduction's verdict, part by part."""
    if result.since_the_tune:
        return " ".join([*_label_sentences(result), *_speed_sentences(result)])
    reasons = (f"{name}: {_part_reason(part)}" for name, part in _parts(result).items())
    return " ".join(reasons) or "There is no claim to check."


def _part_reason(part: Part) -> str:
    """Explain a part's verdict, by its gate or by a count of the claims that held."""
    if part.gate and (part.gate.verdict, part.verdict) == ("pass", "inconclusive"):
        return "Labels hold where measured, but some setups were not measured."
    if part.gate:
        return gate_reason(part.gate)
    tally = Counter[str](claim.verdict for claim in part.claims)
    text = f"{tally['holds']} of {counted(tally.total(), 'claim')} held"
    for verdict, words in _OTHER_OUTCOMES.items():
        if tally[verdict]:
            text += f", {tally[verdict]} {words}"
    return text + "."


def _deviation_sentences(result: Reproduction) -> Iterator[str]:
    """Yield a sentence for each way in which the rerun's protocol differs from the original's."""
    if result.stand_in_panel:
        yield (
            f"The study's items are not public: the shipped panel {result.stand_in_panel} stands "
            "in for the original."
        )
    for key, was, now in [*result.other_models, *result.deviations]:
        yield f"Unlike the original, {key} was {now}, not {was}."


def _other_notes(result: Reproduction) -> Iterator[str]:
    """Yield sentences on what was verified, and on what was not rerun or compared."""
    if result.models_not_rerun:
        yield f"Figures for {', '.join(result.models_not_rerun)} are not rerun."
    if not result.study:
        covered = "its panel and its answers" if result.sealed else "its panel, and cover no answer"
        yield f"The original's digests match {covered}. Its answers were scored again."
    if not result.same_hardware and not result.table:
        compared = "Only ratios were" if result.speed else "With one setup, speed was not"
        yield f"{compared} compared; --same-hardware also compares absolute rates."


def _kind_in_words(claim: Claim) -> str:
    return _CLAIM_WORDS.get(claim.kind, claim.kind)


def _subject(claim: Claim) -> str:
    """Name the condition or the comparison that a claim is about."""
    first = claim.about[0]
    last = claim.about[-1].condition
    text = first.condition.backend if first.condition.is_recorded else str(first.condition)
    if first.workload:
        text += f", {first.workload}"
    if claim.kind == "ranking":
        return f"{text} leads {last.backend}"
    if claim.kind == "scaling":
        return f"{text} to {last.concurrency}"
    return text


def _format_value(claim: Claim, value: float | str | None) -> str:
    """Format a claim's published or measured value."""
    if value is None or isinstance(value, str):
        return value or ""
    if claim.kind in _SHARE_KINDS:
        return percent(value)
    if isinstance(value, int):
        return f"{value:,}"
    return figure(value)


def reproduction_document(result: Reproduction, *, brief: bool) -> Document:
    """Build the document of a reproduction."""
    banners = []
    if result.simulated:
        banners.append(f"{SIMULATED} This tests the instrument and reproduces nothing.")
    if result.study:
        banners.append(f"Published figures: {result.study.credit}")
    opening = _opening(result)
    return Document(
        title=f"evalkit reproduce: {result.original}",
        banners=banners,
        opening=opening,
        sections=[*_sections(result, brief), *opening.detail_sections()],
        last_line="--full gives every claim and finding." if brief else None,
    )


def _sections(result: Reproduction, brief: bool) -> Iterator[Section]:
    """Yield the findings, the table of claims, and the gate's sections if there is a gate."""
    yield from finding_sections(result.measured.findings, (), brief=brief)
    columns: list[TableColumn] = [
        TextColumn("claim", _kind_in_words),
        ("published" if result.study else "original", lambda c: _format_value(c, c.published)),
        ("measured", lambda c: _format_value(c, c.measured)),
        ("invalid", lambda c: c.invalid and f"{c.invalid:,}"),
    ]
    if claims := [claim for claim in result.claims if not brief or claim.verdict != "holds"]:
        rows = verdict_table(claims, [TextColumn("about", _subject)], _claim_verdict, columns)
        title = "Claims"
        if brief:
            title += " that differ" if result.table else " that failed or were not measured"
        yield Section(title, [rows], folded=False)
    if result.table and not brief:
        yield from pass_count_sections(result.measured)
        yield from failure_sections(result.measured)
    if result.gate:
        yield from gate_sections(result.gate, brief)
    if result.since_the_tune and (changes := result.since_the_tune.differences):
        yield Section("What differs from the tune", [Bullets([*map(str, changes)])], folded=False)


def _claim_verdict(claim: Claim) -> tuple[str, Tone]:
    tones: dict[str, Tone] = {"holds": "good", "explained": "plain", "fails": "bad"}
    return claim.verdict.replace("_", " "), tones.get(claim.verdict, "unsure")


def reproduction_json(result: Reproduction) -> Any:
    """Return a reproduction as the data that `--json` prints."""

    def part_keys(part: Part | None) -> Keys | None:
        return {"verdict": part.verdict, "reason": _part_reason(part)} if part else None

    keys = {
        "verdict": result.verdict,
        "reason": _reason(result),
        **fields_except(
            result,
            "measured",
            "same_hardware",
            "sealed",
            "deviations",
            "other_models",
            "stand_in_panel",
            "models_not_rerun",
        ),
        "claims": [
            {"kind": claim.kind, "subject": _subject(claim)} | fields_except(claim, "about")
            for claim in result.claims
        ],
        "notes": [*_deviation_sentences(result), *_other_notes(result)],
        "findings": by_urgency(result.measured.findings),
        "labels": part_keys(result.labels),
        "speed": part_keys(result.speed),
        "table": part_keys(result.table),
        "gate": result.gate and gate_json(result.gate),
        "since_the_tune": result.since_the_tune and gate_json(result.since_the_tune),
    }
    return view(keys)
