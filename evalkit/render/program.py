"""Export a measured setup: its request as a Python program, and its server's launch command."""

import re
import shlex
from dataclasses import replace
from importlib.resources import files
from pprint import pformat
from typing import Any

import jinja2
from yarl import URL

from evalkit.analysis.decision import MeasuredRequest
from evalkit.store.race import EMBEDDED, LEVEL_PLACEHOLDER, Backend, Load
from evalkit.store.secrets import MASK
from evalkit.task.request import EarlyEnd, sdk_arguments, sdk_base_url
from evalkit.task.schema import FENCED
from evalkit.task.shapes.config import Expression
from evalkit.task.written import CAP_FIELDS, item_position


def launch_command(backend: Backend, load: Load) -> str:
    """Return the POSIX shell command that starts a backend's server for a load.

    A variable whose value was masked is read from that shell, and must be set in it.
    """

    def filled(value: object) -> str:
        return shlex.quote(str(value).replace(LEVEL_PLACEHOLDER, str(load.concurrency)))

    words = []
    for name, value in backend.env.items():
        if not (name.isascii() and name.isidentifier()):
            continue
        if value == MASK:
            words.append(f'{name}="${{{name}:?}}"')
        else:
            words.append(f"{name}={filled(value)}")
    if words:
        words.insert(0, "env")
    return " ".join([*words, *map(filled, backend.start)])


class _SecretVariables:
    """The environment variables from which the program reads the secrets that a run masks."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def named(self, name: str) -> Expression:
        """Record a variable, and return the expression that reads it."""
        self.names.append(name)
        return Expression(f"os.environ[{name!r}]")

    def unmasked(self, value: Any, name: str) -> Any:
        """Replace each masked string in a value with a variable named after its path."""
        if isinstance(value, dict):
            return {key: self.unmasked(inner, f"{name}_{key}") for key, inner in value.items()}
        if isinstance(value, list):
            return [self.unmasked(inner, f"{name}_{n}") for n, inner in enumerate(value, 1)]
        if isinstance(value, str) and MASK in value:
            return self.named(re.sub(r"[^A-Z0-9]+", "_", name.upper()))
        return value


def request_view(measured: MeasuredRequest) -> dict[str, Any]:
    """Return the JSON form of the measured request, including the program."""
    request = measured.sent
    view = {"api": request.api, "url": request.url, "body": request.body}
    view["template"] = measured.variant.task.template
    if request.api == "openai":
        view |= {
            "base_url": sdk_base_url(request.url),
            "sdk_arguments": sdk_arguments(request.body),
        }
    return view | {"python": program(measured)}


def program(measured: MeasuredRequest) -> str:
    """Return the source of a program that labels items with the measured request."""
    request = measured.sent
    backend = measured.backend
    variant = measured.variant
    variables = _SecretVariables()
    code = variant.shape.code()
    body = request.body | {
        key: variables.unmasked(request.body[key], key) for key in backend.extra_body
    }
    opening = None
    if request.api == "decision":
        body[request.item_key] = Expression(code.message)
    else:
        opening = _extract_opening(body, measured)
    schema = _extract_schema(body, Expression(code.schema))
    if early_end := variant.first_request.early_end:
        _make_early_end_optional(body, early_end)
    is_openai = request.api == "openai"
    streams = body.get("stream")
    if is_openai:
        body = sdk_arguments(body)
    id_key = "item_id" if "id" in variant.answer_paths else "id"
    client = _client_arguments(backend, URL(request.url), variables, is_openai=is_openai)
    source = files(__package__).joinpath("program.py.jinja").read_text(encoding="utf-8")
    templates = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    templates.filters["literal"] = lambda value: pformat(value, width=88, sort_dicts=False)
    return templates.from_string(source).render(
        is_openai=is_openai,
        is_embedded=backend.url == EMBEDDED,
        variables=list(dict.fromkeys(variables.names)),
        client=client,
        concurrency=measured.concurrency,
        per_minute=backend.max_per_minute,
        pack_size=variant.pack_size,
        template=variant.task.template,
        opening=opening,
        route=URL(request.url).name,
        schema=schema,
        fence=request.tells_schema and FENCED.pattern,
        code=code,
        ends_early=bool(early_end),
        body=body,
        streams=streams,
        items=measured.items,
        id_key=id_key,
    )


def _extract_opening(body: dict[str, Any], measured: MeasuredRequest) -> list[Any]:
    """Put expressions for the item and the messages before it into a body, and return those."""
    variant = measured.variant
    message = variant.shape.code().message
    messages: list[Any] = body["messages"]
    item_at = item_position(messages) or 0
    content = messages[item_at]["content"]
    if isinstance(content, list):
        content = [*content[:-1], content[-1] | {"text": Expression(message)}]
    elif top := measured.sent.adapted(replace(variant.first_request, prompt="")).prompt:
        content = Expression(f"{top!r} + {message}")
    else:
        content = Expression(message)
    item_message = messages[item_at] | {"content": content}
    body["messages"] = [Expression("*OPENING"), item_message, *messages[item_at + 1 :]]
    return messages[:item_at]


def _make_early_end_optional(body: dict[str, Any], early_end: EarlyEnd) -> None:
    """Make the fields that end an answer early depend on the program's variable `in_full`."""
    if "options" in body:  # Ollama's
        body["options"] = dict(body["options"])
        body = body["options"]
    for setting, value in early_end.full_settings.items():
        names = ("num_predict", *CAP_FIELDS) if setting == "max_tokens" else (setting,)
        for name in body.keys() & names:
            body[name] = Expression(f"{value or None} if in_full else {body[name]!r}")


def _extract_schema(body: dict[str, Any], expression: Expression) -> Any:
    """Replace the JSON schema in a request body with an expression, and return it."""
    if isinstance(body.get("format"), dict):
        schema = body["format"]
        body["format"] = expression
        return schema
    whole = body.get("response_format", {})
    if "schema" not in (named := whole.get("json_schema", {})):
        return None
    body["response_format"] = whole | {"json_schema": named | {"schema": expression}}
    return named["schema"]


def _client_arguments(
    backend: Backend, url: URL, variables: _SecretVariables, *, is_openai: bool
) -> dict[str, Any]:
    """Return the arguments of the exported script's client, as values or as source code."""
    plain = str(url.with_query(None))
    address = sdk_base_url(plain) if is_openai else re.sub(r"/(api/chat|\w+)$", "", plain)
    headers = variables.unmasked(backend.headers, "header")
    key = None
    if backend.api_key_env:
        key = variables.named(backend.api_key_env)
        if "/openai/deployments/" in url.path:
            headers["api-key"] = key
        if not is_openai:
            headers["Authorization"] = Expression(f"'Bearer ' + {key}")
    query = variables.unmasked(dict(url.query), "query")
    proxy = backend.proxy and variables.unmasked(
        re.sub(r"^(?!\w+://)", "http://", backend.proxy), "proxy_url"
    )
    arguments = {"base_url": variables.unmasked(address, "base_url")}
    if is_openai:
        arguments |= {
            "api_key": key or "unused",
            "default_headers": headers,
            "default_query": query,
        }
        arguments["http_client"] = proxy and Expression(
            f"openai.DefaultHttpxClient(proxy={proxy!r})"
        )
    else:
        arguments |= {"headers": headers, "params": query, "proxy": proxy, "timeout": 600}
    return {name: value for name, value in arguments.items() if value}
