"""Checking the keys of a race that ask for arrivals at a rate."""

from collections.abc import Collection, Mapping

from evalkit.errors import InputError
from evalkit.servers.launcher import Launcher
from evalkit.store.race import Race
from evalkit.task.variant import TaskVariant

ARRIVAL_KEYS = ("rate", "deadline", "on_time")
NO_PACKS = "arrivals come one at a time, so there is nothing to pack"


def check_arrivals(
    race: Race,
    stated: Collection[str],
    panel_variant: TaskVariant,
    launchers: Mapping[str, Launcher],
) -> None:
    """Raise `InputError` if the race's rate or deadline conflicts with its other keys."""
    if not race.rate:
        if race.deadline:
            raise InputError(
                "a deadline is for arrivals: add --rate. To limit latency at a concurrency, use "
                "`evalkit report --max-p95`"
            )
        return
    if not race.deadline and (race.rate == "auto" or "on_time" in stated):
        raise InputError("nothing says what is on time: add --deadline SECONDS")
    if race.method == "batch":
        raise InputError("arrivals take no method = batch: the panel alone meets an idle server")
    if panel_variant.items_per_request > 1:
        raise InputError(f"the panel's own task is packed, and {NO_PACKS}")
    sized = [name for name, launcher in launchers.items() if launcher.starts_for_each_load]
    if "concurrency" in stated and not sized:
        raise InputError("give a concurrency or a rate, not both: arrivals wait for no free slot")
    for name in sized:
        if race.levels_of(name) is None:
            raise InputError(f"{name} is started with a number of slots: give it with -c N")
