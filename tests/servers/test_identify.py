"""A server that becomes another during a run."""

import pytest

from tests.support.helpers import findings


@pytest.mark.parametrize("preflight", [True, False])
@pytest.mark.parametrize(
    ("listed", "change"),
    [({"id": "other"}, "model m → other"), ({"id": "m", "root": "org/b"}, "source org/a → org/b")],
)
def test_a_model_swapped_between_the_last_levels_is_found(harness, preflight, listed, change):
    def models():
        return {"data": [listed if len(server.scored) > 36 else {"id": "m", "root": "org/a"}]}

    server = harness.mock(routes={"/v1/models": models})
    report = harness.report(server, concurrency=[1, 2], repeats=2, preflight=preflight)
    assert change in findings(report, "unusable")[0]["message"]
    assert [row["passes"] for row in report["conditions"]] == [2, 1]
