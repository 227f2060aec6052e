"""Finding the panels and studies that come with evalkit."""

from pathlib import Path

from evalkit.errors import InputError

_PACKAGE = Path(__file__).parent
# A wheel carries the data inside the package; a checkout keeps it beside the package.
_ROOT = _PACKAGE / "_data" if (_PACKAGE / "_data").is_dir() else _PACKAGE.parent


def _shipped(folder: str) -> dict[str, Path]:
    return {path.name: path for path in sorted((_ROOT / folder).iterdir()) if path.is_dir()}


def panels() -> dict[str, Path]:
    """Return the folders of the shipped panels, by name."""
    return _shipped("panels")


def studies() -> dict[str, Path]:
    """Return the folders of the shipped studies, by name."""
    return _shipped("studies")


def locate(name: str | Path, marker: str, shipped: dict[str, Path]) -> Path:
    """Return the folder `name` if it holds the file `marker`, or else the shipped one so named."""
    path = Path(name).expanduser()
    if (path / marker).is_file():
        return path
    if str(name) in shipped:
        return shipped[str(name)]
    cause = f"is not a folder with a {marker}" if path.exists() else "does not exist"
    raise InputError(f"{name} {cause}, and is not one of the shipped {', '.join(shipped)}")
