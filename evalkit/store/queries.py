"""Masking the query strings of addresses. Any value but a known setting's may be a key."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote, unquote_plus

from evalkit.store.race import map_values

MASK = "***"
# Masking a shorter value inside an answer could change an innocent word, and with it a label.
DISTINCTIVE_CHARS = 8

_SETTINGS = {"api-version", "api_version", "apiversion", "version", "model", "alt", "format"}
# An address has a scheme, or a port.
_QUERY = re.compile(r"""((?:://|[\w\]]:\d+)[^\s?"']*+\?)([^\s#"]*[^\s#"'])""")


def _parts(query: str) -> Iterator[tuple[str, str]]:
    """Split each parameter into the part that may be shown, and the rest."""
    for parameter in query.split("&"):
        name, equals, value = parameter.partition("=")
        if equals and name.lower() in _SETTINGS and ";" not in unquote(value):
            yield parameter, ""
        elif unquote(value).strip("="):
            yield f"{name}=", value
        else:  # a bare key, which may end in base64's padding
            yield "", parameter


def query_values(address: str) -> set[str]:
    """Return what `without_query_values` masks, as a server may echo it.

    A short value could be any word, so it is given with its name.
    """
    values = {
        value if len(value) >= DISTINCTIVE_CHARS else shown + value
        for _, query in _QUERY.findall(address)
        for shown, value in _parts(query)
        if value
    }
    return values | set(map(unquote, values)) | set(map(unquote_plus, values))


def without_query_values(settings: Any) -> Any:
    """Mask the query values of every address in plain data."""

    def masked(match: re.Match[str]) -> str:
        parameters = (shown + (MASK if hidden else "") for shown, hidden in _parts(match[2]))
        return match[1] + "&".join(parameters)

    return map_values(
        lambda value: _QUERY.sub(masked, value) if isinstance(value, str) else value, settings
    )
