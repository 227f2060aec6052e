"""Putting a race together from a file and flags, and refusing one that cannot be run."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from evalkit import files, shipped
from evalkit.client.engines.address import Address
from evalkit.client.engines.detect import ENGINES
from evalkit.data.items import ORIGIN_FILE
from evalkit.data.sources.formats import kind_of_suffix
from evalkit.errors import InputError, suggest
from evalkit.store.race import EMBEDDED, Backend, Race, Setting
from evalkit.store.secrets import Secrets
from evalkit.workflows.plan.arrival_input import ARRIVAL_KEYS
from evalkit.workflows.plan.grid import expand_settings
from evalkit.workflows.plan.variant_input import chosen_variants

_VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*")
_KEYWORD_KEYS = ("concurrency", "rate", "method", "cache", "engine", "client")


class RaceInput(NamedTuple):
    """A checked race, and where its keys came from."""

    race: Race
    base: Path  # where relative paths start, and where servers are started
    stated: frozenset[str] = frozenset()  # the keys that the file or the settings gave
    settings: Mapping[str, Setting] = {}  # by the name that each is raced under
    measures_confidence: bool = False  # each variant is raced with a confidence and without


def read_race(
    race_file: files.StrPath | None,
    settings: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    *,
    arrivals: bool = False,
) -> RaceInput:
    """Build and check a race. Settings override the race file, which overrides the defaults.

    A file may serve several verbs, so a verb that takes no `arrivals` ignores their keys.
    """
    data = dict(defaults or {})
    base = Path.cwd()
    where = "the race"
    written: dict[str, Any] = {}
    if race_file is not None:
        path = Path(race_file)
        kind = next(filter(kind_of_suffix, path.suffixes[-2:]), None)
        if kind and path.suffix.lower() not in (".toml", ".txt"):
            raise InputError(
                f"{path} is a {kind} file, where a race file (TOML) is expected. `label` takes one "
                "queue at a time, and `tune` takes its queue as --rows FILE"
            )
        written = files.without_stamp(files.read_toml(path), "race", path)
        data |= written
        base = path.resolve().parent
        where = str(path)
        if isinstance(panel := data.get("panel"), str):
            beside = base / Path(panel).expanduser()
            is_local = (beside / ORIGIN_FILE).exists()
            data["panel"] = str(beside if is_local else shipped.panels().get(panel, beside))
    given = {key: value for key, value in settings.items() if value is not None and value != ()}
    for_each = {key: given.pop(key) for key in ("model", "api_key_env") if key in given}
    listed = data.pop("backends", {})
    if not isinstance(listed, dict) or not all(
        isinstance(table, dict) for table in listed.values()
    ):
        raise InputError(f"{where}: write each backend as a table, [backends.NAME]")
    tables = _choose_backends(listed, _by_name(given.pop("backends", None)))
    for key, value in for_each.items():
        _set_on_backends(tables, key, value)
    if "concurrency" in given:
        for table in tables.values():
            table.pop("concurrency", None)
    if not arrivals and (unused := sorted(given.keys() & ARRIVAL_KEYS)):
        raise InputError(f"{unused[0]} is for `run` and `check` on a panel")
    if not arrivals or ("concurrency" in given and not given.keys() & ARRIVAL_KEYS):
        data = {key: value for key, value in data.items() if key not in ARRIVAL_KEYS}
    stated = frozenset([*written, *given])
    variants = chosen_variants(data.pop("variants", {}), base, given.pop("variants", None))
    race = files.parse_strict(_normalised(data | given), Race, where)
    tables, combinations = _with_settings(tables)
    backends = {
        name: files.parse_strict(_normalised(table), Backend, f"{where}, backend {name!r}")
        for name, table in tables.items()
    }
    race = replace(race, backends=backends, variants=variants)
    if not race.backends:
        raise InputError("no backend to race: give --backend URL, or a race file")
    for name, backend in race.backends.items():
        try:
            _check_backend(name, backend)
        except InputError as error:
            raise InputError(Secrets(race).scrub(f"backend {name!r}: {error}")) from None
    if "rate" in given and "concurrency" not in given:  # it replaces the file's
        stated -= {"concurrency"}
    return RaceInput(race, base, stated, combinations)


def _name_of(address: str) -> str:
    """Return the name of a backend that was given none: its host and port."""
    if address.strip().lower() == EMBEDDED:
        return EMBEDDED
    try:
        root = Address.parse(address).root
    except InputError:  # whose text would repeat any password
        raise InputError(
            "write a backend as URL or NAME=URL, like http://127.0.0.1:11434"
        ) from None
    return f"{root.host}:{root.explicit_port}" if root.explicit_port else str(root.host)


def _by_name(given: str | Sequence[str] | Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Name backends that are given as in --backend: URL, NAME=URL, or either with more replicas."""
    if given is None or isinstance(given, Mapping):
        return given
    backends: dict[str, Any] = {}
    for text in [given] if isinstance(given, str) else given:
        name, equals, addresses = text.partition("=")
        is_named = equals and addresses and "://" not in name and "?" not in name
        urls = re.split(r",(?=https?://)", addresses if is_named else text)
        if (name := name if is_named else _name_of(urls[0])) in backends:
            raise InputError(
                f"two backends are named {name!r}: write NAME=URL for each, or URL,URL for replicas"
            )
        backends[name] = urls if len(urls) > 1 else urls[0]
    return backends


def _choose_backends(
    listed: dict[str, dict[str, Any]], given: Mapping[str, Any] | None
) -> dict[str, dict[str, Any]]:
    """Return the given backends, if any, each laid over the file's table of the same name."""
    if not given:
        return listed
    return {
        name: listed.get(name, {})
        | (dict(backend) if isinstance(backend, Mapping) else {"url": backend})
        for name, backend in given.items()
    }


def _with_settings(
    tables: dict[str, dict[str, Any]],
) -> tuple[dict[str, dict[str, Any]], dict[str, Setting]]:
    """Expand every backend's settings, and return the tables and the combinations by name."""
    expanded: dict[str, tuple[dict[str, Any], Setting | None]] = {}
    for name, table in tables.items():
        try:
            expanded |= expand_settings(name, table)
        except InputError as error:
            raise InputError(f"backend {name!r}: {error}") from None
    settings = {name: setting for name, (_, setting) in expanded.items() if setting}
    return {name: table for name, (table, _) in expanded.items()}, settings


def _set_on_backends(tables: dict[str, dict[str, Any]], key: str, value: Any) -> None:
    """Set a key on every backend, or by a mapping from names in which None means the rest."""
    values = dict(value) if isinstance(value, Mapping) else {None: value}
    for name in values.keys() - tables.keys() - {None}:
        raise InputError(
            f"{key} is given for a backend that is not raced; {suggest(str(name), tables)}"
        )
    for name, table in tables.items():
        if (chosen := values.get(name, values.get(None))) is not None:
            table[key] = str(chosen)


def _normalised(table: dict[str, Any]) -> dict[str, Any]:
    """Accept one number for a list of them, a keyword in any case, and a path for text."""
    tidy = dict(table)
    for key, value in table.items():
        if key in ("concurrency", "prompt_tokens") and isinstance(value, int | range):
            tidy[key] = [value] if isinstance(value, int) else list(value)
        elif key == "rate" and isinstance(value, int | float):
            tidy[key] = [value]
        elif key in _KEYWORD_KEYS and isinstance(value, str):
            tidy[key] = value.strip().lower()
        elif isinstance(value, os.PathLike):
            tidy[key] = os.fspath(value)
    return tidy


def _check_backend(name: str, backend: Backend) -> None:
    """Raise InputError if a backend's settings are invalid or contradict each other."""
    if not name.strip():
        raise InputError("it needs a name")
    if backend.engine is not None and backend.engine not in ENGINES:
        raise InputError(f"unknown engine {backend.engine!r}; {suggest(backend.engine, ENGINES)}")
    if backend.engine == "ollama" and backend.client == "openai":
        raise InputError("the openai SDK cannot speak Ollama's own API: leave out engine")
    if backend.url == EMBEDDED:
        if backend.start:
            raise InputError("the embedded server takes no start command")
        return
    if backend.slots is not None:
        raise InputError("slots is a setting of the embedded server alone")
    if backend.env and not backend.start:
        raise InputError("env is for a server that evalkit starts: add start")
    for url in [*backend.urls, *filter(None, [backend.proxy])]:
        Address.parse(url)
    for header, value in request_headers(backend).items():
        if not (header + value).isprintable():
            raise InputError(f"the header {header!r} holds a line break or a control character")
        if header.lower() == "authorization" and any("@" in url for url in backend.urls):
            raise InputError("give credentials in the URL or as a key, not both")


def request_headers(backend: Backend) -> dict[str, str]:
    """Return a backend's headers, with its API key from the environment."""
    variable = backend.api_key_env
    if variable is None:
        return backend.headers
    if key := os.environ.get(variable, "").strip():
        on_azure = backend.url != EMBEDDED and Address.parse(backend.urls[0]).deployment
        keyed = {"Authorization": f"Bearer {key}"} | ({"api-key": key} if on_azure else {})
        return backend.headers | keyed
    if _VARIABLE_NAME.fullmatch(variable):
        raise InputError(f"the variable {variable}, which should hold its API key, is not set")
    # It may be the key itself, so it is not repeated.
    raise InputError("api_key_env must be the name of a variable that is set, not the key itself")
