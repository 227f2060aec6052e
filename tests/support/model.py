"""A mock server whose labels are a function of each row's number, for any task and shape."""

import json
import re
from typing import NamedTuple

from tests.support.helpers import LABELS
from tests.support.shaped import choices_in


class Asked(NamedTuple):
    number: int  # in the row's text, "item N"
    is_short: bool  # the request asks for no rationale
    is_packed: bool
    in_flight: int


def by_number(asked):
    return LABELS[asked.number % 3]


class Model:
    """`label_of` takes an `Asked`. It can be replaced, as when the model is retrained."""

    def __init__(self, harness, label_of=by_number, *, seconds=0.01, honours_stop=False, **options):
        self._honours_stop = honours_stop
        self.label_of, self._seconds, self._in_flight = label_of, seconds, 0
        self.before_answering = lambda call: False  # true if it has dealt with the call itself
        self.mock = harness.mock(self._answer, **options)
        self.backend, self.url, self.calls = self.mock.backend, self.mock.url, self.mock.calls

    @property
    def rows_asked(self):
        """The number of each queue row in each request, which is 100 or more."""
        return [n for call in self.calls for n in _numbers(call) if n >= 100]

    async def _answer(self, call):
        if self.before_answering(call):
            return
        self._in_flight += 1
        try:
            await call.send(0.02)
            text = None if call.canary else self._text(call)
            for stop in call.body.get("stop", []) if self._honours_stop and text else []:
                text = text.partition(stop)[0]
            await call.answer(text, wait=0, write=self._seconds * len(text or "x"))
        finally:
            self._in_flight -= 1

    def _text(self, call):
        body, numbers = call.body, _numbers(call) or [0]
        schema = body.get("format") or body.get("response_format", {}).get("json_schema", {}).get(
            "schema", {}
        )
        parts = schema.get("properties", {})
        is_packed = "1" in parts

        def value(part, number):
            if "properties" in part:
                return {name: value(inner, number) for name, inner in part["properties"].items()}
            if "enum" not in part:
                return 0.5 if part.get("type") == "number" else "because " * 9
            label = self.label_of(
                Asked(number, "rationale" not in parts, is_packed, self._in_flight)
            )
            return label if label in part["enum"] else part["enum"][number % len(part["enum"])]

        if choices := choices_in(body):
            return choices[numbers[0] % len(choices)]
        if is_packed:
            return json.dumps({key: value(parts[key], numbers[int(key) - 1]) for key in parts})
        return json.dumps(value(schema, numbers[0]))


def _numbers(call):
    asked = [message["content"] for message in call.body["messages"] if message["role"] == "user"]
    return [int(number) for number in re.findall(r"item (\d+)", str(asked[-1]))]
