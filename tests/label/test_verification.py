"""`--use`: the setup is confirmed on the file's own rows, and the model stays the same."""

import json
import random
import re

import pytest

import evalkit
from tests.label.sent import rows_in
from tests.support.helpers import LABELS
from tests.support.shaped import answer_correctly, text_for


def is_default(call):
    return "rationale" in json.dumps(call.body.get("response_format"))


def shifted(call):
    """The right answer with each label replaced by the next."""
    following = dict(zip(LABELS, [*LABELS[1:], LABELS[0]], strict=True))
    return re.sub("|".join(LABELS), lambda label: following[label[0]], text_for(call.body))


def changing(is_changed, **options):
    """A script under which every shape but the default changes the labels of some queue rows."""

    async def script(call):
        if not is_default(call) and rows_in(call) and is_changed(call):
            return await call.answer(shifted(call), wait=0.05, write=0.2, **options)
        return await answer_correctly(call)

    return script


def raced(harness, server, shape="label-only", **settings):
    run = harness.run(server, variants=[shape], panel=harness.panel(60), preflight=True, **settings)
    server.calls.clear()
    return run.path


@pytest.mark.usefixtures("trusted_model")
def test_a_setup_that_keeps_the_labels_gets_a_bound_and_no_row_is_asked_twice(harness, label_jobs):
    server = harness.mock(answer_correctly, engine="vllm")
    result = label_jobs.label(server, 400, use=raced(harness, server))
    assert (result.exit_code, label_jobs.is_right(400)) == (0, True)
    assert 0 < result.to_dict()["changed_at_most"] < 0.05
    assert str(result).strip().endswith("labels differ, with 95% confidence.")
    assert sum(map(is_default, server.calls)) == 120
    assert sorted(
        row for call in server.calls if not is_default(call) for row in rows_in(call)
    ) == [*range(400)]


def test_a_small_file_is_compared_whole(harness, label_jobs):
    server = harness.mock(changing(lambda call: rows_in(call) == [7]), engine="vllm")
    summary = label_jobs.label(server, 50, use=raced(harness, server)).to_dict()
    assert (summary["changed_at_most"], summary["check"]["is_exact"]) == (0.02, True)


def test_a_shape_that_changes_another_files_labels_is_stopped_before_the_bulk(
    harness, label_jobs, cli
):
    server = harness.mock(
        changing(lambda call: "February" in call.prompt and rows_in(call)[0] % 10 < 3)
    )
    january = label_jobs.queue(600)
    february = label_jobs.queue([f"item {100 + n} waits in February" for n in range(2000)])
    settings = {"backends": {"a": server.backend}, "variants": ["label-only"], "concurrency": 4}
    evalkit.tune(rows=january, panel=label_jobs.panel, output="tuned", quiet=True, **settings)
    server.calls.clear()
    flags = ["--use", "tuned", f"--backend=a={server.url}"]
    same = cli("label", january, *flags, "-o", "january.csv", "--json").json()
    assert (same["check"]["basis"], any(map(is_default, server.calls))) == ("tune", False)
    assert same["changed_at_most"] < 0.05
    server.calls.clear()
    stopped = cli("label", february, *flags, "-o", "out.csv")
    assert (stopped.code, label_jobs.output.exists()) == (1, False)
    assert "changes the labels of this file" in stopped.out
    assert len(server.calls) < 400
    unchecked = cli("label", february, *flags, "-o", "out.csv", "--no-verify", "--json")
    assert (unchecked.code, unchecked.json()["changed_at_most"]) == (0, None)


def test_packs_are_checked_as_they_are_sent(harness, label_jobs):
    def is_of_like_items(call):
        return len(rows := rows_in(call)) > 1 and len({row % 3 for row in rows}) == 1

    server = harness.mock(changing(is_of_like_items), engine="vllm")
    run = raced(harness, server, "packed-4")
    assert (
        label_jobs.label(server, 900, use=run, output=label_jobs.folder / "mixed.csv").exit_code
        == 0
    )
    assert sum(map(is_default, server.calls)) == 120
    in_order = [f"item {100 + n} waits" for n in sorted(range(900), key=lambda n: n % 3)]
    assert label_jobs.label(server, in_order, use=run).exit_code == 1


def test_a_lost_label_stops_the_job_and_is_named(harness, label_jobs):
    server = harness.mock(changing(lambda call: "rare" in call.prompt), engine="vllm")
    rows = [f"item {102 + 3 * n} waits" for n in range(96)]
    rows += [f"item {103 + 3 * n} waits, rare" for n in range(4)]
    result = label_jobs.label(server, rows, use=raced(harness, server))
    assert (result.exit_code, "The label negative is lost: 4 of its 4" in str(result)) == (1, True)


def test_a_change_near_the_tolerance_is_undecided(harness, label_jobs):
    server = harness.mock(changing(lambda call: rows_in(call)[0] % 100 > 70), engine="vllm")
    run = raced(harness, server)
    result = label_jobs.label(server, 3000, use=run, tolerance=0.3)
    assert (result.exit_code, label_jobs.output.exists()) == (3, False)
    assert result.to_dict()["changed_at_most"] is None


def test_the_references_own_noise_is_not_held_against_the_setup(harness, label_jobs):
    draw = random.Random(0).random

    async def script(call):
        if rows_in(call) and draw() < 0.06:
            return await call.answer(shifted(call))
        return await answer_correctly(call)

    server = harness.mock(script, engine="vllm")
    assert label_jobs.label(server, 1000, use=raced(harness, server)).exit_code == 0


@pytest.fixture
def two_backends(harness):
    async def slowly(call):
        await call.send(2)
        await answer_correctly(call)

    return harness.mock(slowly, engine="vllm"), harness.mock(answer_correctly, engine="vllm")


@pytest.mark.usefixtures("trusted_model")
def test_the_runs_reference_is_used_if_given_and_else_the_default_task(
    harness, label_jobs, two_backends
):
    old, new = two_backends
    run = harness.run(old, new, variants=["label-only"], panel=harness.panel(60)).path
    old.calls.clear()
    alone = label_jobs.label(new, use=run, backends={"b": new.backend})
    assert "this one was asked the baseline's task" in str(alone)
    assert old.calls == []
    both = {"backends": {"a": old.backend, "b": new.backend}, "output": label_jobs.folder / "b.csv"}
    check = label_jobs.label(new, use=run, **both).to_dict()["check"]
    assert (check["reference"]["backend"], check["stands_in"], len(old.calls)) == ("a", False, 20)


def test_a_provisional_backend_is_refused_without_its_reference(harness, label_jobs, two_backends):
    old, new = two_backends
    run = harness.run(old, new).path
    with pytest.raises(evalkit.InputError, match="add --backend a=URL"):
        label_jobs.label(new, use=run, backends={"b": new.backend})
    result = label_jobs.label(new, use=run, backends={"a": old.backend, "b": new.backend})
    assert result.to_dict()["changed_at_most"] == 0


def test_the_summary_says_why_there_is_no_bound(harness, label_jobs):
    async def often_wrong(call):
        await call.answer(
            shifted(call) if random.Random(call.prompt).random() < 0.5 else text_for(call.body)
        )

    server = harness.mock(answer_correctly, engine="vllm")
    poor = harness.mock(often_wrong, engine="vllm")
    for number, (settings, reason) in enumerate(
        [
            ({}, "only --use and --tolerance"),
            ({"use": harness.run(server).path}, "the baseline itself"),
            ({"use": raced(harness, server), "verify": False}, "turned off"),
            (
                {
                    "use": harness.run(poor, server, panel=harness.panel(60)).path,
                    "backends": {"b": server.backend},
                },
                "chosen for its accuracy",
            ),
        ]
    ):
        result = label_jobs.label(server, output=label_jobs.folder / f"{number}.csv", **settings)
        assert result.to_dict()["changed_at_most"] is None
        assert reason in " ".join(str(result).split()[-25:])


def listing(root):
    return {"data": [{"id": "m", "owned_by": "vllm", "root": root}]}


def test_other_weights_under_the_same_name_are_refused(harness, label_jobs):
    server = harness.mock(answer_correctly, engine="vllm", routes={"/v1/models": listing("a/old")})
    run = raced(harness, server)
    server.routes["/v1/models"] = listing("a/new")
    with pytest.raises(evalkit.InputError, match="source a/old → a/new"):
        label_jobs.label(server, use=run, verify=False)
    assert server.calls == []


def test_another_gguf_under_the_same_path_is_refused(harness, label_jobs):
    server = harness.mock(answer_correctly, engine="llamacpp")
    run = harness.run(server).path
    server.routes["/v1/models"] = server.routes["/v1/models"].replace("384618240", "200000000")
    with pytest.raises(evalkit.InputError, match="weight_bytes 384618240 → 200000000"):
        label_jobs.label(server, use=run)


@pytest.mark.parametrize("now", ["m-2026-11-20", "other"])
def test_a_hosted_name_that_now_means_another_model_labels_nothing(harness, label_jobs, now):
    answering = ["m-2026-08-06"]
    server = harness.mock(
        lambda call: call.answer(text_for(call.body), says={"model": answering[0]})
    )
    run, answering[0] = harness.run(server).path, now
    with pytest.raises(evalkit.EvalkitError, match=f"{now} answers, not m-2026-08-06"):
        label_jobs.label(server, 200, use=run)
    assert list(label_jobs.folder.glob("out*")) == []


@pytest.mark.parametrize("swapped_at", [200, 590])
def test_a_swap_in_mid_job_stops_it_and_leaves_no_label_of_the_other_model(
    harness, label_jobs, swapped_at
):
    async def script(call):
        if rows_in(call) == [swapped_at] and not resuming:
            server.routes["/v1/models"] = listing("a/new")
        is_swapped = server.routes["/v1/models"] == listing("a/new")
        await call.answer(shifted(call) if is_swapped else text_for(call.body), wait=0.5, write=0.5)

    server = harness.mock(script, engine="vllm", routes={"/v1/models": listing("a/old")})
    queue, resuming = label_jobs.queue(600), False
    with pytest.raises(evalkit.EvalkitError, match=r"a/old → a/new\. Deleted \d+ answers") as stop:
        label_jobs.label(server, queue)
    assert (stop.value.exit_code, label_jobs.output.exists()) == (4, False)
    with pytest.raises(evalkit.InputError, match="labels would be of two models"):
        label_jobs.label(server, queue, resume=True)
    server.routes["/v1/models"], resuming = listing("a/old"), True
    assert label_jobs.label(server, queue, resume=True).to_dict()["reused"] >= swapped_at - 125
    assert label_jobs.is_right(600)


def test_mostly_invalid_answers_cost_two_requests_each_and_exit_1(harness, label_jobs, cli):
    async def script(call):
        is_invalid = any(row % 20 for row in rows_in(call))
        await (call.answer("prose") if is_invalid else answer_correctly(call))

    server, queue = harness.mock(script), label_jobs.queue(200)
    flags = ["--panel", label_jobs.panel, f"--backend=a={server.url}", "-o", "out.csv"]
    done = cli("label", queue, *flags, "-c", 1)
    assert (done.code, "Only 5% of the rows with text" in done.out) == (1, True)
    asked = [row for call in server.scored for row in rows_in(call)]
    assert {asked.count(row) for row in range(200) if row % 20} == {2}
    assert len(server.calls) < 460
    assert cli("label", queue, *flags, "--resume", "--min-valid", "5%").code == 0
