"""The docs keep up with the code."""

import re

from docs.generate import pages
from tests.support.helpers import ROOT


def test_the_generated_pages_are_current():
    for name, content in pages().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == content, "run `make docs`"


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page.name, target)
