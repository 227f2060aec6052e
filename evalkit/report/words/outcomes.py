"""The remedy for each kind of invalid answer."""

from collections import Counter

from evalkit.analysis.findings.answers import Failures

_SERVER_LOG = "Read the server's log, and try a lower concurrency."
REMEDIES = {
    "timeout": "Lower the concurrency, or raise the race's timeout.",
    "connection_error": "See that the server stays up and takes that many connections.",
    "server_error": _SERVER_LOG,
    "incomplete_stream": "See what ends the stream early: the server's log, or a proxy's timeout.",
    "refused": "Reword the rubric, or use a model that takes such texts.",
    "truncated": "Raise max_tokens, ask for a shorter answer, or limit the grammar's whitespace.",
    "empty": "Check the model's chat template, and that it is not thinking instead.",
    "invalid_json": "Turn on structured output in the server, or upgrade it.",
    "schema_violation": "Simplify the schema to what this server enforces, or upgrade it.",
}


def remedy_for(failures: Failures) -> str:
    """Return the remedies for a finding's outcomes, the most frequent outcome first."""
    outcomes = sum((counts for _, counts in failures.invalid), Counter[str]())
    remedies = [REMEDIES[name] for name, _ in outcomes.most_common() if name in REMEDIES]
    return " ".join(remedies) or _SERVER_LOG
