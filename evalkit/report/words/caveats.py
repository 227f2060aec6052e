"""Sentences on the caveats of a recommendation, for its labels and for its speed."""

from collections.abc import Iterator, Sequence

from evalkit.analysis.decide.decision import Caveat
from evalkit.text import listed, percent, sentence

CLAUSES = {
    "no_interval": "the rate was measured only once",
    "long_rows": "too few of your longest rows were timed",
    "wide_interval": "the rate varied widely between measurements",
    "client_bound": "evalkit's own process may have been the limit",
    "cache_reuse": "the server's cache may have inflated the rate",
    "rubric_dropped": "the server drops the rubric",
    "prompt_truncated": "the server cut some prompts short",
    "shorter_answers": "this backend writes shorter answers than another",
    "incomplete_run": "some measurements are missing",
    "unsteady_rate": "the server had not settled to a steady rate",
    "drift": "the rate drifted during the run",
    "machine_busy": "other programs were using this machine",
    "model_reloaded": "the server reloaded its model during the measurement",
    "rate_limited": "a rate limit applied",
}
_ON_LABELS = {
    "one_label": "Nearly every item gets the same label.",
    "rubric_dropped": "The server drops the rubric, so the model never sees it.",
    "prompt_truncated": "The server cut some prompts short.",
}


def label_warnings(caveats: Sequence[Caveat]) -> Iterator[str]:
    """Yield a sentence for each caveat on the labels that their comparison does not give."""
    for caveat in caveats:
        if caveat.about == "inaccurate":
            yield f"But only {percent(caveat.value)} are right, by the panel's reference labels."
        elif caveat.about in _ON_LABELS:
            yield _ON_LABELS[caveat.about]


def speed_verdict(speed: str, caveats: Sequence[Caveat]) -> Iterator[str]:
    """Yield a speed, headed by whether it can be relied on, and the reasons if it cannot."""
    doubts = speed_doubts(caveats)
    yield f"{'Uncertain' if doubts else 'Reliable'}: {speed}."
    yield from doubts
    for caveat in caveats:
        if caveat.about == "unmeasured":
            yield f"{listed(caveat.backends)} could not be measured in full, and may be faster."


def speed_doubts(caveats: Sequence[Caveat]) -> list[str]:
    """Return a sentence for each caveat that makes a speed uncertain."""
    reasons = [
        f"as few as {percent(caveat.value)} of requests may be on time"
        if caveat.about == "undecided"
        else CLAUSES[caveat.about]
        for caveat in caveats
        if caveat.about in ("undecided", *CLAUSES)
    ]
    return list(map(sentence, reasons))
