"""The measured request as a short program, so that the real queue sends the same thing."""

import shlex
from pprint import pformat
from textwrap import indent
from typing import Any

from evalkit.analysis.decide.model import MeasuredRequest
from evalkit.record.conditions import Load
from evalkit.record.race import EMBEDDED, Backend
from evalkit.record.sdk import sdk_arguments, sdk_base_url
from evalkit.record.secrets import MASK


def request_view(measured: MeasuredRequest) -> dict[str, Any]:
    request = measured.sent
    result = {"api": request.api, "url": request.url, "body": request.body}
    result["template"] = measured.template
    note = (
        "# The user message is the first item's; render task.toml's template for each of yours.\n"
    )
    if measured.backend.url == EMBEDDED:
        note += (
            "# The embedded server has stopped: use the address of a llama-server of your own.\n"
        )
    if request.api == "ollama":
        return result | {"python": note + _for_ollama(request.url, request.body)}
    sdk, base_url = sdk_arguments(request.body), sdk_base_url(request.url)
    program = _for_openai(base_url, measured.backend.api_key_env, sdk)
    return result | {"base_url": base_url, "sdk_arguments": sdk, "python": note + program}


def _literal(value: object) -> str:
    return pformat(value, width=90, sort_dicts=False)


def _for_openai(base_url: str, key_variable: str | None, arguments: dict[str, Any]) -> str:
    key = f"os.environ[{key_variable!r}]" if key_variable else "'unused'"
    keywords = "".join(f"{name}={_literal(value)},\n" for name, value in arguments.items())
    return (
        ("import os\n" if key_variable else "")
        + "from openai import OpenAI\n\n"
        + f"client = OpenAI(base_url={base_url!r}, api_key={key})\n"
        + f"stream = client.chat.completions.create(\n{indent(keywords, '    ')})\n"
        + "answer = ''.join(c.choices[0].delta.content or '' for c in stream if c.choices)\n"
    )


def _for_ollama(url: str, body: dict[str, Any]) -> str:
    return (
        "import json\nfrom urllib.request import urlopen\n\n"
        f"body = {_literal(body)}\n"
        f"with urlopen({url!r}, json.dumps(body).encode()) as stream:\n"
        "    answer = ''.join(json.loads(line)['message']['content'] for line in stream)\n"
    )


def launch_command(backend: Backend, load: Load) -> str:
    """For a POSIX shell. A variable whose value was masked must be set in it."""

    def filled(value: object) -> str:
        return shlex.quote(str(value).replace("{concurrency}", str(load.concurrency)))

    names = [name for name in backend.env if name.isascii() and name.isidentifier()]
    variables = [
        f'{name}="${{{name}:?}}"'
        if backend.env[name] == MASK
        else f"{name}={filled(backend.env[name])}"
        for name in names
    ]
    return " ".join([*(["env", *variables] if variables else []), *map(filled, backend.start)])
