"""What differs between two runs' servers, tasks and races."""

from evalkit.analysis.findings.finding import finding
from evalkit.analysis.model import Finding
from evalkit.analysis.scoring.backends import ScoredBackend
from evalkit.record.reader import StoredRun


def server_differences(a: ScoredBackend, b: ScoredBackend) -> list[str]:
    old, new = a.facts.identity, b.facts.identity
    differences = new.differences_from(old) if old and new else []
    changes = [f"{key} {was or 'none'} → {now or 'none'}" for key, was, now in differences]
    for key in ("start", "env", "extra_body", "omit", "weights"):
        if (was := getattr(a.config, key)) != (now := getattr(b.config, key)):
            changes.append(f"{key} {was} → {now}")
    return [f"{b.name}: {change}" for change in changes]


def task_differences(baseline: StoredRun, candidate: StoredRun) -> tuple[list[str], list[Finding]]:
    old, new = baseline.panel, candidate.panel
    assert old and new
    changes = [
        f"task: {key} changed" if key in ("rubric", "template") else f"task: {key} {was} → {now}"
        for key in old.variant.task.__struct_fields__
        if (was := getattr(old.variant.task, key)) != (now := getattr(new.variant.task, key))
    ]
    if not old.variant.schema.is_same(new.variant.schema):
        changes.append("task: schema changed")
    if old.variant.task.template == new.variant.task.template:
        changes += ["task: prompts changed"] if old.variant.prompts != new.variant.prompts else []
    for key in ("method", "cache"):
        was, now = getattr(baseline.manifest.race, key), getattr(candidate.manifest.race, key)
        if was != now:
            changes.append(f"race: {key} {was} → {now}")
    message = f"The runs were not asked the same ({'; '.join(changes)})."
    return changes, [finding("not_like_for_like", None, message)] if changes else []
