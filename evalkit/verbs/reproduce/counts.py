"""Check a study's published counts against its own answers, and against other backends'."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest
from statistics import fmean

from evalkit.analysis.decision import Analysis, BackendSummary
from evalkit.analysis.figures import ClassificationFigures, PassCounts
from evalkit.analysis.metrics import total
from evalkit.analysis.statistics import group_by_key, wilson
from evalkit.store.manifest import Recording
from evalkit.store.race import Condition
from evalkit.store.study import CountedRow, Study
from evalkit.verbs.reproduce.claims import MAX_SHARE_DROP, Claim, Subject, claim_of, study_summary


def analyse_counts(study: Study) -> Analysis:
    """Return the published counts as the figures of recorded answers."""
    conditions = []
    backends = []
    for name, rows in group_by_key((row.backend, row) for row in study.counts).items():
        by_stratum = {row.stratum: _counts_of([row]) for row in rows}
        whole = _counts_of(rows)
        figures = ClassificationFigures(
            condition=Condition.recorded(name),
            published=True,
            recorded=True,
            rate_basis=None,
            passes=len(whole.right) or None,
            by_pass=whole,
            by_pass_and_stratum=by_stratum,
        )
        if whole.right:
            figures.accuracy = fmean(whole.right) / whole.items
            figures.accuracy_ci = wilson(figures.accuracy, whole.items)
        conditions.append(figures)
        runs = [str(number + 1) for number in range(len(whole.right))]
        recording = Recording(source="the study", digest="", runs=runs, has_replies=True)
        backends.append(BackendSummary(name=name, identity=None, recording=recording))
    return Analysis(
        kind="classification",
        published=True,
        recorded=True,
        conditions=list(conditions),
        backends=backends,
        study=study_summary(study),
    )


def _counts_of(rows: Sequence[CountedRow]) -> PassCounts:
    """Add up some strata's counts. A sum is absent if any of its parts is."""
    by_run = [row.right_by_run for row in rows]
    counts = PassCounts(
        items=sum(row.items for row in rows),
        identical_replies=total(row.identical_replies for row in rows),
        identical_labels=total(row.identical_labels for row in rows),
    )
    if len(set(map(len, by_run))) == 1:
        counts.right = [sum(run) for run in zip(*by_run, strict=True)]
    return counts


def exact_claims(row: CountedRow, figures: ClassificationFigures) -> Iterator[Claim]:
    """Yield a claim for each count of a row, which the study's own answers must give exactly.

    A published count may be higher by the replies that break the schema, as a more lenient parser
    can find labels in those.
    """
    found = figures.by_pass_and_stratum.get(row.stratum)
    found = found or PassCounts(items=0, identical_replies=None, identical_labels=None)
    counts = [
        ("items", row.stratum, row.items, found.items, 0),
        ("identical_replies", row.stratum, row.identical_replies, found.identical_replies, 0),
        (
            "identical_labels",
            row.stratum,
            row.identical_labels,
            found.identical_labels,
            found.ever_invalid or 0,
        ),
    ]
    by_run = zip_longest(row.right_by_run, found.right, found.invalid)
    for run, (stated, right, invalid) in enumerate(by_run, 1):
        counts.append(("right", f"{row.stratum}, run {run}", stated, right, invalid))
    for kind, where, stated, measured, invalid in counts:
        if stated is None:
            continue
        about = [Subject(figures.condition, where)]
        claim = claim_of(kind, about, stated, measured, stated == measured)
        if measured is not None and measured < stated <= measured + invalid:
            claim.verdict = "explained"
            claim.invalid = invalid
        yield claim


def share_claims(row: CountedRow, figures: ClassificationFigures) -> Iterator[Claim]:
    """Yield claims that a backend is about as accurate and as stable as a row says.

    One fails if the shares are over five points apart, and their 95% intervals do not overlap.
    """
    found = figures.by_pass_and_stratum.get(row.stratum)
    accuracy = figures.strata.get(row.stratum)
    shares = []
    if row.right:
        right = accuracy.accuracy if accuracy else None
        shares.append(("accuracy", fmean(row.right_by_run) / row.items, right))
    if row.identical_labels is not None:
        stable = None
        # With fewer passes, more items would be stable by chance.
        if found and found.identical_labels is not None and figures.passes == len(row.right_by_run):
            stable = found.identical_labels / found.items
        shares.append(("stability", row.identical_labels / row.items, stable))
    for kind, stated, measured in shares:
        claim = claim_of(kind, [Subject(figures.condition, row.stratum)], stated, measured, True)
        if measured is not None and round(abs(measured - stated), 9) > MAX_SHARE_DROP:
            low, high = wilson(measured, row.items)
            least, most = wilson(stated, row.items)
            if high < least or most < low:
                claim.verdict = "fails"
            elif not low <= stated <= high:
                claim.verdict = "undecided"
        yield claim
