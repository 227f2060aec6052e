"""Reading and writing the small files that describe panels, races, runs and studies."""

import errno
import os
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec

from evalkit.errors import InputError, suggest

# Each kind of file has its own version, raised by any change that an older reader would misread.
VERSIONS = {
    "panel": 1,
    "task": 1,
    "race": 1,
    "study": 1,
    "run": 3,  # 2 lists conditions and stores variants; 3 says which servers reuse items
    "pass": 3,  # 2 names its condition and gives each request a role; 3 has timed copies
    "preparation": 1,
    "variant": 1,
    "check": 1,
    "report": 1,
    "gate": 1,
    "tune": 1,
    "reproduction": 1,
    "journal": 1,
    "labelling": 1,
}

StrPath = str | os.PathLike[str]
T = TypeVar("T", bound=msgspec.Struct)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text: save it with the UTF-8 encoding") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Text needs straight quotes, "
            "and a path with backslashes needs 'single' ones"
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply") from None


def read_json(path: Path) -> Any:
    try:
        return msgspec.json.decode(read_text(path))
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def stamp(kind: str) -> dict[str, Any]:
    """The two keys that open every stored file."""
    return {"format": f"evalkit.{kind}", "version": VERSIONS[kind]}


def version_of(data: Any, kind: str, where: object) -> int:
    """Check a file's stamp. A typed file may leave it out, and is then of version 1 for good."""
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
    version_of(data, kind, where)
    return {key: value for key, value in data.items() if key not in ("format", "version")}


def parse(data: Any, shape: type[T], where: object) -> T:
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        raise InputError(f"{where}: {str(error).replace('`$.', '`')}") from None


def parse_typed(data: Any, shape: type[T], where: object) -> T:
    """Like `parse`, for what a person typed: an unknown key is a slip, not something to skip."""
    known = shape.__struct_encode_fields__
    for key in data if isinstance(data, Mapping) else ():
        if key not in known:
            raise InputError(f"{where}: unknown key {key!r}; {suggest(key, known)}")
    return parse(data, shape, where)


def read_stamped(path: Path, kind: str, shape: type[T]) -> T:
    return parse(without_stamp(read_json(path), kind, path), shape, path)


def is_out_of_space(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """A crash or a full disk leaves the old file or the new one, never a part."""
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
    with writing_atomically(path) as file:
        file.write(content)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def write_stamped(path: Path, kind: str, value: msgspec.Struct) -> None:
    write_json(path, stamp(kind) | msgspec.to_builtins(value))
