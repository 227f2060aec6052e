"""The CI example works from a git checkout of its baseline."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from junitparser import JUnitXml

import evalkit
from tests.support.helpers import ROOT, simulator_process, write_panel

EXAMPLE = ROOT / "examples" / "ci"


@pytest.fixture(scope="module")
def server():
    with simulator_process() as url:
        yield url


@pytest.fixture(scope="module")
def checkout(server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    (queue := folder / "queue.csv").write_text("text\n" + "".join(f"row {n}\n" for n in range(300)))
    project = shutil.copytree(EXAMPLE, folder / "project")
    settings = {"panel": write_panel(folder / "panel"), "concurrency": 8, "variants": []}
    evalkit.tune(rows=queue, backends=server, output=project / "baseline", quiet=True, **settings)
    for command in (
        "init -q",
        "add --force .",
        "-c user.name=ci -c user.email=ci@example.com commit -q -m baseline",
        "clone -q . ../checkout",
    ):
        subprocess.run(["git", *command.split()], cwd=project, check=True)
    return folder / "checkout"


def in_ci(checkout, command, url):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    env = os.environ | {"MODEL_URL": url, "PATH": path}
    return subprocess.run(
        command, shell=True, cwd=checkout, env=env, capture_output=True, text=True
    )


def test_the_pytest_example_passes_and_then_catches_other_labels(checkout, server):
    assert in_ci(checkout, "pytest test_labels.py", server).returncode == 0
    with simulator_process("--label-seed", 1) as upgraded:
        failed = in_ci(checkout, "pytest test_labels.py", upgraded)
    assert failed.returncode == 1 and "Gate: fail" in failed.stdout


def test_the_workflows_commands_write_a_passing_report(checkout, server):
    commands = re.findall(r"run: (evalkit .*)", (EXAMPLE / "labels.yml").read_text())
    assert in_ci(checkout, " && ".join(commands), server).returncode == 0
    (suite,) = JUnitXml.fromfile(str(checkout / "gate.xml"))
    assert [case.is_passed for case in suite] == [True, True]
