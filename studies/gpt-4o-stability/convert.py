"""Convert the study's archive of runs to the items.csv and answers.csv that evalkit reads.

Usage: python convert.py RUNS.tgz FOLDER
"""

import re
import sys
import tarfile
from os.path import commonprefix
from pathlib import Path

import pandas as pd

# The end of the last worked example that comes before each of a task's questions.
EXAMPLES = re.compile(r".*answer is \(?\w+\)?\.\s*", re.DOTALL)


def convert(archive: Path, folder: Path) -> None:
    """Write the questions of the tasks in the study's table, and GPT-4o's replies to them."""
    with tarfile.open(archive) as runs:
        tables = [
            pd.read_csv(runs.extractfile(member), dtype=str, keep_default_na=False)
            for member in runs
            if member.isfile() and re.fullmatch(r"[^.].*\.csv", Path(member.name).name)
        ]
    rows = pd.concat(tables, ignore_index=True)
    tasks = pd.read_csv(Path(__file__).with_name("figures.csv")).stratum
    rows = rows[rows.task.isin(tasks) & rows.model.str.startswith("gpt-4o")]
    rows = rows.assign(
        id=rows.task + "-" + rows.rubric_id,
        run=rows.run.astype(int) + 1,
        label=rows["gt"].str.replace(r"^\((\w)\)$", r"\1", regex=True),
        reply=rows.response,
    )
    items = rows.drop_duplicates("id")
    items = items.assign(text=items.groupby("task").question.transform(without_examples))
    folder.mkdir(parents=True, exist_ok=True)
    items[["id", "task", "text", "label"]].to_csv(folder / "items.csv", index=False)
    rows[["id", "run", "reply"]].to_csv(folder / "answers.csv", index=False)


def without_examples(questions: pd.Series) -> pd.Series:
    """Remove the worked examples that all of a task's questions begin with."""
    examples = EXAMPLES.match(commonprefix(list(questions)))  # noqa: RUF071
    return questions.str[examples.end() :] if examples else questions


if __name__ == "__main__":
    convert(*map(Path, sys.argv[1:3]))
