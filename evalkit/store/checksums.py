"""Checksums of a run's passes, in the format of `sha256sum`. They show an edit, not a forgery."""

import hashlib
from pathlib import Path

from evalkit import files

CHECKSUMS_FILE = "SHA256SUMS"


def digest_of(path: Path, last_line: bytes = b"") -> str:
    """Return the SHA-256 of a file with Unix line ends, as if `last_line` were appended."""
    digest = hashlib.sha256()
    with path.open("rb") as lines:
        for line in lines:
            digest.update(line.replace(b"\r\n", b"\n"))  # a checkout may change line ends
    digest.update(last_line)
    return digest.hexdigest()


def name_of(path: Path) -> str:
    """Return a pass file's name in the list of checksums."""
    return f"{path.parent.name}/{path.name}"


def read_checksums(run: Path) -> dict[str, str]:
    """Return a run's checksums by file name, or none if it has no list."""
    lines = (
        files.read_text(run / CHECKSUMS_FILE).splitlines()
        if (run / CHECKSUMS_FILE).exists()
        else []
    )
    return {name: digest for digest, _, name in (line.partition("  ") for line in lines)}


def add_checksums(run: Path, digests: dict[Path, str]) -> None:
    """Add checksums to a run's list, and drop those of files that are gone."""
    present = {
        name: digest for name, digest in read_checksums(run).items() if (run / name).exists()
    }
    checksums = present | {name_of(path): digest for path, digest in digests.items()}
    listing = "".join(f"{digest}  {name}\n" for name, digest in checksums.items())
    files.write_atomically(run / CHECKSUMS_FILE, listing.encode())
