"""A backend's `settings`: every combination becomes a backend of its own."""

import math
import re
from itertools import product
from typing import Any

from evalkit import files
from evalkit.errors import InputError
from evalkit.store.credentials import CredentialFinder
from evalkit.store.race import Backend, Setting, map_values, setting_text

MAX_COMBINATIONS = 1000
Table = dict[str, Any]


def expand_settings(name: str, table: Table) -> dict[str, tuple[Table, Setting | None]]:
    """Return a backend's table and `Setting` for each combination, by its name in the race."""
    table = dict(table)
    if not (grid := table.pop("settings", None)):
        return {name: (table, None)}
    if not isinstance(grid, dict):
        raise InputError(f"write its settings as a table, [backends.{name}.settings]")
    lists = {
        key: list(given) if isinstance(given, list | tuple | range) else [given]
        for key, given in grid.items()
    }
    _check_settings(lists, table)
    combinations: dict[str, tuple[Table, Setting | None]] = {}
    for values in product(*lists.values()):
        setting = files.parse(
            {"backend": name, "values": dict(zip(lists, values, strict=True))}, Setting, "settings"
        )
        shown = ", ".join(
            f"{key}={setting_text(value) or 'none'}" for key, value in setting.values.items()
        )
        if (full_name := f"{name}[{shown}]") in combinations:
            raise InputError(f"its settings give {shown} twice")
        combinations[full_name] = (
            _fill_placeholders(table, setting.values) | {"settings": setting.values},
            setting,
        )
    # Those that differ only in their requests follow each other, and so share a server start.
    launches = [
        [filled.get(key) for key in ("start", "env")] for filled, _ in combinations.values()
    ]
    launch_order = dict(zip(combinations, map(launches.index, launches), strict=True))
    return {
        full_name: combinations[full_name]
        for full_name in sorted(combinations, key=launch_order.__getitem__)
    }


def _check_settings(lists: dict[str, list[Any]], table: Table) -> None:
    """Raise InputError if a setting is empty, unused or secret, or the grid is too large."""
    for key, values in lists.items():
        if key == "concurrency":
            raise InputError(
                "concurrency does not go under settings: give it for the backend or for the race"
            )
        if not values:
            raise InputError(f"the setting {key} has no value")
        if f"{{{key}}}" not in repr(table):
            raise InputError(
                f"the setting {key} is not used: write {{{key}}} in start, env, model or "
                "extra_body, and override that with no flag"
            )
        if CredentialFinder().of(
            Backend(url="", extra_body={key: values}, start=_as_arguments(values))
        ):
            raise InputError(
                f"the setting {key} looks like a credential, and settings are shown in reports"
            )
    if (count := math.prod(map(len, lists.values()))) > MAX_COMBINATIONS:
        raise InputError(
            f"its settings have {count:,} combinations, over the limit of {MAX_COMBINATIONS:,}"
        )


def _as_arguments(values: list[Any]) -> list[str]:
    """Return values as a command's arguments. A list among them gives several."""
    return [
        setting_text(part)
        for value in values
        for part in (value if isinstance(value, list) else [value])
    ]


def _fill_placeholders(table: Table, values: Table) -> Table:
    """Return a backend's table with each {placeholder} replaced by its setting's value."""
    placeholder = re.compile("|".join(re.escape(f"{{{key}}}") for key in values))

    def fill(value: Any) -> Any:
        """Fill in one value. A placeholder that stands alone keeps its value's type."""
        if not isinstance(value, str):
            return value
        if placeholder.fullmatch(value):
            return values[value[1:-1]]
        return placeholder.sub(lambda found: setting_text(values[found[0][1:-1]]), value)

    filled: Table = map_values(fill, table)
    if isinstance(start := filled.get("start"), list):
        filled["start"] = _as_arguments(start)
    if isinstance(env := filled.get("env"), dict):
        filled["env"] = {key: setting_text(value) for key, value in env.items()}
    return filled | {
        key: setting_text(filled[key]) for key in ("model", "weights") if key in filled
    }
