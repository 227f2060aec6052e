"""What `--cascade` names, and whether the task can take it."""

from dataclasses import dataclass

from msgspec.structs import replace

from evalkit.analysis.labelling import STUDENT
from evalkit.errors import InputError, suggest
from evalkit.store.conditions import Condition
from evalkit.task.fields import field_of
from evalkit.task.properties import properties_of
from evalkit.task.variant import TaskVariant
from evalkit.workflows.label.setup import JobSetup, highest_load
from evalkit.workflows.plan.plan import plan_like
from evalkit.workflows.plan.race_input import RaceInput


@dataclass(frozen=True)
class CascadePlan:
    """A job's first stage, and the share of labels that may change in all."""

    backend: JobSetup | None  # None for a student
    tolerance: float


def split_backends(given: RaceInput, first_stage: str | None) -> tuple[RaceInput, RaceInput | None]:
    """Return the race without the first stage's backend, and one of that backend alone, if any."""
    backends = given.race.backends
    if first_stage is not None and STUDENT in backends:
        raise InputError(f"with --cascade, no backend can be named {STUDENT}: rename it")
    if first_stage is None or (first_stage not in backends and first_stage.lower() == STUDENT):
        return given, None
    if first_stage not in backends:
        raise InputError(
            "--cascade takes student, or the name of a cheaper backend, as in --backend cheap=URL "
            f"--cascade cheap; {suggest(first_stage, [STUDENT, *backends])}"
        )
    if not (others := {name: backends[name] for name in backends if name != first_stage}):
        raise InputError(f"{first_stage} is the first stage, so give the model as another backend")
    return (
        given._replace(race=replace(given.race, backends=others)),
        given._replace(race=replace(given.race, backends={first_stage: backends[first_stage]})),
    )


def plan_cascade(choice: JobSetup, first: RaceInput | None, tolerance: float) -> CascadePlan:
    """Plan a cascade before a setup. Raises InputError if the task cannot take one."""
    _require_single_labels(choice.variant)
    if not 0 < tolerance < 1:
        raise InputError("a cascade changes some labels, so it needs a tolerance between 0 and 1")
    if first is None:
        return CascadePlan(None, tolerance)
    (name,) = first.race.backends
    condition = Condition(name, choice.condition.variant, highest_load(first, name))
    return CascadePlan(
        JobSetup(plan_like(first, choice.plan), condition).with_confidence(), tolerance
    )


def _require_single_labels(variant: TaskVariant) -> None:
    """Raise InputError if a field is a set, or the label is free text."""
    for field in variant.fields:
        if field.is_set:
            raise InputError(f"a cascade takes one label for each field, and {field.path} is a set")
    schema = variant.schema
    label = variant.task.label
    own = (found for found in properties_of(schema, label) if found.path == label)
    if not any(field_of(schema, found)[1] for found in own):
        raise InputError(f"a cascade takes labels from a list, and {label} is not one")
