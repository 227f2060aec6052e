"""Schemas are judged as the standard says, and fetch nothing."""

import json

import pytest

import evalkit
from evalkit.task.schema import Schema
from tests.support.helpers import (
    SCHEMA,
    shared_data,
)


def test_validity_agrees_with_the_json_schema_test_suite():
    judged, refused = 0, []
    for path in shared_data("jsonschema-suite").glob("draft2020-12/*.json"):
        for group in json.loads(path.read_text(encoding="utf-8")):
            try:
                schema = Schema(group["schema"])
            except evalkit.InputError as error:
                refused.append(str(error))
                continue
            for case in group["tests"]:
                assert schema.accepts(case["data"]) == case["valid"], (path.name, case)
                judged += 1
    assert judged >= 400
    assert all("cannot compile" in why or "fetches nothing" in why for why in refused)


@pytest.mark.parametrize("keyword", ["$ref", "$dynamicRef", "$schema", "$id"])
def test_no_schema_makes_evalkit_fetch_anything(lab, cli, monkeypatch, keyword):
    monkeypatch.setattr("urllib.request.urlopen", lambda *_: pytest.fail("it fetched"))
    bait = lab.mock()
    panel = lab.panel(1, schema=SCHEMA | {keyword: f"{bait.url}/schema.json"})
    result = cli("run", "--panel", panel, "--backend", f"a={lab.mock().url}", "-c", 1)
    assert result.code == (2 if keyword.lower().endswith("ref") else 0)
    assert bait.hits == []
