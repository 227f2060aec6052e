"""Keeping secrets out of runs, logs and messages. Runs get published."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import quote, unquote

import msgspec

from evalkit.record.race import Backend, Race

MASK = "***"
# Masking a shorter value inside an answer could change an innocent word, and with it a label.
_DISTINCTIVE_CHARS = 8

_SECRET_WORD = re.compile(
    r"(^|[^a-z])((api|access|secret|auth)?(key|keys|token)|secrets?|pass(word|wd|phrase)?"
    r"|auth(orization)?|credentials?|cookie|sig(nature)?)($|[^a-z])",
    re.IGNORECASE,
)
_NAMED_VALUE = re.compile(r"""(?=(?:(--[\w.-]+)\s+|([\w.-]+)"?\s*[=:]\s*)["']?([^\s"'&]+))""")
_URL_USER = re.compile(r"(?:://|^(?=[^/\s]*:[^/\s]*@))([^/\s]+)@")
_TOKEN_SHAPED = re.compile(r"\b(?:sk-|hf_)[\w-]{16,}")
_SWITCHES = {"", "0", "1", "true", "false", "none", "bearer"}
_PLAIN_SETTING = re.compile(r"[\d.,:]{0,7}|true|false|\{concurrency\}", re.IGNORECASE)
_ENGINE_SETTING = re.compile(r"(OLLAMA|VLLM|SGLANG|LLAMA|GGML|CUDA|OMP|NCCL|TORCH)_.*")


def _sounds_secret(name: str) -> bool:
    return bool(_SECRET_WORD.search(name))


def _within(text: str) -> set[str]:
    """Secrets inside an address or a command line."""
    found = set(_TOKEN_SHAPED.findall(text))
    for user in _URL_USER.findall(text):
        found.add(user.partition(":")[2] or user)
    for flag, name, value in _NAMED_VALUE.findall(text):
        if _sounds_secret(flag or name) and not value.startswith("--"):
            found.add(value)
    return found | {unquote(value) for value in found}


def _named(name: str, value: object) -> Iterator[str]:
    """Secrets in a setting: the whole value if its name says so, and any that are inside it."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _named(key, inner)
    elif isinstance(value, list):
        for inner in value:
            yield from _named(name, inner)
    else:
        yield from _within(text := str(value))
        if _sounds_secret(name):
            yield from (text, *text.split()[-1:])  # it may be "Bearer KEY"


def _in_command(command: list[str]) -> Iterator[str]:
    flag = ""
    for argument in command:
        name, equals, value = argument.partition("=")
        yield from _named("" if argument.startswith("--") else flag, argument)
        if equals and " " not in name:
            yield from _named(name, value)
        if argument.startswith("-"):
            flag = "" if equals else argument  # a flag may take several keys


def _secrets_of(backend: Backend) -> set[str]:
    tables = [backend.urls, backend.proxy, backend.extra_body, backend.env, backend.headers]
    key = os.environ.get(backend.api_key_env or "", "").strip()
    found = {key, *_named("", tables), *_in_command(backend.start)}
    return {value for value in found if value.lower() not in _SWITCHES}


def _withheld(backend: Backend) -> dict[str, set[str]]:
    """Headers and variables that may be secret whatever they are called."""
    return {
        "headers": set(backend.headers),
        "env": {
            name
            for name, value in backend.env.items()
            if not _PLAIN_SETTING.fullmatch(str(value)) and not _ENGINE_SETTING.fullmatch(name)
        },
    }


def _pattern(values: set[str]) -> re.Pattern[str]:
    spellings = {
        spelling
        for value in values - {""}
        for spelling in (value, quote(value, safe=""), json.dumps(value)[1:-1])
    }
    choices = [
        re.escape(text)
        if len(text) >= _DISTINCTIVE_CHARS
        else rf"(?<![\w.]){re.escape(text)}(?!\w)"
        for text in sorted(spellings, key=len, reverse=True)
    ]
    return re.compile("|".join(choices) or "(?!)")


def _distinctive(values: set[str]) -> set[str]:
    return {value for value in values if len(value) >= _DISTINCTIVE_CHARS}


class Secrets:
    """The secrets of one race."""

    def __init__(self, race: Race, asked: Iterable[str] = (), *, inherited: bool = True) -> None:
        """`asked` is the task's own text. Servers inherit our environment, so its secrets count."""
        self._race = race
        known: set[str] = set()
        environment = os.environ if inherited else {}
        possible = {value for name, value in environment.items() if _sounds_secret(name)}
        for backend in race.backends.values():
            known |= _secrets_of(backend)
            for table, names in _withheld(backend).items():
                possible |= {str(getattr(backend, table)[name]) for name in names}
        self._in_settings = _pattern(known)
        self._in_messages = _pattern(known | _distinctive(possible))
        # A run holds its task in the clear, and an answer must be free to repeat it.
        hidden = _distinctive(known)
        self._in_task = {value for text in asked for value in hidden if value in text}
        self._in_answers = _pattern(hidden - self._in_task)

    def of_backend(self, name: str) -> "Secrets":
        """Only what a request to one backend needs, since requests travel to workers."""
        own = Race(backends={name: self._race.backends[name]})
        return Secrets(own, self._in_task, inherited=False)

    def scrub(self, message: str) -> str:
        return self._in_messages.sub(MASK, message)

    def scrub_answer(self, text: str) -> str:
        return self._in_answers.sub(MASK, text)

    def scrub_settings(self, value: Any) -> Any:
        """Plain data with each secret masked."""
        if isinstance(value, dict):
            return {key: self.scrub_settings(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [self.scrub_settings(inner) for inner in value]
        if isinstance(value, str):
            return self._in_settings.sub(MASK, value)
        return MASK if self._in_settings.fullmatch(str(value)) else value

    def race_without_secrets(self) -> Race:
        race: dict[str, Any] = msgspec.to_builtins(self._race)
        for backend in race["backends"].values():
            for key in backend.keys() & {"url", "proxy", "start", "headers", "env", "extra_body"}:
                backend[key] = self.scrub_settings(backend[key])
        return msgspec.convert(race, Race)

    def publishable_race(self) -> Race:
        race = msgspec.to_builtins(self.race_without_secrets())
        for name, backend in self._race.backends.items():
            for table, names in _withheld(backend).items():
                for withheld in names:
                    race["backends"][name][table][withheld] = MASK
        return msgspec.convert(race, Race)
