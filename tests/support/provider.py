"""A paid API with OpenAI's routes for files and batches. It keeps its own bill."""

import asyncio
import json
import re
import threading
from collections import Counter
from contextlib import contextmanager
from itertools import count

from aiohttp import web

from tests.support.helpers import wait_until
from tests.support.mock import Mock
from tests.support.shaped import text_for

PRICE = (2.0, 8.0)


def refusal(status, message, code=None):
    return web.json_response({"error": {"message": message, "code": code}}, status=status)


def failed(line, status=500, message="it broke", code=None):
    body = {"error": {"message": message, "code": code}}
    return {"custom_id": line["custom_id"], "response": {"status_code": status, "body": body}}


def not_run(line, code="batch_expired"):
    return {"custom_id": line["custom_id"], "response": None, "error": {"code": code}}


def number_in(line):
    return int(re.search(r"item (\d+)", line["body"]["messages"][-1]["content"])[1])


class Provider:
    """A batch ends at its second poll. `process` gives its final state and its result lines.

    `before` and `after` take each call's name, and may return a response in place of the usual.
    """

    def __init__(self):
        self.mock = Mock(self._chat)
        self.mock.handlers = self
        self.backend, self.listening = self.mock.backend, self.mock.listening
        self.files, self.batches, self.calls, self.sizes = {}, {}, [], []
        self.bill, self.paid, self.quota, self.polls = 0.0, Counter(), None, 2
        self.process = lambda lines: ("completed", [*map(self.answer, lines)])
        self.before = self.after = lambda name: None
        self.text_for = text_for
        self._ids = count(1)

    def answer(self, line, **more):
        """Bill a line, and return its result."""
        self.paid.update(
            map(int, re.findall(r"item (\d+)", line["body"]["messages"][-1]["content"]))
        )
        text = self.text_for(line["body"])
        choice = {"message": {"content": text}, "finish_reason": "stop"}
        body = {
            "model": "m",
            "choices": [choice | more],
            "usage": self._billed(line["body"], text, 0.5),
        }
        return {"custom_id": line["custom_id"], "response": {"status_code": 200, "body": body}}

    def _billed(self, body, text, share):
        prompt = 7 + sum(len(message["content"]) for message in body["messages"]) // 4
        self.bill += share * (prompt * PRICE[0] + len(text) // 4 * PRICE[1]) / 1e6
        return {"prompt_tokens": prompt, "completion_tokens": len(text) // 4}

    async def _chat(self, call):
        text = '{"zq": "xyzzy"}' if call.canary else text_for(call.body)
        prompt, completion = self._billed(call.body, text, 1).values()
        await call.answer(text, wait=0, write=0, prompt=prompt, completion=completion)

    def get(self, path):
        return self._handle if re.match(r"/v1/(files|batches)", path) else None

    async def _handle(self, request):
        kind, name, action = [*request.path.split("/")[2:], None, None][:3]
        call = action or {"GET": "get" if name else "list", "POST": "create"}.get(
            request.method, "delete"
        )
        self.calls.append(call := f"{call}_{kind}")
        if (instead := self.before(call)) is not None:
            return instead
        if name and name not in getattr(self, kind):
            return refusal(404, "no such thing")
        reply = await getattr(self, f"_{call}")(name or request)
        if (instead := self.after(call)) is not None:
            return instead
        return web.Response(body=reply) if isinstance(reply, bytes) else web.json_response(reply)

    def _add_file(self, name, content):
        self.files[file_id := f"file-{next(self._ids)}"] = name, content
        return file_id

    async def _create_files(self, request):
        async for part in await request.multipart():
            if part.filename:
                content = bytearray()
                while chunk := await part.read_chunk(2**20):  # `read` stops at 1 MB
                    content += chunk
                file_id = self._add_file(part.filename, bytes(content))
        return {"id": file_id}

    async def _list_files(self, request):
        listed = [{"id": key, "filename": name} for key, (name, _) in self.files.items()]
        return {"data": listed, "has_more": False}

    async def _content_files(self, name):
        return self.files[name][1]

    async def _delete_files(self, name):
        del self.files[name]
        return {"id": name, "deleted": True}

    async def _create_batches(self, request):
        file_id = (await request.json())["input_file_id"]
        self.sizes.append(lines := self.files[file_id][1].count(b"\n"))
        queued = sum(
            one["lines"] for one in self.batches.values() if one["status"] == "in_progress"
        )
        batch = {
            "id": f"batch-{next(self._ids)}",
            "input_file_id": file_id,
            "lines": lines,
            "polls": 0,
        }
        self.batches[batch["id"]] = batch | {"status": "in_progress"}
        if self.quota is not None and queued + lines > self.quota:
            errors = {
                "data": [
                    {"code": "token_limit_exceeded", "message": "Enqueued token limit reached"}
                ]
            }
            self.batches[batch["id"]] |= {"status": "failed", "errors": errors}
        return batch | {"status": "validating"}

    async def _list_batches(self, request):
        return {"data": list(self.batches.values())[::-1], "has_more": False}

    async def _get_batches(self, name):
        batch = self.batches[name]
        batch["polls"] += 1
        if batch["status"] == "in_progress" and batch["polls"] >= self.polls:
            self.end(batch, self.process)
        return batch

    async def _cancel_batches(self, name):
        self.end(self.batches[name], self.half_done("cancelled"))
        return self.batches[name]

    def end(self, batch, process):
        lines = [json.loads(line) for line in self.files[batch["input_file_id"]][1].splitlines()]
        assert len({line["custom_id"] for line in lines}) == len(lines)
        assert not any(line["body"].get("stream") for line in lines)
        batch["status"], results = process(lines)
        for key, is_good in (("output_file_id", True), ("error_file_id", False)):
            own = (
                r for r in results if ((r["response"] or {}).get("status_code") == 200) == is_good
            )
            if content := "".join(json.dumps(r, ensure_ascii=False) + "\n" for r in own).encode():
                batch[key] = self._add_file("results.jsonl", content)

    def half_done(self, state):
        def process(lines):
            half = len(lines) // 2
            rest = (not_run(line, f"batch_{state}") for line in lines[half:])
            return state, [*map(self.answer, lines[:half]), *rest]

        return process

    def at_first(self, process):
        """Process the next batch in another way."""
        usual = self.process

        def once(lines):
            self.process = usual
            return process(lines)

        self.process = once


@contextmanager
def in_a_thread(provider, lifetime_s=120):
    """Serve on the real clock, for a process of evalkit's."""
    stop = threading.Event()

    async def serve():
        async with provider.listening(0):
            await asyncio.to_thread(stop.wait, lifetime_s)

    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    try:
        yield wait_until(lambda: provider.backend.get("url"))
    finally:
        stop.set()
        thread.join()
