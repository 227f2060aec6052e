"""A backend's settings."""

import shlex
import sys

import pytest

import evalkit
from evalkit.render.program import launch_command
from evalkit.store.race import Load
from evalkit.store.secrets import Secrets
from evalkit.verbs.race.race_file import read_race
from tests.support.helpers import codes, findings, free_port, is_listening, simulator_command
from tests.support.managed import race_file


def backends_of(**table):
    return read_race(None, {"backends": {"a": {"url": "127.0.0.1:1"} | table}}).race.backends


def test_settings_fill_the_command_the_variables_the_model_and_the_body():
    backends = backends_of(
        start=["serve", "-m", "{weights}.gguf", "{draft}", "-np", "{concurrency}", '{"k": 1}'],
        env={"FAST": "{fast}"},
        model="{weights}",
        extra_body={"options": {"fast": "{fast}"}},
        settings={"weights": ["q8", "q4"], "draft": [[], ["--draft", 2]], "fast": True},
    )
    assert len(backends) == 4
    last = backends["a[weights=q4, draft=--draft 2, fast=true]"]
    assert last.start == [
        "serve",
        "-m",
        "q4.gguf",
        "--draft",
        "2",
        "-np",
        "{concurrency}",
        '{"k": 1}',
    ]
    assert last.env == {"FAST": "true"}
    assert last.model == "q4"
    assert last.extra_body == {"options": {"fast": True}}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"x": [1], "y": [1]}, "y is not used"),
        ({"x": []}, "no value"),
        ({"x": [1, 1]}, "twice"),
        ({"x": [{"a": 1}]}, "settings"),
        ({"x": list(range(1001))}, "over the limit of 1,000"),
        ({"x": [["--api-key", "hunter2"]]}, "looks like a credential"),
    ],
)
def test_a_bad_grid_is_refused(settings, cause):
    with pytest.raises(evalkit.InputError, match=cause):
        backends_of(start=["serve", "{x}"], settings=settings)


def test_a_difference_that_was_asked_for_is_no_fault(harness):
    async def script(call):
        await call.answer(completion=20 if call.body["model"] == "big" else 5, cached=10)

    server = harness.mock(script, routes={"/v1/models": {"data": [{"id": "big"}, {"id": "small"}]}})
    server.backend |= {"model": "{size}", "settings": {"size": ["big", "small"]}}
    report = harness.report(server, repeats=2)
    assert [(condition["backend"], condition["setting"]) for condition in report["conditions"]] == [
        ("a", {"size": "big"}),
        ("a", {"size": "small"}),
    ]
    assert codes(report) == set()


COUNTING = "import os, sys; open('starts', 'a').write('.'); os.execv(sys.argv[1], sys.argv[1:])"


def test_a_grid_starts_few_servers_and_names_the_winners_command(cli, tmp_path):
    port = free_port()
    start = [sys.executable, "-c", COUNTING, *simulator_command(port, "--first-token", "{wait}")]
    backend = {"url": f"127.0.0.1:{port}", "start": start, "extra_body": {"top_k": "{k}"}}
    backend["settings"] = {"k": [1, 2], "wait": [0.1, "broken", 0.0]}
    race_file(tmp_path, {"a": backend}, concurrency=[8], warmup=1)
    report = cli("run", "race.toml", "--json").json()
    assert not is_listening(port)
    assert len(report["conditions"]) == 4
    assert [finding["setting"]["wait"] for finding in findings(report, "start_failed")] == [
        "broken"
    ] * 2
    assert len((tmp_path / "starts").read_text()) == 6  # two fail, two to check, one in each round
    assert report["recommendation"]["setting"]["wait"] == 0
    assert shlex.split(report["recommendation"]["launch_command"]) == [*start[:-1], "0.0"]


def test_check_gives_the_size_of_the_grid(harness):
    backend = harness.mock().backend | {"extra_body": {"k": "{k}"}, "settings": {"k": [1, 2, 3]}}
    result = evalkit.check(panel=harness.panel(), backends={"a": backend}, concurrency=[1, 2])
    assert "6 setups in 18 passes, and should take" in str(result)


def test_a_launch_command_has_its_settings_and_asks_for_what_was_masked():
    table = {
        "url": "127.0.0.1:1",
        "start": ["serve", "a b", "{concurrency}"],
        "settings": {"m": ["q 4"]},
    }
    table["env"] = {"MODEL": "{m}", "OTHER": "hunter"}
    race = Secrets(read_race(None, {"backends": {"a": table}}).race).publishable_race()
    command = launch_command(race.backends["a[m=q 4]"], Load(8))
    assert command == "env MODEL='q 4' OTHER=\"${OTHER:?}\" serve 'a b' 8"
