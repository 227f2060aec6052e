"""The lean transport against aiohttp, on replies that are split, cut and malformed."""

import asyncio
import gzip
import json
import random
from contextlib import aclosing, suppress
from dataclasses import replace

import pytest
from yarl import URL

from evalkit import clock
from evalkit.client.endpoint import Endpoint
from evalkit.client.engines.compatible import Vllm
from evalkit.execution.sender import BackendClient
from evalkit.store.facts import Response
from evalkit.store.race import Race
from evalkit.store.secrets import Secrets
from evalkit.task.request import Request
from evalkit.task.task import Decoding
from tests.support.mock import DONE, GOOD, delta, usage

EVENTS = [delta(content=GOOD[:9]), delta(content=GOOD[9:]), delta("stop"), usage(), DONE]
WHOLE = json.dumps({"choices": [{"message": {"content": GOOD}, "finish_reason": "stop"}]}).encode()
OK = b"HTTP/1.1 200 OK\r\n"
THROUGH_AIOHTTP = {"Accept-Encoding": "identity"}


def chunked(parts, head=OK, extension=b"", trailer=b""):
    body = b"".join(b"%x%b\r\n%b\r\n" % (len(part), extension, part) for part in parts)
    return head + b"Transfer-Encoding: chunked\r\n\r\n" + body + b"0\r\n" + trailer + b"\r\n"


def sized(body, head=OK):
    return head + b"content-length: %d\r\n\r\n%b" % (len(body), body)


SOUND = [
    chunked(EVENTS),
    chunked(EVENTS[:-1], extension=b";a=b", trailer=b"X-Cache: hit\r\n"),
    sized(WHOLE),
    b"HTTP/1.0 200 OK\r\n\r\n" + b"".join(EVENTS[:-1]),
    b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + sized(WHOLE),
    sized(WHOLE).replace(b"\r\n", b"\n"),
]
ERRORS = [
    sized(b'{"error": "slow down"}', b"HTTP/1.1 429 Too Many\r\nRetry-After: 3\r\n"),
    b"HTTP/1.1 204 No Content\r\n\r\n",
    sized(WHOLE, OK + b"Link: a\0\r\n"),
    b"SSH-2.0-OpenSSH\r\n",
]
GZIP = OK + b"Content-Encoding: gzip\r\n"


def endpoint_at(url, headers=None):
    return Endpoint(
        Vllm("m"),
        [URL(url)],
        headers or {},
        None,
        {},
        [],
        0.5,
        2**20,
        Secrets(Race()),
    )


async def replies_to(parts, *, closes, headers=None, times=1):
    """What comes of a server that writes these parts, and how many connections it saw."""
    connections = []

    async def serve(reader, writer):
        connections.append(writer)
        with suppress(ConnectionError):
            while await reader.read(2**16):
                for part in parts:
                    writer.write(part)
                    await asyncio.sleep(0.001)
                if closes:
                    break
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        endpoint = endpoint_at(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", headers)
        responses = [Response(role="scored") for _ in range(times)]
        async with aclosing(BackendClient(endpoint)) as transport:
            for response in responses:
                await transport.send(b"{}", response, Request(("a",), "", "", None, Decoding()))
                await asyncio.sleep(0.05)
        for writer in connections:
            writer.close()
        await asyncio.sleep(0.05)
    return responses, len(connections)


def outcome(parts, **how):
    (response,), _ = clock.run(replies_to(parts, **how))
    return (
        response.failure,
        response.status,
        response.text,
        response.output_tokens,
        response.retry_after_s,
        response.cache_hit,
    )


def damaged(draw):
    reply = bytearray(draw.choice(SOUND + ERRORS))
    at = draw.randrange(len(reply))
    match draw.choice(["whole", "cut", "changed", "changed", "dropped", "added"]):
        case "cut":
            del reply[at:]
        case "changed":
            reply[at] = draw.choice(b"\0\r\n :;0fz{\xff")
        case "dropped":
            del reply[at : at + draw.randint(1, 30)]
        case "added":
            reply[at:at] = draw.choice([b"\r\n", b"junk", OK, b"\xff" * 9])
    cuts = sorted(draw.choices(range(len(reply) + 1), k=draw.randint(0, 6)))
    return [bytes(reply[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_both_transports_give_one_outcome_and_never_hang(harness, seed):
    draw, failures = random.Random(seed), set()
    for _ in range(100):
        parts, closes = damaged(draw), draw.random() < 0.7
        lean = outcome(parts, closes=closes)
        assert lean == outcome(parts, closes=closes, headers=THROUGH_AIOHTTP), (parts, closes)
        failures.add(lean[0])
    assert failures >= {None, "cut", "server", "timeout"}


@pytest.mark.parametrize("reply", [*SOUND, chunked([gzip.compress(b"".join(EVENTS))], GZIP)])
def test_every_sound_framing_is_read_byte_by_byte(harness, reply):
    parts = [reply[n : n + 3] for n in range(0, len(reply), 3)]
    assert outcome(parts, closes=True)[:3] == (None, 200, GOOD)


@pytest.mark.parametrize(
    ("reply", "failure"),
    [
        (OK + b"X-Long: " + b"a" * 10**6, "server"),
        (sized(gzip.compress(b" " * 10**8), GZIP), "size"),
    ],
    ids=["headers", "bomb"],
)
def test_what_never_ends_is_stopped(harness, reply, failure):
    assert outcome([reply], closes=False)[0] == failure


@pytest.mark.parametrize(
    ("parts", "closes", "connections"),
    [
        ([chunked(EVENTS)], False, 1),
        ([chunked(EVENTS)[:-5], b"0\r\n\r\n"], False, 1),
        ([chunked(EVENTS)], True, 3),
        ([chunked(EVENTS, OK + b"Connection: close\r\n")], False, 3),
        ([chunked(EVENTS)[:-5]], False, 3),
        ([sized(WHOLE), sized(b"unasked")], False, 3),
        ([sized(WHOLE), OK], False, 3),
    ],
)
def test_only_a_clean_connection_is_kept(harness, parts, closes, connections):
    responses, opened = clock.run(replies_to(parts, closes=closes, times=3))
    assert [(response.failure, response.text) for response in responses] == [(None, GOOD)] * 3
    assert opened == connections


def test_both_send_the_same_request_and_the_run_says_which_it_was(harness):
    server = harness.mock()
    server.backend["url"] = server.url.replace("//", "//me:s3cret%21@") + "/v1?a=b%20c"
    for headers, name in (({}, "lean"), (THROUGH_AIOHTTP, "aiohttp")):
        server.backend["headers"] = {"x-team": "bl\u00fce"} | headers
        assert harness.condition(server, panel=harness.panel(1))["client"]["transport"] == name
    lean, other = ((call.request.raw_path, dict(call.request.headers)) for call in server.calls)
    assert lean == other


def test_a_body_encoded_in_parts_is_the_body_encoded_whole():
    endpoint = endpoint_at("http://127.0.0.1:9")
    bodies = BackendClient(endpoint, cache_salt="salt")
    first = Request(("a",), "Label it.", "", {"type": "object"}, Decoding())
    changes = [{"rubric": "Other."}, {"schema": None}, {"prefill": "{"}, {"choices": ("A",)}]
    changes += [{"earlier": (("q", "a"),)}, {"decoding": Decoding(max_tokens=3)}]
    for change in changes:
        for request in (first, replace(first, **change)):
            for prompt in ('"quoted"\n\\', "\u65e5\u672c \U0001f389 \x00", ""):
                changed = replace(request, prompt=prompt)
                assert bodies.body(changed) == endpoint.encode(changed, "salt")
