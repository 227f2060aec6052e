"""The bodies of many requests that differ only in their prompts. The rest is encoded once."""

import secrets
from dataclasses import replace
from operator import attrgetter

from msgspec.json import encode

from evalkit.client.endpoint import Endpoint
from evalkit.task.request import Request

_all_but_the_prompt = attrgetter("schema", "rubric", "decoding", "earlier", "prefill", "choices")


class Bodies:
    def __init__(self, endpoint: Endpoint, salt: str) -> None:
        self._endpoint, self._salt = endpoint, salt
        self._each_differs = endpoint.salts_each_request
        self._made_for: object = None
        self._around_the_prompt: list[bytes] = []

    def of(self, request: Request) -> bytes:
        if self._each_differs:
            return self._endpoint.encode(request, self._salt)
        if (rest := _all_but_the_prompt(request)) != self._made_for:
            stand_in = secrets.token_hex(16)
            body = self._endpoint.encode(replace(request, prompt=stand_in), self._salt)
            self._made_for, self._around_the_prompt = rest, body.split(stand_in.encode())
        return encode(request.prompt)[1:-1].join(self._around_the_prompt)
