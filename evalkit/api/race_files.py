"""Writing a race file to start from."""

from pathlib import Path

from evalkit import files
from evalkit.errors import InputError
from evalkit.store.study import RACE_FILE, read_study


def write_race_file(folder: files.StrPath, study: str | None) -> Path:
    """Copy the starter race file, or a study's, into a folder, and return its path."""
    source = read_study(study).folder if study else Path(__file__).parent
    content = files.read_text(source / RACE_FILE)
    path = Path(folder) / RACE_FILE
    if path.exists():
        raise InputError(f"{path} already exists, and is left as it is")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content, encoding="utf-8")
    return path
