"""Comparing today's results with those that a release gave."""

import pytest

from evalkit.client.engines.address import Address
from tests.support.helpers import ROOT

FIXTURES = ROOT / "tests" / "fixtures"
PROSE = ("message", "remedy", "reason", "caveats", "python", "cause", "notes", "headline", "points")
# These follow from today's rules, and not from what was measured alone.
CONCLUSIONS = (
    "recommendation",
    "findings",
    "tone",
    "upper_bound",
    "changed_at_most",
    "lost_labels",
)


def at_every_address(server, monkeypatch):
    """The port that a fixture names may be taken."""
    here = Address.parse(server.url)
    monkeypatch.setattr(Address, "parse", lambda _: here)
    return server


def runs_in(release):
    return sorted(path.parent.name for path in release.glob("*/manifest.json"))


def assert_holds(now, then, where=""):
    """All that was measured is still there, with the same figures."""
    if isinstance(then, dict):
        for key in then.keys() - {*PROSE, *CONCLUSIONS}:
            assert_holds(now[key], then[key], f"{where}.{key}")
    elif isinstance(then, list):
        for new, old in zip(now, then, strict=True):
            assert_holds(new, old, where)
    else:
        assert now == (pytest.approx(then) if isinstance(then, float) else then), where
