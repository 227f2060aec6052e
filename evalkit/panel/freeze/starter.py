"""The task and schema that a new panel starts with: they work as they are, and invite editing."""

import hashlib
import json
import re
import string
from collections.abc import Iterable, Sequence
from typing import Any

import tomli_w

from evalkit import files
from evalkit.panel.items import Item
from evalkit.task.prompts import placeholder
from evalkit.task.properties import Property, properties_of
from evalkit.task.schema import Schema
from evalkit.task.task import SCHEMA_FILE, Decoding

_FINGERPRINT = "# While this file is unedited, freezing again refreshes it. Fingerprint: "
_CHAT_TEMPLATE_TOKENS = 128
_PROSE = (string.ascii_letters + " ").encode()

_TASK = """\
# What each item is asked. Edit freely: `evalkit freeze` never overwrites an edited task.
{stamp}
# The system message. Say here what each label means, as your own pipeline does. Most servers do
# not show the schema to the model, so keep describing the answer's fields too.
{rubric}
# The user message, a Jinja template over the item's fields.
{template}
# The answer's JSON Schema, relative to this file, and the dotted path of the label in an answer.
{answer}
temperature = {decoding.temperature}
seed = {decoding.seed}
max_tokens = {decoding.max_tokens}  # an answer that reaches this cap counts as truncated
context = {context}  # tokens for the rubric, the longest item and the answer
thinking = false

"""


def starter_schema(labels: Sequence[str]) -> dict[str, Any]:
    label = {"type": "string"} | ({"enum": list(labels)} if labels else {})
    return {
        "type": "object",
        "properties": {"label": label, "rationale": {"type": "string"}},
        "required": ["label", "rationale"],
        "additionalProperties": False,
    }


def starter_task(items: Sequence[Item], schema: Schema, label_path: str) -> str:
    decoding = Decoding()
    rubric, template = _rubric(schema, label_path), _template(list(items[0].fields))
    texts = (template + "".join(item.fields.values()) for item in items)
    needed = tokens_needed(rubric, texts, decoding.max_tokens)
    body = _TASK.format(
        stamp=tomli_w.dumps(files.stamp("task")),
        rubric=tomli_w.dumps({"rubric": rubric}, multiline_strings=True),
        template=tomli_w.dumps({"template": template}, multiline_strings=True),
        answer=tomli_w.dumps({"schema": SCHEMA_FILE, "label": label_path}),
        decoding=decoding,
        context=max(decoding.context, -(-needed // 1024) * 1024),
    )
    return _signed(body)


def is_unedited(task_text: str) -> bool:
    return task_text == _signed(task_text.rpartition(_FINGERPRINT)[0])


def tokens_needed(rubric: str, prompts: Iterable[str], max_tokens: int) -> int:
    """A generous estimate, since each model has its own tokenizer."""
    return _tokens(rubric) + max(map(_tokens, prompts)) + max_tokens + _CHAT_TEMPLATE_TOKENS


def _tokens(text: str) -> int:
    # English takes about four letters a token; digits and other scripts, up to a token a byte.
    encoded = text.encode()
    others = len(encoded.translate(None, _PROSE))
    return others + (len(encoded) - others) // 3


def _signed(body: str) -> str:
    return f"{body}{_FINGERPRINT}{hashlib.sha256(body.encode()).hexdigest()[:12]}\n"


def _template(fields: list[str]) -> str:
    if len(fields) == 1:
        return f"{placeholder(fields[0])}\n"
    # A brace in a column's name would open template syntax.
    return "\n".join(f"{re.sub('[{}]', '', name)}:\n{placeholder(name)}\n" for name in fields)


def _rubric(schema: Schema, label_path: str) -> str:
    lines = ["Classify the user's text.", "", "Answer with one JSON object that has these fields:"]
    for field in properties_of(schema, label_path):
        indent, name = "  " * field.path.count("."), field.path.rpartition(".")[2]
        lines.append(f"{indent}- {name}: {_description(field, label_path)}")
        if field.path == label_path:
            lines += [f"{indent}  - {_shown(choice)}" for choice in field.part.get("enum", ())]
    return "\n".join(lines) + "\n"


def _description(field: Property, label_path: str) -> str:
    part, is_label = field.part, field.path == label_path
    said = f"{part['description'].rstrip('.')}; " if part.get("description") else ""
    if "enum" in part:
        choices = "these labels" if is_label else ", ".join(map(_shown, part["enum"]))
        return f"{said}exactly one of {choices}"
    if part == {"type": "string"} and is_label:
        return "the category that fits best, in one or two words"
    if part == {"type": "string"} and field.path == "rationale":
        return "one sentence that says why"
    kind = part.get("type", "any value")
    words = [" or ".join(kind) if isinstance(kind, list) else kind]
    words += [f"{bound} {part[bound]}" for bound in ("minimum", "maximum") if bound in part]
    return said + ", ".join(words)


def _shown(choice: object) -> str:
    return choice if isinstance(choice, str) else json.dumps(choice)
