"""Results as the data that `--json` prints. Every key here is public."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from evalkit.analysis.comparison.compare import Comparison
from evalkit.analysis.decide.decision import Decision
from evalkit.analysis.decide.model import Forecast, Recommendation
from evalkit.analysis.gate.checks import Check, Rules
from evalkit.analysis.gate.model import Gate, Pair
from evalkit.analysis.labelling import JobResult
from evalkit.analysis.model import Analysis, PairAgreement, Scaling, SpeedComparison
from evalkit.analysis.readiness import CheckResult
from evalkit.analysis.studies.reproduction import Part, Reproduction
from evalkit.analysis.tuning.verdict import TriedSetup
from evalkit.report.changed_rows import GivenLabel, gate_keys, race_keys
from evalkit.report.launch import launch_command
from evalkit.report.program import request_view
from evalkit.report.words import gate, recommendation, reproduction
from evalkit.report.words.findings import Worded, worded
from evalkit.report.words.names import short_name
from evalkit.store.conditions import Condition, Setup
from evalkit.store.race import Setting

Keys = dict[str, Any]
_PRIVATE_FORECAST_FIELDS = ("unlike_the_panel", "pass_rates")
_JOB_VERDICTS = {"pass": "kept", "fail": "changed", "inconclusive": "undecided"}


Settings = Mapping[str, Setting]


def backend_keys(name: str, settings: Settings) -> Keys:
    """Return the public `backend` and `setting` keys for an internal backend name.

    Internally, each setting of a backend is raced as a backend of its own.
    """
    setting = settings.get(name)
    return {
        "backend": setting.backend if setting else name,
        "setting": setting.values if setting else {},
    }


def condition_keys(condition: Condition, settings: Settings) -> Keys:
    """Return the keys that identify a condition: backend, load, variant and setting."""
    backend = backend_keys(condition.backend, settings)
    return {
        "backend": backend["backend"],
        **_load_keys(condition),
        "variant": condition.variant,
    } | backend


def _load_keys(condition: Condition, prefix: str = "") -> Keys:
    """Return a condition's load as the JSON keys for concurrency and arrival rate."""
    rate = condition.load.rate
    return {
        f"{prefix}concurrency": None if rate else condition.concurrency,
        f"{prefix}arrival_rate": rate or None,
    }


def settings_of(result: object) -> Settings | None:
    """Return a result's settings by internal backend name, or None if it has no such list."""
    if isinstance(result, Analysis | CheckResult):
        return {backend.name: backend.setting for backend in result.backends if backend.setting}
    return result.settings if isinstance(result, Gate | JobResult) else None


def view(value: Any, settings: Settings = MappingProxyType({})) -> Any:
    """Convert a result to plain data, merging each `condition` into the object that holds it."""
    match value:
        case Condition():
            return condition_keys(value, settings)
        case Setup(backend=name, variant=variant):
            return backend_keys(name, settings) | {"variant": variant}
        case Setting():
            return value.values
        case Scaling(setup=setup):
            setup_keys = backend_keys(setup.backend, settings) | {"variant": setup.variant}
            return setup_keys | view(_fields_except(value, "setup"), settings)
        case Worded(backend=str(name)):
            return view(_fields_except(value), settings) | backend_keys(name, settings)
        case msgspec.Struct():
            return view(_keys(value), settings_of(value) or settings)
        case {"condition": Condition() as condition, **others}:
            return condition_keys(condition, settings) | view(others, settings)
        case dict():
            return {key: view(inner, settings) for key, inner in value.items()}
        case list():
            return [view(inner, settings) for inner in value]
    return value


def _fields_except(value: msgspec.Struct, *hidden: str) -> Keys:
    return {key: inner for key, inner in msgspec.structs.asdict(value).items() if key not in hidden}


def _keys(value: msgspec.Struct) -> Keys:
    """Return a struct's public keys: its fields, except as listed here."""
    match value:
        case Analysis() | CheckResult():
            keys = _fields_except(value, "setups", "spent") | _fields_except(value.spent)
            if isinstance(value, Analysis):
                keys["flips"] = list(map(race_keys, value.flips))
            return keys | {"findings": worded(value.findings)}
        case SpeedComparison(a=a, b=b):
            sides = {"a": a.backend, "b": b.backend, "concurrency": a.concurrency}
            sides |= {"a_variant": a.variant, "b_variant": b.variant}
            return sides | _fields_except(value, "a", "b")
        case PairAgreement(a=a, b=b):
            sides = {"a": a.backend} | _load_keys(a, "a_")
            sides |= {"a_variant": a.variant, "b_variant": b.variant}
            return _fields_except(value) | sides | {"b": b.backend} | _load_keys(b, "b_")
        case TriedSetup():
            return _fields_except(value, "status", "labels") | {
                "standing": value.status,
                "changed": value.changed,
                "changed_in_source": value.changed_in_source,
                "changed_at_most": value.changed_at_most,
                **noise_keys(value.labels),
                "lost_labels": value.labels.lost_labels if value.labels else [],
            }
        case Worded():
            return _fields_except(value) | {"setting": {}}
        case GivenLabel():
            return _fields_except(value) | {
                "rationale_from": value.rationale_from and short_name(value.rationale_from),
                "conditions": [short_name(condition) for condition in value.conditions],
                "only_sometimes": [short_name(condition) for condition in value.only_sometimes],
            }
        case Recommendation():
            return _recommendation_keys(value)
        case Gate():
            return _gate_keys(value)
        case Reproduction():
            return _reproduction_keys(value)
        case JobResult():
            return _job_keys(value)
        case Part():
            return {"verdict": value.verdict, "reason": reproduction.part_reason(value)}
    return _fields_except(value)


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


def _comparison_keys(found: Comparison | None) -> Keys:
    """Return the keys of a comparison that a recommendation and a job's check share."""
    is_of_labels = found is not None and found.measure == "labels"
    share = found.share if found and is_of_labels else None
    return {
        "rows": found and found.rows,
        "changed": share and max(share, 0.0),
        "changed_at_most": found.at_most if found and is_of_labels else None,
        **noise_keys(found),
        "unchecked_labels": found.unchecked_labels if found else [],
        "reference_failed": found.reference_failed if found else 0,
    }


def _evidence_keys(decision: Decision) -> Keys:
    labels = decision.labels
    accuracy = decision.accuracy
    return {
        "reference": decision.reference,
        "stands_in": decision.stands_in,
        "confirmed_by": decision.confirmed_by,
        **_comparison_keys(labels or accuracy),
        "effective_rows": labels and labels.effective_rows,
        "accuracy_loss": accuracy and accuracy.share,
        "accuracy_loss_at_most": accuracy and accuracy.at_most,
        "rows_needed": labels.rows_needed if labels and decision.is_provisional else None,
    }


def _job_keys(job: JobResult) -> Keys:
    found = job.check
    check = {
        "basis": job.basis,
        "verdict": found and _JOB_VERDICTS[found.verdict],
        "reference": job.reference,
        "stands_in": job.stands_in,
        "tolerance": found and found.tolerance,
        "is_exact": bool(found and found.is_exact),
        "lost_labels": found.lost_labels if found else [],
        "labels_in_doubt": found.labels_in_doubt if found and found.verdict != "fail" else [],
        **_comparison_keys(found),
    }
    return {
        **_fields_except(job, "settings", "spent", "basis", "reference", "stands_in"),
        **_fields_except(job.spent),
        "check": check,
        "changed_at_most": job.changed_at_most,
    }


def _recommendation_keys(choice: Recommendation) -> Keys:
    second, alone = choice.runner_up, choice.single_user
    queue = [key for key in Forecast.__struct_fields__ if key not in _PRIVATE_FORECAST_FIELDS]
    return {
        **decision_keys(choice.decision),
        "reason": recommendation.reason(choice),
        "ruled_out": [
            {
                "condition": judged.figures.condition,
                "reason": recommendation.violations(judged),
                "items_needed": judged.labels and judged.labels.rows_needed,
            }
            for judged in choice.ruled_out
        ],
        "runner_up": second
        and {
            "condition": second.figures.condition,
            "ratio": second.ratio.value,
            "ratio_ci": second.ratio.interval,
            "verdict": second.ratio.verdict,
        },
        "single_user": alone
        and {"condition": alone.condition, "reason": recommendation.rate(alone)},
        "caveats": list(recommendation.caveats(choice)),
        **{f"queue_{key}": getattr(choice.forecast, key, None) for key in queue},
    }


def _gate_keys(result: Gate) -> Keys:
    return {
        "verdict": result.verdict,
        "reason": gate.reason(result),
        **_fields_except(
            result,
            "settings",
            "against",
            "candidate_items",
            "backends",
            "without_long_rows",
            "doubts",
            "not_compared",
            "noise_known",
            "servers_restarted",
        ),
        "changes": list(map(gate_keys, result.changes)),
        "pairs": [_pair_keys(pair, result.rules) for pair in result.pairs],
        "unmeasured": [str(condition) for condition in result.unmeasured],
        "differences": [gate.difference(difference) for difference in result.differences],
        "notes": list(gate.notes(result)),
        "findings": worded(result.findings),
    }


def _pair_keys(pair: Pair, rules: Rules) -> Keys:
    def checked(check: Check) -> Keys:
        opening = {"verdict": check.verdict, "reason": gate.check_reason(check, rules)}
        if not isinstance(check, Comparison):
            return opening | _fields_except(check, "comparable")
        return opening | {
            "items": check.rows,
            "effect": check.unweighted_share,
            "upper_bound": check.at_most,
            "effect_in_source": check.share if check.is_weighted else None,
            "effective_rows": check.effective_rows,
            **noise_keys(check),
            "candidate_noise": check.candidate_noise,
            "p_value": check.p_value,
            "noisier_p_value": check.noisier_p_value,
            "baseline_failed": check.reference_failed,
            "mended": check.mended,
            "lost_labels": check.lost_labels,
            "unchecked_labels": check.unchecked_labels,
        }

    return {
        "baseline": pair.baseline.backend,
        "candidate": pair.candidate.backend,
        **_load_keys(pair.candidate),
        "variant": pair.candidate.variant,
        "fields": {name: checked(check) for name, check in pair.fields.items()},
        "any_field": pair.any_field and checked(pair.any_field),
        "validity": checked(pair.validity),
        "speed": pair.speed and checked(pair.speed),
        "accuracy": pair.accuracy,
    }


def _reproduction_keys(result: Reproduction) -> Keys:
    return {
        "verdict": result.verdict,
        "reason": reproduction.reason(result),
        **_fields_except(
            result,
            "measured",
            "same_hardware",
            "sealed",
            "deviations",
            "stand_in_panel",
            "models_not_rerun",
        ),
        "claims": [
            {"kind": claim.kind, "subject": reproduction.subject(claim)}
            | _fields_except(claim, "about")
            for claim in result.claims
        ],
        "notes": list(reproduction.notes(result)),
        "findings": worded(result.measured.findings),
        "gate": result.gate,
    }
