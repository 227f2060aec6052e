"""Published figures through the ordinary analysis."""

import shutil

import pytest

import evalkit
from evalkit import files as shipped
from evalkit.verbs.race.race_file import read_race
from tests.support.helpers import codes, findings

FIRST = "dgx-spark-classification"


def test_the_first_studys_conclusions_follow_from_its_figures():
    report = evalkit.make_report(FIRST).to_dict()
    kinds = {
        series["backend"]: {step["kind"] for step in series["steps"]}
        for series in report["scaling"]
    }
    assert kinds.pop("ollama") == {"queueing"}
    assert list(kinds.values()) == [{"scales"}] * 3
    assert [finding["message"][:15] for finding in findings(report, "too_close")] == [
        "vllm and sglang"
    ]
    choice = report["recommendation"]
    assert choice["backend"] == "vllm-mtp"
    assert choice["concurrency"] == 8
    assert "9.76 times" in choice["reason"]
    assert "not_like_for_like" in codes(report)
    assert "shorter_answers" not in codes(report)
    assert report["published"]
    assert all(condition["valid_per_s_ci"] is None for condition in report["conditions"])


def test_the_decode_studies_conclusions_follow_from_their_figures():
    report = evalkit.make_report("rtx5090-prompt-length").to_dict()
    short, long = (finding["message"] for finding in findings(report, "crossover"))
    assert "4,000 tokens, vllm leads at concurrency 4, and ark overtakes it at 8" in short
    assert "16,000 tokens, vllm leads at concurrency 16, and ark overtakes it at 24" in long
    report = evalkit.make_report("dgx-spark-decode").to_dict()
    choice = report["recommendation"]
    assert choice["backend"] == "vllm"
    assert choice["concurrency"] == 256
    assert choice["single_user"]["backend"] == "llama.cpp"
    assert "crossover" not in codes(report)


@pytest.mark.parametrize("name", sorted(shipped.shipped_studies().keys() - {"gpt-4o-stability"}))
def test_each_study_has_a_race_file_for_its_backends_and_a_marked_page(cli, tmp_path, name):
    assert cli("init", "--study", name).code == 0
    report = evalkit.make_report(name)
    backends = [backend["name"] for backend in report.to_dict()["backends"]]
    assert list(read_race(tmp_path / "race.toml", {}).race.backends) == backends
    page = report.render("html")
    assert page.count("<figure") == page.count(">Published figures<") > 0


def test_a_study_of_ones_own_is_a_folder_saved_in_any_usual_way(tmp_path):
    study = shutil.copytree(shipped.shipped_studies()[FIRST], tmp_path / "mine")
    figures = (study / "figures.csv").read_text().replace("0.4426,9.76", "0.2,").replace(",", ";")
    (study / "figures.csv").write_text(
        "Our figures;;\n\n" + figures.replace("backend", "Backend") + ";;\n", "utf-8-sig"
    )
    report = evalkit.make_report(study).to_dict()
    assert 0.2 in [condition["requests_per_s"] for condition in report["conditions"]]
    assert report["recommendation"]["concurrency"] == 4
    (study / "figures.csv").write_text(figures.replace("0.0453", "0,0453"))
    with pytest.raises(evalkit.InputError, match="line 2"):
        evalkit.make_report(study)


@pytest.mark.parametrize(("same", "confirmed"), [(60, True), (59, False), (58, False)])
def test_the_first_studys_winner_stands_with_up_to_two_changed_labels(tmp_path, same, confirmed):
    study = shutil.copytree(shipped.shipped_studies()[FIRST], tmp_path / "mine")
    figures = (
        (study / "figures.csv").read_text().replace("39.09,75.2,60,60", f"39.09,75.2,60,{same}")
    )
    (study / "figures.csv").write_text(figures)
    choice = evalkit.make_report(study).to_dict()["recommendation"]
    assert (choice["backend"], choice["concurrency"]) == ("vllm-mtp", 8)
    assert choice["confirmed"] is confirmed
