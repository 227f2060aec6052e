"""A scriptable model server. Its identity routes replay what real engines answered."""

import asyncio
import json
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

from aiohttp import web

CAPTURES = Path(__file__).parents[1] / "captures"
GOOD = '{"label": "positive", "rationale": "fine"}'
DONE = b"data: [DONE]\n\n"
MODELS = {"ollama": "smol135"}


@cache
def captures(engine):
    return json.loads((CAPTURES / f"{engine}.json").read_text())


def event(**chunk):
    return f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode()


def delta(finish=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish}])


def usage(prompt=100, completion=20, cached=None):
    details = {} if cached is None else {"prompt_tokens_details": {"cached_tokens": cached}}
    return event(
        choices=[], usage={"prompt_tokens": prompt, "completion_tokens": completion} | details
    )


def ndjson(**line):
    return json.dumps(line).encode() + b"\n"


class Call:
    """One chat request, and the means to answer it."""

    def __init__(self, request, body):
        self.request, self.body = request, body
        self.reply, self.headers = None, {}
        content = body["messages"][-1]["content"]
        self.prompt = content[-1]["text"] if isinstance(content, list) else content
        self.ollama = request.path == "/api/chat"
        schema = body.get("format") or body.get("response_format", {})
        self.canary = "xyzzy" in json.dumps(schema)
        self.scored = self.prompt.startswith("item ")

    async def send(self, *parts):
        """Bytes are written, and numbers are seconds to wait."""
        if self.reply is None:
            self.reply = web.StreamResponse(
                headers={"Content-Type": "text/event-stream"} | self.headers
            )
            await self.reply.prepare(self.request)
        for part in parts:
            await (self.reply.write(part) if isinstance(part, bytes) else asyncio.sleep(part))

    async def answer(
        self, text=None, *, wait=0.1, write=0.1, finish="stop", prompt=100, says=None, **counts
    ):
        if text is None:
            text = '{"zq": "xyzzy"}' if self.canary else GOOD
        if self.body.get("stream") is False:
            await asyncio.sleep(wait + write)
            self.reply = web.json_response(self._whole(text, finish, prompt), headers=self.headers)
            return
        if self.ollama:
            halves = [
                ndjson(message={"content": half}, done=False) for half in (text[:1], text[1:])
            ]
            end = ndjson(done=True, done_reason=finish, prompt_eval_count=prompt, eval_count=20)
        else:
            halves = [delta(content=text[:1]), delta(content=text[1:])]
            if says:  # such as the reply's model or id
                halves[0] = event(choices=[{"delta": {"content": text[:1]}}], **says)
            end = delta(finish) + usage(prompt, **counts) + DONE
        await self.send(wait, halves[0], write, halves[1], end)

    def _whole(self, text, finish, prompt):
        message = {"role": "assistant", "content": text}
        if self.ollama:
            return {"message": message, "done": True, "prompt_eval_count": prompt, "eval_count": 20}
        counts = {"prompt_tokens": prompt, "completion_tokens": 20}
        return {"choices": [{"message": message, "finish_reason": finish}], "usage": counts}

    def refuse(self, status, message="busy", **headers):
        self.reply = web.json_response(
            {"error": {"message": message}}, status=status, headers=headers
        )

    def hang_up(self):
        self.request.transport.abort()


class Mock:
    def __init__(self, script=Call.answer, engine=None, routes=None, prefix="/v1", tls=None):
        self.chat_paths, self.tls = (f"{prefix}/chat/completions", "/api/chat"), tls
        self.script, self.calls, self.hits, self.unloads = script, [], [], 0
        self.routes = {f"{prefix}/models": {"data": [{"id": "m"}]}}
        for name, case in (captures(engine) if engine else {}).items():
            if name.startswith(("get_", "api_show")) and case["status"] == 200:
                self.routes[case["request"]["path"]] = case["body"]
        self.routes |= {"/api/ps": {"models": []}} if engine == "ollama" else {}
        self.routes |= routes or {}
        self.handlers = {}  # by path: a coroutine that takes the request
        self.backend = {"model": MODELS[engine]} if engine in MODELS else {}

    @property
    def scored(self):
        return [call for call in self.calls if call.scored]

    @asynccontextmanager
    async def listening(self, port):
        server = web.Server(self._handle, handler_cancellation=True)
        runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", port, backlog=512, ssl_context=self.tls).start()
        scheme = "https" if self.tls else "http"
        self.url = self.backend["url"] = f"{scheme}://127.0.0.1:{runner.addresses[0][1]}"
        yield self.url
        await runner.cleanup()

    async def _handle(self, request):
        self.hits.append(request.path)
        if handler := self.handlers.get(request.path):
            return await handler(request)
        if request.path not in self.chat_paths:
            found = self.routes.get(request.path_qs) or self.routes.get(request.path)
            found = found() if callable(found) else found
            if found is None:
                return web.Response(status=404, text="not found")
            if isinstance(found, web.Response):
                return found
            return web.Response(text=found if isinstance(found, str) else json.dumps(found))
        body = await request.json()
        if not body["messages"]:
            self.unloads += 1
            return web.json_response({"done": True, "done_reason": "unload"})
        self.calls.append(call := Call(request, body))
        await self.script(call)
        return call.reply if call.reply is not None else web.Response()
