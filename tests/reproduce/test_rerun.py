"""`run --use`, and the gate of its run against the tune or the race that it came from."""

import random
import re
import stat

import pytest

import evalkit
from evalkit import InputError
from tests.promises.pinned import FIXTURES
from tests.support.helpers import codes
from tests.support.shaped import answer_correctly
from tests.support.tuned import Upgradable, tune_on_a_queue


@pytest.fixture
def server(harness):
    return Upgradable(harness)


@pytest.fixture
def tune(harness, server):
    return tune_on_a_queue(harness, server)


def rerun(used, server, name="after", **settings):
    usual = {"backends": {"a": server.url}, "output": used.parent / name, "quiet": True}
    return evalkit.run(use=used, **usual | settings)


def test_only_the_winner_is_raced_on_the_rows_that_confirmed_it(tune, server):
    winner = evalkit.make_report(tune).to_dict()["winner"]
    run = rerun(tune, server)
    report = run.report().to_dict()
    (condition,) = report["conditions"]
    assert (condition["variant"], condition["concurrency"]) == ("label-only", winner["concurrency"])
    assert report["panel"]["items"] == winner["rows"] >= 95
    assert report["recommendation"]["confirmed"]
    assert codes(report) == set()
    assert stat.S_IMODE(run.path.stat().st_mode) == 0o700
    assert (run.path / ".gitignore").read_text() == "*\n"
    gate = evalkit.gate(tune, run, max_slowdown=0.1).to_dict()
    assert (gate["verdict"], gate["differences"], gate["changed"]) == ("pass", [], [])
    assert gate["pairs"][0]["speed"]["ratio"] == pytest.approx(1, abs=0.03)


def test_other_weights_are_raced_and_their_changed_rows_counted(tune, server):
    server.upgrade(changes=lambda number: number % 5 == 0)
    run = rerun(tune, server)
    rows = run.responses.drop_duplicates("id")
    expected = rows[[int(text.split()[1]) % 5 == 0 for text in rows["item_text"]]]["id"]
    gate = evalkit.gate(tune, run).to_dict()
    assert (gate["verdict"], gate["changed"]) == ("fail", sorted(expected))
    assert "a: model m → m-q4" in gate["differences"]


def test_no_report_quotes_a_row_of_the_queue(tune, server):
    before = rerun(tune, server, "before")
    server.upgrade(changes=lambda number: number % 5 == 0)
    after = rerun(tune, server)
    formats = ["json", "html", "md", "text"]
    for result, more in [
        (evalkit.gate(tune, after), ["junit"]),
        (evalkit.make_report(before, after), ["python"]),
        (evalkit.make_report(tune, before, after, history=True), []),
    ]:
        assert "queue-line-" in result.render("html")
        assert not any("waits" in result.render(name) for name in formats + more)


def test_a_server_whose_labels_vary_passes_until_they_change(harness, server):
    chance = random.Random(0)

    def noise(number):
        return number % 12 == 0 and chance.random() < 0.4

    server.changes = noise
    tune = tune_on_a_queue(harness, server)
    gate = evalkit.gate(tune, rerun(tune, server, "same")).to_dict()
    labels = gate["pairs"][0]["fields"]["label"]
    assert (gate["verdict"], bool(gate["changed"]), labels["baseline_noise"] > 0) == (
        "pass",
        True,
        True,
    )
    server.changes = lambda number: noise(number) or number % 9 == 1
    assert evalkit.gate(tune, rerun(tune, server, "changed")).verdict == "fail"
    server.changes = lambda number: noise(number) or chance.random() < 0.1
    assert evalkit.gate(tune, rerun(tune, server, "noisier")).verdict != "pass"


def test_a_slower_server_fails_only_with_a_limit(tune, server):
    server.slowdown = 2
    run = rerun(tune, server)
    assert evalkit.gate(tune, run).verdict == "pass"
    assert evalkit.gate(tune, run, max_slowdown=0.2).verdict == "fail"


def test_a_packed_winner_is_sent_in_the_packs_that_confirmed_it(harness, server):
    def packs():
        return {tuple(re.findall(r"item (\d+)", call.prompt)) for call in server.mock.calls}

    tune = tune_on_a_queue(harness, server, variants=["packed-4"])
    before = packs()
    run = rerun(tune, server, preflight=False, warmup=0)
    again = rerun(run.path, server, "again", preflight=False, warmup=0)
    assert packs() == before
    assert evalkit.gate(tune, run).verdict == evalkit.gate(run, again).verdict == "pass"


def test_on_a_panel_no_row_of_the_queue_is_stored(harness, tune, server):
    panel = harness.panel(120, text="item {} may be shared")
    first = rerun(tune, server, "first", panel=panel)
    stored = b"".join(path.read_bytes() for path in first.path.rglob("*") if path.is_file())
    assert b"waits" not in stored and not (first.path / ".gitignore").exists()
    assert first.report().to_dict()["conditions"][0]["accuracy"] == 1
    assert evalkit.gate(first, rerun(first.path, server)).verdict == "pass"
    with pytest.raises(InputError, match="has none of the rows"):
        evalkit.gate(tune, first)


def test_a_tune_is_compared_on_the_part_of_its_panel_that_it_answered(tune, server):
    run = rerun(tune, server, panel=tune / "panel")
    gate = evalkit.gate(tune, run, max_slowdown=0.1).to_dict()
    assert (gate["verdict"], gate["items"]) == ("inconclusive", 24)
    assert gate["pairs"][0]["speed"]["ratio"] is None


def test_a_tune_that_kept_its_baseline_is_guarded_too(harness, server):
    tune = tune_on_a_queue(harness, server, variants=[], concurrency=4)
    run = rerun(tune, server)
    assert list(run.conditions["variant"]) == ["default"]
    assert evalkit.gate(tune, run).verdict == "pass"


def test_a_tune_that_ran_out_of_time_leads_to_a_run_that_can_be_the_baseline(harness, server):
    server.slowdown = 10
    tune = tune_on_a_queue(harness, server, budget=100)
    first = rerun(tune, server, "first")
    gate = evalkit.gate(tune, first)
    assert gate.verdict == "inconclusive" and "Take first as your baseline" in gate.render("json")
    assert evalkit.gate(first, rerun(first.path, server)).verdict == "pass"


def test_a_race_is_gated_on_its_choice_alone_under_any_name_or_load(harness, server):
    slow = Upgradable(harness, slowdown=3)
    settings = {"panel": harness.panel(90), "concurrency": [1, 4], "variants": ["label-only"]}
    race = harness.run(slow.mock, server.mock, **settings)
    for name, given in [("same", {}), ("lower", {"concurrency": 1}), ("new", {"concurrency": 8})]:
        run = rerun(race.path, server, name, backends={"new": server.url}, **given)
        gate = evalkit.gate(race, run).to_dict()
        (pair,) = gate["pairs"]
        assert (pair["baseline"], pair["variant"], gate["verdict"]) == ("b", "label-only", "pass")
        assert pair["concurrency"] == given.get("concurrency", 4)
        assert not any("Not compared" in note for note in gate["notes"])


def test_arrivals_are_sent_again_at_the_chosen_rate(harness, server):
    race = harness.run(server.mock, concurrency=None, rate=[1, 2], deadline=5)
    (condition,) = rerun(race.path, server).report().to_dict()["conditions"]
    assert (condition["arrival_rate"], condition["deadline_s"]) == (2, 5)


def test_a_race_file_gives_the_server_and_not_the_search(harness, server, tmp_path):
    (race := tmp_path / "race.toml").write_text(
        f'concurrency = [2, 4]\n[variants.short]\nshape = "label-only"\n'
        f'[backends.a]\nurl = "{server.url}"\nextra_body = {{ user = "{{who}}" }}\n'
        'settings = { who = ["x", "y"] }\n'
    )
    evalkit.tune(race, panel=harness.panel(300), output=tmp_path / "tune", quiet=True)
    winner = evalkit.make_report(tmp_path / "tune").to_dict()["winner"]
    run = evalkit.run(race, use=tmp_path / "tune", output=tmp_path / "after", quiet=True)
    (condition,) = run.report().to_dict()["conditions"]
    assert all(condition[key] == winner[key] for key in ("setting", "variant", "concurrency"))
    assert evalkit.gate(tmp_path / "tune", run).verdict == "pass"


def test_an_unfinished_rerun_does_not_pass_and_resumes(tune, server):
    run = rerun(tune, server).path
    last = sorted((run / "passes").iterdir())[-1]
    last.write_bytes(last.read_bytes()[:500])
    assert evalkit.gate(tune, run).verdict == "inconclusive"
    assert evalkit.gate(tune, rerun(tune, server, resume=True)).verdict == "pass"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "never takes an address from a run"),
        (["--backend", "127.0.0.1:1", "--variant", "letter"], "takes no variants"),
        (["--backend", "127.0.0.1:1", "-c", "auto"], "does not search"),
    ],
)
def test_what_use_cannot_do_is_refused(cli, arguments, message):
    refused = cli("run", "--use", FIXTURES / "v2" / "tune-run", *arguments)
    assert refused.code == 2 and message in refused.err


def test_a_tune_of_release_2_is_raced_and_gated_with_its_own_tolerance(harness, cli):
    tune, server = FIXTURES / "v2" / "tune-run", harness.mock(answer_correctly, engine="vllm")
    assert cli("run", "--use", tune, "--backend", server.url, "-o", "after").code == 0
    gate = cli("gate", tune, "after", "--json")
    assert (gate.code, gate.json()["rules"]["tolerance"]) == (0, 0.3)
    assert "can only be the baseline" in cli("gate", "after", tune).err


def test_another_concurrency_is_named_and_the_tunes_tolerance_is_handed_on(harness, server):
    tune = tune_on_a_queue(harness, server, tolerance=0.15)
    first = rerun(tune, server, "first")
    lower = rerun(first.path, server, "lower", concurrency=4)
    gate = evalkit.gate(first, lower).to_dict()
    assert (gate["verdict"], gate["rules"]["tolerance"]) == ("pass", 0.15)
    entries = evalkit.make_report(tune, first, lower, history=True).to_dict()["history"]
    assert (
        entries[2]["differences"]
        == gate["differences"]
        == ["a: sent at concurrency 16 → concurrency 4"]
    )


def test_rows_stay_private_through_a_second_tune(tune, server):
    panel, second = rerun(tune, server, "first").path / "panel", tune.with_name("second")
    evalkit.tune(
        panel=panel, backends=server.url, variants=[], concurrency=4, output=second, quiet=True
    )
    server.upgrade(changes=lambda number: number % 2)
    run = rerun(second, server)
    assert (run.path / ".gitignore").exists()
    assert "waits" not in evalkit.gate(second, run).render("html")


def test_a_baseline_whose_server_changed_passes_nothing(harness, server):
    def swap(_):
        if len(server.mock.scored) == 100:
            server.upgrade(changes=lambda _: False)
        return False

    server.changes = swap
    race = harness.run(server.mock, panel=harness.panel(90), repeats=3)
    assert evalkit.gate(race, rerun(race.path, server)).verdict == "inconclusive"
