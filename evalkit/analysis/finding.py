"""A finding, and what each of its codes means. Each message is written by its detector."""

from collections.abc import Iterable

import msgspec

from evalkit.analysis.words import list_loads
from evalkit.store.race import Condition

# Each code's meaning and remedy, with the most urgent code first.
CODES = {
    "simulated": (
        "A backend is the simulator.",
        "Use these figures to test evalkit or a script, never to judge a model or an engine.",
    ),
    "incomplete_run": (
        "Some planned passes are missing; only finished ones are reported.",
        "Run the same command again with --resume.",
    ),
    "start_failed": (
        "A server that evalkit starts did not come up, or its port was taken.",
        "Read its log in the run's logs folder, and try the start command by hand.",
    ),
    "unusable": (
        "A backend could not be reached, lacks the model, rejects the task, hung, or changed.",
        "Fix the server or its entry in the race, confirm it with `evalkit check`, and run again "
        "with --resume. To change a backend that has results, race it alone and report both runs.",
    ),
    "missing_answers": (
        "A file of answers has none for some items, or several that differ. Those are left out.",
        "Give each id of the panel one answer in each run. If the rest failed, the figures of "
        "those that remain may be too good.",
    ),
    "unused_answers": (
        "A file of answers has ids that the panel lacks, or repeats an answer.",
        "No action is needed where the panel is a sample of the file's rows.",
    ),
    "example_in_panel": (
        "An example in a prompt is also an item of the panel, so its answer is given away.",
        "No action is needed: it is left out of every accuracy.",
    ),
    "variant_skipped": (
        "The task or a backend cannot take a variant's shape, so it was not raced there.",
        "No action is needed: it does not affect the other setups.",
    ),
    "only_decides": (
        "A backend takes no chat request, so it is asked in the shape `decision`.",
        "No action is needed: it gives only labels and their probabilities.",
    ),
    "field_dropped": (
        "A server cannot take a parameter, a stream or the system role, so requests go without.",
        "No action is needed: the exported program and `label` send the same request.",
    ),
    "unlisted_model": (
        "A server answers for a model that it does not list, as gateways do for an alias.",
        "Check that the name is the one you meant.",
    ),
    "outage": (
        "A server went away during the run. Passes that met no server are redone, twice at most.",
        "Find out why in the server's log: it may do the same under your queue.",
    ),
    "no_recommendation": (
        "No setup meets the limits.",
        "Fix what rules them out, or loosen the limit (such as `evalkit report --min-valid`).",
    ),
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
        "Read the server's log, or raise --timeout if the answer came too late. Where the cause is "
        "known, its own remedy is given instead.",
    ),
    "schema_not_enforced": (
        "The server refuses the schema, or returned text that the schema does not allow.",
        "Every answer is still validated, so none is needed if enough are valid. Otherwise use a "
        "server and a model with structured output, or simplify the schema. JSON in a Markdown "
        "fence is invalid in a race, but `evalkit label` with --panel or --labels reads it.",
    ),
    "thinking_on": (
        "The model reasoned although the task does not ask it to.",
        "Set the backend's engine, or send the switch that this server reads, in extra_body or in "
        "your own requests. For a model that cannot stop, such as gpt-oss, raise --max-tokens, and "
        'set thinking = "low" if you have a task.toml.',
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
        "A model that cannot stop thinking, such as gpt-oss, needs a higher --max-tokens, and "
        'thinking = "low" in task.toml. With --labels, put think = "low" (Ollama) or '
        'reasoning_effort = "low" in the backend\'s extra_body, in a race file.',
    ),
    "rubric_dropped": (
        "The server's chat template leaves the system message out, so the model lacks the rubric.",
        "Fix the chat template, or use another model. If you have a task.toml, you can move the "
        'rubric into its template instead, with rubric = "".',
    ),
    "prompt_truncated": (
        "A prompt does not fit, or the server counted too few tokens for it.",
        "Raise --context and the server's context length.",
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
    "rate_limited": (
        "The server answered HTTP 429, or asked for a wait with Retry-After. Requests waited and "
        "were sent again, so the rate shows the limit, and not the model's speed.",
        "Have the limit raised, or start a new run with the backend's max_per_minute set to it, in "
        "a race file. A run that stopped goes on with --resume, once the limit allows.",
    ),
    "stalled_request": (
        "A request took far longer than the others, and than copies of the same item.",
        "Look for it in the server's log. The rate is that of the time when the load was steady, "
        "so a queue that meets many such requests is slower.",
    ),
    "machine_busy": (
        "Other programs kept this machine's CPU busy during the measurement.",
        "Measure again on a quiet machine. If that program is the model itself, behind a proxy, "
        "set local = false for the backend in a race file.",
    ),
    "model_reloaded": (
        "The server loaded its model during a pass, and that time is in the figures.",
        "Keep other clients and models away from it, raise OLLAMA_KEEP_ALIVE, and keep the "
        "warm-ups.",
    ),
    "cost_unknown": (
        "A backend is priced by the token, and some of its answers have no token counts.",
        "Try stream = false: some servers count only then.",
    ),
    "buffered_stream": (
        "Streamed answers arrived all at once, so the time to first token is not known.",
        "Rates and latencies hold. For first tokens, turn buffering off in the proxy (nginx: "
        "proxy_buffering off); or set stream = false.",
    ),
    "unsteady_rate": (
        "The server's rate had not settled while the items were timed.",
        "Use a panel with several times more items than the concurrency.",
    ),
    "drift": (
        "A backend's rate rose or fell by over a quarter from its first passes to its last.",
        "Look for heat, throttling, a cache or other work. A long queue will run at the late rate "
        "if the cause lasts; more repeats show where it settles.",
    ),
    "one_label": (
        "A model gives 90% of items or more the same label, unlike any reference labels.",
        "Read a few answers. The model may be too small for the task, or the rubric unclear.",
    ),
    "labels_differ": (
        "The recommended setup and the baseline give some items different labels.",
        "Read the items whose labels differ. `evalkit report --min-agreement` limits how many may.",
    ),
    "panel_too_small": (
        "The panel is too small to show that the recommended setup is within the tolerance.",
        "Freeze a larger panel, and race the two again.",
    ),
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
_UNKNOWN = ("This release of evalkit does not know the code.", "Read the finding's message.")


class Finding(msgspec.Struct):
    """A warning in a result. Field names are its JSON keys."""

    code: str
    message: str
    backend: str | None = None
    conditions: list[Condition] = []  # empty where it is about a whole backend or run
    remedy: str = ""  # by default, its code's
    detail: str | None = None  # the end of a server's log

    def __post_init__(self) -> None:
        self.remedy = self.remedy or meaning_and_remedy(self.code)[1]

    @classmethod
    def on(cls, conditions: Iterable[Condition], code: str, message: str) -> "Finding":
        """Return a finding on some conditions of one backend."""
        distinct = list(dict.fromkeys(conditions))
        return cls(code, message, distinct[0].backend, distinct)

    @classmethod
    def at(cls, conditions: Iterable[Condition], code: str, clause: str) -> "Finding":
        """Return a finding whose message begins with the loads of its conditions."""
        finding = cls.on(conditions, code, "")
        finding.message = f"At {list_loads(finding.conditions)}, {clause}."
        return finding


def meaning_and_remedy(code: str) -> tuple[str, str]:
    """Return what a code means, and its remedy. A later release's run may have an unknown code."""
    return CODES.get(code, _UNKNOWN)


def by_urgency(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings, with the most urgent first."""
    rank = {code: position for position, code in enumerate(CODES)}
    return sorted(findings, key=lambda finding: (rank.get(finding.code, 0), finding.code))
