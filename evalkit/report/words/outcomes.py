"""The remedy for each kind of invalid answer."""

import re

from evalkit.analysis.findings.answers import Failures
from evalkit.analysis.model import InvalidAnswer

_SERVER_LOG = "Read the server's log, and try a lower concurrency."
_REMEDIES = {
    "timeout": "Lower the concurrency, or raise the race's timeout.",
    "connection_error": "Check that the server stays up, and accepts that many connections.",
    "server_error": _SERVER_LOG,
    "incomplete_stream": "Find what ends the stream early: read the server's log, and check any "
    "proxy's timeout.",
    "refused": "Reword the rubric, or use a model that takes such texts.",
    "truncated": "Raise max_tokens, ask for a shorter answer, or limit the grammar's whitespace.",
    "empty": "Check the model's chat template, and that it is not thinking instead.",
    "invalid_json": "Turn on structured output in the server, or upgrade it.",
    "schema_violation": "Simplify the schema to what this server enforces, or upgrade it.",
}
_BY_CAUSE = {
    r"out of memory|\bOOM\b|failed to allocate": (
        "Lower the concurrency or the server's context length, or use smaller weights."
    ),
    r"context.(length|size|window)|maximum.{0,30}(length|tokens)|too (long|large)": (
        "Raise the server's context length and the task's context, or shorten the longest items."
    ),
    r"^HTTP 40[13]": "Check the API key, and that it may use this model.",
}


def remedy_of(example: InvalidAnswer) -> str | None:
    """Return the remedy for an invalid answer: by the server's own words, or by its outcome."""
    for pattern, remedy in _BY_CAUSE.items() if example.outcome == "server_error" else ():
        if re.search(pattern, example.cause, re.IGNORECASE):
            return remedy
    return _REMEDIES.get(example.outcome)


def remedy_for(failures: Failures) -> str:
    """Return the remedies for a finding's causes, the most frequent first."""
    return " ".join(dict.fromkeys(filter(None, map(remedy_of, failures.examples)))) or _SERVER_LOG
