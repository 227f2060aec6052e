"""Labels compared: with another condition, with a backend's own repeats, with the references."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from evalkit.analysis.figures.model import Accuracy, Agreement
from evalkit.analysis.model import Flip, GivenLabel
from evalkit.analysis.scoring.backends import ScoredBackend, items_by_id
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.record.reader import StoredRun
from evalkit.task.answers import rationale_of

Labels = Sequence[str | None]  # one for each item; None where it has no valid label
NO_LABEL = "(no valid answer)"
_SHOWN_CHARS = 2000


def most_frequent(labels: Labels) -> str | None:
    """Of the valid labels; the earliest wins a tie."""
    return max((one for one in labels if one is not None), key=labels.count, default=None)


def labels_of(passes: Sequence[ScoredPass]) -> list[str | None]:
    if len(passes) == 1:
        return passes[0].labels
    return [most_frequent(row) for row in zip(*(one.labels for one in passes), strict=True)]


def kappa(table: Mapping[tuple[str, str], int]) -> float | None:
    """Cohen's kappa. It is undefined where both sides only ever give one label."""
    from sklearn.metrics import cohen_kappa_score

    if len({label for pair in table for label in pair}) < 2:
        return None
    first, second = _numbered(table)
    return float(cohen_kappa_score(first, second, sample_weight=list(table.values())))


def _numbered(pairs: Iterable[tuple[str, str]]) -> tuple[list[int], list[int]]:
    numbers: defaultdict[str, int] = defaultdict(lambda: len(numbers))
    coded = [(numbers[a], numbers[b]) for a, b in pairs]
    return [a for a, _ in coded], [b for _, b in coded]


def between(first: Labels, second: Labels) -> Agreement:
    pairs = Counter(zip(first, second, strict=True))
    table = {(a, b): count for (a, b), count in pairs.items() if a is not None and b is not None}
    same = sum(count for (a, b), count in table.items() if a == b)
    compared = sum(table.values())
    return Agreement(
        same=same, different=compared - same, missing=len(first) - compared, kappa=kappa(table)
    )


def among(repeats: Sequence[Labels]) -> Agreement | None:
    """Items that got one label every time. An invalid answer is never agreement."""
    if len(repeats) < 2:
        return None
    rows = [set(row) for row in zip(*repeats, strict=True)]
    different = sum(len(row - {None}) > 1 for row in rows)
    same = sum(len(row) == 1 and None not in row for row in rows)
    return Agreement(same=same, different=different, missing=len(rows) - same - different)


def accuracy(table: Mapping[tuple[str, str], int]) -> Accuracy:
    """From counts of (reference, answer). Every attempt counts, the invalid ones as wrong."""
    from sklearn.metrics import f1_score

    truth, answers = _numbered(table)
    counts = list(table.values())
    right = sum(count for (reference, answer), count in table.items() if reference == answer)
    macro_f1 = f1_score(
        truth,
        answers,
        labels=sorted(set(truth)),
        average="macro",
        sample_weight=counts,
        zero_division=0,
    )
    return Accuracy(accuracy=right / sum(counts), macro_f1=float(macro_f1))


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
