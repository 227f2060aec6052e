"""The verbs that send requests, called from Python."""

import asyncio
import subprocess
import sys

import evalkit
from tests.support.helpers import (
    simulator_process,
)


def test_the_api_works_inside_a_running_event_loop(tmp_path):
    async def notebook_cell(url):
        panel = evalkit.load_panel("demo")
        settings = {"concurrency": [1, 2], "repeats": 1, "output": tmp_path / "run"}
        return evalkit.run(panel=panel, backends={"a": url}, **settings)

    with simulator_process() as url:
        run = asyncio.run(notebook_cell(url))
    assert run.conditions["valid"].tolist() == [12, 12]
    assert len(evalkit.load_run(run).responses) == 24


def test_help_and_measuring_load_no_heavy_library():
    def loaded(code):
        command = [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"]
        return set(
            subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
        )

    heavy = {"numpy", "pandas", "scipy", "altair", "ray"}
    assert not loaded("import evalkit; evalkit.run") & heavy
    show_help = "from evalkit.cli.main import exit_code_of; exit_code_of(['--help'])"
    assert not loaded(show_help) & {*heavy, "aiohttp", "rich", "msgspec"}
