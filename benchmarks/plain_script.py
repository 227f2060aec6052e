"""What a user writes without evalkit: asyncio and aiohttp, with a panel's default task."""

import asyncio
import csv
import json
import sys
import tomllib
from pathlib import Path

import aiohttp


async def main(url: str, panel: str, queue: str, output: str, concurrency: str) -> None:
    task = tomllib.loads(Path(panel, "task.toml").read_text())
    schema = {"name": "answer", "strict": True}
    schema["schema"] = json.loads(Path(panel, "schema.json").read_text())
    with Path(queue).open(newline="") as file:
        texts = [row["text"] for row in csv.DictReader(file)]
    labels: list[str | None] = [None] * len(texts)
    rows = iter(enumerate(texts))

    async def label(session: aiohttp.ClientSession, text: str) -> str | None:
        body = {
            "messages": [
                {"role": "system", "content": task["rubric"]},
                {"role": "user", "content": task["template"].replace("{{ text }}", text).strip()},
            ],
            "response_format": {"type": "json_schema", "json_schema": schema},
            "temperature": 0,
            "max_tokens": task["max_tokens"],
        }
        while True:
            async with session.post(f"{url}/v1/chat/completions", json=body) as reply:
                if reply.status != 429:
                    answer = (await reply.json())["choices"][0]["message"]["content"]
                    break
            await asyncio.sleep(float(reply.headers["Retry-After"]))
        try:
            return json.loads(answer)["label"]
        except ValueError:
            return None

    async def work(session: aiohttp.ClientSession) -> None:
        for position, text in rows:
            labels[position] = await label(session, text)

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(work(session) for _ in range(int(concurrency))))
    Path(output).write_text(json.dumps(labels))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
