"""Count the items that are answered alike in every pass, and those that each pass gets right."""

import operator
from collections.abc import Mapping, Sequence

from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.figures import PassCounts
from evalkit.analysis.scoring import ItemResult
from evalkit.analysis.statistics import agreement_among, group_by_key
from evalkit.store.race import Condition

_NO_REFERENCE = object()


def pass_counts(
    backend: ScoredBackend, condition: Condition
) -> tuple[PassCounts, dict[str, PassCounts]]:
    """Return a condition's counts for the whole panel, and for each stratum."""
    assert backend.run.panel
    passes = backend.conditions[condition]
    truth = backend.tables[condition].columns[0].truth
    by_item = group_by_key(
        (result.id, result)
        for scored in passes
        for result in scored.results
        if not result.response.reached_no_model
    )
    whole = {item: results for item, results in by_item.items() if len(results) == len(passes)}
    # A pack's reply is about other items too.
    has_replies = passes[0].variant.items_per_request == 1
    if backend.recording:
        has_replies = backend.recording.has_replies
    strata = group_by_key(
        (item.stratum, whole[item.id])
        for item in backend.run.panel.items
        if item.stratum is not None and item.id in whole
    )
    by_stratum = {name: _count(strata[name], truth, has_replies) for name in sorted(strata)}
    return _count(list(whole.values()), truth, has_replies), by_stratum


def _count(
    items: Sequence[Sequence[ItemResult]], truth: Mapping[str, str], has_replies: bool
) -> PassCounts:
    """Count over some items, each of which has one result for each pass."""
    passes = list(zip(*items, strict=True))
    labels = [[result.parsed.label for result in results] for results in passes]
    right = [truth.get(results[0].id, _NO_REFERENCE) for results in items]
    same = agreement_among(labels)
    counts = PassCounts(
        items=len(items),
        identical_replies=None,
        identical_labels=same.same if same else None,
        ever_invalid=sum(None in row for row in zip(*labels, strict=True)),
        invalid=[given.count(None) for given in labels],
    )
    if same and has_replies:
        counts.identical_replies = sum(map(_has_one_reply, items))
    if truth:
        counts.right = [sum(map(operator.eq, given, right)) for given in labels]
    return counts


def _has_one_reply(results: Sequence[ItemResult]) -> bool:
    """Return whether every request was answered, and with the same text."""
    text = results[0].response.text
    return all(result.response.text == text and not result.response.failure for result in results)
