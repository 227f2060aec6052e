"""The measured request as a whole program. What came from a run enters it only as literals."""

import re
from importlib.resources import files
from pprint import pformat
from typing import Any

import jinja2
from yarl import URL

from evalkit.analysis.measured_request import MeasuredRequest
from evalkit.store.queries import MASK
from evalkit.store.race import EMBEDDED, Backend
from evalkit.store.sdk import sdk_arguments, sdk_base_url


class _Code(str):
    """Stands in a literal as an expression."""

    def __repr__(self) -> str:
        return str(self)


class _Variables:
    """A run keeps no secret, so the program reads each from the environment."""

    def __init__(self) -> None:
        self.names: list[str] = []

    def named(self, name: str) -> _Code:
        self.names.append(name)
        return _Code(f"os.environ[{name!r}]")

    def unmasked(self, value: Any, name: str) -> Any:
        if isinstance(value, dict):
            return {key: self.unmasked(inner, f"{name}_{key}") for key, inner in value.items()}
        if isinstance(value, list):
            return [self.unmasked(inner, f"{name}_{n}") for n, inner in enumerate(value, 1)]
        if isinstance(value, str) and MASK in value:
            return self.named(re.sub(r"[^A-Z0-9]+", "_", name.upper()))
        return value


def request_view(measured: MeasuredRequest) -> dict[str, Any]:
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
    request, backend, variant = measured.sent, measured.backend, measured.variant
    variables, code = _Variables(), variant.shape.code()
    body = request.body | {
        key: variables.unmasked(request.body[key], key) for key in backend.extra_body
    }
    messages = body["messages"]
    item_at = len(messages) - (2 if variant.first_request.prefill else 1)
    item_message = {"role": "user", "content": _Code(code.message)}
    body["messages"] = [_Code("*OPENING"), item_message, *messages[item_at + 1 :]]
    schema = _lift_schema(body, _Code(code.schema))
    is_openai = request.api == "openai"
    client = _client(backend, URL(request.url), variables, is_openai=is_openai)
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
        opening=messages[:item_at],
        schema=schema,
        code=code,
        body=sdk_arguments(body) if is_openai else body,
        streams=body.get("stream"),
        items=measured.items,
    )


def _lift_schema(body: dict[str, Any], stand_in: _Code) -> Any:
    """Returns the schema, and leaves an expression in its place."""
    if "format" in body:
        schema, body["format"] = body["format"], stand_in
        return schema
    whole = body.get("response_format", {})
    if "schema" not in (named := whole.get("json_schema", {})):
        return None
    body["response_format"] = whole | {"json_schema": named | {"schema": stand_in}}
    return named["schema"]


def _client(
    backend: Backend, url: URL, variables: _Variables, *, is_openai: bool
) -> dict[str, Any]:
    plain = str(url.with_query(None))
    address = sdk_base_url(plain) if is_openai else plain.removesuffix("/api/chat")
    headers = variables.unmasked(backend.headers, "header")
    key = variables.named(backend.api_key_env) if backend.api_key_env else None
    if key and "/openai/deployments/" in url.path:
        headers["api-key"] = key
    if key and not is_openai:
        headers["Authorization"] = _Code(f"'Bearer ' + {key}")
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
        arguments["http_client"] = proxy and _Code(f"openai.DefaultHttpxClient(proxy={proxy!r})")
    else:
        arguments |= {"headers": headers, "params": query, "proxy": proxy, "timeout": 600}
    return {name: value for name, value in arguments.items() if value}
