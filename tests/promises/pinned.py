"""What the tests of each release's stored files share."""

import pytest

import evalkit
from evalkit.client.probe import Address
from evalkit.files import read_json
from tests.support.helpers import ROOT

FIXTURES = ROOT / "tests" / "fixtures"


def at_every_address(server, monkeypatch):
    """Send every request to `server`, since the port that a fixture names may be taken."""
    address = Address.parse(server.url)
    monkeypatch.setattr(Address, "parse", lambda _: address)
    return server


def runs_in(release):
    return sorted(path.parent.name for path in release.glob("*/manifest.json"))


def assert_same_figures(release, run):
    """Compare a run's conditions, or a tune's setups, with the figures that its release gave."""
    report = evalkit.make_report(release / run).to_dict()
    rows = report["tried"] if report["format"] == "evalkit.tune" else report["conditions"]
    for row, released in zip(rows, read_json(release / "figures.json")["runs"][run], strict=True):
        for key, value in released.items():
            assert row[key] == (pytest.approx(value) if isinstance(value, float) else value), key


def assert_same_gate(release, gate):
    released = read_json(release / "figures.json")["gate"]
    assert gate.verdict == released["verdict"]
    assert gate.to_dict()["changed"] == released["changed"]
