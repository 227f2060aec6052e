"""The task: what each item is asked, and with which generation settings.

This reads and writes task.toml, renders its template into prompts and examples, and estimates
token counts to tell whether a server truncated a prompt.
"""

import re
import string
import tomllib
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from os.path import commonprefix
from pathlib import Path
from typing import Annotated, Any, Literal

import jinja2
import msgspec
import tomli_w
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from msgspec import UNSET, Meta, UnsetType

from evalkit import files
from evalkit.errors import InputError
from evalkit.task.answers import label_text
from evalkit.task.schema import Schema, parse_answer
from evalkit.text import one_line

TASK_FILE = "task.toml"
SCHEMA_FILE = "schema.json"
SAMPLER_FIELDS = (
    *("top_p", "top_k", "min_p", "stop"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]

MAX_PROMPT_CHARS = 4_000_000
_SPECIAL_NAMES = ("fields", "self")  # in a template, these are never an item's field
_MIN_SHARED_PREFIX_CHARS = 20
_CONTEXT_STEP_TOKENS = 512  # likely context sizes, and their halves, are multiples of this
_KEPT_START_TOKENS = 6  # Ollama keeps these as well as the end of a prompt that it cuts
# Text that takes a token at least: a word, a number, or three characters of Chinese or Japanese.
_AT_LEAST_ONE_TOKEN = re.compile(r"[\u3040-\u9fff]{1,3}|[^\W\d_\u3040-\u9fff]+|\d+")
CHAT_TEMPLATE_TOKENS = 128
_LETTERS_AND_SPACE = (string.ascii_letters + " ").encode()


class Decoding(msgspec.Struct, frozen=True, kw_only=True):
    """The generation settings that are sent with a request."""

    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    max_tokens: Annotated[int, Meta(ge=1)] = 256
    context: Annotated[int, Meta(ge=1)] = 4096
    thinking: bool | Effort = False  # some models take only a level
    top_p: Annotated[float, Meta(gt=0, le=1)] | UnsetType = UNSET
    top_k: Annotated[int, Meta(ge=-1)] | UnsetType = UNSET
    min_p: Annotated[float, Meta(ge=0, le=1)] | UnsetType = UNSET
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | UnsetType = UNSET
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | UnsetType = UNSET
    repetition_penalty: Annotated[float, Meta(gt=0)] | UnsetType = UNSET
    stop: str | list[str] | UnsetType = UNSET
    confidence: bool | UnsetType = UNSET  # ask for log-probabilities, to give each label's
    request: str | UnsetType = UNSET  # the user's own body as JSON: see written.py

    @property
    def sampler(self) -> dict[str, Any]:
        """The optional sampler fields that are set."""
        return {key: value for key in SAMPLER_FIELDS if (value := getattr(self, key)) is not UNSET}


class Task(Decoding, frozen=True, kw_only=True):
    """The content of task.toml: the prompts, the answer's format, and the decoding settings."""

    rubric: str
    template: str
    schema: str = SCHEMA_FILE  # a path, relative to the task file
    label: str = "label"  # a dotted path into the answer
    shape: str = "default"
    examples: list[dict[str, Any]] = []  # each has an item's fields, and its `answer`


def read_task(folder: Path) -> Task:
    """Read the task.toml in a folder."""
    path = folder / TASK_FILE
    return files.parse_strict(files.without_stamp(files.read_toml(path), "task", path), Task, path)


def task_text(task: Task) -> str:
    """Return a task as the content of a task.toml, with its texts on several lines."""
    content = files.stamp("task") | msgspec.to_builtins(task)
    if not task.examples:  # TOML allows no [[examples]] after `examples = []`
        del content["examples"]
    text = tomli_w.dumps(content, multiline_strings=True)
    # Only single-line strings keep a carriage return, and the digest must survive.
    return text if tomllib.loads(text) == content else tomli_w.dumps(content)


def write_task(folder: Path, task: Task) -> None:
    """Write a task to the task.toml in a folder."""
    files.write_atomically(folder / TASK_FILE, task_text(task).encode())


class _Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja sandbox that also refuses the operators `*` and `**`."""

    # Tasks arrive inside other people's runs, and these two can fill memory in one step.
    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: object, operator: str, left: object, right: object) -> object:
        raise jinja2.TemplateError(f"the operator {operator} is not allowed")


def renderer(template: str) -> Callable[[str, dict[str, str]], str]:
    """Compile a template into a function from an item's id and fields to its user message.

    The function raises whatever the template raises.
    """
    sandbox = _Sandbox(undefined=jinja2.StrictUndefined)
    sandbox.globals.clear()
    render = partial(_render, sandbox.from_string(template))
    parts = _plain_parts(sandbox, template)
    if parts is None:
        return render

    def fill_in(item_id: str, fields: dict[str, str]) -> str:
        """Render ten times as fast as Jinja, and leave any error for Jinja to raise."""
        try:
            text = "".join([fields[part] if is_field else part for part, is_field in parts])
        except KeyError:
            return render(item_id, fields)
        if len(text) > MAX_PROMPT_CHARS:
            return render(item_id, fields)
        return text

    return fill_in


def _plain_parts(sandbox: _Sandbox, template: str) -> list[tuple[str, bool]] | None:
    """Split a template of only text and fields into its parts, each with whether it is a field."""
    parts = []
    for statement in sandbox.parse(template).body:
        if not isinstance(statement, nodes.Output):
            return None
        for node in statement.nodes:
            if isinstance(node, nodes.TemplateData):
                parts.append((node.data, False))
            elif isinstance(node, nodes.Name) and node.name not in _SPECIAL_NAMES:
                parts.append((node.name, True))
            else:
                return None
    return parts


def render_prompts(
    template: str, items: Mapping[str, dict[str, str]], where: object
) -> dict[str, str]:
    """Render each item's fields into its user message, and return the messages by item id."""
    first = next(iter(items.values()))
    try:
        render = renderer(template)
        prompts = {key: render(key, fields) for key, fields in items.items()}
    except jinja2.UndefinedError as error:
        raise InputError(
            f"{where}: the template uses a column that the items lack ({error}); "
            f"they have {', '.join(first)}"
        ) from None
    except Exception as error:  # a template can raise whatever its filters raise
        raise InputError(f"{where}: the template cannot be rendered: {error}") from None
    if len(set(prompts.values())) == 1 and any(fields != first for fields in items.values()):
        raise InputError(
            f"{where}: the template gives every item the same prompt; "
            f"write a column as {placeholder(next(iter(first)))}"
        )
    return prompts


def placeholder(field: str) -> str:
    """Return the template expression that inserts a field."""
    reserved = {"fields", "self", "true", "false", "none", "not", "if", "in", "is", "and", "or"}
    if field.isascii() and field.isidentifier() and field.lower() not in reserved:
        return f"{{{{ {field} }}}}"
    return f"{{{{ fields[{field!r}] }}}}"


def _render(template: jinja2.Template, item_id: str, fields: dict[str, str]) -> str:
    """Render an item's prompt, raising TemplateError as soon as it grows too long."""
    pieces = []
    size = 0
    for piece in template.generate(fields | {"fields": fields}):
        pieces.append(piece)
        size += len(piece)
        if size > MAX_PROMPT_CHARS:
            raise jinja2.TemplateError(f"item {item_id} is over {MAX_PROMPT_CHARS:,} characters")
    return "".join(pieces)


def shared_prefix_length(template: str, prompts: Collection[str]) -> int:
    """Return the length of the prefix that all prompts share, which a server may have cached."""
    shared = commonprefix(list(prompts))  # noqa: RUF071
    fixed = len(commonprefix([template, shared]))  # noqa: RUF071
    whole_words = max(shared.rfind(" "), shared.rfind("\n")) + 1
    # The items' own texts may share a prefix too. A short one is a coincidence, and is ignored.
    if len(set(prompts)) > 1 and whole_words - fixed >= _MIN_SHARED_PREFIX_CHARS:
        return whole_words
    return fixed


def count_words(*texts: str) -> int:
    """Return the total number of whitespace-separated words in the texts."""
    return sum(len(text.split()) for text in texts)


def looks_truncated(prompt_tokens: int, words: int) -> bool:
    """Return whether the token count is so far below the word count that the prompt was cut.

    A word takes at least one token.
    """
    return prompt_tokens < 0.9 * words


def was_cut_to_fit(prompt_tokens: int, rubric: str, prompt: str, context: int) -> bool:
    """Return whether a prompt that may exceed the context has too few tokens to be whole.

    Words say little about Chinese or logs. There, the count must also be a likely size of a
    context, or of half of one.
    """
    if tokens_needed(rubric, [prompt], 0) <= context:
        return False
    least = count_words(rubric, prompt)
    if (prompt_tokens + 1) % _CONTEXT_STEP_TOKENS <= _KEPT_START_TOKENS:
        least = max(least, len(_AT_LEAST_ONE_TOKEN.findall(rubric + prompt)))
    return looks_truncated(prompt_tokens, least)


def tokens_needed(rubric: str, prompts: Iterable[str], max_tokens: int) -> int:
    """Estimate the context that the longest prompt needs, generously since tokenizers differ."""
    return (
        _estimate_tokens(rubric)
        + max(map(_estimate_tokens, prompts))
        + max_tokens
        + CHAT_TEMPLATE_TOKENS
    )


def _estimate_tokens(text: str) -> int:
    """Return a generous estimate of a text's token count."""
    # English takes about four letters a token; digits and other scripts, up to a token a byte.
    encoded = text.encode()
    others = len(encoded.translate(None, _LETTERS_AND_SPACE))
    return others + (len(encoded) - others) // 3


class Example(msgspec.Struct, frozen=True):
    """A few-shot example: a rendered user message, and the answer to it."""

    prompt: str
    answer: Any


def rendered_examples(task: Task, schema: Schema, where: object) -> list[Example]:
    """Render the task's examples with its template, and check their answers against the schema."""
    examples = []
    for number, written in enumerate(task.examples, 1):
        place = f"{where}, example {number}"
        # Under `fields`, for items that have a field named answer themselves.
        values = written["fields"] if isinstance(written.get("fields"), dict) else written
        fields = {name: label_text(value) for name, value in values.items()}
        if "answer" not in written:
            raise InputError(f"{place} needs the item's text columns, and an `answer`")
        answer = written["answer"]
        try:
            if isinstance(answer, str):
                answer = parse_answer(answer)
        except ValueError:
            raise InputError(
                f'{place}: write its answer as a table, like {{ label = "…" }}'
            ) from None
        if not schema.accepts(answer):
            raise InputError(
                f"{place} breaks the schema: {one_line(schema.violation(answer), 200)}"
            )
        examples.append(Example(render_prompts(task.template, {"": fields}, place)[""], answer))
    return examples
