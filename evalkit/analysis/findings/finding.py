"""The closed set of findings. Each code has a meaning and a remedy; the order is by urgency."""

from evalkit.analysis.model import Finding

# code: (what it means, what to do)
FINDINGS = {
    "simulated": (
        "A backend is the simulator.",
        "Use these figures to test evalkit or a script, never to judge a model or an engine.",
    ),
    "incomplete_run": (
        "Some planned passes are missing; only finished ones are reported.",
        "Run the same command again with --resume.",
    ),
    "start_failed": (
        "A managed server did not start, or its port was taken.",
        "Read its log in the run's logs folder, and try the start command by hand.",
    ),
    "unusable": (
        "A backend could not be reached, lacks the model, rejects the task, hung, or changed.",
        "Mend the server, confirm it with `evalkit check`, and run again with --resume. If its "
        "settings must change, race it alone and name both runs to `evalkit report`.",
    ),
    "no_recommendation": (
        "No condition meets the limits.",
        "Mend what rules them out, or loosen the limit (such as --min-valid).",
    ),
    "client_bound": (
        "evalkit's own process may have limited or delayed the result.",
        "Give evalkit a free core, spread the load with --workers, or lower the concurrency.",
    ),
    "failures": (
        "Over 1% of a backend's requests gave no valid answer.",
        "See the examples. For errors lower the concurrency; for truncation raise max_tokens, ask "
        "for a shorter rationale, or limit the grammar's whitespace.",
    ),
    "schema_not_enforced": (
        "The server returned text that the schema does not allow.",
        "Turn on structured output in the server, upgrade it, or simplify the schema.",
    ),
    "thinking_on": (
        "The model reasoned although the task turns thinking off.",
        "Set the backend's engine, or send the switch that this server reads in extra_body.",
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
        "Items' own text came from the prefix cache, or that cannot be ruled out.",
        "Turn the server's prompt cache off (llama.cpp: --cache-ram 0), or let evalkit start it "
        "with {concurrency} in env, so that every pass meets a fresh server.",
    ),
    "not_like_for_like": (
        "Weights, format, cache, task, method or machine differ between backends.",
        "Read the result as a comparison of whole stacks, not of engines.",
    ),
    "shorter_answers": (
        "A backend's answers are over 10% shorter than another's.",
        "Compare output tokens per second too, and check that the short answers are good enough.",
    ),
    "queueing": (
        "More concurrency only makes requests wait.",
        "Give the server more slots (OLLAMA_NUM_PARALLEL, -np, --max-num-seqs), or send fewer "
        "requests at once.",
    ),
    "crossover": (
        "The ranking of two backends flips with load.",
        "Choose for the load that you will really send.",
    ),
    "too_close": (
        "Two backends are within 10% at every shared level, and neither is shown faster.",
        "Choose between them on other grounds, or run more repeats.",
    ),
}


def finding(code: str, backend: str | None, message: str, detail: str | None = None) -> Finding:
    _, remedy = FINDINGS.get(code, FINDINGS["unusable"])
    return Finding(code=code, backend=backend, message=message, remedy=remedy, detail=detail)


def in_order(findings: list[Finding]) -> list[Finding]:
    rank = {code: position for position, code in enumerate(FINDINGS)}
    return sorted(findings, key=lambda one: rank.get(one.code, 0))
