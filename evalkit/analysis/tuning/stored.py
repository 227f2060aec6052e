"""The evidence in a tune's run folder."""

from collections.abc import Iterable, Mapping

from evalkit.analysis.scoring.mix import source_mix
from evalkit.analysis.scoring.models import expected_model
from evalkit.analysis.scoring.passes import ScoredPass
from evalkit.analysis.tuning.evidence import Evidence, Trial
from evalkit.data.panel import LoadedPanel
from evalkit.store.conditions import Setup
from evalkit.store.manifest import Manifest
from evalkit.store.passes import Pass
from evalkit.task.variant import DEFAULT_VARIANT, Variant


def trial_of(facts: Pass, manifest: Manifest, variants: Mapping[str, Variant]) -> Trial:
    """Score a stored pass, and return it as a trial."""
    condition = facts.start.condition
    backend = manifest.backends[condition.backend]
    variant = variants[condition.variant].constrained(backend.setups[condition.variant].form)
    model = expected_model(backend.identity.model if backend.identity else None, facts.in_order())
    replicas = len(manifest.race.backends[condition.backend].urls)
    scored = ScoredPass(condition, variant, facts, True, replicas, model)
    return Trial.of(scored, manifest.tune.long_rows if manifest.tune else ())


def evidence_in(
    manifest: Manifest, panel: LoadedPanel, variants: Mapping[str, Variant], passes: Iterable[Pass]
) -> Evidence:
    """Rebuild a tune's evidence from its passes, except those during a server outage."""
    assert manifest.tune
    references = panel.references_for(panel.variant.fields)
    baseline = Setup(next(iter(manifest.backends)), DEFAULT_VARIANT)
    evidence = Evidence(manifest.tune.aim, baseline, panel.variant.fields, references)
    evidence.reference_load = manifest.tune.reference_load
    if not manifest.tune.queue_rows and (mix := source_mix(panel)):
        rows = sorted(item.id for item in panel.items)
        heaviest = max(mix.weights)
        weights = (weight / heaviest for weight in mix.weights)
        evidence.weights = dict(zip(rows, weights, strict=True))
    for stored in passes:
        if not stored.end.server_away:
            evidence.add(trial_of(stored, manifest, variants))
    return evidence
