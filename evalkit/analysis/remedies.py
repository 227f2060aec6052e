"""What to do about a row that got no valid answer. A race and a job give the same advice."""

import re

from evalkit.task.answers import AFTER_THINKING, IN_A_FENCE

DEFAULT_REMEDY = "Read the server's log, and try a lower concurrency."
_RAISE_CONTEXT = "Raise the server's context length and --context, or shorten the longest items."
_BY_OUTCOME = {
    "timeout": "Lower the concurrency, or raise --timeout.",
    "connection_error": "Check that the server stays up, and accepts that many connections.",
    "server_error": DEFAULT_REMEDY,
    "incomplete_stream": "Find what ends the stream early: read the server's log, and check any "
    "proxy's timeout.",
    "refused": "Reword the rubric (--prompt, with --labels), or use a model that takes such texts.",
    "truncated": "Raise --max-tokens, ask for a shorter answer, or limit the grammar's whitespace.",
    "empty": "Check the model's chat template, and that it is not thinking instead.",
    "invalid_json": "Turn on structured output in the server, or upgrade it.",
    "schema_violation": "Simplify the schema to what this server enforces, or upgrade it.",
    "too_long": _RAISE_CONTEXT,
    "template_error": "Make the task's template work for this row's text.",
}
# For a server's error, the first pattern that its message matches.
_BY_CAUSE = {
    r"^HTTP 429": "Other rows got in, so these may each be over the account's limit on tokens: "
    "have the limit raised, or shorten them.",
    r"out of memory|\bOOM\b|failed to allocate": "Lower the concurrency or the server's context "
    "length, or use smaller weights.",
    r"context.(length|size|window)|maximum.{0,30}(length|tokens)|too (long|large)": _RAISE_CONTEXT,
    r"^HTTP 4(?!08)": "The server refuses these rows, and answers others. If that is a content "
    "filter, have it relaxed, or send them to another backend.",
}
_FENCE_REMEDY = (
    "Run `evalkit label` with --panel or --labels, which reads fenced JSON. A race needs a server "
    "with structured output or JSON mode."
)
_THINKING_REMEDY = (
    "Run `evalkit label` with --panel or --labels, which reads the JSON after a thinking block. A "
    "race needs a server that keeps thinking out of the answer, as with a reasoning parser."
)
_PASSING_OUTCOMES = ("timeout", "connection_error", "incomplete_stream")


def remedy_of(outcome: str, cause: str) -> str:
    """Return the remedy for a failed row, by the server's message or else by its outcome."""
    if cause == IN_A_FENCE:
        return _FENCE_REMEDY
    if cause == AFTER_THINKING:
        return _THINKING_REMEDY
    if outcome == "server_error":
        for pattern, remedy in _BY_CAUSE.items():
            if re.search(pattern, cause, re.IGNORECASE):
                return remedy
    return _BY_OUTCOME.get(outcome, "")


def is_passing(outcome: str, cause: str) -> bool:
    """Return whether the same request might succeed on another day."""
    if outcome == "server_error":
        return not re.match(r"HTTP 4(?!08)", cause)
    return outcome in _PASSING_OUTCOMES
