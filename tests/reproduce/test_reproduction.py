"""Reproductions of studies and of runs."""

import json

import pytest
from pytest import approx

import evalkit
from benchmarks.study import fitted_behaviours
from evalkit.analysis.decision import Limits
from evalkit.store.reader import read_run
from evalkit.verbs.decode.result import analyse_any
from evalkit.verbs.reproduce.claims import Claims
from tests.support.stored import answer

FIRST = "dgx-spark-classification"


def fitted(harness, **replaced):
    behaviours = fitted_behaviours(speed=400)
    servers = {
        name: harness.simulator(**behaviours[replaced.get(name, name)]) for name in behaviours
    }
    return [f"--backend={name}={server.backend['url']}" for name, server in servers.items()]


def test_simulators_fitted_to_the_first_study_match_it_and_are_not_called_a_reproduction(
    harness, cli
):
    result = cli("reproduce", FIRST, *fitted(harness), "-o", "rerun", "--json")
    report = result.json()
    assert result.code == 0
    assert report["simulated"] is True
    speedups = [claim for claim in report["claims"] if claim["kind"] == "speedup"]
    assert len(speedups) == 14
    for claim in speedups:
        assert claim["measured"] == approx(claim["published"], rel=0.1)
    assert {claim["kind"] for claim in report["claims"]} == {
        *("ranking", "speedup", "scaling", "validity", "agreement")
    }
    assert "stands in" in report["notes"][0]
    assert len(evalkit.load_run("rerun").responses) == 900


def test_mtp_at_plain_speed_does_not_reproduce(harness, cli):
    result = cli("reproduce", FIRST, *fitted(harness, **{"vllm-mtp": "vllm"}))
    assert result.code == 1
    assert "The simulation does not match" in result.out


def test_missing_backends_are_inconclusive_and_rates_count_only_on_the_same_hardware(harness, cli):
    ollama = fitted(harness)[0]
    page = cli("reproduce", FIRST, ollama, "--format", "html")
    assert page.code == 3
    assert '<header class="unsure">' in page.out
    assert cli("reproduce", FIRST, ollama, "--same-hardware").code == 1
    wrong = cli("reproduce", FIRST, ollama.replace("ollama", "olama"))
    assert wrong.code == 2
    assert "did you mean 'ollama'" in wrong.err


def test_a_run_reproduces_with_separate_verdicts_and_none_of_it_is_executed(harness, cli, tmp_path):
    run = harness.run(
        harness.simulator(), panel=harness.panel(60), concurrency=[4, 8], warmup=1
    ).path
    original_server, trap = harness.mock(), tmp_path / "executed"
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["race"]["backends"]["a"] = {"url": original_server.url, "start": ["touch", str(trap)]}
    (run / "manifest.json").write_text(json.dumps(manifest))

    def verdicts(**behaviour):
        url = harness.simulator(**behaviour).backend["url"]
        result = cli("reproduce", run, "--backend", f"mine={url}", "--json")
        return result.code, result.json()["labels"]["verdict"], result.json()["speed"]["verdict"]

    assert verdicts(first_token_s=0.1) == (0, "reproduced", "reproduced")
    assert verdicts(label_seed=1) == (1, "not_reproduced", "reproduced")
    assert verdicts(slots=4) == (1, "reproduced", "not_reproduced")
    assert cli("reproduce", run).code == 2
    assert original_server.hits == []
    assert not trap.exists()


@pytest.mark.parametrize(
    "where", ["concurrency = [2]\n[backends.a]\n", "[backends.a]\nconcurrency = [2]\n"]
)
def test_the_levels_in_a_race_file_are_obeyed(harness, tmp_path, where):
    server, race = harness.simulator(), tmp_path / "race.toml"
    original = harness.run(server, concurrency=[1, 2])
    race.write_text(f"{where}url = '{server.backend['url']}'")
    evalkit.reproduce(original, race=race, output=tmp_path / "again")
    assert evalkit.load_run(tmp_path / "again").conditions["concurrency"].tolist() == [2]
    with pytest.raises(evalkit.InputError, match="takes no panel"):
        evalkit.reproduce(original, race=race, panel="demo")


@pytest.mark.parametrize(
    ("seconds", "verdict"), [((0.39, 0.4, 0.41), "fails"), ((0.2, 0.4, 0.7), "undecided")]
)
def test_a_speed_up_fails_only_beyond_the_noise_of_both_runs(fake_runs, seconds, verdict):
    def analysed(baseline_s):
        run = fake_runs.run(
            lambda asked: answer(asked.reference, seconds=baseline_s[asked.round - 1]),
            lambda asked: answer(asked.reference, seconds=0.1),
            repeats=3,
        )
        return analyse_any([read_run(run)], Limits())

    claims = Claims(analysed(seconds), analysed((0.25,) * 3), 0.15).all(same_hardware=False)
    assert [claim.verdict for claim in claims if claim.kind == "speedup"] == [verdict]
