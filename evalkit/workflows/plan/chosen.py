"""Apply a run's chosen setup to the user's servers. No address or command is taken from a run."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from evalkit.errors import InputError
from evalkit.files import StrPath
from evalkit.servers.embedded.models import MODELS
from evalkit.store.conditions import Condition
from evalkit.store.queries import MASK, without_query_values
from evalkit.store.race import EMBEDDED, Backend
from evalkit.store.reader import StoredRun
from evalkit.workflows.plan.race_input import RaceInput


def require_servers(
    chosen: Condition, race_file: StrPath | None, settings: Mapping[str, Any]
) -> None:
    """Raise InputError if the user has named no server."""
    if race_file is None and not settings.get("backends"):
        raise InputError(
            f"the run chose {chosen.backend}, but evalkit never takes an address from a run: "
            "give its race file, or --backend URL"
        )


def backend_for(measured: str, given: RaceInput, run: StoredRun) -> str:
    """Find the measured backend among those given: by its name, or as the only new name."""
    setting = run.manifest.settings.get(measured)
    names = list(given.race.backends)
    for name in (measured, setting.backend if setting else None):
        if name in names:
            return name
    others = [name for name in names if name not in run.manifest.backends]
    if len(others) == 1:
        return others[0]
    raise InputError(f"the run chose {measured}, which is not among {', '.join(names)}")


def with_measured_settings(then: Backend, now: Backend) -> Backend:
    """Fill in the settings that `now` leaves unset from the backend that was measured."""
    kept: dict[str, Any] = {"engine": then.engine, "omit": then.omit}
    kept |= {"max_per_minute": then.max_per_minute, "max_billed_tokens": then.max_billed_tokens}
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
