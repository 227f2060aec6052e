"""Read and validate a race from its file and flags: backends, settings, variants and arrivals."""

import math
import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from evalkit import files
from evalkit.client.probe import Address
from evalkit.data.panel import ORIGIN_FILE, LoadedPanel, fields_by_id
from evalkit.data.queue import as_instruction
from evalkit.data.sources.table import kind_of_suffix
from evalkit.errors import InputError, suggest
from evalkit.files import shipped_panels
from evalkit.servers.process import Launcher
from evalkit.servers.server import ENGINES
from evalkit.store.race import EMBEDDED, Backend, Race, Setting, map_values, setting_text
from evalkit.store.secrets import CredentialFinder, Secrets
from evalkit.task.answers import fields_of
from evalkit.task.decode import DECODE_PREFIX
from evalkit.task.rubric import instruction_in
from evalkit.task.schema import Schema
from evalkit.task.shapes.config import UnsupportedShape
from evalkit.task.task import Decoding, Task
from evalkit.task.variant import DEFAULT_VARIANT, TaskVariant
from evalkit.text import unique_name

MAX_COMBINATIONS = 1000
TOKEN_LIMIT_KEYS = ("max_tokens", "context")
ARRIVAL_KEYS = ("rate", "deadline", "on_time")
NO_PACKS = "arrivals come one at a time, so there is nothing to pack"
_VARIABLE_NAME = re.compile(r"[A-Z_][A-Z0-9_]*")
_KEYWORD_KEYS = ("concurrency", "rate", "method", "cache", "engine", "client")
Table = dict[str, Any]


class RaceInput(NamedTuple):
    """A checked race, and where its keys came from."""

    race: Race
    base: Path  # where relative paths start, and where servers are started
    stated: frozenset[str] = frozenset()  # the keys that the file or the settings gave
    settings: Mapping[str, Setting] = {}  # by the name that each is raced under
    measures_confidence: bool = False  # each variant is raced with a confidence and without
    token_limits: Mapping[str, int] = {}  # max_tokens and context, in place of every task's own

    def with_race(self, **changes: Any) -> "RaceInput":
        """Return this input with some of the race's keys changed."""
        return self._replace(race=msgspec.structs.replace(self.race, **changes))


def read_race(
    race_file: files.StrPath | None,
    settings: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
    *,
    arrivals: bool = False,
    needs_a_backend: bool = True,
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
            data["panel"] = str(beside if is_local else shipped_panels().get(panel, beside))
    given = {key: value for key, value in settings.items() if value is not None and value != ()}
    for_each = {key: given.pop(key) for key in ("model", "api_key_env", "price") if key in given}
    token_limits = {key: given.pop(key) for key in TOKEN_LIMIT_KEYS if key in given}
    files.parse_strict(token_limits, Decoding, "the limits")
    listed = data.pop("backends", {})
    if not isinstance(listed, dict) or not all(
        isinstance(table, dict) for table in listed.values()
    ):
        raise InputError(f"{where}: write each backend as a table, [backends.NAME]")
    tables = _choose_backends(listed, _backends_by_name(given.pop("backends", None)))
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
    tables, combinations = _expand_all_settings(tables)
    backends = {
        name: files.parse_strict(_normalised(table), Backend, f"{where}, backend {name!r}")
        for name, table in tables.items()
    }
    race = msgspec.structs.replace(race, backends=backends, variants=variants)
    if needs_a_backend and not race.backends:
        raise InputError("no backend to race: give --backend URL, or a race file")
    for name, backend in race.backends.items():
        try:
            _check_backend(name, backend)
        except InputError as error:
            raise InputError(Secrets(race).scrub(f"backend {name!r}: {error}")) from None
    if "rate" in given and "concurrency" not in given:  # it replaces the file's
        stated -= {"concurrency"}
    return RaceInput(race, base, stated, combinations, token_limits=token_limits)


def refuse_unused(settings: Mapping[str, object], keys: list[str], what: str) -> None:
    """Raise InputError if any of `keys` was given directly.

    A race file may hold them, since it can serve several verbs.
    """
    for key in keys:
        if settings.get(key):
            raise InputError(f"{what} takes no {key}")


def expand_settings(name: str, table: Table) -> dict[str, tuple[Table, Setting | None]]:
    """Return a backend's table and `Setting` for each combination, by its name in the race."""
    table = dict(table)
    if not (grid := table.pop("settings", None)):
        return {name: (table, None)}
    if not isinstance(grid, dict):
        raise InputError(f"write its settings as a table, [backends.{name}.settings]")
    lists = {key: _as_list(given) for key, given in grid.items()}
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


def _as_list(given: Any) -> list[Any]:
    """Return a sequence as a list, and any other value as a list of one."""
    if isinstance(given, list | tuple | range):
        return list(given)
    return [given]


def _as_arguments(values: list[Any]) -> list[str]:
    """Return values as a command's arguments. A list among them gives several."""
    return [setting_text(part) for value in values for part in _as_list(value)]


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


def chosen_variants(listed: Any, base: Path, given: Any) -> dict[str, Table]:
    """Return the tables of the variants to race: the given ones, or else the file's.

    A given variant is a shape, a name from the file, or NAME=TASK.toml.
    """
    if not isinstance(listed, dict) or not all(
        isinstance(table, dict) for table in listed.values()
    ):
        raise InputError("write each variant as a table, [variants.NAME]")
    tables = {name: _resolve_paths(table, base) for name, table in listed.items()}
    if given:
        named = _named_variants(given, tables)
        tables = {}
        for name, table in named:
            if name in tables:
                raise InputError(f"two variants are named {name!r}")
            tables[name] = _resolve_paths(_as_table(table), Path.cwd())
    if tables.get(DEFAULT_VARIANT) in ({}, {"shape": "default"}):
        del tables[DEFAULT_VARIANT]  # it always runs
    for name in tables:
        if not name.strip() or name == DEFAULT_VARIANT or name.startswith(DECODE_PREFIX):
            raise InputError(f"a variant cannot be named {name!r}: the panel's own task is default")
    return tables


def _named_variants(given: Any, listed: dict[str, Table]) -> Iterable[tuple[str, Any]]:
    """Yield the name and the table of each variant: from a mapping, or from --variant values."""
    if isinstance(given, Mapping):
        yield from given.items()
        return
    texts = [given] if isinstance(given, str) else given
    for text in texts:
        name, equals, path = text.partition("=")
        if equals:
            yield name, {"task": path}
        elif text in listed:
            yield text, listed[text]
        elif text.lower().endswith(".toml"):
            raise InputError(f"give a task file a name, like --variant mine={text}")
        else:
            yield from (
                (shape, {"shape": shape}) for shape in text.lower().replace(",", " ").split()
            )


def _as_table(given: Any) -> Table:
    """Return a variant as a table. A string is a task file if it ends in .toml, else a shape."""
    if isinstance(given, Mapping):
        return dict(given)
    text = os.fspath(given)
    if text.endswith(".toml"):
        return {"task": text}
    return {"shape": text}


def _resolve_paths(table: Table, base: Path) -> Table:
    """Return a variant's table with its task and schema paths resolved against `base`."""
    paths = (key for key in ("task", "schema") if isinstance(table.get(key), str | os.PathLike))
    return table | {key: str(base / Path(table[key]).expanduser()) for key in paths}


def variants_of(
    panel: LoadedPanel, tables: Mapping[str, Table]
) -> tuple[list[TaskVariant], dict[str, str]]:
    """Render the variants, the panel's own first. Return them, and why any were skipped."""
    variants = [panel.variant]
    skipped = {}
    for name, table in tables.items():
        try:
            variants.append(_build_variant(name, dict(table), panel))
        except UnsupportedShape as error:
            skipped[name] = str(error)
    return variants, skipped


def with_confidence_twins(variants: list[TaskVariant]) -> list[TaskVariant]:
    """Follow each variant with one that differs only in asking for a confidence, or in not asking.

    Raises UnsupportedShape if the panel's own label can have no confidence.
    """
    paired = list[TaskVariant]()
    for variant in variants:
        paired.append(variant)
        is_default = variant is variants[0]
        try:
            twin = variant.with_confidence(not variant.gives_confidence)
        except UnsupportedShape:
            if is_default:
                raise
            continue
        name = "confidence" if twin.gives_confidence else "no-confidence"
        if not is_default:
            name = f"{variant.name}+{name}"
        if all(other.requests_digest != twin.requests_digest for other in variants):
            paired.append(replace(twin, name=unique_name(name, {v.name for v in variants})))
    return paired


def _build_variant(name: str, table: Table, panel: LoadedPanel) -> TaskVariant:
    """Build a variant from the panel's task and schema, overridden by the table's keys."""
    where = f"variant {name!r}"
    panel_variant = panel.variant
    if isinstance(table.get("task"), str):
        path = Path(table.pop("task"))
        table = (
            _resolve_paths(files.without_stamp(files.read_toml(path), "task", path), path.parent)
            | table
        )
    schema = panel_variant.schema
    if isinstance(given := table.pop("schema", None), str):
        schema = Schema(files.read_json(Path(given)), given)
    elif given is not None:
        schema = Schema.of(given, where)
    if "prompt" in table:
        rubric = str(table.get("rubric", panel_variant.task.rubric))
        answer_format = rubric.removeprefix(instruction_in(rubric))
        table["rubric"] = as_instruction(str(table.pop("prompt"))) + answer_format
    task = files.parse_strict(msgspec.to_builtins(panel_variant.task) | table, Task, where)
    # Every field is scored anyway, and the panel's label must stay the first wherever it is given.
    if panel_variant.task.label in (field.path for field in fields_of(schema, task.label)):
        task = msgspec.structs.replace(task, label=panel_variant.task.label)
    variant = TaskVariant.rendered(task, schema, fields_by_id(panel.items), where, name)
    # A template may draw at random, and the same one must give the same prompts.
    if task.template == panel_variant.task.template:
        return replace(variant, prompts=panel_variant.prompts)
    return variant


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


def _default_backend_name(address: str) -> str:
    """Return the name of a backend that was given none: its host and port."""
    if address.strip().lower() == EMBEDDED:
        return EMBEDDED
    try:
        root = Address.parse(address).root
    except InputError:  # whose text would repeat any password
        raise InputError(
            "write a backend as URL or NAME=URL, like http://127.0.0.1:11434"
        ) from None
    if root.explicit_port:
        return f"{root.host}:{root.explicit_port}"
    return str(root.host)


def _backends_by_name(
    given: str | Sequence[str] | Mapping[str, Any] | None,
) -> Mapping[str, Any] | None:
    """Name backends that are given as in --backend: URL, NAME=URL, or either with more replicas."""
    if given is None or isinstance(given, Mapping):
        return given
    backends: dict[str, Any] = {}
    for text in [given] if isinstance(given, str) else given:
        name, equals, addresses = text.partition("=")
        is_named = equals and addresses and "://" not in name and "?" not in name
        urls = re.split(r",(?=https?://)", addresses if is_named else text)
        if not is_named:
            name = _default_backend_name(urls[0])
        if name in backends:
            raise InputError(
                f"two backends are named {name!r}: write NAME=URL for each, or URL,URL for replicas"
            )
        backends[name] = urls if len(urls) > 1 else urls[0]
    return backends


def _choose_backends(listed: dict[str, Table], given: Mapping[str, Any] | None) -> dict[str, Table]:
    """Return the given backends, if any, each laid over the file's table of the same name."""
    if not given:
        return listed
    tables = {}
    for name, backend in given.items():
        if not isinstance(backend, Mapping):
            backend = {"url": backend}
        tables[name] = listed.get(name, {}) | dict(backend)
    return tables


def _expand_all_settings(
    tables: dict[str, Table],
) -> tuple[dict[str, Table], dict[str, Setting]]:
    """Expand every backend's settings, and return the tables and the combinations by name."""
    expanded: dict[str, tuple[Table, Setting | None]] = {}
    for name, table in tables.items():
        try:
            expanded |= expand_settings(name, table)
        except InputError as error:
            raise InputError(f"backend {name!r}: {error}") from None
    settings = {name: setting for name, (_, setting) in expanded.items() if setting}
    return {name: table for name, (table, _) in expanded.items()}, settings


def _set_on_backends(tables: dict[str, Table], key: str, value: Any) -> None:
    """Set a key on every backend, or by a mapping from names in which None means the rest."""
    values = dict(value) if isinstance(value, Mapping) else {None: value}
    for name in values.keys() - tables.keys() - {None}:
        raise InputError(
            f"{key} is given for a backend that is not raced; {suggest(str(name), tables)}"
        )
    for name, table in tables.items():
        if (chosen := values.get(name, values.get(None))) is None:
            continue
        if key == "price":
            table["price_per_million"] = _prices_in(chosen)
        else:
            table[key] = str(chosen)


def _prices_in(given: object) -> Table:
    """Return the prices of a million tokens, from a text such as "0.15,0.60" or from a pair."""
    parts = given.split(",") if isinstance(given, str) else _as_list(given)
    try:
        prices = (float(str(part).strip().strip("$€£")) for part in parts)
        return dict(zip(("input", "output"), prices, strict=True))
    except ValueError:
        raise InputError(
            "--price is that of a million input tokens, a comma, and that of a million output "
            f"tokens, like 0.15,0.60; not {given!r}"
        ) from None


def _normalised(table: dict[str, Any]) -> dict[str, Any]:
    """Accept one number for a list of them, a keyword in any case, and a path for text."""
    tidy = dict(table)
    for key, value in table.items():
        if key in ("concurrency", "prompt_tokens") and isinstance(value, int | range):
            tidy[key] = _as_list(value)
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
        headers = backend.headers | {"Authorization": f"Bearer {key}"}
        if backend.url != EMBEDDED and Address.parse(backend.urls[0]).deployment:  # Azure
            headers["api-key"] = key
        return headers
    if _VARIABLE_NAME.fullmatch(variable):
        raise InputError(f"the variable {variable}, which should hold its API key, is not set")
    # It may be the key itself, so it is not repeated.
    raise InputError("api_key_env must be the name of a variable that is set, not the key itself")
