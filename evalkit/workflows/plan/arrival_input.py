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
        raise InputError("add --deadline SECONDS, to say when an answer is on time")
    if race.method == "batch":
        raise InputError(
            "--rate cannot be used with the batch method, which would measure an idle server"
        )
    if panel_variant.items_per_request > 1:
        raise InputError(f"the panel's own task is packed, and {NO_PACKS}")
    sized = [name for name, launcher in launchers.items() if launcher.starts_for_each_load]
    if "concurrency" in stated and not sized:
        raise InputError(
            "give a concurrency or a rate, not both: with a rate, no request waits for another"
        )
    for name in sized:
        if race.levels_of(name) is None:
            raise InputError(f"{name} is started with a number of slots: give it with -c N")
