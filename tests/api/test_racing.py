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


HEAVY = {"numpy", "pandas", "scipy", "vl_convert", "ray"}
# Prints what is loaded as each pass ends, the last moment at which a request is timed.
WATCHED_RUN = """
import sys
from evalkit.cli.main import exit_code_of
from evalkit.store.passes import PassWriter

finish = PassWriter.finish
PassWriter.finish = lambda *given: (print("loaded:", *sys.modules), finish(*given))
sys.exit(exit_code_of(sys.argv[1:]))
"""


def output_of(code, *arguments):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def test_no_heavy_library_is_loaded_while_requests_are_timed(tmp_path):
    with simulator_process() as url:
        race = ["--panel", "demo", f"--backend=a={url}", "-c", "1,2", "--repeats", 1]
        printed = output_of(WATCHED_RUN, "run", *race, "-o", tmp_path / "run")
    passes = [set(line.split()) for line in printed.splitlines() if line.startswith("loaded:")]
    assert len(passes) == 2
    assert "aiohttp" in passes[-1]
    assert passes[-1] & HEAVY == set()


def test_help_loads_nothing_but_the_command_line():
    show_help = "from evalkit.cli.main import exit_code_of; exit_code_of(['--help'])"
    loaded = set(output_of(f"{show_help}; import sys; print(*sys.modules)").split())
    assert loaded & {*HEAVY, "aiohttp", "asyncio", "rich", "msgspec"} == set()


def test_a_report_loads_no_client_and_no_reader():
    report = "import evalkit; str(evalkit.make_report('dgx-spark-classification'))"
    loaded = set(output_of(f"{report}; import sys; print(*sys.modules)").split())
    assert loaded & {"aiohttp", "psutil", "python_calamine"} == set()
