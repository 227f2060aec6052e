"""Findings from comparing conditions or runs."""

from collections import defaultdict

from evalkit.analysis.decide.ranking import Crossover, TooClose
from evalkit.analysis.decide.scaling import CacheFull, Queueing
from evalkit.analysis.findings.comparability import RunsDiffer, ShorterAnswers, WeightsDiffer
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.gate.differences import TaskDiffers
from evalkit.analysis.gate.findings import BackendMissing, FieldsMissing, LabelsLost
from evalkit.report.words.gate import difference
from evalkit.report.words.names import describe_weights, loads
from evalkit.text import counted, figure, listed, one_line, percent

CODES = {
    "missing_backend": (
        "The gate's candidate lacks one of the baseline's backends.",
        "Race it too, or name the backends to compare with --backend.",
    ),
    "missing_field": (
        "The gate's candidate does not give one of the baseline's fields.",
        "Race it with the baseline's schema, or make the candidate the new baseline.",
    ),
    "label_lost": (
        "Most of the items that had one label in the baseline, and at least 3, now get another.",
        "Read those items. A lost label fails the gate, however rare it is.",
    ),
    "not_like_for_like": (
        "The backends differ in their weights, cache, task, method or machine.",
        "Do not put the whole difference down to the engines.",
    ),
    "shorter_answers": (
        "A backend's answers are over 10% shorter than another's.",
        "Compare output tokens per second too, and check that the short answers are good enough.",
    ),
    "kv_cache_full": (
        "The rate stopped growing because the server ran out of KV cache.",
        "Give the cache more memory, quantise it (--kv-cache-dtype fp8) or shorten the prompts. "
        "More slots will not help.",
    ),
    "queueing": (
        "More concurrency only makes requests wait.",
        "Give the server more slots (OLLAMA_NUM_PARALLEL, -np, --max-num-seqs), or send fewer "
        "requests at once.",
    ),
    "crossover": (
        "Which of two backends is faster depends on the concurrency.",
        "Choose for the concurrency that you will really use.",
    ),
    "too_close": (
        "Backends are within 10% at every concurrency, and none is shown to be faster.",
        "Choose between them on other grounds, or run more repeats.",
    ),
}
_ASPECTS = {
    "task": "task (rubric, template, schema or decoding)",
    "label_path": "property that is the label",
    "method": "method",
    "cache": "cache mode",
    "host": "client machine",
}


def message(finding: Finding) -> str | None:
    """Return the message of a finding from a comparison, or None for any other finding."""
    match finding:
        case BackendMissing():
            return "The candidate did not race it, so its labels are unchecked."
        case FieldsMissing():
            return f"At {loads(finding)}, its answers have no {', '.join(finding.fields)}."
        case LabelsLost():
            lost = (
                f"{label.label} lost {label.lost} of {counted(label.items, 'item')}"
                for label in finding.labels
            )
            return f"At {loads(finding)}, {one_line('; '.join(lost), 600)}."
        case WeightsDiffer():
            groups = defaultdict(list)
            for backend in finding.backends:
                groups[describe_weights(backend)].append(backend.name)
            details = "; ".join(f"{', '.join(names)}: {value}" for value, names in groups.items())
            return f"The weights are not shown to be the same: {details}."
        case RunsDiffer():
            values = "; ".join(f"{run}: {value}" for run, value in finding.values)
            return f"The {_ASPECTS[finding.aspect]} differs ({values})."
        case TaskDiffers():
            details = "; ".join(map(difference, finding.differences))
            return f"The runs did not send the same requests ({details})."
        case ShorterAnswers(tokens=tokens, longest_tokens=most):
            return (
                f"Its typical answer has {tokens:.0f} tokens, {percent(1 - tokens / most)} fewer "
                f"than the {most:.0f} of {finding.longest}."
            )
        case CacheFull(top=top):
            signs = [
                top.kv_cache_peak and f"was up to {percent(top.kv_cache_peak)} full",
                top.preemptions and f"preempted {counted(top.preemptions, 'request')}",
            ]
            known = " and ".join(sign for sign in signs if sign)
            return f"At {top.condition.load}, its KV cache {known}."
        case Queueing(low=low, high=high):
            overlap = ""
            if high.answers_overlap is False:
                overlap = " Its answers never overlap: it writes one at a time."
            return (
                f"Requests queue from concurrency {low.concurrency} to {high.concurrency}: the "
                f"rate goes from {figure(low.rate)} to {figure(high.rate)} items a second, "
                f"while time to first token grows from {figure(low.ttft_p50_s or 0)} to "
                f"{figure(high.ttft_p50_s or 0)} s.{overlap}{_waiting(high.server_waiting)}"
            )
        case Crossover(before=before, after=after):
            untested = "" if after.ratio_ci else " (single figures, so not tested)"
            return (
                f"{_scope(before.workload)}{finding.led} leads at {before.a.load}, and "
                f"{finding.backend} overtakes it at {after.a.concurrency}{untested}."
            )
        case TooClose(backends=names):
            gap = f"within {percent(finding.widest_gap)}"
            gap = gap if len(names) == 2 else f"each is {gap} of another"
            return (
                f"{_scope(finding.workload)}{listed(names, 20)} are too close to rank: {gap} at "
                "every concurrency."
            )
    return None


def _waiting(requests: float | None) -> str:
    """Return a sentence with the server's count of waiting requests, or "" if it has none."""
    return f" The server itself counts {figure(requests)} waiting." if requests else ""


def _scope(workload: str | None) -> str:
    """Return the opening of a sentence that names the workload, or "" if there is none."""
    return f"With {workload}, " if workload else ""
