"""What real servers were recorded saying is read as it was meant."""

import asyncio
import json

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from evalkit.client.engines.generic import Engine
from evalkit.client.engines.ollama import Ollama
from evalkit.store.facts import Response
from tests.support.mock import DONE, captures, delta, ndjson

pytestmark = pytest.mark.usefixtures("each_transport")
CAPTURED = ["llamacpp", "xllamacpp", "ollama", "vllm", "transformers-serve"]
CHATS = [
    pytest.param(case, id=f"{engine}-{name}")
    for engine in CAPTURED
    for name, case in captures(engine).items()
    if not name.startswith(("get_", "api_show"))
]


def parse_capture(case):
    """The text, finish reason and token count of a captured reply, read the plain way."""
    lines = [line.removeprefix("data: ") for line in case["body"].splitlines()]
    text, finish, tokens = "", None, None
    for chunk in (json.loads(line) for line in lines if line.startswith("{")):
        if "error" in chunk:
            return None
        for part in chunk.get("choices", [chunk]):
            text += (part.get("delta") or part.get("message") or {}).get("content") or ""
            finish = part.get("finish_reason") or part.get("done_reason") or finish
        tokens = (
            (chunk.get("usage") or {}).get("completion_tokens") or chunk.get("eval_count") or tokens
        )
    return text, finish, tokens


@pytest.mark.parametrize("case", CHATS)
def test_every_captured_reply_is_read_as_it_was_meant(harness, case):
    async def replay(call):
        await asyncio.sleep(0.01)
        call.reply = web.Response(status=case["status"], text=case["body"])

    native = case["request"]["path"] == "/api/chat"
    server = harness.mock(replay, engine="ollama" if native else None)
    row = harness.run(server, panel=harness.panel(1)).responses.iloc[0]
    if expected := case["status"] == 200 and parse_capture(case):
        assert (row["text"], row["finish_reason"], row["output_tokens"] or None) == expected
        assert (row["outcome"] == "truncated") == (expected[1] == "length")
    else:
        assert row["outcome"] == "server_error"
        assert json.dumps(row["error"].split(": ", 1)[-1])[1:25] in case["body"]


@given(
    st.lists(st.text(min_size=1), min_size=1, max_size=8),
    st.sampled_from([b"\n", b"\r\n", b"\r"]),
    st.booleans(),
    st.data(),
)
def test_any_split_of_a_stream_reads_the_same(pieces, line_end, native, data):
    if native:
        stream = b"".join(ndjson(message={"content": piece}, done=False) for piece in pieces)
        stream += ndjson(done=True, done_reason="stop")
    else:
        over_two_lines = delta("stop").replace(b'"delta":', b'\ndata: "delta":')
        stream = b": hi\n\n".join(delta(content=piece) for piece in pieces) + over_two_lines + DONE
    stream = stream.replace(b"\n", line_end)
    cuts = sorted(data.draw(st.sets(st.integers(1, len(stream) - 1), max_size=60)))
    reader = (Ollama if native else Engine)("m").reader(response := Response(role="scored"))
    for start, end in zip([0, *cuts], [*cuts, len(stream)], strict=True):
        reader.feed(stream[start:end], 1.0)
    reader.close(2.0)
    assert response.text == "".join(pieces)
    assert response.chunks == len(pieces)
    assert response.failure is None
