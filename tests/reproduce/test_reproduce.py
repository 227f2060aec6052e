"""`reproduce TUNE`: the winner against the baseline again."""

import pytest

import evalkit
from evalkit import InputError
from tests.promises.pinned import FIXTURES
from tests.support.helpers import LABELS
from tests.support.model import Model
from tests.support.shaped import answer_correctly
from tests.support.tuned import Upgradable, tune_on_a_queue


@pytest.fixture
def server(harness):
    return Upgradable(harness)


def reproduced(tune, output, **settings):
    return evalkit.reproduce(tune, output=output, repeats=2, quiet=True, **settings).to_dict()


def every_fifth(number):
    return number % 5 == 0


@pytest.mark.parametrize(
    ("change", "speed", "labels"),
    [
        ({"slowdown": 3}, "reproduced", "reproduced"),
        ({"short_s": 0.4}, "not_reproduced", "reproduced"),
        ({"short_changes": every_fifth}, "reproduced", "not_reproduced"),
        ({"changes": every_fifth}, "reproduced", "not_reproduced"),
    ],
)
def test_the_speed_up_and_the_labels_are_judged_apart(harness, server, change, speed, labels):
    tune, other = tune_on_a_queue(harness, server), Upgradable(harness)
    vars(other).update(change)
    sent = len(server.mock.calls)
    found = reproduced(tune, harness.folder / "again", backends=other.url)
    assert (found["speed"]["verdict"], found["labels"]["verdict"]) == (speed, labels)
    assert found["verdict"] == ("reproduced" if speed == labels else "not_reproduced")
    assert found["gate"]["verdict"] == ("fail" if "short_changes" in change else "pass")
    conditions = evalkit.load_run(found["run"]).conditions
    assert list(conditions["variant"]) == ["default", "label-only"]
    assert len(server.mock.calls) == sent


def test_a_winner_on_another_server_needs_both(harness, server):
    slow, settings = Upgradable(harness, slowdown=3), {"variants": [], "concurrency": 8}
    both = {"slow": slow.url, "fast": server.url}
    tune = harness.folder / "tune"
    evalkit.tune(panel=harness.panel(200), backends=both, output=tune, quiet=True, **settings)
    with pytest.raises(InputError, match="two servers, slow and fast"):
        reproduced(tune, harness.folder / "one", backends=server.url)
    assert reproduced(tune, harness.folder / "two", backends=both)["verdict"] == "reproduced"
    away = reproduced(tune, harness.folder / "three", backends=both | {"fast": "127.0.0.1:1"})
    assert (away["verdict"], away["claims"][0]["measured"]) == ("inconclusive", None)


def test_a_tune_that_kept_accuracy_is_held_to_accuracy(harness, server):
    tune, settings = harness.folder / "tune", {"variants": ["label-only"], "concurrency": 8}
    settings |= {"panel": harness.panel(300), "keep": "accuracy", "tolerance": 0.1}
    evalkit.tune(backends=server.url, output=tune, quiet=True, **settings)
    found = reproduced(tune, harness.folder / "same", backends=server.url)
    assert (found["verdict"], found["claims"][1]["kind"]) == ("reproduced", "accuracy_loss")
    server.short_changes = lambda number: number % 2 == 0
    found = reproduced(tune, harness.folder / "worse", backends=server.url)
    assert found["claims"][1]["verdict"] == "fails"


def test_an_exact_winner_of_a_tune_that_kept_accuracy_is_reproduced(harness):
    backends = {
        "a": Model(harness, lambda asked: LABELS[asked.number % 3], honours_stop=True).backend
    }
    tune, settings = harness.folder / "tune", {"variants": ["stop-early"], "concurrency": 4}
    settings |= {"panel": harness.panel(300), "keep": "accuracy", "tolerance": 0.1}
    evalkit.tune(backends=backends, output=tune, quiet=True, **settings)
    claim = reproduced(tune, harness.folder / "again", backends=backends)["claims"][1]
    assert (claim["kind"], claim["published"], claim["verdict"]) == ("accuracy_loss", 0, "holds")


def test_a_race_with_a_test_of_the_labels_order_is_reproduced(harness, server):
    race = {"panel": harness.panel(90), "variants": ["shuffled"], "concurrency": 4}
    run = evalkit.run(backends=server.url, output=harness.folder / "race", quiet=True, **race)
    assert "shuffled" in list(run.conditions["variant"])
    found = reproduced(run.path, harness.folder / "again", backends=server.url)
    assert found["labels"]["verdict"] == "reproduced"


def test_a_tune_without_a_winner_has_nothing_to_reproduce(harness, server):
    tune = tune_on_a_queue(harness, server, variants=[], concurrency=4)
    with pytest.raises(InputError, match="no speed-up to reproduce"):
        reproduced(tune, harness.folder / "again", backends=server.url)


def test_a_tune_of_release_2_and_a_run_of_its_setup_are_reproduced(harness, cli):
    tune, server = FIXTURES / "v2" / "tune-run", harness.mock(answer_correctly, engine="vllm")
    result = cli("reproduce", tune, "--backend", server.url, "-o", "again")
    assert result.code == 0 and "The speed-up holds" in result.out
    cli("run", "--use", tune, "--backend", server.url, "-o", "used")
    cli("reproduce", "used", "--backend", server.url, "-o", "used-again")
    assert list(evalkit.load_run("used-again").conditions["variant"]) == ["label-only"]


def test_a_small_speed_up_does_not_hold_once_it_is_gone(harness, server):
    server.short_s = 0.48
    tune = tune_on_a_queue(harness, server)
    server.short_s = 0.56
    (claim,) = reproduced(tune, harness.folder / "again", backends=server.url)["claims"]
    assert 0.85 * claim["published"] < claim["measured"] < 1 and claim["verdict"] == "fails"


def test_long_rows_count_on_neither_side(harness, server):
    tune = tune_on_a_queue(harness, server, long_every=110)
    found = reproduced(tune, harness.folder / "again", backends=server.url, same_hardware=True)
    assert found["verdict"] == "reproduced" and "longest rows" in found["reason"]
    assert all(c["measured"] == pytest.approx(c["published"], rel=0.02) for c in found["claims"])
