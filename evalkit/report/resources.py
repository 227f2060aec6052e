"""A report's tables of token counts and of the servers' resource use."""

from collections.abc import Iterator

from evalkit.analysis.model import Analysis
from evalkit.report.columns import (
    CONDITION,
    WORKLOAD,
    Column,
    TextColumn,
    count,
    number,
    share,
    table,
)
from evalkit.report.document import Section


def resource_sections(report: Analysis) -> Iterator[Section]:
    """Yield the tables of tokens and resources, where anything was measured."""
    tokens: list[Column] = [
        ("prompt tokens/s", lambda c: number(c.prompt_tokens_per_s)),
        ("output tokens/s", lambda c: number(c.output_tokens_per_s)),
        ("output tokens", lambda c: count(c.output_tokens)),
    ]
    if report.kind == "decode":
        tokens = [
            ("prompt", lambda c: number(c.measured_prompt_tokens)),
            ("server's tokens/s", lambda c: number(c.server_tokens_per_s_per_user)),
        ]
    tokens += [
        ("per answer", lambda c: number(c.mean_output_tokens)),
        ("cached", lambda c: share(c.cached_share)),
        ("drafts accepted", lambda c: share(c.draft_acceptance)),
    ]
    resources: list[Column] = [
        ("GPU GiB", lambda c: number(c.gpu_gib)),
        TextColumn("used by", lambda c: c.gpu_memory_of),
        ("GPU busy", lambda c: share(c.gpu_busy)),
        ("GPU watts", lambda c: number(c.gpu_watts)),
        ("items/Wh", lambda c: number(getattr(c, "valid_per_wh", None))),
        ("server GiB", lambda c: number(c.server_gib)),
        ("waiting", lambda c: number(c.server_waiting)),
        ("KV cache", lambda c: share(c.kv_cache_peak)),
        ("preempted", lambda c: count(c.preemptions)),
        ("server cores", lambda c: number(c.server_cpu_cores)),
    ]
    for title, columns in (("Tokens", tokens), ("Resources", resources)):
        if shown := [c for c in report.conditions if any(read(c) for _, read in columns)]:
            rows = table(shown, [WORKLOAD, *CONDITION], columns)
            yield Section(title, [rows])
