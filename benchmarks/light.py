"""A server so light that the client is the limit. Its answers are canned, and it parses no request.

Usage: python -m benchmarks.light short|delayed|stream. It stops when its standard input closes.
"""

import asyncio
import json
import sys
from collections import deque
from time import perf_counter

import httptools
import uvloop

FIRST_TOKEN_S, GAP_S, CHUNKS = 0.2, 0.02, 88
DELAY_S = 0.05
_HEAD = "HTTP/1.1 200 OK\r\nX-Evalkit-Simulated: true\r\nContent-Type: {}\r\n{}\r\n\r\n"


def chunk(data: object) -> bytes:
    event = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode()
    return b"%x\r\n%b\r\n" % (len(event), event)


def event(delta: dict[str, str], finish: str | None = None, **more: object) -> bytes:
    choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
    about = {"id": "simulated", "object": "chat.completion.chunk", "created": 0}
    return chunk(about | {"model": "simulated", "choices": choices} | more)


def texts(answer: dict[str, str], count: int) -> list[bytes]:
    text = json.dumps(answer)
    cuts = [len(text) * n // count for n in range(count + 1)]
    return [event({"content": text[cuts[n] : cuts[n + 1]]}) for n in range(count)]


def ending(tokens: int) -> bytes:
    usage = {"prompt_tokens": 700, "completion_tokens": tokens, "total_tokens": 700 + tokens}
    return event({}, "stop", usage=usage) + chunk("[DONE]") + b"0\r\n\r\n"


def whole(value: object, connection: str = "close") -> bytes:
    body = json.dumps(value)
    headers = f"Content-Length: {len(body)}\r\nConnection: {connection}"
    return (_HEAD.format("application/json", headers) + body).encode()


OPENING = _HEAD.format("text/event-stream", "Transfer-Encoding: chunked").encode()
SHORT = b"".join([OPENING, *texts({"label": "a"}, 3), ending(3)])
CANARY = b"".join([OPENING, *texts({"zq": "xyzzy"}, 3), ending(3)])  # the preflight's schema
STREAM = texts({"label": "a", "rationale": "so " * 64}, CHUNKS)
STREAM[-1] += ending(CHUNKS)
MODELS = whole({"object": "list", "data": [{"id": "simulated", "object": "model"}]})
UNSTREAMED = whole({"choices": [{"message": {"content": '{"label": "a"}'}}]}, "keep-alive")
timings: list[dict[str, float]] = []
# Each waits equally long in its line, so both lines are in the order of what is due.
reading: deque["Peer"] = deque()
writing: deque["Peer"] = deque()


class Peer(asyncio.Protocol):
    kind = "short"

    def connection_made(self, transport) -> None:
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self.url, self.body = url, b""

    def on_body(self, body: bytes) -> None:
        if self.kind == "delayed":
            self.body += body

    def on_message_complete(self) -> None:
        if self.url == b"/timings":
            self.transport.write(whole(timings))
            timings.clear()
        elif not self.url.endswith(b"/chat/completions"):
            self.transport.write(MODELS if self.url.endswith(b"/models") else whole({}))
        elif self.kind == "delayed":
            reply = SHORT if b'"stream"' in self.body else UNSTREAMED
            if b'"xyzzy"' in self.body:
                reply = CANARY
            asyncio.get_running_loop().call_later(DELAY_S, self.transport.write, reply)
        elif self.kind == "stream":
            self.arrived, self.sent = perf_counter(), 0
            self.due = self.arrived + FIRST_TOKEN_S
            self.transport.write(OPENING + event({"role": "assistant"}))
            reading.append(self)
        else:
            self.transport.write(SHORT)

    def send_next(self) -> None:
        if self.transport.is_closing():
            return
        now = perf_counter()
        self.transport.write(STREAM[self.sent])
        if not self.sent:
            self.first_token_s = now - self.arrived
        self.sent, self.due = self.sent + 1, now + GAP_S
        if self.sent < CHUNKS:
            writing.append(self)
        else:
            times = {"first_token_s": self.first_token_s, "latency_s": now - self.arrived}
            timings.append({"arrived_s": self.arrived} | times)


async def serve(kind: str) -> None:
    loop, closed = asyncio.get_running_loop(), asyncio.Event()
    Peer.kind = kind
    server = await loop.create_server(Peer, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    loop.add_reader(sys.stdin, closed.set)
    while not closed.is_set():
        await asyncio.sleep(0.001)
        now = perf_counter()
        for line in (reading, writing):
            while line and line[0].due <= now + 0.0005:
                line.popleft().send_next()


if __name__ == "__main__":
    uvloop.run(serve(sys.argv[1]))
