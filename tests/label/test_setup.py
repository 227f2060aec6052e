"""`--use`: the run gives the request, and never a server."""

import json
import shlex

import pytest

import evalkit
from tests.label.sent import rows_in
from tests.support.helpers import free_port, is_listening, simulator_command
from tests.support.shaped import answer_correctly


def without_the_item(body):
    messages = [message for message in body["messages"] if message["role"] != "user"]
    return body | {"messages": messages, "cache_salt": "cache_salt" in body}


@pytest.mark.parametrize("shape", ["label-only", "prefilled", "letter", "packed-4"])
def test_it_sends_the_request_that_a_race_measured_and_meets_its_forecast(
    harness, label_jobs, shape
):
    server = harness.mock(answer_correctly, engine="vllm")
    tuned = {"a": server.backend | {"extra_body": {"top_p": 0.9}}}
    settings = {"concurrency": [1, 3], "preflight": True, "warmup": 1, "panel": harness.panel(60)}
    run = harness.run(backends=tuned, variants=[shape], **settings)
    measured = without_the_item(server.calls[-1].body)
    server.calls.clear()
    result = label_jobs.label(server, 240, use=run.path, verify=False).to_dict()
    assert label_jobs.is_right(240)
    assert (result["variant"], result["concurrency"], result["warnings"]) == (shape, 3, [])
    assert all(without_the_item(call.body) == measured for call in server.calls)
    assert result["spent_s"] == pytest.approx(result["forecast_s"], rel=0.1)


def test_limits_are_refused_where_they_would_choose_nothing(harness, label_jobs):
    with pytest.raises(evalkit.InputError, match="need --use RUN"):
        label_jobs.label(harness.mock(answer_correctly), min_agreement=0.9)


def test_a_tune_names_the_next_command_which_labels_with_its_winner(harness, label_jobs, cli):
    server, queue = harness.mock(answer_correctly), label_jobs.queue(400)
    (label_jobs.folder / "race.toml").write_text(f'[backends.a]\nurl = "{server.url}"')
    flags = ["--panel", label_jobs.panel, "--rows", queue.name, "--variant", "label-only", "-c", 4]
    found = cli("tune", "race.toml", *flags, "-o", "tuned", "--json").json()
    result = cli(*found["next_command"].split()[1:], "--json").json()
    assert (result["variant"], result["outcomes"]) == ("label-only", {"valid": 400})
    assert result["forecast_s"] == pytest.approx(
        (400 - result["reused"] + 2 * 20) / found["winner"]["valid_per_s"]
    )
    assert result["spent_s"] == pytest.approx(result["forecast_s"], rel=0.1)


def test_the_next_command_reads_the_queue_as_the_tune_did(harness, label_jobs, cli):
    server, rows = harness.mock(answer_correctly), label_jobs.queue(400).read_text().splitlines()
    column = rows[0].split(",").index("text")
    (label_jobs.folder / "my data").mkdir()
    (label_jobs.folder / "my data/queue.csv").write_text("\n".join(rows[1:]), encoding="utf-16")
    (label_jobs.folder / "my data/race.toml").write_text(f'[backends.a]\nurl = "{server.url}"')
    reading = ["--no-header", "--text", column, "--encoding", "utf-16"]
    flags = [
        "--panel",
        label_jobs.panel,
        "--rows",
        label_jobs.folder / "my data/queue.csv",
        *reading,
    ]
    found = cli("tune", "my data/race.toml", *flags, "-c", 4, "-o", "tuned", "--json").json()
    assert str(label_jobs.folder) not in (label_jobs.folder / "tuned/manifest.json").read_text()
    result = cli(*shlex.split(found["next_command"])[1:], "--json").json()
    assert result["outcomes"] == {"valid": 400}
    assert "opening" not in result


def test_nothing_in_a_run_is_executed_and_no_address_in_it_is_contacted(harness, label_jobs):
    then, now = harness.mock(answer_correctly), harness.mock(answer_correctly)
    manifest = harness.run(then).path / "manifest.json"
    stored = json.loads(manifest.read_text())
    planted = {"start": ["touch", str(label_jobs.folder / "executed")], "proxy": then.url}
    stored["race"]["backends"]["a"] |= planted
    manifest.write_text(json.dumps(stored))
    then.hits.clear()
    with pytest.raises(evalkit.InputError, match="never takes an address from a run"):
        label_jobs.label(now, use=manifest.parent, backends=None)
    label_jobs.label(now, use=manifest.parent)
    assert label_jobs.is_right()
    assert then.hits == []
    assert not (label_jobs.folder / "executed").exists()


def test_another_server_or_load_is_warned_of_and_gets_no_forecast(harness, label_jobs):
    server = harness.mock(answer_correctly, engine="vllm")
    run = harness.run(server).path
    busier = label_jobs.label(
        server, use=run, concurrency=4, output=label_jobs.folder / "busier.csv"
    ).to_dict()
    server.routes["/version"] = {"version": "9.9"}
    newer = label_jobs.label(server, use=run).to_dict()
    assert "the run chose concurrency 1" in busier["warnings"][0]
    assert "not the server that was measured: version 0.32.0 → 9.9" in newer["warnings"][0]
    assert busier["forecast_s"] is newer["forecast_s"] is None


def test_the_winning_setting_is_taken_from_the_race_file(harness, label_jobs):
    async def script(call):
        await call.send(call.body["wait"])
        await answer_correctly(call)

    server = harness.mock(script)
    grid = server.backend | {"extra_body": {"wait": "{wait}"}, "settings": {"wait": [2, 0, 1]}}
    run = harness.run(backends={"a": grid})
    assert label_jobs.label(grid, use=run.path, verify=False).to_dict()["setting"] == {"wait": 0}
    assert {call.body["wait"] for call in server.calls if rows_in(call)} == {0}


def test_what_is_unclear_is_refused(harness, label_jobs):
    server = harness.mock(lambda call: call.answer("prose"))
    for settings, cause in [
        ({"panel": None}, "give --labels, --use RUN, or --panel"),
        ({"backends": dict.fromkeys("ab", server.url)}, "one backend labels a queue"),
        ({"variants": ["letter", "label-only"]}, "one variant labels a queue"),
        ({"output": "out.pdf"}, "cannot tell a format"),
        ({"use": harness.run(server).path}, "recommends nothing"),
        ({"use": harness.run(server).path, "panel": "demo"}, "takes no panel"),
        ({"text": "body"}, "no column 'body'"),
    ]:
        with pytest.raises(evalkit.InputError, match=cause):
            label_jobs.label(server, **settings)


def test_a_managed_server_is_started_and_stopped(cli, tmp_path):
    port = free_port()
    backend = {"url": f"http://127.0.0.1:{port}", "start": simulator_command(port)}
    (tmp_path / "queue.csv").write_text("text\nfine\nawful\n")
    result = evalkit.label("queue.csv", panel="support", backends={"a": backend}, output="out.csv")
    assert result.to_dict()["outcomes"] == {"valid": 2}
    assert not is_listening(port)
