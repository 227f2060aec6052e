"""Convert a study's published figures to conditions, so that they are analysed like a run's."""

from collections.abc import Sequence
from statistics import fmean

from evalkit.analysis.assess import assess
from evalkit.analysis.comparison.answers import AnswerTable
from evalkit.analysis.decide.decision import Limits
from evalkit.analysis.figures.decode import length_name
from evalkit.analysis.figures.model import ClassificationFigures, DecodeFigures, Figures
from evalkit.analysis.model import Analysis, BackendSummary, StudySummary
from evalkit.analysis.stats.agreement import Agreement
from evalkit.store.conditions import Condition, Load
from evalkit.store.manifest import Identity
from evalkit.store.study import PublishedRow, Study, StudyBackend
from evalkit.task.decode import decode_name
from evalkit.task.fields import Field
from evalkit.task.variant import DEFAULT_VARIANT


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
        decode = about.kind == "decode"
        figures = (
            _decode_figures(row)
            if decode
            else _classification_figures(row, about.items, ordered[0])
        )
        figures.published = True
        figures.pass_rates = {1: figures.rate or 0.0}
        figures.ttft_p50_s = row.ttft_p50_s
        figures.gpu_gib = row.gpu_gib
        figures.output_tokens_per_s = row.output_tokens_per_s
        figures.cached_share = row.cached_share
        figures.draft_acceptance = about.backends.get(row.backend, StudyBackend()).draft_acceptance
        conditions.append(figures)
    report = Analysis(
        kind=about.kind,
        published=True,
        conditions=conditions,
        backends=[_backend_summary(study, name, conditions) for name in names],
        study=StudySummary(
            name=study.name, credit=about.credit, hardware=about.hardware, protocol=about.protocol
        ),
    )
    return assess(report, limits, {}, _labels_from_counts(report.classified))


def _labels_from_counts(
    conditions: Sequence[ClassificationFigures],
) -> dict[Condition, AnswerTable]:
    """Make up tables with the published counts of same and changed labels, for comparing."""
    tables = {}
    for figures in conditions:
        if figures is conditions[0]:
            counts: Agreement | None = Agreement(
                same=figures.attempted or 1, different=0, missing=0
            )
        else:
            counts = figures.agreement
        if counts:
            labels = [*["same"] * counts.same, *["other"] * counts.different]
            answers = {str(row): [{"label": label}] for row, label in enumerate(labels)}
            tables[figures.condition] = AnswerTable(figures.condition, [Field("label")], answers)
    return tables


def _decode_condition(row: PublishedRow) -> Condition:
    variant = decode_name(row.prompt_tokens or 0) + (f"/{row.model}" if row.model else "")
    return Condition(row.backend, variant, Load(row.concurrency))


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
    parts = [row.model, length_name(row.prompt_tokens) if row.prompt_tokens else None]
    return DecodeFigures(
        condition=_decode_condition(row),
        workload=", ".join(filter(None, parts)) or None,
        prompt_tokens=row.prompt_tokens,
        decode_tokens_per_s_per_user=row.decode_tokens_per_s_per_user,
        decode_tokens_per_s_total=row.decode_tokens_per_s_total,
        median_gap_tokens_per_s=row.median_gap_tokens_per_s,
    )


def _backend_summary(study: Study, name: str, conditions: list[Figures]) -> BackendSummary:
    about = study.description.backends.get(name, StudyBackend())
    lengths = [
        c.mean_output_tokens for c in conditions if c.backend == name and c.mean_output_tokens
    ]
    return BackendSummary(
        name=name,
        identity=Identity(
            engine=about.engine or name,
            model=about.model or "model not named",
            version=about.version,
        ),
        weights=about.weights,
        mean_output_tokens=about.mean_output_tokens or (fmean(lengths) if lengths else None),
    )
