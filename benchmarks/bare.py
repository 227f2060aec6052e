"""The two floors: bare aiohttp, and a raw socket. Each only stamps when the first text arrives.

Usage: python -m benchmarks.bare aiohttp|raw URL PROMPTS.jsonl CONCURRENCY SPREAD_S
It prints its median first-token time and its answers a second.
"""

import asyncio
import json
import sys
from pathlib import Path
from statistics import median
from time import perf_counter

import aiohttp
import uvloop
from yarl import URL


async def with_aiohttp(session: aiohttp.ClientSession, url: URL, bodies, first_tokens) -> None:
    for body in bodies:
        sent = perf_counter()
        async with session.post(url, data=body) as reply:
            reads = [(perf_counter(), data) async for data in reply.content.iter_any()]
        first_tokens.append(next(at for at, data in reads if b'"content"' in data) - sent)


class Stamper(asyncio.Protocol):
    def data_received(self, data: bytes) -> None:
        if self.first_text is None and b'"content"' in data:
            self.first_text = perf_counter()
        if data.endswith(b"0\r\n\r\n"):
            self.ended.set_result(None)


async def with_socket(url: URL, bodies, first_tokens) -> None:
    loop = asyncio.get_running_loop()
    transport, stamper = await loop.create_connection(Stamper, url.host, url.port)
    for body in bodies:
        stamper.first_text, stamper.ended = None, loop.create_future()
        head = f"POST {url.path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        sent = perf_counter()
        transport.write(head.encode() + body)
        await stamper.ended
        first_tokens.append(stamper.first_text - sent)
    transport.close()


async def main(kind: str, address: str, prompts: str, slots: str, spread_s: str) -> None:
    url, concurrency, first_tokens = URL(address) / "v1/chat/completions", int(slots), []
    with Path(prompts).open() as lines:
        turns = ([{"role": "user", "content": json.loads(line)["text"]}] for line in lines)
        bodies = iter(
            [json.dumps({"messages": messages, "stream": True}).encode() for messages in turns]
        )
    began = perf_counter()
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def slot(number: int) -> None:
            await asyncio.sleep(float(spread_s) * number / concurrency)
            if kind == "raw":
                await with_socket(url, bodies, first_tokens)
            else:
                await with_aiohttp(session, url, bodies, first_tokens)

        await asyncio.gather(*map(slot, range(concurrency)))
    print(median(first_tokens), len(first_tokens) / (perf_counter() - began))


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
