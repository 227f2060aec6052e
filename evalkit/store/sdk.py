"""Converting a request to the arguments of the openai SDK."""

from typing import Any

_KEYWORDS = {
    "model",
    "messages",
    "temperature",
    "seed",
    "max_tokens",
    "max_completion_tokens",
    "stream",
    "stream_options",
    "response_format",
    "top_p",
    "frequency_penalty",
    "presence_penalty",
}


def sdk_arguments(body: dict[str, Any]) -> dict[str, Any]:
    """Return a request body as the SDK's keywords, with unknown fields in `extra_body`."""
    arguments = {key: value for key, value in body.items() if key in _KEYWORDS}
    if extra := {key: value for key, value in body.items() if key not in _KEYWORDS}:
        arguments["extra_body"] = extra
    return arguments


def sdk_base_url(chat_url: str) -> str:
    """Return the SDK's `base_url` for the URL of a chat route."""
    return chat_url.partition("/chat/completions")[0]
