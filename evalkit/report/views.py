"""Results as the documents that `--json` prints. Every key here is public."""

from typing import Any

import msgspec

from evalkit.analysis.gate.verdict import Gate, Pair
from evalkit.analysis.model import Comparison, GivenLabel, PairAgreement, Scaling
from evalkit.record.conditions import Condition


def condition_keys(condition: Condition) -> dict[str, Any]:
    return {"backend": condition.backend, "concurrency": condition.concurrency}


def view(value: Any) -> Any:
    """A struct's fields are its keys, and those of its `condition` stand among them."""
    match value:
        case Condition():
            return condition_keys(value)
        case msgspec.Struct():
            fields = _fields(value)
            own = fields.pop("condition", None)
            return (view(own) if own else {}) | view(fields)
        case dict():
            return {key: view(inner) for key, inner in value.items()}
        case list():
            return [view(inner) for inner in value]
    return value


def _fields(value: msgspec.Struct) -> dict[str, Any]:
    fields = msgspec.structs.asdict(value)
    match value:
        case Comparison(a=a, b=b):
            fields |= {"a": a.backend, "b": b.backend, "concurrency": a.concurrency}
        case PairAgreement(a=a, b=b):
            fields |= {"a": a.backend, "a_concurrency": a.concurrency}
            fields |= {"b": b.backend, "b_concurrency": b.concurrency}
        case Pair(baseline=a, candidate=b):
            fields |= {"baseline": a.backend, "candidate": b.backend}
            fields |= {"concurrency": a.concurrency}
        case Scaling():
            return {"backend": fields.pop("setup").backend} | fields
        case GivenLabel():
            fields["conditions"] = [short_name(one) for one in value.conditions]
        case Gate():
            fields["unmeasured"] = [str(one) for one in value.unmeasured]
    return fields


def short_name(condition: Condition) -> str:
    return f"{condition.backend} c{condition.concurrency}"
