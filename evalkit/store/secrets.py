"""Keep secrets out of runs, logs and messages: find credentials, and mask them."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, unquote_plus

import msgspec

from evalkit.store.race import Backend, Race, map_values, setting_text

MASK = "***"
# Masking a shorter value inside an answer could change an innocent word, and with it a label.
_MIN_DISTINCTIVE_CHARS = 8

_PUBLIC_QUERY_NAMES = {
    "api-version",
    "api_version",
    "apiversion",
    "version",
    "model",
    "alt",
    "format",
}
# An address has a scheme, or a port.
_QUERY = re.compile(r"""((?:://|[\w\]]:\d+)[^\s?"']*+\?)([^\s#"]*[^\s#"'])""")

_NAME_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ALWAYS_SECRET = re.compile(
    r"secrets?|pass(word|wd|phrase)|pwd|authorization|credentials?|cookie|signature|bearer|jwt"
)
_SECRET_KIND = "api|access|secret|auth|private|client|session|hf|bearer|refresh"
_SECRET_WORD = re.compile(rf"({_SECRET_KIND})?(keys?|token|secret)|pass|auth|sig")
_SECRET_PAIR = re.compile(rf"\b({_SECRET_KIND}) (keys?|token)\b(?! (timeout|ttl|limit))")
# In a name with one of these words, "key" and "token" mean a cache key and a model's token.
_SETTING_WORD = re.compile(
    r"cache|routing|sort|budget|limit|count|max|min|num|size|len|length|ids|per|first|next"
    r"|eos|bos|pad|unk|stop|think|thinking|reasoning|healing|penalty|bias|threshold|timeout|ttl"
)
_SMALL_NUMBER = re.compile(r"-?[\d.]{1,7}")
_NAMED_VALUE = re.compile(r"""(?=(?:(--[\w.-]+)\s+|([\w.-]+)"?\s*[=:]\s*)["']?([^\s"'&]+))""")
_URL_USER = re.compile(r"(?:://|^(?=[^/\s]*:[^/\s]*@))([^/\s]+)@")
_TOKEN_SHAPED = re.compile(r"\b(?:sk-|hf_)[\w-]{16,}")
_NEVER_SECRET_VALUES = {"", "0", "1", "true", "false", "none", "bearer", "basic"}

_MIN_MASKED_HEADER_CHARS = 3
_PLAIN_SETTING = re.compile(r"[\d.,:]{0,7}|true|false|\{concurrency\}", re.IGNORECASE)
_ENGINE_SETTING = re.compile(r"(OLLAMA|VLLM|SGLANG|LLAMA|GGML|CUDA|OMP|NCCL|TORCH)_.*")

_ESCAPE_OR_CHARACTER = re.compile(r"(\\u....|\\.)|[A-Za-z0-9]")


def _split_parameters(query: str) -> Iterator[tuple[str, str]]:
    """Yield each parameter of a query as the part that may be shown, and the part to mask."""
    for parameter in query.split("&"):
        name, equals, value = parameter.partition("=")
        if equals and name.lower() in _PUBLIC_QUERY_NAMES and ";" not in unquote(value):
            yield parameter, ""
        elif unquote(value).strip("="):
            yield f"{name}=", value
        else:  # a bare key, which may end in base64's padding
            yield "", parameter


def query_values(address: str) -> set[str]:
    """Return what `without_query_values` masks, as a server may echo it.

    A short value could be any word, so it is given with its name.
    """
    values = set()
    for _, query in _QUERY.findall(address):
        for shown, value in _split_parameters(query):
            if len(value) >= _MIN_DISTINCTIVE_CHARS:
                values.add(value)
            elif value:
                values.add(shown + value)
    return values | set(map(unquote, values)) | set(map(unquote_plus, values))


def without_query_values(settings: Any) -> Any:
    """Mask the query values of every address in plain data."""

    def mask_query(match: re.Match[str]) -> str:
        parts = _split_parameters(match[2])
        parameters = [shown + MASK if hidden else shown for shown, hidden in parts]
        return match[1] + "&".join(parameters)

    def mask(value: object) -> object:
        return _QUERY.sub(mask_query, value) if isinstance(value, str) else value

    return map_values(mask, settings)


def is_credential(name: str, value: str) -> bool:
    """Return whether a name and its value look like a credential's."""
    words = [word.lower() for word in _NAME_WORD.findall(name)]
    if any(map(_ALWAYS_SECRET.fullmatch, words)) or _SECRET_PAIR.search(" ".join(words)):
        return True
    if not any(map(_SECRET_WORD.fullmatch, words)) or any(map(_SETTING_WORD.fullmatch, words)):
        return False
    return bool(_SECRET_WORD.fullmatch(words[-1]) or not _SMALL_NUMBER.fullmatch(value))


@dataclass(frozen=True)
class CredentialFinder:
    """Finds a backend's credentials, by a rule for which named values count as one."""

    is_credential: Callable[[str, str], bool] = is_credential

    def of(self, backend: Backend) -> set[str]:
        """Return the credentials in a backend's settings, and its API key."""
        tables = [backend.urls, backend.proxy, backend.extra_body, backend.env, backend.headers]
        key = os.environ.get(backend.api_key_env or "", "").strip()
        found = {key, *self._in_value("", tables), *self._in_command(backend.start)}
        return {value for value in found if value.lower() not in _NEVER_SECRET_VALUES}

    def _in_text(self, text: str) -> set[str]:
        """Return the credentials inside an address or a command line."""
        found = set(_TOKEN_SHAPED.findall(text))
        for user in _URL_USER.findall(text):
            name, _, password = user.partition(":")
            found |= {password or user, _basic_auth_token(f"{unquote(name)}:{unquote(password)}")}
        for flag, name, value in _NAMED_VALUE.findall(text):
            if self.is_credential(flag or name, value) and not value.startswith("--"):
                found.add(value)
        return found | {unquote(value) for value in found}

    def _in_value(self, name: str, value: object) -> Iterator[str]:
        """Yield a value if its name is a credential's, and any credentials inside it."""
        if isinstance(value, dict):
            keeps_name = _ALWAYS_SECRET.fullmatch(name.lower())  # as in secrets = {a = "..."}
            for key, inner in value.items():
                inner_name = name if keeps_name else key
                yield from self._in_value(inner_name, inner)
        elif isinstance(value, list):
            for inner in value:
                yield from self._in_value(name, inner)
        else:
            text = str(value)
            yield from self._in_text(text)
            if self.is_credential(name, text):
                yield text
                yield from text.split()[-1:]  # it may be "Bearer KEY"
                yield from _basic_auth_password(text)

    def _in_command(self, command: list[str]) -> Iterator[str]:
        """Yield the credentials in a command's arguments."""
        flag = ""  # that the next arguments belong to; a flag may take several keys
        for argument in command:
            if argument.startswith("--"):
                flag = ""
            yield from self._in_value(flag, argument)
            name, equals, value = argument.partition("=")
            if equals and " " not in name:
                yield from self._in_value(name, value)
            if argument.startswith("-"):
                flag = "" if equals else argument


def _basic_auth_token(login: str) -> str:
    """Encode a login as HTTP Basic authentication sends it, since a server may echo that."""
    return base64.b64encode(login.encode("latin-1", errors="replace")).decode()


def _basic_auth_password(header: str) -> Iterator[str]:
    """Yield the password in an HTTP Basic authentication header."""
    scheme, _, encoded = header.partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            yield base64.b64decode(encoded).decode("latin-1").partition(":")[2]


def _withheld_names(backend: Backend) -> dict[str, set[str]]:
    """Return the names of the headers and variables that are masked whatever they are called."""
    return {
        "headers": set(backend.headers),
        "env": {
            name
            for name, value in backend.env.items()
            if str(value) not in map(setting_text, backend.settings.values())
            if not _PLAIN_SETTING.fullmatch(str(value)) and not _ENGINE_SETTING.fullmatch(name)
        },
    }


def _pattern_matching(values: set[str]) -> re.Pattern[str]:
    """Compile a pattern for the values, plain or escaped. Short ones match only as whole words."""
    spellings = {
        spelling
        for value in values - {""}
        for spelling in (value, quote(value, safe=""), json.dumps(value)[1:-1])
    }
    choices = []
    for text in sorted(spellings, key=len, reverse=True):
        if len(text) >= _MIN_DISTINCTIVE_CHARS:
            choices.append(re.escape(text))
        else:
            choices.append(rf"(?<![\w.]){re.escape(text)}(?!\w)")
    return re.compile("|".join(choices) or "(?!)")


def _distinctive(values: set[str]) -> set[str]:
    """Return the values that are long enough not to appear in a text by chance."""
    return {value for value in values if len(value) >= _MIN_DISTINCTIVE_CHARS}


def _lookalike(secret: re.Match[str]) -> str:
    """Replace a secret's letters by x and its digits by 1, keeping JSON escapes."""

    def replacement(part: re.Match[str]) -> str:
        if escape := part[1]:
            return escape
        if part[0].isdigit():
            return "1"
        return "X" if part[0].isupper() else "x"

    return _ESCAPE_OR_CHARACTER.sub(replacement, secret[0])


def slow_digest(value: object) -> str:
    """Return a PBKDF2 digest of a value. It is slow, so that a secret in it is hard to guess."""
    content = msgspec.json.encode(value, order="sorted")
    return hashlib.pbkdf2_hmac("sha256", content, b"evalkit.race", 50_000).hex()


class Secrets:
    """Masks the secrets of one race in messages, answers and settings."""

    def __init__(
        self,
        race: Race,
        asked: Iterable[str] = (),
        *,
        inherited: bool = True,
        finder: CredentialFinder | None = None,
    ) -> None:
        """Collect the race's secrets.

        `asked` is the task's own text, which answers may repeat. With `inherited`, credentials in
        this process's environment count too, since servers inherit it.
        """
        self._race = race
        known: set[str] = set()
        possible: set[str] = set()
        if inherited:
            possible = {value for name, value in os.environ.items() if is_credential(name, value)}
        headers: set[str] = set()
        in_queries: set[str] = set()
        for backend in race.backends.values():
            known |= (finder or CredentialFinder()).of(backend)
            headers |= {
                value
                for value in backend.headers.values()
                if len(value) >= _MIN_MASKED_HEADER_CHARS
            }
            for text in (*backend.urls, backend.proxy or "", *backend.start):
                in_queries |= query_values(text)
            for table, names in _withheld_names(backend).items():
                possible |= {str(getattr(backend, table)[name]) for name in names}
        self._in_settings = _pattern_matching(known)
        self._in_messages = _pattern_matching(
            known | in_queries | _distinctive(possible) | headers - _NEVER_SECRET_VALUES
        )
        # A run holds its task in the clear, and an answer must be free to repeat it.
        hidden = _distinctive(known)
        self._in_task = {value for text in asked for value in hidden if value in text}
        self._in_answers = _pattern_matching(hidden - self._in_task)
        self.can_be_in_answers = bool(hidden - self._in_task)

    def of_backend(self, name: str) -> "Secrets":
        """Return only one backend's secrets, so that no others are sent to workers."""
        race = Race(backends={name: self._race.backends[name]})
        return Secrets(race, self._in_task, inherited=False)

    def scrub(self, message: str) -> str:
        """Mask the secrets in an error message or a log."""
        return self._in_messages.sub(MASK, without_query_values(message))

    def scrub_answer(self, text: str) -> str:
        """Mask the secrets in an answer, keeping their length and form so that it stays valid."""
        return self._in_answers.sub(_lookalike, text)

    def scrub_name(self, name: str) -> str:
        """Mask the secrets in a name that a server reported."""
        return self._in_answers.sub(MASK, name)

    def scrub_settings(self, value: Any) -> Any:
        """Mask the credentials in nested dicts and lists."""
        return map_values(self._scrub_setting, value)

    def _scrub_setting(self, value: object) -> object:
        if isinstance(value, str):
            return self._in_settings.sub(MASK, value)
        return MASK if self._in_settings.fullmatch(str(value)) else value

    def race_without_credentials(self) -> Race:
        """Return the race with only its recognised credentials masked."""
        race: dict[str, Any] = msgspec.to_builtins(self._race)
        for backend in race["backends"].values():
            for key in backend.keys() & {"url", "proxy", "start", "headers", "env", "extra_body"}:
                backend[key] = self.scrub_settings(backend[key])
        return msgspec.convert(race, Race)

    def withheld_digests(self) -> dict[str, str]:
        """Return a digest of each backend's masked headers and variables, less its credentials."""
        digests = {}
        for name, backend in self.race_without_credentials().backends.items():
            withheld = [
                {key: value for key in names if (value := getattr(backend, table)[key]) != MASK}
                for table, names in _withheld_names(self._race.backends[name]).items()
            ]
            if any(withheld):
                digests[name] = slow_digest(withheld)
        return digests

    def query_digests(self) -> dict[str, str]:
        """Return a digest of the masked query values in each backend's addresses."""
        values = {
            name: [sorted(query_values(url)) for url in backend.urls]
            for name, backend in self.race_without_credentials().backends.items()
        }
        return {name: slow_digest(found) for name, found in values.items() if any(found)}

    def publishable_race(self) -> Race:
        """Return the race as it is stored, with everything that may be a secret masked."""
        race = msgspec.to_builtins(self.race_without_credentials())
        race["backends"] = without_query_values(race["backends"])
        for name, backend in self._race.backends.items():
            for table, names in _withheld_names(backend).items():
                for withheld in names:
                    race["backends"][name][table][withheld] = MASK
        return msgspec.convert(race, Race)
