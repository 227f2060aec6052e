"""A script for the mock server that gives each item its reference label, in whatever shape."""

import json
import re

from tests.support.helpers import LABELS


def choices_in(body):
    if "grammar" in body:
        return [
            json.loads(choice) for choice in body["grammar"].removeprefix("root ::= ").split(" | ")
        ]
    if "regex" in body:
        return body["regex"][1:-1].split("|")
    return body.get("structured_outputs", {}).get("choice")


def text_for(body):
    prompt = next(
        message["content"] for message in reversed(body["messages"]) if message["role"] == "user"
    )
    picks = [int(number) % 3 for number in re.findall(r"item (\d+)", prompt)]
    if choices := choices_in(body):
        return choices[picks[0] % len(choices)]
    schema = body.get("format") or body.get("response_format", {}).get("json_schema", {}).get(
        "schema"
    )
    if not schema:
        return LABELS[picks[0]]
    if "enum" in schema:
        return json.dumps(schema["enum"][picks[0] % len(schema["enum"])])
    answer = {}
    for key, part in schema["properties"].items():
        pick = picks[int(key) - 1 if key.isdigit() else 0]
        answer[key] = part["enum"][pick % len(part["enum"])] if "enum" in part else "because " * 9
    return json.dumps(answer, indent=1)


async def answer_correctly(call):
    """It takes as long as its answer is."""
    text = text_for(call.body)
    await call.answer(text, wait=0.05, write=0.01 * len(text))
