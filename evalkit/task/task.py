"""The task: what each item is asked, and how the answer is decoded."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import tomli_w
from msgspec import Meta

from evalkit import files

TASK_FILE = "task.toml"
SCHEMA_FILE = "schema.json"


class Decoding(msgspec.Struct, frozen=True, kw_only=True):
    """The generation settings that are sent with a request."""

    temperature: Annotated[float, Meta(ge=0, le=2)] = 0.0
    seed: Annotated[int, Meta(ge=0, lt=2**31)] = 0
    max_tokens: Annotated[int, Meta(ge=1)] = 256
    context: Annotated[int, Meta(ge=1)] = 4096
    thinking: bool | Literal["low", "medium", "high"] = False  # some models take only a level


class Task(Decoding, frozen=True, kw_only=True):
    """The content of task.toml: the prompts, the answer's format, and the decoding settings."""

    rubric: str
    template: str
    schema: str = SCHEMA_FILE  # a path, relative to the task file
    label: str = "label"  # a dotted path into the answer
    shape: str = "default"
    examples: list[dict[str, Any]] = []  # each has an item's fields, and its `answer`


def read_task(folder: Path) -> Task:
    """Read the task.toml in a folder."""
    path = folder / TASK_FILE
    return files.parse_strict(files.without_stamp(files.read_toml(path), "task", path), Task, path)


def write_task(folder: Path, task: Task) -> None:
    """Write a task to the task.toml in a folder."""
    # Single-line strings keep every character, carriage returns too, so the digest survives.
    content = tomli_w.dumps(files.stamp("task") | msgspec.to_builtins(task))
    files.write_atomically(folder / TASK_FILE, content.encode())
