"""The docs keep up with the code, and their commands run."""

import asyncio
import json
import re
import shlex
import shutil
from itertools import repeat
from pathlib import Path

import pandas as pd
import pytest

from docs.generate import pages
from evalkit.files import shipped_studies
from tests.support.helpers import ROOT, shared_data
from tests.support.logprobs import answer_with, entries_of
from tests.support.provider import Provider
from tests.support.shaped import text_for

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
INTENTS = ["billing", "delivery", "other"]
# The real tests run the demo, and `.ci/run` the others.
RUN_ELSEWHERE = ("make demo", "make test", "pip install .")


def test_the_generated_pages_are_current():
    for name, content in pages().items():
        assert (ROOT / "docs" / name).read_text(encoding="utf-8") == content, "run `make docs`"


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in {*ROOT.glob("*.md"), *PAGES}:
        for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text(encoding="utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), (page.name, link)
            assert not anchor or anchor in anchors_in(target), (page.name, link)


def commands_in(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


async def answer_with_logprobs(call):
    body = call.body
    if not re.search(r"item \d", call.prompt):  # one of a study
        body = body | {"messages": [{"role": "user", "content": "item 0"}]}
    text = text_for(body)
    if not call.body.get("logprobs"):
        return await call.answer(text, wait=0.02, write=0.001 * len(text))
    return await answer_with(call, entries_of(text, repeat(0.9), INTENTS), 0.02 + 0.001 * len(text))


def write_the_readers_files():
    """Write, in the working folder, the files that the docs suppose their reader to have."""
    rows = range(120)
    intents = [INTENTS[n % 3] for n in rows]
    tickets = pd.DataFrame({"id": rows, "message": [f"item {n} waits" for n in rows]})
    tickets.assign(intent=intents).to_csv("tickets.csv", index=False)
    tickets.assign(message=tickets.message + " still").to_csv("february.csv", index=False)
    tickets.assign(old=intents, vendor="other").to_csv("answers.csv", index=False)
    schema = {"type": "object", "properties": {"label": {"enum": INTENTS}}, "required": ["label"]}
    schema_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    requests = [
        {
            "custom_id": f"r{n}",
            "url": "/v1/chat/completions",
            "body": {
                "messages": [{"role": "user", "content": text}],
                "temperature": 0,
                "response_format": schema_format,
            },
        }
        for n, text in enumerate(tickets.message[:100])
    ]
    for name, lines in (("requests", requests), ("output", map(Provider().answer, requests))):
        Path(f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


@pytest.mark.parametrize("page", [*filter(commands_in, PAGES)], ids=lambda page: page.name)
def test_every_command_of_a_page_runs_in_its_order(harness, cli, monkeypatch, page):
    """Each address stands for a mock that answers rightly, and each race file names such mocks."""
    write_the_readers_files()
    harness.serve(provider := Provider())
    slots = asyncio.Semaphore(2)

    async def script(call):
        async with slots:
            await asyncio.sleep(0.2 * (page.name == "hosted-and-live.md"))  # for a short search
            await answer_with_logprobs(call)

    local = harness.mock(script, engine="vllm").url
    monkeypatch.setenv("EXAMPLE_API_KEY", "not-a-real-key")
    if "evalkit freeze tickets.csv --text message --label intent -o panel" not in page.read_text():
        cli("freeze", "tickets.csv", "--text", "message", "--label", "intent", "-o", "panel")

    for words in commands_in(page):
        if words[0] != "evalkit":
            assert shlex.join(words) in RUN_ELSEWHERE
            continue
        if "--checked" in words:
            sheet = pd.read_excel("sheet.xlsx", engine="openpyxl")
            sheet["checked_label"] = [INTENTS[(row - 1) % 3] for row in sheet.row]
            sheet.to_excel("sheet.xlsx", index=False)
        if "stability" in words and not Path("stability").exists():
            shutil.copytree(shared_data("llm-stability"), "stability")
        url = harness.simulator().backend["url"] if words[1] == "decode" else local
        text = re.sub(r"http://127\.0\.0\.1:\d+", url, shlex.join(words[1:]))
        text = text.replace("https://api.example.com/v1 --model small", provider.backend["url"])
        arguments = [found for word in shlex.split(text) for found in expanded(word)]
        ended = cli(*arguments)
        # A mock is not the model of any study.
        allowed = (0, 1, 3) if words[1] == "reproduce" and words[2] in shipped_studies() else (0,)
        assert ended.code in allowed, (words, ended.out, ended.err)
        if words[1] == "init":
            name_a_mock(Path(*words[2:3], "race.toml"), local)


def expanded(word):
    return sorted(map(str, Path().glob(word))) if "*" in word else [word]


def name_a_mock(race_file, url):
    """Edit a race file as its reader is told to."""
    text = race_file.read_text().replace('panel = "demo"', 'panel = "panel"')
    protocol, _, rest = text.partition("\n[backends.")
    race_file.write_text(f'{protocol}\n[backends.{rest.partition("]")[0]}]\nurl = "{url}"\n')
