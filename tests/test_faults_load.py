"""Ways in which the client, or what the server really did, has distorted a benchmark."""

import asyncio

import pytest
from pytest import approx

from tests.support.helpers import codes, findings, labelled, number_of
from tests.support.mock import DONE, GOOD, delta, usage


def test_shedding_load_is_counted_flagged_and_never_wins(lab):
    seats = asyncio.Semaphore(2)

    async def shedding(call):
        if seats.locked():
            await asyncio.sleep(0.03)
            return call.refuse(503)
        async with seats:
            return await call.answer(wait=0.05, write=0.05)

    slow = lab.simulator(slots=1, first_token_s=0.5)
    run = lab.run(slow, lab.mock(shedding), concurrency=8, panel=lab.panel(60))
    report = run.report(min_valid=0).to_dict()
    honest, shedder = report["conditions"]
    assert shedder["attempted"] == 60 == shedder["valid"] + shedder["outcomes"]["server_error"]
    assert honest["valid_per_s"] < shedder["valid_per_s"] <= 20
    assert shedder["rate_basis"] == "wall"
    assert findings(report, "failures")[0]["backend"] == "b"
    assert report["recommendation"]["backend"] == "a"


@pytest.mark.parametrize("status", [503, 429, 307])
def test_nothing_is_retried_or_redirected(lab, status):
    async def script(call):
        await asyncio.sleep(0.01)
        call.refuse(status, **{"Retry-After": "0", "Location": "/v1/chat/completions"})

    server = lab.mock(script)
    assert lab.condition(server)["outcomes"] == {"server_error": 12}
    assert len(server.calls) == 12


def test_no_connection_pool_caps_the_concurrency(lab):
    barrier = asyncio.Barrier(128)

    async def script(call):
        await barrier.wait()
        await call.answer()

    settings = {"concurrency": 128, "method": "batch", "timeout": 5}
    condition = lab.condition(lab.mock(script), panel=lab.panel(128), **settings)
    assert condition["valid"] == condition["client"]["peak_concurrency"] == 128


def test_our_deadline_ends_a_stall_and_a_drip_and_their_time_counts(lab):
    async def script(call):
        if number_of(call) == 0:
            await asyncio.sleep(1000)
        while number_of(call) == 1:
            await call.send(b": still here\n\n", 0.5)
        await call.answer()

    report = lab.report(lab.mock(script), timeout=4)
    assert report["conditions"][0]["outcomes"] == {"timeout": 2, "valid": 10}
    assert report["conditions"][0]["valid_per_s"] == approx(10 / (2 * 4 + 10 * 0.2))
    assert "client timeout" in report["examples"][0]["cause"]
    assert report["runs"][0]["timeout_s"] == 4


def test_a_request_may_take_longer_than_the_libraries_defaults(lab, monkeypatch):
    monkeypatch.setattr("evalkit.measure.load.self_watch._TICK_S", 60)
    server = lab.mock(lambda call: call.answer(wait=700, write=700))
    assert lab.condition(server, panel=lab.panel(1))["valid"] == 1


def test_a_proxy_is_used_only_where_the_backend_names_it(lab, monkeypatch):
    proxy, server = lab.mock(), lab.mock()
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY", "all_proxy"):
        monkeypatch.setenv(name, proxy.url)
    lab.run(server, preflight=True)
    assert (len(server.scored), proxy.hits) == (12, [])
    server.backend["proxy"] = proxy.url
    run = lab.run(server)
    assert len(proxy.scored) == 12
    assert proxy.url in (run.path / "manifest.json").read_text()


def caching(reports):
    seen = set()

    async def script(call):
        key = (call.body.get("cache_salt"), call.prompt)
        again = key in seen
        seen.add(key)
        cached = (99 if again else 0) if reports else None
        await call.answer(wait=0.03 if again else 0.3, cached=cached)

    return script


@pytest.mark.parametrize("reports", [True, False])
def test_a_salt_keeps_later_levels_from_being_served_from_cache(lab, reports):
    report = lab.report(lab.mock(caching(reports), engine="vllm"), concurrency=[1, 2], warmup=3)
    assert [one["ttft_p50_s"] for one in report["conditions"]] == approx([0.3, 0.3])
    assert "cache_reuse" not in codes(report)


@pytest.mark.parametrize(("reports", "evidence"), [(True, "own text"), (False, "first token fell")])
def test_reuse_that_cannot_be_prevented_is_flagged(lab, reports, evidence):
    report = lab.report(lab.mock(caching(reports)), concurrency=[1, 2])
    assert evidence in findings(report, "cache_reuse")[0]["message"]
    assert report["conditions"][1]["cached_share"] == (0.99 if reports else None)


def test_an_unload_that_did_not_empty_the_cache_is_noticed(lab):
    server = lab.mock(caching(reports=False), engine="ollama")
    assert "cache_reuse" in codes(lab.report(server, repeats=2))
    assert server.unloads == 2


def test_a_cached_rubric_is_reuse_only_where_the_cache_should_be_off(lab):
    server = lab.mock(lambda call: call.answer(cached=40), engine="llamacpp")
    assert "cache_reuse" not in codes(lab.report(server, repeats=2))
    assert "cache_reuse" in codes(lab.report(server, cache="off"))


def test_an_uncontrolled_silent_cache_cannot_be_ruled_out(lab):
    assert "cache_reuse" not in codes(lab.report(lab.mock()))
    assert "cache_reuse" in codes(lab.report(lab.mock(), repeats=2))


def test_the_preflight_catches_good_json_that_only_imitates_the_prompt(lab):
    report = lab.report(lab.mock(lambda call: call.answer(GOOD)), preflight=True)
    assert report["conditions"][0]["valid"] == 12
    assert "schema_not_enforced" in codes(report)
    assert not codes(lab.report(lab.mock(), preflight=True))


@pytest.mark.parametrize(
    ("thought", "finish", "outcome"),
    [("hmm " * 256, "length", "truncated"), (GOOD, "stop", "empty")],
)
def test_thinking_that_takes_the_answers_place_is_diagnosed(lab, cli, thought, finish, outcome):
    async def script(call):
        if call.body.get("chat_template_kwargs") == {"enable_thinking": False}:
            return await call.answer()
        return await call.send(0.1, delta(finish, reasoning=thought), usage(), DONE)

    server = lab.mock(script)
    report = lab.report(server)
    assert report["conditions"][0]["outcomes"] == {outcome: 12}
    assert "thinking" in report["examples"][0]["cause"]
    checked = cli("check", "--panel", lab.panel(), "--backend", f"a={server.url}", "--json")
    assert codes(checked.json()) == {"thinking_on"}
    assert lab.condition(lab.mock(script, engine="vllm"))["valid"] == 12


def test_ollama_is_asked_to_refuse_a_long_prompt_instead_of_cutting_it(lab):
    async def script(call):
        refuses = call.body["truncate"] is False and call.body["shift"] is False
        if refuses and number_of(call) == 11:
            return call.refuse(400, "the input length exceeds the context length")
        return await call.answer()

    report = lab.report(lab.mock(script, engine="ollama"), preflight=True)
    assert report["conditions"][0]["outcomes"] == {"valid": 11, "server_error": 1}
    assert "exceeds the context" in findings(report, "prompt_truncated")[0]["message"]


@pytest.mark.parametrize("preflight", [True, False])
def test_a_prompt_count_far_below_the_text_is_flagged(lab, preflight):
    panel = lab.panel(3, text="item {} " + "word " * 6000)
    server = lab.mock(lambda call: call.answer(prompt=2050))
    assert "prompt_truncated" in codes(lab.report(server, panel=panel, preflight=preflight))


def test_a_prompt_count_far_below_another_backends_is_flagged(lab):
    whole = lab.mock(lambda call: call.answer(prompt=900 if number_of(call) == 5 else 100))
    cut = lab.mock(lambda call: call.answer(prompt=500 if number_of(call) == 5 else 110))
    assert [one["backend"] for one in findings(lab.report(whole, cut), "prompt_truncated")] == ["b"]


def test_a_prompt_that_leaves_no_room_for_the_answer_is_caught_before_the_race(lab):
    server = lab.mock(lambda call: call.answer(prompt=900), engine="vllm")
    (finding,) = findings(lab.report(server, preflight=True), "prompt_truncated")
    assert "context of 1024" in finding["message"]


def test_an_ignored_parallel_setting_shows_as_queueing(lab):
    report = lab.report(lab.simulator(slots=1), concurrency=[1, 2, 4], warmup=1)
    assert [one["valid_per_s"] for one in report["conditions"]] == approx([2.5] * 3)
    assert [one["ttft_p50_s"] for one in report["conditions"]] == approx([0.2, 0.6, 1.4])
    assert "never overlap" in findings(report, "queueing")[0]["message"]
    assert report["scaling"][0]["knee"] == 1


def test_agreement_joins_by_id_and_a_failed_item_is_missing(lab):
    async def batched(call):
        number = number_of(call)
        if number == 7:
            return call.refuse(500)
        label = "negative" if number in (3, 40) else "positive"
        return await call.answer(labelled(label), wait=0.1 + number % 7 / 50)

    report = lab.report(
        lab.mock(), lab.mock(batched), panel=lab.panel(60), concurrency=8, repeats=2
    )
    steady, flipping = report["conditions"]
    assert flipping["agreement"] == {"same": 57, "different": 2, "missing": 1, "kappa": 0}
    assert steady["repeat_agreement"]["same"] == 60
    assert [flip["id"] for flip in report["flips"]] == ["i003", "i040"]


def test_a_check_that_could_not_be_made_is_not_a_clean_one(lab, cli):
    async def script(call):
        call.refuse(500, "the runner crashed") if call.canary else await call.answer()

    result = cli("check", "--panel", lab.panel(), f"--backend=a={lab.mock(script).url}", "--json")
    assert (result.json()["ok"], codes(result.json())) == (False, {"failures"})


def test_counts_that_are_always_zero_do_not_hide_a_cache(lab):
    async def script(call):
        await call.answer(wait=0.3 if len(server.calls) <= 12 else 0.03, cached=0)

    server = lab.mock(script)
    assert "cache_reuse" in codes(lab.report(server, repeats=2))


def test_a_hung_server_gives_up_its_turn(lab, monkeypatch):
    monkeypatch.setattr("evalkit.measure.load.self_watch._TICK_S", 600)
    hung = lab.mock(lambda call: asyncio.sleep(1e6))
    report = lab.report(hung, lab.mock())
    assert (len(hung.calls), [one["backend"] for one in report["conditions"]]) == (4, ["b"])
    assert "hung" in findings(report, "unusable")[0]["message"]


def test_ollama_is_unloaded_even_when_it_rejects_the_task(lab):
    async def script(call):
        call.refuse(500)

    rejecting = lab.mock(script, engine="ollama")
    lab.run(rejecting, lab.mock(), preflight=True)
    assert rejecting.unloads == 1
