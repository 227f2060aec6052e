"""Findings about one backend's own behaviour."""

from collections import Counter
from itertools import islice

from evalkit.analysis.findings.answers import Failures, FaultyAnswers, UnreachableLabels
from evalkit.analysis.findings.cache import (
    CachedItems,
    CachedThoughOff,
    CacheUnknown,
    FasterOnRepeat,
    RubricNotCached,
)
from evalkit.analysis.findings.finding import Finding
from evalkit.analysis.findings.health import Backlog, ClientBound
from evalkit.analysis.findings.provenance import OtherModel, Replayed
from evalkit.analysis.findings.truncation import PromptsCut
from evalkit.report.words.names import join_loads, level, loads
from evalkit.text import counted, figure, percent

CODES = {
    "replayed_answers": (
        "A cache in front of the model gave stored answers, so the model's own speed and labels "
        "were not measured.",
        "Turn the gateway's response cache off, or bypass it with headers or extra_body, and race "
        "again.",
    ),
    "other_model": (
        "Some replies name another model. They count as errors.",
        "Turn the gateway's fallback off, or use a concurrency that does not trigger it.",
    ),
    "client_bound": (
        "evalkit's own process may have limited or delayed the result.",
        "Give evalkit a free core, spread the load with --workers, or lower the concurrency.",
    ),
    "backlog": (
        "Requests arrived faster than they were answered, so the waiting time kept growing.",
        "Stay below that rate, or add slots or replicas. --rate auto finds the highest it "
        "sustains.",
    ),
    "failures": (
        "Over 1% of a backend's requests gave no valid answer.",
        "The report lists each cause, with an example and its remedy.",
    ),
    "schema_not_enforced": (
        "The server returned text that the schema does not allow.",
        "Turn on structured output in the server, upgrade it, or simplify the schema.",
    ),
    "thinking_on": (
        "The model reasoned although the task does not ask it to.",
        "Set the backend's engine, or send the switch that this server reads, in extra_body or in "
        'your own requests. For a model that cannot stop, such as gpt-oss, set thinking = "low" '
        "and raise max_tokens.",
    ),
    "thinking_off": (
        "The task turns thinking on, and no answer shows any.",
        "The schema may force JSON from the first token: give the server a reasoning parser "
        "(--reasoning-parser), or send the model's own switch in extra_body.",
    ),
    "answer_in_reasoning": (
        "The server sends the answer as reasoning_content, where no client looks for it.",
        "Turn off the server's separate reasoning field (in LM Studio, under Developer), or turn "
        "thinking off in the model's template.",
    ),
    "empty_answers": (
        "The server answers without an error, and without any text.",
        'A model that cannot stop thinking, such as gpt-oss, needs thinking = "low" in task.toml, '
        "and a higher max_tokens.",
    ),
    "rubric_dropped": (
        "The server's chat template leaves the system message out, so the model lacks the rubric.",
        'Fix the chat template, or move the rubric into the task\'s template, with rubric = "".',
    ),
    "prompt_truncated": (
        "A prompt does not fit, or the server counted too few tokens for it.",
        "Raise the task's context and the server's context length.",
    ),
    "no_label": (
        "Valid answers lack the task's label.",
        "Make the label a required property of the schema, and name it in task.toml.",
    ),
    "unreachable_labels": (
        "The schema cannot produce some reference labels, so accuracy is understated.",
        "Add them to the schema's enum, spelled as in the panel.",
    ),
    "cache_reuse": (
        "The server's cache may have held the items, which would make the rate too high.",
        "Race again with the preflight, which tests for that. For --cache off, turn the server's "
        "own prompt cache off.",
    ),
    "rubric_not_cached": (
        "vLLM read the whole rubric for every item, which costs speed.",
        "vLLM caches only whole blocks, of 500 to 2,000 tokens with Qwen3.5 or 3.6 (block_size in "
        "its /metrics). Try --prefix-match-unit N, and with MTP also "
        "--enable-mamba-shared-prefix-checkpoint. A packed shape helps too, as do examples that "
        "make the rubric fill a block.",
    ),
}

_REPLAYS = {
    "header": "their headers say so",
    "id": "they have the ids of earlier replies",
    "time": "they came over three times as fast as copies of the same items that no cache had seen",
}


def message(finding: Finding) -> str | None:
    """Return the message of a finding about one backend, or None for any other finding."""
    match finding:
        case Replayed():
            return f"Answers at {loads(finding)} came from a cache: {_REPLAYS[finding.evidence]}."
        case OtherModel():
            others = (f"{name} gave {counted(n, 'answer')}" for name, n in finding.answers.items())
            return (
                f"At {loads(finding)}, {' and '.join(islice(others, 3))} in place of "
                f"{finding.own}. Those count as errors."
            )
        case ClientBound():
            evidence = (
                f"{level(figures)} ({percent(figures.client.cpu_share)} of a core, events "
                f"{figures.client.loop_lag_s * 1000:.1f} ms late)"
                for figures in finding.figures
                if figures.client
            )
            client = "The openai SDK, in one process," if finding.through_sdk else "The client"
            return f"{client} may have limited the result at {'; '.join(evidence)}."
        case Backlog():
            return (
                f"At {loads(finding)}, the backlog grew: it answered at most "
                f"{figure(finding.kept_up_with)} a second."
            )
        case Failures():
            return _describe_failures(finding)
        case FaultyAnswers(code="thinking_on", answers=count):
            return f"The model thought in {counted(count, 'answer')}, without being asked to."
        case FaultyAnswers(code="thinking_off", answers=count):
            return f"The model thought in none of {counted(count, 'answer')}, although it should."
        case FaultyAnswers(code="answer_in_reasoning", answers=count):
            return f"{counted(count, 'answer')} came as reasoning, with empty content."
        case FaultyAnswers(code="schema_not_enforced", answers=count):
            return f"{counted(count, 'answer')} ended normally but broke the schema."
        case FaultyAnswers(code="no_label", answers=count):
            return f"No label in {counted(count, 'valid answer')}."
        case UnreachableLabels():
            return f"No valid answer can be {', '.join(finding.labels[:10])}."
        case PromptsCut(counted_tokens=tokens):
            return (
                f"For {counted(len(tokens), 'item')} the server counted far fewer tokens than the "
                "prompt has words, or than another backend counted "
                f"(item {min(tokens)}: {tokens[min(tokens)]:,})."
            )
        case CachedThoughOff(share=share):
            return f"{percent(share)} of prompt tokens came from cache, which is meant to be off."
        case CachedItems(reused=reused, answers=answers):
            return f"The item's own text came from cache in {reused:,} of {answers:,} answers."
        case RubricNotCached(words=words):
            return f"No token of the rubric, of {words:,} words, came from the prefix cache."
        case FasterOnRepeat():
            return (
                f"Time to first token fell from {figure(finding.first_s)} s to "
                f"{figure(finding.again_s)} s when the same prompts were sent again."
            )
        case CacheUnknown(meant_to_be_off=True):
            return "The cache is meant to be off, but this engine has no switch for it."
        case CacheUnknown():
            return (
                "Prompts were sent more than once to a server that neither reports nor lets "
                "evalkit control its cache, so reuse cannot be ruled out."
            )
    return None


def _describe_failures(finding: Failures) -> str:
    sentences = []
    if finding.invalid:
        invalid = sum((counts for _, counts in finding.invalid), Counter[str]())
        attempted = sum(figures.attempted or 0 for figures, _ in finding.invalid)
        where = join_loads(level(figures) for figures, _ in finding.invalid)
        kinds = ", ".join(f"{count:,} {outcome}" for outcome, count in invalid.most_common())
        sentences.append(
            f"No valid answer to {invalid.total():,} of {attempted:,} ({kinds}), at {where}."
        )
    if finding.unsteady_passes:
        sentences.append(
            f"In {counted(finding.unsteady_passes, 'pass')} over 5% of all requests got no "
            "answer, so the rate there is simply the valid items divided by the time taken."
        )
    return " ".join(sentences)
