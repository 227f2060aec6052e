"""Published figures through the ordinary analysis, and reproductions of studies and runs."""

import json
import shutil
import tomllib

import pytest
from pytest import approx

import evalkit
from benchmarks.study import fitted_behaviours
from evalkit import shipped
from evalkit.measure.plan import make_plan
from tests.support.helpers import codes, findings

FIRST = "dgx-spark-classification"


def test_the_first_studys_conclusions_follow_from_its_figures():
    report = evalkit.make_report(FIRST).to_dict()
    kinds = {one["backend"]: {step["kind"] for step in one["steps"]} for one in report["scaling"]}
    assert kinds.pop("ollama") == {"queueing"}
    assert list(kinds.values()) == [{"scales"}] * 3
    assert [one["message"][:15] for one in findings(report, "too_close")] == ["vllm and sglang"]
    choice = report["recommendation"]
    assert (choice["backend"], choice["concurrency"]) == ("vllm-mtp", 8)
    assert "9.76 times" in choice["reason"]
    assert "not_like_for_like" in codes(report)
    assert "shorter_answers" not in codes(report)
    assert report["published"]
    assert all(one["valid_per_s_ci"] is None for one in report["conditions"])


def test_the_decode_studies_conclusions_follow_from_their_figures():
    report = evalkit.make_report("rtx5090-prompt-length").to_dict()
    short, long = (one["message"] for one in findings(report, "crossover"))
    assert "4,000 tokens, vllm leads at concurrency 4, and ark overtakes it at 8" in short
    assert "16,000 tokens, vllm leads at concurrency 16, and ark overtakes it at 24" in long
    report = evalkit.make_report("dgx-spark-decode").to_dict()
    choice = report["recommendation"]
    assert (choice["backend"], choice["concurrency"]) == ("vllm", 256)
    assert choice["single_user"]["backend"] == "llama.cpp"
    assert "crossover" not in codes(report)


@pytest.mark.parametrize("name", shipped.studies())
def test_each_study_has_a_race_file_for_its_backends_and_a_marked_page(cli, tmp_path, name):
    assert cli("init", "--study", name).code == 0
    report = evalkit.make_report(name)
    backends = [backend["name"] for backend in report.to_dict()["backends"]]
    assert list(make_plan(tmp_path / "race.toml", {}).race.backends) == backends
    page = report.render("html")
    assert page.count("<svg") == page.count(">Published figures<") > 0


def test_a_study_of_ones_own_is_a_folder_saved_in_any_usual_way(tmp_path):
    own = shutil.copytree(shipped.studies()[FIRST], tmp_path / "mine")
    figures = (own / "figures.csv").read_text().replace("0.4426,9.76", "0.2,").replace(",", ";")
    (own / "figures.csv").write_text(
        "Our figures;;\n\n" + figures.replace("backend", "Backend") + ";;\n", "utf-8-sig"
    )
    choice = evalkit.make_report(own).to_dict()["recommendation"]
    assert (choice["backend"], choice["concurrency"]) == ("vllm", 8)
    (own / "figures.csv").write_text(figures.replace("0.0453", "0,0453"))
    with pytest.raises(evalkit.InputError, match="line 2"):
        evalkit.make_report(own)


def fitted(lab, **replaced):
    behaviours = fitted_behaviours(speed=400)
    servers = {name: lab.simulator(**behaviours[replaced.get(name, name)]) for name in behaviours}
    return [f"--backend={name}={server.backend['url']}" for name, server in servers.items()]


def test_simulators_fitted_to_the_first_study_match_it_and_are_not_called_a_reproduction(lab, cli):
    result = cli("reproduce", FIRST, *fitted(lab), "-o", "rerun", "--json")
    report = result.json()
    assert (result.code, report["simulated"]) == (0, True)
    speedups = [claim for claim in report["claims"] if claim["kind"] == "speedup"]
    assert len(speedups) == 14
    for claim in speedups:
        assert claim["measured"] == approx(claim["published"], rel=0.1)
    assert {claim["kind"] for claim in report["claims"]} == {
        *("ranking", "speedup", "scaling", "validity", "agreement")
    }
    assert "stands in" in report["notes"][0]
    assert len(evalkit.load_run("rerun").responses) == 900


def test_mtp_at_plain_speed_does_not_reproduce(lab, cli):
    result = cli("reproduce", FIRST, *fitted(lab, **{"vllm-mtp": "vllm"}))
    assert result.code == 1
    assert "The simulation does not match" in result.out


def test_missing_backends_are_inconclusive_and_rates_count_only_on_the_same_hardware(lab, cli):
    ollama = fitted(lab)[0]
    assert cli("reproduce", FIRST, ollama).code == 3
    assert cli("reproduce", FIRST, ollama, "--same-hardware").code == 1
    wrong = cli("reproduce", FIRST, ollama.replace("ollama", "olama"))
    assert (wrong.code, "did you mean 'ollama'" in wrong.err) == (2, True)


def test_a_run_reproduces_with_separate_verdicts_and_none_of_it_is_executed(lab, cli, tmp_path):
    run = lab.run(lab.simulator(), panel=lab.panel(60), concurrency=[4, 8], warmup=1).path
    theirs, trap = lab.mock(), tmp_path / "executed"
    manifest = json.loads((run / "manifest.json").read_text())
    manifest["race"]["backends"]["a"] = {"url": theirs.url, "start": ["touch", str(trap)]}
    (run / "manifest.json").write_text(json.dumps(manifest))

    def verdicts(**behaviour):
        url = lab.simulator(**behaviour).backend["url"]
        result = cli("reproduce", run, "--backend", f"mine={url}", "--json")
        return result.code, result.json()["labels"]["verdict"], result.json()["speed"]["verdict"]

    assert verdicts(first_token_s=0.1) == (0, "reproduced", "reproduced")
    assert verdicts(label_seed=1) == (1, "not_reproduced", "reproduced")
    assert verdicts(slots=4) == (1, "reproduced", "not_reproduced")
    assert cli("reproduce", run).code == 2
    assert (theirs.hits, trap.exists()) == ([], False)


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("panel/items.jsonl", "item 3", "item 4", "was edited"),
        ("panel/task.toml", "Label it", "Label us", "task or schema"),
        ("panel/task.toml", 'label = "label"', 'label = "rationale"', "task or schema"),
        ("panel/schema.json", "neutral", "unsure", "task or schema"),
        ("panel/task.toml", "schema.json", "../manifest.json", "outside"),
        ("manifest.json", '"version": 1', '"version": 2', "upgrade evalkit"),
        ("passes/*", '"i003"', '"i004"', "each item once"),
        ("passes/*", '"i003"', '"i003', "damaged"),
    ],
)
def test_an_edited_run_is_caught(lab, cli, file, old, new, cause):
    server = lab.mock()
    run = lab.run(server).path
    (path,) = run.glob(file)
    path.write_text(path.read_text().replace(old, new, 1))
    result = cli("reproduce", run, "--backend", f"a={server.url}")
    assert (result.code, cause in result.err) == (2, True)


@pytest.mark.parametrize(
    ("name", "size", "seed"), [("demo", "all", 0), ("earnings-evasion", 60, 20260731)]
)
def test_the_shipped_panels_are_the_draws_that_they_say(tmp_path, name, size, seed):
    folder = shipped.panels()[name]
    columns = (
        {"text": "text"}
        if name == "demo"
        else {"text": ["question", "answer"], "stratum": "stratum"}
    )
    again = evalkit.freeze(
        folder / "pool.jsonl", tmp_path, label="label", id="id", size=size, seed=seed, **columns
    )
    assert again.digest == evalkit.load_panel(name).digest
    assert "model-labelled" in json.loads((folder / "panel.json").read_text())["credit"]
    assert tomllib.loads((folder / "task.toml").read_text())["version"] == 1
