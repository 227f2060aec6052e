"""The user's own request, as their pipeline writes it: taken apart into a task, and put together.

A task's `request` is the body as JSON, with a null for each value that the task itself holds: the
rubric, the item's text, the schema and the sampler's settings. So a variant can change those.
"""

import json
from copy import deepcopy
from functools import lru_cache
from typing import Any, NamedTuple, get_args

import msgspec

from evalkit import files
from evalkit.errors import InputError
from evalkit.task.task import SAMPLER_FIELDS, Decoding, Effort, Task

Body = dict[str, Any]

CAP_FIELDS = ("max_completion_tokens", "max_tokens")
# What a server does about a setting that a request leaves out. Without a cap it has none at all.
_SERVER_DEFAULTS = {"temperature": 1.0, "seed": 0, "max_tokens": 2048}
_THINKING_SWITCHES = {"reasoning_effort", "reasoning", "thinking", "chat_template_kwargs"}


class _Slot(NamedTuple):
    """The place of a value in a body."""

    holder: dict[str, Any]
    key: str

    def take(self) -> Any:
        """Return the value, and leave a null in its place."""
        value = self.holder[self.key]
        self.holder[self.key] = None
        return value


def _text_slot(message: Any) -> _Slot | None:
    """Find a message's text: its content, or the last of its parts. None if that is not text."""
    content = message.get("content", 0) if isinstance(message, dict) else 0
    if content is None or isinstance(content, str):
        return _Slot(message, "content")
    last = content[-1] if isinstance(content, list) and content else None
    is_text = isinstance(last, dict) and isinstance(last.get("text", 0), str | None)
    return _Slot(last, "text") if isinstance(last, dict) and is_text else None


def item_position(messages: list[Any]) -> int | None:
    """Return the position of the last user message, which holds the item."""
    roles = [isinstance(message, dict) and message.get("role") for message in messages]
    return max((at for at, role in enumerate(roles) if role == "user"), default=None)


def _rubric_slot(messages: list[Any]) -> _Slot | None:
    is_rubric = isinstance(messages[0], dict) and messages[0].get("role") in ("system", "developer")
    return _text_slot(messages[0]) if is_rubric else None


def _schema_slot(body: Body) -> _Slot | None:
    whole = body.get("response_format")
    named = whole.get("json_schema") if isinstance(whole, dict) else None
    return _Slot(named, "schema") if isinstance(named, dict) and "schema" in named else None


def without_the_item(body: Any) -> tuple[Body, str]:
    """Return a body with a null for its item's text, and that text; or raise ValueError."""
    messages = body.get("messages") if isinstance(body, dict) else None
    if not isinstance(messages, list):
        raise ValueError("its body has no messages, and only chat completions can be read")
    if (at := item_position(messages)) is None:
        raise ValueError("it has no user message")
    message = (
        deepcopy(messages[at])
        if isinstance(messages[at].get("content"), list)
        else dict(messages[at])
    )
    slot = _text_slot(message)
    parts = message.get("content")
    if not slot or (
        isinstance(parts, list) and not all(isinstance(p, dict) and "text" in p for p in parts)
    ):
        raise ValueError("its last user message is not text alone, and evalkit takes text only")
    return body | {"messages": [*messages[:at], message, *messages[at + 1 :]]}, slot.take() or ""


def task_of(body: Body, where: str) -> tuple[Task, Any]:
    """Take a body apart. Return the task that sends it again, and its JSON schema if it has one."""
    written = deepcopy(without_the_item(body)[0])
    written = {
        k: v for k, v in written.items() if v is not None and k not in ("stream", "stream_options")
    }
    if written.get("n", 1) != 1:
        raise InputError(
            f"{where} asks for {written['n']} answers, and a row gets one: leave out n"
        )
    rubric = _rubric_slot(written["messages"])
    schema = _schema_slot(written)
    settings: Body = _SERVER_DEFAULTS | {
        "template": "{{ text }}",
        "rubric": (rubric and rubric.take()) or "",
    }
    for key in written.keys() & {"temperature", "seed", *CAP_FIELDS, *SAMPLER_FIELDS}:
        if key != "seed" or (type(written[key]) is int and 0 <= written[key] < 2**31):
            settings["max_tokens" if key in CAP_FIELDS else key] = _Slot(written, key).take()
    if written.get("reasoning_effort") in get_args(Effort):
        settings["thinking"] = _Slot(written, "reasoning_effort").take()
    document = schema.take() if schema else None
    settings["request"] = json.dumps(written, ensure_ascii=False, default=float)
    return files.parse(settings, Task, where), document


@lru_cache(maxsize=64)
def _parse_body(request: str) -> Body:
    """Parse a task's `request`. The result is shared, and must not be changed."""
    try:
        body = json.loads(request)
        without_the_item(body)
    except ValueError as error:
        raise InputError(f"the task's request cannot be used: {error}") from None
    return dict(body)


def written_body(decoding: Decoding) -> Body:
    """Return the user's body with its nulls, or an empty one for a task that has none."""
    return {} if decoding.request is msgspec.UNSET else _parse_body(decoding.request)


def leaves_thinking_to_the_model(decoding: Decoding) -> bool:
    """Return whether it is the user's own request, and does not say whether the model may think."""
    body = written_body(decoding)
    return bool(body) and not decoding.thinking and _THINKING_SWITCHES.isdisjoint(body)


def sends_its_schema(decoding: Decoding) -> bool:
    """Return false for a written request without a schema, though one checks its answers."""
    return not (body := written_body(decoding)) or _schema_slot(body) is not None


def written_messages(decoding: Decoding, rubric: str, prompt: str) -> tuple[list[Body], int]:
    """Return the user's messages with a rubric and an item's text, and the item's position."""
    messages = deepcopy(written_body(decoding)["messages"])
    if slot := _rubric_slot(messages):
        slot.holder[slot.key] = rubric
    elif rubric:
        messages.insert(0, {"role": "system", "content": rubric})
    at = item_position(messages) or 0
    if slot := _text_slot(messages[at]):
        slot.holder[slot.key] = prompt
    return messages, at


def filled(decoding: Decoding, usual: Body, cap_field: str) -> Body:
    """Return the user's body, completed from `usual`, which is evalkit's own for the same request.

    A setting that the user left out is sent only if a variant or a check has changed it.
    """
    written = written_body(decoding)
    body = {key: value for key, value in written.items() if value is not None}
    body |= {k: usual[k] for k in ("model", "messages", "stream", "stream_options") if k in usual}
    for key, left_out in _SERVER_DEFAULTS.items():
        names = [name for name in CAP_FIELDS if name in written] if key == "max_tokens" else [key]
        value = getattr(decoding, key)
        if value != left_out or any(written.get(name, 0) is None for name in names):
            body |= dict.fromkeys(names or [cap_field], value)
    body |= decoding.sampler | {k: usual[k] for k in ("reasoning_effort",) if k in usual}
    if "response_format" in usual and _schema_slot(written):
        named = written["response_format"]["json_schema"]
        schema = {"schema": usual["response_format"]["json_schema"]["schema"]}
        body["response_format"] = written["response_format"] | {"json_schema": named | schema}
    elif "response_format" in usual:
        body["response_format"] = usual["response_format"]
    elif _schema_slot(written):
        del body["response_format"]
    return body


def text_of(message: Body) -> str:
    """Return a message's text, whether it is one string or several parts."""
    content = message.get("content") or ""
    if isinstance(content, list):
        return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
    return str(content)
