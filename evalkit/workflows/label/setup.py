"""Which setup labels the queue. From a run come its task and its settings, never a server."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from evalkit.errors import InputError
from evalkit.servers.embedded.models import MODELS
from evalkit.store.conditions import Condition, Load
from evalkit.store.manifest import BackendFacts
from evalkit.store.queries import MASK, without_query_values
from evalkit.store.race import EMBEDDED, Backend
from evalkit.store.reader import StoredRun
from evalkit.task.variant import TaskVariant
from evalkit.workflows.plan.plan import Plan, plan_classification
from evalkit.workflows.plan.race_input import RaceInput

if TYPE_CHECKING:
    from evalkit.analysis.decide.decision import Decision


@dataclass(frozen=True)
class JobSetup:
    """The setup that labels a queue, and what a run measured of it."""

    plan: Plan  # of its one backend
    condition: Condition
    measured: BackendFacts | None = None
    measured_rate: float | None = None
    warnings: list[str] = field(default_factory=list)

    @property
    def backend(self) -> Backend:
        """The backend that gets the requests."""
        return self.plan.race.backends[self.condition.backend]

    @property
    def variant(self) -> TaskVariant:
        """The variant of the task that is sent."""
        variant = self.plan.variants[self.condition.variant]
        assert isinstance(variant, TaskVariant)
        return variant


def as_given(given: RaceInput) -> JobSetup:
    """Return the setup that the settings name, which must be one backend and one variant."""
    race = given.race
    if race.panel is None:
        raise InputError("nothing says how to label: give --use RUN, or --panel")
    for kind, names in (("backend", race.backends), ("variant", race.variants)):
        if len(names) > 1:
            raise InputError(
                f"one {kind} labels a queue, not {', '.join(names)}: name one with --{kind}, "
                "or let --use RUN choose"
            )
    plan, name = plan_classification(given), next(iter(race.backends))
    for variant, reason in plan.skipped.items():
        raise InputError(f"the task cannot take {variant}: {reason}")
    return JobSetup(plan, Condition(name, list(plan.variants)[-1], _highest(given, name)))


def as_decided(
    given: RaceInput, run: StoredRun, decision: "Decision", *, is_load_given: bool
) -> JobSetup:
    """Apply a run's decision to the given server. With `is_load_given`, the job has its own -c."""
    best, manifest = decision.condition, run.manifest
    name, then = _backend_for(best.backend, given, run), manifest.race.backends[best.backend]
    if best.load.rate and not is_load_given:
        raise InputError("the run measured arrivals, and a queue needs a concurrency: give -c N")
    load = _highest(given, name) if is_load_given else best.load
    backend = replace(
        _with_measured_settings(then, given.race.backends[name]), concurrency=[load.concurrency]
    )
    race = replace(given.race, backends={name: backend})
    if "cache" not in given.stated:
        race = replace(race, cache=manifest.race.cache)
    warnings = []
    if load != best.load:
        warnings.append(f"the run chose {best.load}, and a batch's size can change labels")
    if len(backend.urls) != len(then.urls):
        warnings.append(f"the run measured {len(then.urls)} replicas, not {len(backend.urls)}")
    if backend.max_per_minute != then.max_per_minute:
        warnings.append("max_per_minute is not the run's")
    rate = None if warnings else decision.valid_per_s
    if name != best.backend and best.backend in manifest.settings:
        warnings.append(f"the run chose {best.backend}: see that this server is set up so")
    if decision.is_provisional:
        warnings.append(f"{best} is not yet shown to keep your labels: `evalkit report` says why")
    if any(caveat.about == "nothing_confirmed" for caveat in decision.caveats):
        warnings.append("the tune confirmed nothing faster, so its baseline labels the queue")
    plan = plan_classification(given._replace(race=race), run)
    condition = Condition(name, best.variant, load)
    return JobSetup(plan, condition, manifest.backends[best.backend], rate, warnings)


def _highest(given: RaceInput, name: str) -> Load:
    if not (levels := given.race.levels_of(name)):
        raise InputError("labelling searches for no concurrency: give one with -c, or --use RUN")
    return Load(levels[-1])


def _backend_for(measured: str, given: RaceInput, run: StoredRun) -> str:
    setting, names = run.manifest.settings.get(measured), list(given.race.backends)
    for name in (measured, setting.backend if setting else None):
        if name in names:
            return name
    if len(names) == 1:
        return names[0]
    raise InputError(f"the run chose {measured}, which is not among {', '.join(names)}")


def _with_measured_settings(then: Backend, now: Backend) -> Backend:
    """Fill in the settings that `now` leaves unset from the backend that was measured."""
    kept: dict[str, Any] = {"engine": then.engine, "omit": then.omit}
    kept["max_per_minute"] = then.max_per_minute
    if without_query_values(now.urls) == then.urls and not now.priced:
        kept |= {"price_per_hour": then.price_per_hour, "price_per_million": then.price_per_million}
    if MASK.encode() not in msgspec.json.encode(then.extra_body):
        kept["extra_body"] = then.extra_body
    if now.url == then.url == EMBEDDED:
        kept["slots"] = then.slots
        if then.model and then.model.lower() not in MODELS and not now.model:
            raise InputError("the run's embedded server had a GGUF file: name it with --model")
    if (now.url == EMBEDDED) == (then.url == EMBEDDED):
        kept["model"] = then.model
    now = replace(now, **{key: value for key, value in kept.items() if not getattr(now, key)})
    client = "openai" if "openai" in (now.client, then.client) else now.client
    return replace(now, stream=now.stream and then.stream, client=client)
