"""Read and write small JSON and TOML files with format versions, and find the shipped data."""

import errno
import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from evalkit.errors import InputError, suggest

# Each kind of file has its own version, raised by any change that an older reader would misread.
# store/migrations.py lists the older versions, and reads them.
VERSIONS = {
    "panel": 1,
    "task": 1,
    "race": 1,
    "study": 1,
    "run": 4,
    "pass": 3,
    "preparation": 1,
    "variant": 1,
    "check": 1,
    "report": 1,
    "gate": 1,
    "history": 1,
    "tune": 1,
    "reproduction": 1,
    "journal": 2,
    "labelling": 1,
    "estimate": 1,
    "review": 1,
}

StrPath = str | os.PathLike[str]
T = TypeVar("T", bound=msgspec.Struct)

_EXAMPLES_HEADER = re.compile(r"\s*\[\[\s*examples\s*\]\]\s*(#.*)?")
# The openings of tomllib's messages.
_ESCAPE_PROBLEM = re.compile("Unescaped|Invalid hex|Escaped")
_QUOTE_PROBLEM = re.compile(
    "Invalid (value|statement|initial)|Illegal|Found|Expected newline|Unclosed"
)
# A quote of any kind; or a value that is an address, or has a word that is no truth value.
_MAY_HAVE_TEXT = re.compile(
    r"""["'\u2018-\u201e]|=[^#]*([:/]|\d\.\d+\.|\b(?!(?i:true|false|none)\b)\d*[^\W\d])"""
)

_PACKAGE = Path(__file__).parent
# A wheel carries the data inside the package; a checkout keeps it beside the package.
_DATA_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent


def read_text(path: Path) -> str:
    """Return a UTF-8 file's text, or raise `InputError`."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it with the UTF-8 encoding") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_toml(path: Path) -> dict[str, Any]:
    """Return a TOML file's content, with any date or time as text, or raise `InputError`."""
    try:
        return dict(msgspec.to_builtins(_parse_toml(read_text(path).split("\n"), path)))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


def _parse_toml(lines: list[str], path: Path) -> dict[str, Any]:
    """Parse TOML in which `[[examples]]` may continue a list that was written `examples = [...]`.

    TOML forbids that, but it is what pasting examples at the end of a written task gives.
    """
    try:
        return tomllib.loads("\n".join(lines))
    except tomllib.TOMLDecodeError as error:
        problem = str(error)
    at = len(lines) - 1
    if place := re.search(r"\(at line (\d+), column \d+\)$", problem):
        at = int(place[1]) - 1
    if _EXAMPLES_HEADER.fullmatch(lines[at]) and any(lines[:at]):
        before = _parse_toml(lines[:at], path)
        after = _parse_toml([""] * at + lines[at:], path)
        if isinstance(before.get("examples"), list) and before.keys() & after == {"examples"}:
            return before | after | {"examples": before["examples"] + after["examples"]}
    raise InputError(f"{path} is not valid TOML: {problem}{_toml_advice(problem, lines[at])}")


def _toml_advice(problem: str, line: str) -> str:
    """Return advice on quotes, if they can be the cause of the parser's problem with a line."""
    if "\\" in line and _ESCAPE_PROBLEM.match(problem):
        return ". A path with backslashes needs 'single' quotes"
    is_open = problem.startswith(("Unterminated", 'Expected "'))  # its place is the file's end
    if is_open or (_QUOTE_PROBLEM.match(problem) and _MAY_HAVE_TEXT.search(line)):
        return ". Text needs straight quotes around it"
    return ""


def read_json(path: Path) -> Any:
    """Return a JSON file's content, or raise `InputError`."""
    try:
        return msgspec.json.decode(read_text(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def stamp(kind: str) -> dict[str, Any]:
    """Return the `format` and `version` keys that begin every stored file."""
    return {"format": f"evalkit.{kind}", "version": VERSIONS[kind]}


def version_of(data: Any, kind: str, where: object) -> int:
    """Check a file's stamp and return its version. A file without a stamp is version 1."""
    expected = stamp(kind)["format"]
    if not isinstance(data, dict) or data.get("format", expected) != expected:
        raise InputError(f"{where} is not an evalkit {kind} file")
    version = data.get("version", 1)
    if type(version) is not int or version < 1:
        raise InputError(f"{where}: version must be a whole number from 1, not {version!r}")
    if version > VERSIONS[kind]:
        raise InputError(
            f"{where} has format version {version}, newer than this evalkit reads "
            f"({VERSIONS[kind]}): upgrade evalkit"
        )
    return version


def without_stamp(data: Any, kind: str, where: object) -> dict[str, Any]:
    """Check a file's stamp and return its other keys."""
    version_of(data, kind, where)
    return {key: value for key, value in data.items() if key not in ("format", "version")}


def parse(data: Any, struct_type: type[T], where: object) -> T:
    """Convert plain data to a struct, or raise an `InputError` that names `where`."""
    try:
        return msgspec.convert(data, struct_type)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {str(error).replace('`$.', '`')}") from None


def parse_strict(data: Any, struct_type: type[T], where: object) -> T:
    """Convert what a user typed to a struct. Unlike `parse`, this refuses unknown keys."""
    known = struct_type.__struct_encode_fields__
    if isinstance(data, Mapping):
        for key in data:
            if key not in known:
                raise InputError(f"{where}: unknown key {key!r}; {suggest(key, known)}")
    return parse(data, struct_type, where)


def read_stamped(path: Path, kind: str, struct_type: type[T]) -> T:
    """Read a stamped JSON file into a struct."""
    return parse(without_stamp(read_json(path), kind, path), struct_type, path)


def is_out_of_space(error: OSError) -> bool:
    """Return whether an error means a full disk, or a quota or file size limit."""
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` on success. A crash leaves the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace a file's content in one step."""
    with writing_atomically(path) as file:
        file.write(content)


def write_json(path: Path, value: object) -> None:
    """Write a value as indented JSON, atomically."""
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_stamped(path: Path, kind: str, value: msgspec.Struct) -> None:
    """Write a struct as JSON, after the stamp of its kind of file."""
    write_json(path, stamp(kind) | msgspec.to_builtins(value))


def _shipped_folders(folder: str) -> dict[str, Path]:
    return {path.name: path for path in sorted((_DATA_ROOT / folder).iterdir()) if path.is_dir()}


def shipped_panels() -> dict[str, Path]:
    """Return the folders of the shipped panels, by name."""
    return _shipped_folders("panels")


def shipped_studies() -> dict[str, Path]:
    """Return the folders of the shipped studies, by name."""
    return _shipped_folders("studies")


def locate(name: str | Path, marker: str, shipped: dict[str, Path]) -> Path:
    """Return the folder `name` if it holds the file `marker`, or else the shipped `name`."""
    path = Path(name).expanduser()
    if (path / marker).is_file():
        return path
    if str(name) in shipped:
        return shipped[str(name)]
    cause = f"is not a folder with a {marker}" if path.exists() else "does not exist"
    raise InputError(f"{name} {cause}, and is not one of the shipped {', '.join(shipped)}")
