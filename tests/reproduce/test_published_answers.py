"""A study that published each answer is checked against those, and then against a backend."""

import io
import json
import runpy
import shutil
import tarfile

import pandas as pd
import pytest

import evalkit
from evalkit.files import shipped_studies
from tests.support.helpers import number_of, shared_data

STUDY = "gpt-4o-stability"


def test_the_shared_answers_give_the_authors_counts(cli):
    data = shared_data("llm-stability")
    ended = cli("reproduce", STUDY, "--data", data, "--json")
    assert (ended.code, ended.json()["verdict"]) == (0, "reproduced")
    claims = {(one["kind"], one["subject"]): one for one in ended.json()["claims"]}
    items = pd.read_csv(data / "items.csv", keep_default_na=False)
    answers = pd.read_csv(data / "answers.csv").merge(items)
    answers["is_invalid"] = ~answers.reply.str.fullmatch(r'{"Answer":"([A-D]|Yes|No)"}')
    invalid = answers.groupby(["task", "run"]).is_invalid.sum()
    for row in pd.read_csv(data / "published.csv").to_dict("records"):
        about = f"gpt-4o, {row['task']}"
        assert claims["identical_replies", about]["measured"] == row["identical_replies"]
        for run in range(1, 6):
            claim = claims["right", f"{about}, run {run}"]
            assert claim["published"] == row[f"right_in_run_{run}"]
            assert 0 <= claim["published"] - claim["measured"] <= invalid[row["task"], run]
            if claim["published"] != claim["measured"]:
                assert claim["verdict"] == "explained"
                assert claim["invalid"] == invalid[row["task"], run]


@pytest.fixture
def study(tmp_path):
    """A study of 100 items whose right answer is A. Two runs give B to 20 each, but others."""
    folder = shutil.copytree(shipped_studies()[STUDY], tmp_path / "small")
    (folder / "race.toml").write_text('repeats = 2\nmethod = "batch"')
    (folder / "figures.csv").write_text(
        "backend,stratum,items,identical_replies,identical_labels,right\nm,t,100,60,60,80 80\n"
    )
    texts = [f"item {n} is here" for n in range(100)]
    pd.DataFrame({"id": range(100), "task": "t", "text": texts, "label": "A"}).to_csv(
        folder / "items.csv"
    )
    rows = [(n, run, reply(n, run)) for run in (0, 1) for n in range(100)]
    pd.DataFrame(rows, columns=["id", "run", "reply"]).to_csv(folder / "answers.csv")
    return folder


def reply(item, run):
    return json.dumps({"Answer": "B" if item // 20 == run else "A"})


def verdicts(ended):
    return {one["kind"]: one["verdict"] for one in ended.json()["claims"]}


@pytest.mark.parametrize("right", ["80 79", "80 81"])
def test_a_count_that_no_invalid_reply_explains_fails(cli, study, right):
    assert cli("reproduce", study).code == 0
    figures = study / "figures.csv"
    figures.write_text(figures.read_text().replace("80 80", right))
    ended = cli("reproduce", study)
    assert ended.code == 1
    assert f"run 2 is 80, not {right[-2:]}" in " ".join(ended.out.split())


def test_a_backend_reproduces_it_only_if_it_is_as_accurate_and_as_unstable(harness, cli, study):
    def backend(run_of):
        asked = []

        async def script(call):
            if call.canary or not call.scored:
                return await call.answer('{"zq": "xyzzy"}' if call.canary else reply(99, 0))
            asked.append(number_of(call))
            return await call.answer(reply(asked[-1], run_of(asked.count(asked[-1]))))

        return harness.mock(script, engine="vllm").url

    alike = cli("reproduce", study, "--backend", backend(lambda nth: nth % 2), "--json")
    assert (alike.code, alike.json()["labels"]["verdict"]) == (0, "reproduced")
    stable = cli("reproduce", study, "--backend", backend(lambda nth: 0), "--json")
    assert (stable.code, stable.json()["table"]["verdict"]) == (1, "reproduced")
    assert (verdicts(stable)["accuracy"], verdicts(stable)["stability"]) == ("holds", "fails")


def test_without_its_data_it_says_how_to_get_them(cli):
    ended = cli("reproduce", STUDY)
    assert ended.code == 2 and "README.md says how" in ended.err
    assert cli("reproduce", "dgx-spark-decode", "--data", ".").code == 2


def test_its_report_gives_the_published_table_and_no_speed():
    report = evalkit.make_report(STUDY)
    (condition,) = report.to_dict()["conditions"]
    assert (condition["by_pass"]["items"], condition["valid_per_s"]) == (1407, None)
    for format in ("text", "html"):
        assert "45 52 48 45 43" in report.render(format)
        assert "Breck Baldwin" in report.render(format)


def test_the_converter_reads_an_archive_as_the_authors_code_writes_one(tmp_path):
    examples = "Is it? A:Yes it is. So the answer is (A).\nAnd this? A:So the answer is Yes. "
    with tarfile.open(tmp_path / "runs.tgz", "w:gz") as archive:
        for task in ("navigate", "geometric_shapes"):
            for run in (0, 1):
                columns = {"model": "gpt-4o_OAI", "task": task, "rubric_id": [0, 1], "run": run}
                columns |= {"question": [f"{examples}Go {n}?" for n in "12"], "gt": ["(B)", "No"]}
                content = pd.DataFrame(columns | {"response": reply(0, run)}).to_csv().encode()
                member = tarfile.TarInfo(f"runs/{task}/{task}-{run}.csv")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    convert = runpy.run_path(str(shipped_studies()[STUDY] / "convert.py"))["convert"]
    convert(tmp_path / "runs.tgz", tmp_path / "data")
    assert pd.read_csv(tmp_path / "data" / "items.csv").to_numpy().tolist() == [
        ["navigate-0", "navigate", "Go 1?", "B"],
        ["navigate-1", "navigate", "Go 2?", "No"],
    ]
    assert pd.read_csv(tmp_path / "data" / "answers.csv").run.tolist() == [1, 1, 2, 2]
