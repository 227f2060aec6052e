"""Which model answered. A gateway under load may fall back to another, and say so in the reply."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from evalkit.store.facts import Response

_DECORATION = re.compile(r".*/|:latest$|-\d{4}-?\d\d-?\d\d$")


def _plain(model: str) -> str:
    """Deployments of one model differ in their provider's prefix, or in a date."""
    return _DECORATION.sub("", model.lower())


def expected_model(asked_for: str | None, replies: Iterable[Response]) -> str | None:
    """The one asked for; or, where that is an alias, the one that answered first and unhurried."""
    named = dict.fromkeys(one.model for one in replies if one.model and not one.failure)
    return next((one for one in named if _plain(one) == _plain(asked_for or "")), None) or next(
        iter(named), None
    )


def is_foreign(response: Response, own: str | None) -> bool:
    return bool(own and response.model not in ("", own) and _plain(response.model) != _plain(own))


def failed_if_foreign(response: Response, own: str | None) -> Response:
    """Another model's answer is no answer of this backend's."""
    if response.failure or not is_foreign(response, own):
        return response
    return replace(response, failure="server", error=f"{response.model} answered, not {own}")
