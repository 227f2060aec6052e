"""Opening compressed files, and zip archives that hold one table."""

import bz2
import gzip
import lzma
import re
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, Any

from evalkit.data.sources.formats import SourceFile, is_hidden, kind_of_suffix, plain_file
from evalkit.errors import InputError
from evalkit.text import counted, one_line

COMPRESSIONS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
# Any file may unpack to this size, and a larger one to this many times its own.
UNPACKED_BYTES = 100_000_000
UNPACKED_RATIO = 100

_DOCUMENTATION = re.compile(r"read_?me|licen[cs]e|copying|notice|citation|changelog", re.IGNORECASE)
# zipfile raises RuntimeError for a method that it lacks, and ValueError for a damaged offset.
_DAMAGE_ERRORS = (
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
)


def source_file(path: Path) -> SourceFile:
    """Return the file at the path, or the one packed in it after checking that it unpacks."""
    suffix = path.suffix.lower()
    inner = Path(path.stem).suffix.lower()
    if {suffix, inner} & {".tar", ".tgz"}:
        raise InputError(f"{path.name} is a tar archive: unpack it, and name the file or folder")
    if suffix != ".zip" and suffix not in COMPRESSIONS:
        return plain_file(path)
    try:
        if suffix == ".zip":
            file = _zipped_table(path, inner)
        else:
            file = SourceFile(path, path.name, inner, partial(COMPRESSIONS[suffix], path))
        _verify(file)
    except PermissionError as error:
        raise InputError(f"{path.name} cannot be read: {error.strerror}") from None
    except _DAMAGE_ERRORS as error:
        raise InputError(
            f"{path.name} is damaged, or is not a {suffix} file that can be unpacked: "
            f"{one_line(str(error), 200) or 'it ends too soon'}"
        ) from None
    return file


def unpacked(file: SourceFile) -> SourceFile:
    """Return a plain file for formats that need random access, unpacking it if necessary.

    The temporary copy is deleted once the returned object is garbage-collected.
    """
    if file.unpack is None:
        return file
    folder = tempfile.mkdtemp(prefix="evalkit-")
    copy = plain_file(Path(folder, f"table{file.suffix}"), file.name)
    weakref.finalize(copy, shutil.rmtree, folder, ignore_errors=True)
    try:
        with file.open() as packed, copy.path.open("wb") as target:
            shutil.copyfileobj(packed, target)
    except OSError as error:
        raise InputError(f"{file.name} cannot be unpacked into {folder}: {error}") from None
    return copy


def _verify(file: SourceFile) -> None:
    """Read a packed file to its end, to check its size and its checksum.

    The checksum comes last, so without this pass damage would show as a fault in some row.
    """
    limit = max(UNPACKED_BYTES, UNPACKED_RATIO * file.path.stat().st_size)
    size = 0
    with file.open() as stream:
        while chunk := stream.read(1 << 20):
            size += len(chunk)
            if size > limit:
                raise InputError(
                    f"{file.name} unpacks to over {UNPACKED_RATIO} times its size: "
                    "if you trust it, unpack it yourself"
                )
    if not size:
        raise InputError(f"{file.name} is empty")


def _zipped_table(path: Path, inner_suffix: str) -> SourceFile:
    with zipfile.ZipFile(path) as archive:
        entries = [entry for entry in archive.infolist() if _is_visible_file(entry)]
    data = [
        entry for entry in entries if not _DOCUMENTATION.fullmatch(_name(entry).stem)
    ] or entries
    tables = [entry for entry in data if kind_of_suffix(_name(entry).suffix)]
    if not data:
        raise InputError(f"{path.name} is empty")
    if len(candidates := tables or data) > 1:
        listing = one_line(", ".join(sorted(entry.filename for entry in candidates)), 300)
        raise InputError(
            f"{path.name} holds {counted(len(candidates), 'table' if tables else 'file')} "
            f"({listing}): unpack it, and name one of them or their folder"
        )
    entry = candidates[0]
    if entry.flag_bits & 1:
        raise InputError(f"{path.name} has a password: unpack it, and name the file in it")
    name = f"{path.name} ({one_line(entry.filename, 80)})"
    suffix = _name(entry).suffix.lower() or inner_suffix
    return SourceFile(path, name, suffix, partial(_open_entry, path, entry))


def _name(entry: zipfile.ZipInfo) -> PurePosixPath:
    return PurePosixPath(entry.filename.replace("\\", "/"))  # as some Windows programs write it


def _is_visible_file(entry: zipfile.ZipInfo) -> bool:
    return not entry.filename.endswith(("/", "\\")) and not any(map(is_hidden, _name(entry).parts))


def _open_entry(path: Path, entry: zipfile.ZipInfo) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:  # the entry keeps the file open until it is closed
        return archive.open(entry)
