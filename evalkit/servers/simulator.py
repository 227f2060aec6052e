"""An OpenAI-compatible server with known timings, for tests. It records each reply's true times."""

import asyncio
import hashlib
import heapq
import json
import math
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from itertools import accumulate, count
from typing import Any

from aiohttp import web

from evalkit import clock
from evalkit.client.probe import SIMULATED_HEADER

_FILLER_TEXT = "simulated answer "

_MAX_PREFIXES = 1_000_000

_HEADERS = {SIMULATED_HEADER: "true"}
_MAX_TIMINGS = 200_000
_CHARS_PER_TOKEN = 3
_TEMPLATE_TOKENS = 8


@dataclass(frozen=True)
class Behaviour:
    """The simulator's timings and faults: the options of `evalkit simulate`."""

    slots: int = 8
    first_token_s: float = 0.2
    word_s: float = 0.0  # added to the first token's time, for each word of the user message
    tokens: int = 88
    gap_s: float = 0.02
    # How many times longer a reply takes when it starts with at least so many being served.
    slowdown: dict[int, float] = field(default_factory=dict)
    prefix_first: bool = False
    outage: tuple[float, float] | None = None  # seconds after the first chat request, and length
    label_seed: int = 0
    flip_share: float = 0.0
    invalid_share: float = 0.0
    model: str = "simulated"


def _hashed_uniform(*parts: object) -> float:
    """Return a pseudo-random number in [0, 1) that depends only on the arguments."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest()) / 2**56


def _answer_text(schema: Any, pick: float, shift: int, length: int) -> str:
    """Return JSON that satisfies a schema, or filler text if there is no schema.

    `pick`, in [0, 1), chooses among an enum's values, and `shift` moves on by that many. Free text
    has `length` characters.
    """
    if schema is None:
        return _filler_text(length)
    return json.dumps(_schema_value(schema, schema, pick, shift, length), ensure_ascii=False)


def _until_stop(pieces: list[str], stop: str | list[str]) -> list[str]:
    """Return an answer's tokens up to the first of its stop sequences."""
    text = "".join(pieces)
    stops = [stop] if isinstance(stop, str) else stop
    if not (ends := [text.find(one) for one in stops if one in text]):
        return pieces
    starts = accumulate(map(len, pieces), initial=0)
    kept = (
        piece[: max(min(ends) - start, 0)] for piece, start in zip(pieces, starts, strict=False)
    )
    return list(filter(None, kept)) or [""]


def _filler_text(length: int) -> str:
    return (_FILLER_TEXT * (length // len(_FILLER_TEXT) + 1))[:length]


def _schema_value(part: Any, root: Any, pick: float, shift: int, length: int) -> Any:
    """Return a value that satisfies `part` of the schema `root`. See `answer` for the rest."""
    if not isinstance(part, dict):
        return None
    if "$ref" in part:
        target = root
        for name in part["$ref"].split("/")[1:]:
            target = target[name]
        return _schema_value(target, root, pick, shift, length)
    if "const" in part:
        return part["const"]
    kind = part.get("type")
    if choices := part.get("enum") or (kind == "boolean" and [False, True]):
        return choices[(int(pick * len(choices)) + shift) % len(choices)]
    if branches := part.get("anyOf") or part.get("oneOf"):
        return _schema_value(branches[0], root, pick, shift, length)
    if kind == "object" or "properties" in part:
        members = part.get("properties", {}).items()
        return {name: _schema_value(inner, root, pick, shift, length) for name, inner in members}
    if kind == "array":
        return [_schema_value(part.get("items"), root, pick, shift, length)] * part.get(
            "minItems", 0
        )
    if kind in ("integer", "number"):
        return part.get("minimum", 0)
    return _filler_text(min(length, part.get("maxLength", length)))


class Slots:
    """A limit on the requests served at once. The others wait in order of arrival.

    With `prefix_first`, the prompt with the longest prefix seen before goes first.
    """

    def __init__(self, slots: int, *, prefix_first: bool) -> None:
        self.serving = 0
        self._slots = slots
        self._prefix_first = prefix_first
        self._waiting: list[tuple[int, int, asyncio.Future[None]]] = []
        self._arrivals = count()
        self._seen: set[int] = set()

    @asynccontextmanager
    async def taken(self, prompt: str) -> AsyncIterator[bool]:
        """Hold a slot, and yield whether the request had to wait for it."""
        cached = self._cached_words(prompt) if self._prefix_first else 0
        if waited := self.serving >= self._slots:
            await self._wait(cached)
        else:
            self.serving += 1
        try:
            yield waited
        finally:
            self._release()

    async def _wait(self, cached: int) -> None:
        """Wait for a slot. Requests with more `cached` words go first, then earlier ones."""
        granted = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiting, (-cached, next(self._arrivals), granted))
        try:
            await granted
        except asyncio.CancelledError:
            if not granted.cancelled():  # the slot had already been granted
                self._release()
            raise

    def _release(self) -> None:
        """Give a slot to the next waiting request, or free it if none is waiting."""
        while self._waiting:
            *_, granted = heapq.heappop(self._waiting)
            if not granted.done():
                granted.set_result(None)
                return
        self.serving -= 1

    def _cached_words(self, prompt: str) -> int:
        """Count a prompt's leading words that an earlier prompt shared, and remember it."""
        if len(self._seen) > _MAX_PREFIXES:
            self._seen.clear()
        prefixes = list(accumulate(prompt.split(), lambda a, word: hash((a, word)), initial=0))
        cached = sum(prefix in self._seen for prefix in prefixes[1:])
        self._seen.update(prefixes)
        return cached


def _event(**fields: object) -> bytes:
    """Encode a chat completion chunk with these fields as a server-sent event."""
    chunk = {"id": "simulated", "object": "chat.completion.chunk", "created": 0} | fields
    return f"data: {json.dumps(chunk)}\n\n".encode()


async def _listen(runner: web.AppRunner, port: int) -> None:
    await web.TCPSite(runner, "127.0.0.1", port, backlog=4096).start()


class Simulator:
    """An OpenAI-compatible HTTP server that behaves as a `Behaviour` says."""

    def __init__(self, behaviour: Behaviour) -> None:
        self.behaviour = behaviour
        self.timings: deque[dict[str, float]] = deque(maxlen=_MAX_TIMINGS)
        self._slots = Slots(behaviour.slots, prefix_first=behaviour.prefix_first)
        self._requests = 0
        self._first_request = asyncio.Event()
        self._frames: dict[str, bytes] = {}

    @asynccontextmanager
    async def listening(self, port: int) -> AsyncIterator[str]:
        """Serve on a loopback port, or on a free one if it is 0, and yield the URL."""
        app = web.Application(client_max_size=64 * 2**20)
        app.router.add_post("/v1/chat/completions", self._handle_chat)
        app.router.add_get("/v1/models", self._handle_models)
        app.router.add_get("/health", self._handle_models)
        app.router.add_get("/timings", self._handle_timings)
        runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(runner.cleanup)
            await _listen(runner, port)
            if outage := self.behaviour.outage:
                stack.callback(asyncio.create_task(self._simulate_outage(runner, *outage)).cancel)
            yield f"http://127.0.0.1:{runner.addresses[0][1]}"

    async def _simulate_outage(self, runner: web.AppRunner, after_s: float, away_s: float) -> None:
        """Drop the connections and close the port for a while, as in a restart."""
        port = runner.addresses[0][1]
        await self._first_request.wait()
        await asyncio.sleep(after_s)
        for site in runner.sites:
            await site.stop()
        if runner.server:
            for connection in runner.server.connections:
                if connection.transport:
                    connection.transport.abort()
        await asyncio.sleep(away_s)
        await _listen(runner, port)

    async def _handle_models(self, request: web.Request) -> web.Response:
        model = {"id": self.behaviour.model, "object": "model", "created": 0, "owned_by": "evalkit"}
        return web.json_response({"object": "list", "data": [model]}, headers=_HEADERS)

    async def _handle_timings(self, request: web.Request) -> web.Response:
        """Answer with the timings of the replies since the last such request."""
        timings = list(self.timings)
        self.timings.clear()
        return web.json_response(timings, headers=_HEADERS)

    async def _handle_chat(self, request: web.Request) -> web.StreamResponse:
        """Answer a chat request, as a stream or whole."""
        arrived = clock.now()
        self._first_request.set()
        try:
            body = await request.json()
            pieces, finish, usage = self._compose(body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            error = {"error": {"message": "not a chat request that the simulator can answer"}}
            return web.json_response(error, status=400, headers=_HEADERS)
        model = self.behaviour.model
        prompt = str(body["messages"][-1]["content"])
        if not body.get("stream"):
            await self._generate(None, prompt, pieces, arrived)
            message = {"role": "assistant", "content": "".join(pieces)}
            choice = {"index": 0, "message": message, "finish_reason": finish}
            whole = {"id": "simulated", "object": "chat.completion", "created": 0, "model": model}
            return web.json_response(
                whole | {"choices": [choice], "usage": usage}, headers=_HEADERS
            )
        reply = web.StreamResponse(headers=_HEADERS | {"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(self._delta({"role": "assistant"}))
        await self._generate(request.transport, prompt, pieces, arrived)
        ending = self._delta({}, finish)
        if (body.get("stream_options") or {}).get("include_usage"):
            ending += _event(model=model, choices=[], usage=usage)
        await reply.write_eof(ending + b"data: [DONE]\n\n")
        return reply

    def _compose(self, body: dict[str, Any]) -> tuple[list[str], str, dict[str, Any]]:
        """Return a request's answer in tokens, its finish reason and its usage."""
        behaviour = self.behaviour
        self._requests += 1
        texts = [str(message["content"]) for message in body["messages"]]
        text = _answer_text(
            (body.get("response_format") or {}).get("json_schema", {}).get("schema"),
            pick=_hashed_uniform(behaviour.label_seed, texts[-1]),
            shift=int(_hashed_uniform("flip", self._requests) < behaviour.flip_share),
            length=behaviour.tokens * _CHARS_PER_TOKEN,
        )
        if _hashed_uniform("invalid", self._requests) < behaviour.invalid_share:
            text = text[:-1]
        count = min(behaviour.tokens, len(text))
        pieces = [text[len(text) * n // count : len(text) * (n + 1) // count] for n in range(count)]
        pieces = _until_stop(pieces, body.get("stop") or [])
        count = len(pieces)
        cap = body.get("max_completion_tokens") or body.get("max_tokens") or count
        prompt_tokens = _TEMPLATE_TOKENS + math.ceil(
            1.3 * sum(len(message.split()) for message in texts)
        )
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": min(count, cap),
            "total_tokens": prompt_tokens + min(count, cap),
            "prompt_tokens_details": {"cached_tokens": 0},
        }
        finish = "length" if cap < count else "stop"
        return pieces[:cap], finish, usage

    async def _generate(
        self, transport: asyncio.Transport | None, prompt: str, pieces: list[str], arrived: float
    ) -> None:
        """Wait for a slot, then write each token to the transport, if any, when it is due."""
        behaviour = self.behaviour
        loop = asyncio.get_running_loop()
        reading_s = behaviour.first_token_s
        if behaviour.word_s:
            reading_s += behaviour.word_s * len(prompt.split())
        async with self._slots.taken(prompt) as queued:
            steps = [load for load in behaviour.slowdown if load <= self._slots.serving]
            stretch = behaviour.slowdown[max(steps)] if steps else 1.0
            began = clock.now() if queued else arrived
            first_due = began + reading_s * stretch
            sent_at: list[float] = []
            finished = loop.create_future()

            # Timers and raw chunks: a coroutine waking for each token could not feed a thousand
            # streams from one core.
            def send_next() -> None:
                if finished.done():
                    return
                if transport and not transport.is_closing():
                    transport.write(self._frame(pieces[len(sent_at)]))
                sent_at.append(now := clock.now())
                if len(sent_at) == len(pieces):
                    finished.set_result(None)
                else:
                    due = first_due + len(sent_at) * behaviour.gap_s * stretch
                    loop.call_later(max(due - now, 0), send_next)

            loop.call_later(max(first_due - clock.now(), 0), send_next)
            await finished
        first_token_s = sent_at[0] - arrived
        latency_s = sent_at[-1] - arrived
        self.timings.append(
            {"arrived_s": arrived, "first_token_s": first_token_s, "latency_s": latency_s}
        )

    def _delta(self, delta: dict[str, str], finish: str | None = None) -> bytes:
        """Encode a delta, and any finish reason, as a server-sent event."""
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return _event(model=self.behaviour.model, choices=[choice])

    def _frame(self, piece: str) -> bytes:
        """Return the event for a piece of text as an HTTP chunk, encoding each piece only once."""
        if piece not in self._frames:
            event = self._delta({"content": piece})
            self._frames[piece] = b"%x\r\n%b\r\n" % (len(event), event)
        return self._frames[piece]
