"""A mock server with a decision route, which refuses what real ones refuse."""

import asyncio
import re

from aiohttp import web

from tests.support.helpers import LABELS
from tests.support.shaped import answer_correctly

KEYS = {"systemone": {"model", "state", "questions"}, "decisions": {"model", "input", "questions"}}


def right_and_sure(number, options):
    """The label of "item N", and its probability."""
    label = LABELS[number % 3]
    return (label if label in options else options[number % len(options)]), 0.9


class Decider:
    """`choose` takes an item's number and the options. Without `chats`, it has no chat route."""

    def __init__(self, harness, choose=right_and_sure, route="systemone", chats=False, **options):
        self.choose, self.route, self.bodies = choose, route, []
        self.most_options, self.seconds, self.reply_with = 26, 0.02, None
        self.mock = harness.mock(answer_correctly, **options)
        self.backend, self.url = self.mock.backend, self.mock.url
        self.keys = KEYS[route] | ({"instructions", "cache_salt"} if "engine" in options else set())
        self.mock.handlers[f"/v1/{route}"] = self._decide
        if not chats:
            self.mock.chat_paths = ()

    async def _decide(self, request):
        self.bodies.append(body := await request.json())
        questions = body["questions"]
        if self.route == "decisions":
            questions = {question["name"]: question for question in questions}
        if body.keys() - self.keys or not all(one["instructions"] for one in questions.values()):
            return web.json_response({"detail": [{"msg": "bad keys"}]}, status=422)
        if any(len(_options(one)) > self.most_options for one in questions.values()):
            return web.json_response({"error": {"message": "out of range"}}, status=400)
        if self.reply_with and (reply := self.reply_with(body)) is not None:
            return reply
        await asyncio.sleep(self.seconds)
        number = int(re.findall(r"item (\d+)", body.get("state") or body["input"])[-1])
        answers = {name: self._answer(number, one) for name, one in questions.items()}
        if self.route == "decisions":
            answers = [answer | {"name": name} for name, answer in answers.items()]
        usage = {"input_tokens": 40, "output_tokens": 0}
        return web.json_response({"model": body["model"], "answers": answers, "usage": usage})

    def _answer(self, number, question):
        if not (options := _options(question)):
            key = "noul" if self.route == "systemone" else "probability"
            return {"type": question["type"], key: 0.8 if number % 2 else 0.3}
        label, chance = self.choose(number, options)
        chances = dict.fromkeys(options, (1 - chance) / (len(options) - 1)) | {label: chance}
        if self.route == "decisions":
            chances = [{"value": value, "probability": p} for value, p in chances.items()]
        return {"type": "choice", "choice": label, "probabilities": chances, "confidence": 0.123}


def _options(question):
    return [*question.get("criteria", ()), *(one["value"] for one in question.get("choices", ()))]
