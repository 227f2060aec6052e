"""Check an original's claims on speed and labels against the figures of a rerun.

The claims are derived from the original's `Analysis`. `analyse_study` builds one from a study's
published rows.
"""

from collections.abc import Iterator, Sequence
from itertools import combinations
from statistics import fmean
from typing import Literal, NamedTuple

import msgspec

from evalkit.analysis.answers import AnswerTable
from evalkit.analysis.decision import Analysis, BackendSummary, Limits, StudySummary
from evalkit.analysis.figures import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.scaling import TOO_CLOSE_SHARE, ratio_between, scaling_step
from evalkit.analysis.statistics import Agreement
from evalkit.store.manifest import Identity
from evalkit.store.race import Condition, Load
from evalkit.store.study import PublishedRow, Study, StudyBackend
from evalkit.task.answers import Field
from evalkit.task.decode import decode_name
from evalkit.task.variant import DEFAULT_VARIANT
from evalkit.verbs.decode.result import assess_decode, length_name
from evalkit.verbs.race.result import assess

UNNAMED_MODEL = "model not named"
MAX_SHARE_DROP = 0.05  # in the share of valid answers, or of agreeing labels


class Subject(NamedTuple):
    """A condition that a claim is about, with its prompt length in words, or its stratum."""

    condition: Condition
    workload: str | None = None


class Claim(msgspec.Struct, kw_only=True):
    """A published result, the corresponding measured value, and whether it holds."""

    kind: str
    about: list[Subject]  # the original's; a ranking and a stretch of scaling have two
    published: float | str | None
    measured: float | str | None
    verdict: Literal["holds", "explained", "fails", "undecided", "not_measured"]
    invalid: int | None = None  # the replies, or the items with any, that explain a difference


def claim_of(
    kind: str,
    about: list[Subject],
    published: float | str,
    measured: float | str | None,
    holds: bool,
) -> Claim:
    """Return a claim with its verdict: not measured if `measured` is None, else by `holds`."""
    claim = Claim(kind=kind, about=about, published=published, measured=measured, verdict="fails")
    if measured is None:
        claim.verdict = "not_measured"
    elif holds:
        claim.verdict = "holds"
    return claim


def _subjects(*about: Figures) -> list[Subject]:
    return [Subject(f.condition, f.workload if _prompt_length(f) else None) for f in about]


def _tolerance_claim(
    kind: str, about: list[Figures], published: float, got: float | None, tolerance: float
) -> Claim:
    """Return a claim that holds if the measured value is within a relative tolerance."""
    holds = abs((got or 0) / published - 1) <= tolerance
    return claim_of(kind, _subjects(*about), published, got, holds)


def _prompt_length(figures: Figures) -> int | None:
    return figures.prompt_tokens if isinstance(figures, DecodeFigures) else None


class Claims:
    """The claims that an original analysis makes, checked against a new measurement."""

    def __init__(self, published: Analysis, measured: Analysis, tolerance: float) -> None:
        self._published = published
        self._measured = measured
        self._tolerance = tolerance

    def all(self, *, same_hardware: bool) -> list[Claim]:
        """Return every claim with its verdict. Absolute rates count only on the same hardware."""
        claims = [
            *self._ranking_claims(),
            *self._speedup_claims(),
            *self._scaling_claims(),
            *self._label_claims(),
        ]
        for figures in self._published.conditions:
            if same_hardware and figures.rate:
                got = self._measured_rate(figures)
                claims.append(
                    _tolerance_claim("rate", [figures], figures.rate, got, self._tolerance)
                )
        return claims

    def _counterpart(self, figures: Figures) -> Figures | None:
        """Find the measured condition for a published one. Without a prompt length, any matches."""
        matches = (
            other
            for other in self._measured.conditions
            if (other.backend, other.condition.load) == (figures.backend, figures.condition.load)
            and _prompt_length(figures) in (None, _prompt_length(other))
            and (
                isinstance(figures, DecodeFigures)
                or figures.condition.variant == other.condition.variant
            )
        )
        return next(matches, None)

    def _measured_rate(self, figures: Figures) -> float | None:
        counterpart = self._counterpart(figures)
        return counterpart.rate if counterpart else None

    def _measured_ratio(self, a: Figures, b: Figures) -> float | None:
        above = self._measured_rate(a)
        below = self._measured_rate(b)
        if above is None or not below:
            return None
        return above / below

    def _allowing_for_noise(self, claim: Claim, a: Figures, b: Figures) -> Claim:
        """Leave a failed claim on a ratio of rates undecided if its two intervals overlap."""
        first = self._counterpart(a)
        second = self._counterpart(b)
        if claim.verdict == "fails" and first and second:
            ratios = ratio_between(a, b), ratio_between(first, second)
            spans = [ratio.interval or (ratio.value or 0, ratio.value or 0) for ratio in ratios]
            if 0 < max(low for low, _ in spans) <= min(high for _, high in spans):
                claim.verdict = "undecided"
        return claim

    def _ranking_claims(self) -> Iterator[Claim]:
        """Yield a claim for each clear lead of one backend over another at the same load."""
        for pair in combinations(self._published.conditions, 2):
            fast, slow = sorted(pair, key=lambda figures: -(figures.rate or 0))
            same_load = fast.condition.on(slow.backend) == slow.condition
            if (
                same_load
                and slow.rate
                and (lead := (fast.rate or 0) / slow.rate) > 1 + TOO_CLOSE_SHARE
            ):
                ratio = self._measured_ratio(fast, slow)
                claim = claim_of("ranking", _subjects(fast, slow), lead, ratio, (ratio or 0) > 1)
                yield self._allowing_for_noise(claim, fast, slow)

    def _speedup_claims(self) -> Iterator[Claim]:
        """Yield a claim for each published condition's speedup over its baseline."""
        baselines: dict[str, Figures] = {}
        for figures in self._published.conditions:
            # A decode run has a baseline for each prompt length.
            variant = figures.condition.variant if isinstance(figures, DecodeFigures) else ""
            baseline = baselines.setdefault(variant, figures)
            if figures is not baseline and figures.rate and baseline.rate:
                speedup = figures.rate / baseline.rate
                if isinstance(figures, ClassificationFigures) and figures.speedup:
                    speedup = figures.speedup
                got = self._measured_ratio(figures, baseline)
                claim = _tolerance_claim("speedup", [figures], speedup, got, self._tolerance)
                yield self._allowing_for_noise(claim, figures, baseline)

    def _scaling_claims(self) -> Iterator[Claim]:
        """Yield a claim for each range of concurrency over which a setup scaled or queued."""
        for series in self._published.scaling:
            levels = {
                figures.concurrency: figures
                for figures in self._published.conditions
                if figures.condition.setup == series.setup
            }
            for kind, low, high in series.stretches():
                if kind in ("queueing", "scales"):
                    yield self._scaling_claim(kind, levels[low], levels[high])

    def _scaling_claim(self, kind: str, low: Figures, high: Figures) -> Claim:
        """Return the claim that going from `low` to `high` concurrency behaves as `kind` says."""
        first = self._counterpart(low)
        second = self._counterpart(high)
        got = None
        if first and second:
            got = scaling_step(first, second).kind
        # A gain that was only just enough to count as scaling may now fall just short.
        gain = self._measured_ratio(high, low) or 0
        stated = (high.rate or 0) / (low.rate or 1)
        nearly = kind == "scales" and got == "slows" and gain >= stated * (1 - self._tolerance)
        measured = None if got == "client_bound" else got
        claim = claim_of("scaling", _subjects(low, high), kind, measured, got == kind or nearly)
        return self._allowing_for_noise(claim, high, low)

    def _label_claims(self) -> Iterator[Claim]:
        """Yield claims for each condition's share of valid answers and of agreeing labels."""
        published = self._published.classified
        measured = self._measured.classified
        same_baseline = (
            bool(published and measured) and self._counterpart(published[0]) is measured[0]
        )
        for figures in published:
            valid = agreed = None
            got = self._counterpart(figures)
            if isinstance(got, ClassificationFigures):
                valid = got.valid_share
                if got.agreement and same_baseline:
                    agreed = got.agreement.share
            shares = [("validity", figures.valid_share, valid)]
            if figures.agreement and figures is not published[0]:
                shares.append(("agreement", figures.agreement.share, agreed))
            for kind, stated, share in shares:
                if stated is not None:
                    holds = round(stated - (share or 0), 9) <= MAX_SHARE_DROP
                    yield claim_of(kind, _subjects(figures), stated, share, holds)


def analyse_study(
    study: Study, limits: Limits, rows: Sequence[PublishedRow] | None = None
) -> Analysis:
    """Analyse a study's published rows, or only the given `rows`."""
    about = study.description
    rows = rows or study.rows
    names = list(dict.fromkeys(row.backend for row in rows))
    models = list(dict.fromkeys(row.model for row in rows))
    ordered = sorted(
        rows,
        key=lambda row: (
            names.index(row.backend),
            models.index(row.model),
            row.prompt_tokens or 0,
            row.concurrency,
        ),
    )
    conditions: list[Figures] = []
    for row in ordered:
        figures: Figures
        if about.kind == "decode":
            figures = _decode_figures(row)
        else:
            figures = _classification_figures(row, about.items, ordered[0])
        figures.published = True
        figures.pass_rates = {1: figures.rate or 0.0}
        figures.ttft_p50_s = row.ttft_p50_s
        figures.gpu_gib = row.gpu_gib
        figures.output_tokens_per_s = row.output_tokens_per_s
        figures.cached_share = row.cached_share
        figures.draft_acceptance = about.backends.get(row.backend, StudyBackend()).draft_acceptance
        conditions.append(figures)
    report = Analysis(
        kind="decode" if about.kind == "decode" else "classification",
        published=True,
        conditions=conditions,
        backends=[_backend_summary(study, name, conditions) for name in names],
        study=study_summary(study),
    )
    if about.kind == "decode":
        return assess_decode(report, limits, {})
    return assess(report, limits, {}, _tables_from_counts(report.classified))


def study_summary(study: Study) -> StudySummary:
    """Describe a study for a report."""
    about = study.description
    return StudySummary(
        name=study.name,
        credit=about.credit,
        hardware=about.hardware,
        protocol=about.protocol,
        data=about.data,
    )


def _tables_from_counts(
    conditions: Sequence[ClassificationFigures],
) -> dict[Condition, AnswerTable]:
    """Build synthetic answer tables that have the published counts of same and changed labels."""
    tables = {}
    for figures in conditions:
        counts = figures.agreement
        if figures is conditions[0]:
            counts = Agreement(same=figures.attempted or 1, different=0, missing=0)
        if counts:
            labels = [*["same"] * counts.same, *["other"] * counts.different]
            answers = {str(row): [{"label": label}] for row, label in enumerate(labels)}
            tables[figures.condition] = AnswerTable(figures.condition, [Field("label")], answers)
    return tables


def _classification_figures(
    row: PublishedRow, items: int | None, baseline: PublishedRow
) -> ClassificationFigures:
    """Convert a published row to figures, with its agreement with the baseline's labels."""
    rate = row.requests_per_s or 0.0
    figures = ClassificationFigures(
        condition=Condition(row.backend, DEFAULT_VARIANT, Load(row.concurrency)),
        attempted=items,
        valid=row.valid,
        valid_per_s=rate * (row.valid or 0) / (items or 1),
        requests_per_s=rate,
        speedup=row.speedup,
        latency_p50_s=row.latency_p50_s,
        latency_p95_s=row.latency_p95_s,
        mean_output_tokens=row.output_tokens_per_s and row.output_tokens_per_s / rate,
    )
    if items and row.same_labels is not None:
        # Which items were invalid is not published, so this is the fewest that can be missing.
        missing = items - min(row.valid or 0, baseline.valid or 0)
        different = max(items - row.same_labels - missing, 0)
        figures.agreement = Agreement(same=row.same_labels, different=different, missing=missing)
    return figures


def _decode_figures(row: PublishedRow) -> DecodeFigures:
    """Convert a published row of a decode study to figures."""
    variant = decode_name(row.prompt_tokens or 0)
    workload = []
    if row.model:
        variant += f"/{row.model}"
        workload.append(row.model)
    if row.prompt_tokens:
        workload.append(length_name(row.prompt_tokens))
    return DecodeFigures(
        condition=Condition(row.backend, variant, Load(row.concurrency)),
        workload=", ".join(workload) or None,
        prompt_tokens=row.prompt_tokens,
        decode_tokens_per_s_per_user=row.decode_tokens_per_s_per_user,
        decode_tokens_per_s_total=row.decode_tokens_per_s_total,
        median_gap_tokens_per_s=row.median_gap_tokens_per_s,
    )


def _backend_summary(study: Study, name: str, conditions: list[Figures]) -> BackendSummary:
    """Describe one of a study's backends, from its description and its published figures."""
    about = study.description.backends.get(name, StudyBackend())
    lengths = [
        c.mean_output_tokens for c in conditions if c.backend == name and c.mean_output_tokens
    ]
    measured_tokens = fmean(lengths) if lengths else None
    return BackendSummary(
        name=name,
        identity=Identity(
            engine=about.engine or name,
            model=about.model or UNNAMED_MODEL,
            version=about.version,
        ),
        weights=about.weights,
        mean_output_tokens=about.mean_output_tokens or measured_tokens,
    )
