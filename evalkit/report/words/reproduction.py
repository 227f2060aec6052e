"""A reproduction's verdict in words."""

from collections import Counter
from collections.abc import Iterator

from evalkit.analysis.studies.claims import Claim
from evalkit.analysis.studies.reproduction import Part, Reproduction
from evalkit.report.document import Opening, Tone, points
from evalkit.report.words import gate
from evalkit.report.words.opening import tested_on
from evalkit.text import counted, figure, percent

_HEADLINES = {
    "reproduced": ("Reproduced: {}", "The simulation matches {}"),
    "not_reproduced": ("Not reproduced: {}", "The simulation does not match {}"),
    "inconclusive": ("Inconclusive: {}", "The simulation may match {}"),
}
_TONES: dict[str, Tone] = {"reproduced": "good", "not_reproduced": "bad", "inconclusive": "unsure"}
_TUNED_LABELS = {
    "pass": "The winner keeps the baseline's labels.",
    "fail": "The winner does not keep the baseline's labels.",
    "inconclusive": "It is not shown that the winner keeps the baseline's labels.",
}
_TUNED_ACCURACY = {"holds": "is within", "fails": "is over", "undecided": "may be over"}
CLAIMS = {"speedup": "speed-up", "accuracy_loss": "loss of accuracy"}


def reproduction_opening(result: Reproduction) -> Opening:
    """Build the opening of a reproduction's report."""
    tone = _TONES[result.verdict]
    if tone == "good" and (result.simulated or result.deviations or result.stand_in_panel):
        tone = "unsure"
    if_real, if_simulated = _HEADLINES[result.verdict]
    return Opening(
        (if_simulated if result.simulated else if_real).format(result.original),
        tone,
        points(
            ("Speed", [*_speed(result)]),
            ("Labels", [*_labels(result)]),
            ("Tested on", [*tested_on(result.measured), f"The new run is in {result.run}."]),
            ("How sure", [*_how_sure(result)]),
        ),
    )


def _speed(result: Reproduction) -> Iterator[str]:
    """Yield sentences on the claims about speed; for a tune, on its one speed-up."""
    if not result.since_the_tune or not result.speed:
        yield from (*_about(result.speed), *_fastest(result))
        return
    speedup, *rates = result.speed.claims
    if speedup.measured is None:
        yield "The speed-up could not be measured."
    else:
        holds = "holds" if speedup.verdict == "holds" else "does not hold"
        now, was = shown(speedup, speedup.measured), shown(speedup, speedup.published)
        yield (
            f"The speed-up {holds}: {subject(speedup)} is {now} times as fast as the baseline, "
            f"against {was} in the tune."
        )
    yield from _failed(rates)


def _labels(result: Reproduction) -> Iterator[str]:
    """Yield sentences on the labels; for a tune, against the baseline and against the tune's."""
    if not (since := result.since_the_tune):
        yield from gate.labels(result.gate) if result.gate else _about(result.labels)
        return
    if result.gate:
        yield _TUNED_LABELS[result.gate.verdict]
        yield from gate.labels(result.gate)
    for claim in result.labels.claims if result.labels else ():
        yield (
            f"The winner loses {shown(claim, claim.measured)} in accuracy against the baseline, "
            f"which {_TUNED_ACCURACY[claim.verdict]} the tune's tolerance."
        )
    changed = f"{len(since.changed):,} of {counted(since.items, 'row')}"
    if since.verdict == "fail":
        yield f"But these servers do not answer as the tune's did: {changed} have another label."
    else:
        yield f"Since the tune, the winner's own label has changed on {changed}."


def _about(part: Part | None) -> Iterator[str]:
    """Yield the reason for a part's verdict, and its first two failed claims."""
    if part:
        yield part_reason(part)
        yield from _failed(part.claims)


def _failed(claims: list[Claim]) -> Iterator[str]:
    for claim in [claim for claim in claims if claim.verdict == "fails"][:2]:
        was, now = shown(claim, claim.published), shown(claim, claim.measured)
        yield f"The {CLAIMS.get(claim.kind, claim.kind)} of {subject(claim)} is {now}, not {was}."


def _fastest(result: Reproduction) -> Iterator[str]:
    """Yield a sentence that names the fastest classification condition measured, if any."""
    if best := max(result.measured.classified, key=lambda figures: figures.rate, default=None):
        yield f"The fastest here is {best.condition}, with {figure(best.rate)} items a second."


def _how_sure(result: Reproduction) -> Iterator[str]:
    """Yield sentences on how certain a reproduction's verdict is, and then its notes."""
    if not _parts(result):
        yield reason(result)
    elif result.labels and result.gate and result.labels.verdict == "inconclusive":
        yield part_reason(result.labels)
    elif result.gate:
        yield from gate.how_sure(result.gate)
    yield from notes(result)


def _parts(result: Reproduction) -> dict[str, Part]:
    """Return the parts that were checked, labels and speed, by their titles."""
    return {
        name: part for name, part in (("Labels", result.labels), ("Speed", result.speed)) if part
    }


def reason(result: Reproduction) -> str:
    """Explain a reproduction's verdict, part by part."""
    if result.since_the_tune:
        return " ".join([*_labels(result), *_speed(result)])
    reasons = (f"{name}: {part_reason(part)}" for name, part in _parts(result).items())
    return " ".join(reasons) or "There is no claim to check."


def part_reason(part: Part) -> str:
    """Explain a part's verdict, by its gate or by a count of the claims that held."""
    if part.gate and (part.gate.verdict, part.verdict) == ("pass", "inconclusive"):
        return "Labels hold where measured, but some conditions were not."
    if part.gate:
        return gate.reason(part.gate)
    tally = Counter(claim.verdict for claim in part.claims)
    text = f"{tally['holds']} of {counted(tally.total(), 'claim')} held"
    text += f", {tally['fails']} failed" if tally["fails"] else ""
    text += f", {tally['not_measured']} could not be measured" if tally["not_measured"] else ""
    text += f", {tally['undecided']} undecided" if tally["undecided"] else ""
    return text + "."


def notes(result: Reproduction) -> Iterator[str]:
    """Yield sentences on how the rerun differs from the original, and what was verified."""
    if result.stand_in_panel:
        yield (
            f"The study's items are not public: the shipped panel {result.stand_in_panel} stands "
            "in for the original."
        )
    if result.models_not_rerun:
        yield f"Figures for {', '.join(result.models_not_rerun)} are not rerun."
    if not result.study:
        covered = "its panel and its answers" if result.sealed else "its panel, and cover no answer"
        yield f"The original's digests match {covered}. Its answers were scored again."
    for deviation in result.deviations:
        was, now = deviation.original, deviation.rerun
        yield f"Unlike the original, {deviation.key} was {now}, not {was}."
    if not result.same_hardware:
        compared = (
            "Only ratios were" if result.speed else "One condition has no ratio, so speed was not"
        )
        yield f"{compared} compared; --same-hardware also compares absolute rates."


def subject(claim: Claim) -> str:
    """Name the condition or the comparison that a claim is about."""
    (first, workload), (last, _) = claim.about[0], claim.about[-1]
    text = f"{first}, {workload}" if workload else str(first)
    if claim.kind == "ranking":
        return f"{text} leads {last.backend}"
    return f"{text} to {last.concurrency}" if claim.kind == "scaling" else text


def shown(claim: Claim, value: float | str | None) -> str:
    """Format a claim's published or measured value."""
    if value is None or isinstance(value, str):
        return value or ""
    return (
        percent(value)
        if claim.kind in ("validity", "agreement", "accuracy_loss")
        else figure(value)
    )
