"""Checking that a run can be resumed: nothing that its finished passes depend on may change."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from evalkit.errors import InputError
from evalkit.store import migrations
from evalkit.store.manifest import BackendFacts, Manifest, StoredFinding
from evalkit.store.race import Backend, Race
from evalkit.store.reader import StoredRun
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant, Variant

# They describe a backend, or say how to reach it. Its identity is checked in any case.
_CHANGEABLE_KEYS = (
    "url",
    "proxy",
    "api_key_env",
    "start_timeout",
    "local",
    "weights",
    "price_per_hour",
    "price_per_million",
    "max_billed_tokens",
)


def resumed_manifest(
    run: StoredRun, wanted: Manifest, variants: Mapping[str, Variant], race: Race
) -> Manifest:
    """Return the run's manifest updated to the wanted race, or raise if it cannot be resumed.

    `race` is the race of `wanted` with its secrets unmasked.
    """
    stored = run.manifest
    measured = {
        finished_pass.start.condition.backend
        for finished_pass in run.passes
        if not finished_pass.end.server_away
    }
    if (stored.tune and stored.tune.aim) != (wanted.tune and wanted.tune.aim):
        cause = "it was begun with another verb, --keep, --tolerance or --max-p95"
    elif (stored.tune and stored.tune.queue_digest) != (wanted.tune and wanted.tune.queue_digest):
        cause = "the queue's rows have changed"
    elif (stored.used and stored.used.condition) != (wanted.used and wanted.used.condition):
        cause = "it was begun with another --use"
    elif stored.items_digest != wanted.items_digest:
        cause = "the panel's items have changed"
    elif variant := _changed_variant(run.variants, variants):
        whose = "the panel" if variant == DEFAULT_VARIANT else f"the variant {variant}"
        cause = f"{whose}'s task or schema has changed"
    elif changed := list(_changes(stored, wanted, measured, race)):
        cause = f"the race has changed ({', '.join(changed)})"
    else:
        return _updated_manifest(stored, wanted, measured)
    raise InputError(f"cannot resume {run.folder}: {cause}")


def _changed_variant(before: Mapping[str, Variant], after: Mapping[str, Variant]) -> str | None:
    """Return the name of the first variant whose task or schema has changed, or None."""
    for name, old in before.items():
        new = after.get(name)
        if (
            isinstance(old, TaskVariant)
            and isinstance(new, TaskVariant)
            and not old.has_same_requests(new)
        ):
            return name
    return None


def _changes(stored: Manifest, wanted: Manifest, measured: set[str], race: Race) -> Iterator[str]:
    """Yield the name of each change to the race that rules out resuming."""
    old = stored.race
    new = wanted.race
    for key in old.__struct_fields__:
        if key not in ("panel", "backends") and getattr(old, key) != getattr(new, key):
            yield key
            return
    if list(old.backends) != list(new.backends):
        yield "the list of backends"
        return
    for name in measured:
        before = old.backends[name]
        after = new.backends[name]
        if (len(before.urls), before.managed) != (len(after.urls), after.managed):
            yield f"url of {name}"
    if stored.race_fingerprint:
        comparable = {
            name: _undo_allowed_changes(backend, old.backends[name])
            for name, backend in race.backends.items()
        }
        if migrations.fingerprint(replace(race, backends=comparable)) != stored.race_fingerprint:
            yield "backends"
        return
    for name in sorted(measured):
        before = old.backends[name]
        after = _undo_allowed_changes(new.backends[name], old.backends[name])
        for key in before.__struct_fields__:
            if getattr(before, key) != getattr(after, key):
                yield f"{key} of {name}"
        if stored.withheld_digests.get(name) != wanted.withheld_digests.get(name):
            yield f"a masked header or variable of {name}"


def _undo_allowed_changes(backend: Backend, before: Backend) -> Backend:
    """Return the backend with the keys that may change set back to their earlier values."""
    return replace(backend, **{key: getattr(before, key) for key in _CHANGEABLE_KEYS})


def _updated_manifest(stored: Manifest, wanted: Manifest, measured: set[str]) -> Manifest:
    """Apply the allowed changes to the manifest. A changed, unmeasured backend starts afresh."""
    backends = dict(stored.backends)
    for name, facts in stored.backends.items():
        before = stored.race.backends[name]
        after = wanted.race.backends[name]
        query = wanted.query_digests.get(name)
        if name not in measured and before != after:
            backends[name] = BackendFacts()
        elif before.url != after.url or stored.query_digests.get(name, query) != query:
            message = "its address changed when the run was resumed, so it may be another machine"
            moved = StoredFinding(code="not_like_for_like", message=message)
            backends[name] = replace(facts, problems=list(dict.fromkeys([*facts.problems, moved])))
    return replace(
        stored,
        race=replace(wanted.race, panel=stored.race.panel),
        withheld_digests=wanted.withheld_digests,
        query_digests=wanted.query_digests,
        race_fingerprint=None,
        conditions=[
            condition for condition in stored.conditions if backends[condition.backend].ready
        ],
        backends=backends,
    )
