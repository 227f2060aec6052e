"""Results as the data that `--json` prints. Every key here is public."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from evalkit.analysis.compare import Comparison
from evalkit.analysis.decision import Decision
from evalkit.analysis.finding import Finding
from evalkit.render.program import launch_command, request_view
from evalkit.store.race import Condition, Setting, Setup

_NO_CHANGE = {"changed": 0.0, "changed_at_most": 0.0}
Keys = dict[str, Any]

Settings = Mapping[str, Setting]


def backend_keys(name: str, settings: Settings) -> Keys:
    """Return the public `backend` and `setting` keys for an internal backend name.

    Internally, each setting of a backend is raced as a backend of its own.
    """
    setting = settings.get(name)
    if setting is None:
        return {"backend": name, "setting": {}}
    return {"backend": setting.backend, "setting": setting.values}


def condition_keys(condition: Condition, settings: Settings) -> Keys:
    """Return the keys that identify a condition: backend, load, variant and setting."""
    backend = backend_keys(condition.backend, settings)
    return {
        "backend": backend["backend"],
        **load_keys(condition),
        "variant": condition.variant,
        "setting": backend["setting"],
    }


def load_keys(condition: Condition, prefix: str = "") -> Keys:
    """Return a condition's load as the JSON keys for concurrency and arrival rate."""
    rate = condition.load.rate
    concurrency = None if rate else condition.concurrency or None
    return {f"{prefix}concurrency": concurrency, f"{prefix}arrival_rate": rate or None}


def view(value: Any, settings: Settings = MappingProxyType({})) -> Any:
    """Convert a result to plain data, merging each `condition` into the object that holds it."""
    match value:
        case Condition():
            return condition_keys(value, settings)
        case Setup(backend=name, variant=variant):
            return backend_keys(name, settings) | {"variant": variant}
        case Setting():
            return value.values
        case Finding(backend=str(name)):
            return view(fields_except(value), settings) | backend_keys(name, settings)
        case Finding():
            return view(fields_except(value), settings) | {"setting": {}}
        case msgspec.Struct():
            return view(fields_except(value), settings)
        case {"condition": Condition() as condition, **others}:
            return condition_keys(condition, settings) | view(others, settings)
        case dict():
            return {key: view(inner, settings) for key, inner in value.items()}
        case list():
            return [view(inner, settings) for inner in value]
    return value


def fields_except(value: msgspec.Struct, *hidden: str) -> Keys:
    """Return a struct's fields by name, without the hidden ones."""
    return {key: inner for key, inner in msgspec.structs.asdict(value).items() if key not in hidden}


def decision_keys(decision: Decision) -> Keys:
    """Return the keys that the recommendation of a race and that of a tune share."""
    launched = decision.launched
    return {
        "condition": decision.condition,
        "confirmed": decision.reference and not decision.is_provisional,
        "labels": decision.reference and _evidence_keys(decision),
        "fastest_confirmed": decision.fastest_confirmed,
        "limits": decision.limits,
        "launch_command": launched and launch_command(launched, decision.condition.load),
        "request": decision.request and request_view(decision.request),
    }


def noise_keys(found: Comparison | None) -> Keys:
    """Return the keys that say how much noise a comparison's bound allows for."""
    return {
        "disagreement": found and found.disagreement,
        "baseline_noise": found and found.reference_noise,
        "shift": found and found.shift,
    }


def comparison_keys(found: Comparison | None) -> Keys:
    """Return the keys of a comparison that a recommendation and a job's check share."""
    changed = changed_at_most = None
    if found and found.measure == "labels":
        changed = found.share and max(found.share, 0.0)
        changed_at_most = found.at_most
    return {
        "rows": found and found.rows,
        "changed": changed,
        "changed_at_most": changed_at_most,
        **noise_keys(found),
        "unchecked_labels": found.unchecked_labels if found else [],
        "reference_failed": found.reference_failed if found else 0,
    }


def _evidence_keys(decision: Decision) -> Keys:
    """Return the keys that say how a decision's labels compare with its reference's."""
    labels = decision.labels
    accuracy = decision.accuracy
    rows_needed = None
    if labels and decision.is_provisional:
        rows_needed = labels.rows_needed
    return {
        "reference": decision.reference,
        "stands_in": decision.stands_in,
        "confirmed_by": decision.confirmed_by,
        **comparison_keys(labels or accuracy),
        **(_NO_CHANGE if decision.confirmed_by == "construction" else {}),
        "effective_rows": labels and labels.effective_rows,
        "accuracy_loss": accuracy and accuracy.share,
        "accuracy_loss_at_most": accuracy and accuracy.at_most,
        "rows_needed": rows_needed,
    }
