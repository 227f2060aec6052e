"""What may change when a run is resumed."""

import pytest

import evalkit
from tests.support.helpers import codes, findings, free_port


@pytest.fixture
def resume(harness, tmp_path):
    """Runs once, loses the last pass, and goes on with other settings."""

    def both(before, after):
        server = harness.mock(engine="vllm")
        settings = {
            "output": tmp_path / "run",
            "panel": harness.panel(),
            "repeats": 2,
            "resume": True,
        }
        harness.run(backends={"a": server.backend | before}, **settings)
        max((tmp_path / "run" / "passes").iterdir()).unlink()
        return harness.report(backends={"a": server.backend | after}, **settings)

    return both


def test_a_corrected_price_is_taken(resume):
    report = resume({"price_per_hour": 20}, {"price_per_hour": 2})
    assert report["backends"][0]["price_per_hour"] == 2
    assert report["conditions"][0]["passes"] == 2


def test_a_new_key_is_taken(resume):
    report = resume({"headers": {"X-Api-Key": "old-key"}}, {"headers": {"X-Api-Key": "new-key"}})
    assert report["conditions"][0]["passes"] == 2


def test_a_server_that_moved_is_followed_and_that_is_said(harness, resume):
    report = resume({}, {"url": harness.mock(engine="vllm").url})
    assert report["conditions"][0]["passes"] == 2
    assert "address changed" in findings(report, "not_like_for_like")[0]["message"]


def test_another_server_at_the_new_address_is_not_pooled(harness, resume):
    report = resume({}, {"url": harness.mock().url})
    assert report["conditions"][0]["passes"] == 1
    assert "server changed" in findings(report, "unusable")[0]["message"]


@pytest.mark.parametrize(
    ("key", "before", "after", "cause"),
    [
        (
            "extra_body",
            {"thinking_token_budget": 512},
            {"thinking_token_budget": 4096},
            "extra_body of a",
        ),
        ("extra_body", {"prompt_cache_key": "one"}, {"prompt_cache_key": "two"}, "extra_body of a"),
        ("headers", {"X-Route": "quick"}, {"X-Route": "cheap"}, "a masked header"),
    ],
)
def test_another_setting_is_refused(resume, key, before, after, cause):
    with pytest.raises(evalkit.InputError, match=cause):
        resume({key: before}, {key: after})


def test_a_backend_that_was_never_measured_may_be_mended_in_any_way(harness, tmp_path):
    working = harness.mock(engine="vllm")
    settings = {
        "output": tmp_path / "run",
        "panel": harness.panel(),
        "resume": True,
        "preflight": True,
    }
    mistyped = {"url": f"127.0.0.1:{free_port()}", "model": "gone"}
    assert "unusable" in codes(
        harness.report(backends={"a": working.url, "b": mistyped}, **settings)
    )
    report = harness.report(backends={"a": working.url, "b": working.url}, **settings)
    assert [condition["valid"] for condition in report["conditions"]] == [12, 12]
    assert len(working.scored) == 24
    assert "unusable" not in codes(report)
