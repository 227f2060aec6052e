"""A condition's labels, set against the references; and the items whose labels flip."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from evalkit.analysis.model import Flip, GivenLabel
from evalkit.analysis.scoring.backends import ScoredBackend, items_by_id
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.stats.agreement import Accuracy, accuracy, most_frequent
from evalkit.record.reader import StoredRun
from evalkit.task.answers import rationale_of

NO_LABEL = "(no valid answer)"
_SHOWN_CHARS = 2000


def labels_of(passes: Sequence[ScoredPass]) -> list[str | None]:
    if len(passes) == 1:
        return passes[0].labels
    return [most_frequent(row) for row in zip(*(one.labels for one in passes), strict=True)]


def against_references(
    run: StoredRun, passes: Sequence[ScoredPass]
) -> tuple[Accuracy | None, dict[str, Accuracy], dict[str, dict[str, int]]]:
    """Accuracy over all items, accuracy by stratum, and the confusion counts."""
    references = run.panel.references if run.panel else {}
    keys = [(item.stratum, references.get(item.id)) for item in items_by_id(run)]
    counts = Counter(pair for one in passes for pair in zip(keys, one.labels, strict=True))
    overall: Counter[tuple[str, str]] = Counter()
    strata: defaultdict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    for ((stratum, reference), label), count in counts.items():
        if reference is not None:
            pair = (reference, NO_LABEL if label is None else label)
            overall[pair] += count
            if stratum is not None:
                strata[stratum][pair] += count
    confusion: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for (reference, answer), count in sorted(overall.items()):
        confusion[reference][answer] = count
    by_stratum = {name: accuracy(table) for name, table in sorted(strata.items())}
    return accuracy(overall) if overall else None, by_stratum, dict(confusion)


def item_text(fields: Mapping[str, str]) -> str:
    parts = fields.values() if len(fields) == 1 else (f"{k}: {v}" for k, v in fields.items())
    text = "\n".join(parts)
    return text if len(text) <= _SHOWN_CHARS else text[:_SHOWN_CHARS] + "…"


def flips(backends: Sequence[ScoredBackend]) -> list[Flip]:
    """Items that got more than one valid label, anywhere."""
    run = backends[0].run
    references = run.panel.references if run.panel else {}
    passes = [one for backend in backends for one in backend.passes]
    rows = zip(*(one.labels for one in passes), strict=True)
    found = []
    for index, (item, row) in enumerate(zip(items_by_id(run), rows, strict=False)):
        if len(set(row) - {None}) < 2:
            continue
        answers: dict[str, GivenLabel] = {}
        for label, one in zip(row, passes, strict=True):
            if label is None:
                continue
            if label not in answers:
                rationale = rationale_of(one.results[index].response.text)
                answers[label] = GivenLabel(label=label, rationale=rationale, conditions=[])
            if one.condition not in answers[label].conditions:
                answers[label].conditions.append(one.condition)
        text, reference = item_text(item.fields), references.get(item.id)
        found.append(Flip(id=item.id, text=text, reference=reference, answers=[*answers.values()]))
    return found
