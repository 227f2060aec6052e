"""Split a user's own request body into a task, and rebuild the body from that task.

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
# The value that stands for each setting that a request leaves out. A server then applies no cap.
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
    if not isinstance(message, dict) or "content" not in message:
        return None
    content = message["content"]
    if isinstance(content, str | None):
        return _Slot(message, "content")
    if not isinstance(content, list) or not content:
        return None
    last = content[-1]
    if isinstance(last, dict) and "text" in last and isinstance(last["text"], str | None):
        return _Slot(last, "text")
    return None


def item_position(messages: list[Any]) -> int | None:
    """Return the position of the last user message, which holds the item."""
    roles = [isinstance(message, dict) and message.get("role") for message in messages]
    return max((at for at, role in enumerate(roles) if role == "user"), default=None)


def _rubric_slot(messages: list[Any]) -> _Slot | None:
    """Find the rubric: the text of a first message from the system or the developer."""
    first = messages[0]
    if isinstance(first, dict) and first.get("role") in ("system", "developer"):
        return _text_slot(first)
    return None


def _schema_slot(body: Body) -> _Slot | None:
    """Find the JSON schema in a body's `response_format`, if it has one."""
    response_format = body.get("response_format")
    if not isinstance(response_format, dict):
        return None
    json_schema = response_format.get("json_schema")
    if isinstance(json_schema, dict) and "schema" in json_schema:
        return _Slot(json_schema, "schema")
    return None


def without_the_item(body: Any) -> tuple[Body, str]:
    """Return a body with a null for its item's text, and that text; or raise ValueError."""
    if not isinstance(body, dict) or not isinstance(body.get("messages"), list):
        raise ValueError("its body has no messages, and only chat completions can be read")
    messages = list(body["messages"])
    if (at := item_position(messages)) is None:
        raise ValueError("it has no user message")
    parts = messages[at].get("content")
    if isinstance(parts, list):
        messages[at] = deepcopy(messages[at])
        is_all_text = all(isinstance(part, dict) and "text" in part for part in parts)
    else:
        messages[at] = dict(messages[at])
        is_all_text = True
    slot = _text_slot(messages[at])
    if not slot or not is_all_text:
        raise ValueError("its last user message is not text alone, and evalkit takes text only")
    text = slot.take() or ""
    return body | {"messages": messages}, text


def task_from_body(body: Body, where: str) -> tuple[Task, Any]:
    """Return the task that would send this body, and the body's JSON schema or None."""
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
            setting = "max_tokens" if key in CAP_FIELDS else key
            settings[setting] = _Slot(written, key).take()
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
    if decoding.request is msgspec.UNSET:
        return {}
    return _parse_body(decoding.request)


def leaves_thinking_to_the_model(decoding: Decoding) -> bool:
    """Return whether the task has a user's own body, with no setting for thinking in it."""
    body = written_body(decoding)
    return bool(body) and not decoding.thinking and _THINKING_SWITCHES.isdisjoint(body)


def sends_its_schema(decoding: Decoding) -> bool:
    """Return False only for a user's own body that has no schema. One still checks its answers."""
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


def fill_written_body(decoding: Decoding, usual: Body, cap_field: str) -> Body:
    """Return the user's body, completed from `usual`, which is evalkit's own for the same request.

    A setting that the user left out is sent only if a variant or a check has changed it.
    """
    written = written_body(decoding)
    body = {key: value for key, value in written.items() if value is not None}
    body |= {k: usual[k] for k in ("model", "messages", "stream", "stream_options") if k in usual}
    for key, default in _SERVER_DEFAULTS.items():
        names = [key]
        if key == "max_tokens":
            names = [name for name in CAP_FIELDS if name in written]
        value = getattr(decoding, key)
        if value != default or any(written.get(name, 0) is None for name in names):
            body |= dict.fromkeys(names or [cap_field], value)
    body |= decoding.sampler
    if "reasoning_effort" in usual:
        body["reasoning_effort"] = usual["reasoning_effort"]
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
