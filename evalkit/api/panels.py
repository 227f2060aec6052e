"""Freezing and opening panels."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from evalkit.data.freeze.steps import freeze_panel
from evalkit.data.labels import Labels
from evalkit.data.panel import LoadedPanel, read_panel

if TYPE_CHECKING:
    import pandas as pd


class Panel:
    """Frozen items and their task. It can be used wherever a panel's path can."""

    def __init__(self, loaded: LoadedPanel) -> None:
        self._loaded = loaded

    @property
    def path(self) -> Path:
        """The panel's folder."""
        return self._loaded.folder

    @property
    def digest(self) -> str:
        """The SHA-256 of its items."""
        return self._loaded.origin.digest

    @property
    def items(self) -> "pd.DataFrame":
        """One row for each item: id, fields, label, stratum, and the rendered prompt."""
        import pandas as pd

        rows = zip(self._loaded.items, self._loaded.variant.prompts.values(), strict=True)
        return pd.DataFrame(
            [(item.id, item.fields, item.label, item.stratum, prompt) for item, prompt in rows],
            columns=["id", "fields", "label", "stratum", "prompt"],
        )

    def __len__(self) -> int:
        return len(self._loaded.items)

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"<evalkit panel {str(self.path)!r}: {len(self)} items>"


def freeze(
    source: object,
    output: str | os.PathLike[str],
    *,
    text: str | int | Sequence[str | int] | None = None,
    labels: Labels | None = None,
    prompt: str | None = None,
    label: str | int | Sequence[str | int] | None = None,
    id: str | int | None = None,
    raters: Sequence[str | int] | None = None,
    stratum: str | int | None = None,
    size: int | Literal["all"] | None = None,
    seed: int = 0,
    sampling: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    split: str | None = None,
    revision: str | None = None,
    header: bool = True,
    schema: str | os.PathLike[str] | Mapping[str, Any] | type | None = None,
    label_path: str | None = None,
    credit: str | None = None,
    label_separator: str | None = None,
) -> Panel:
    """Draw a panel from a file, a hub name, a DataFrame or a Dataset into the folder `output`.

    The keywords are the options of `evalkit freeze`. What it would warn of is a Python warning.
    `schema` may also be a mapping or a Pydantic model.
    """
    frozen = freeze_panel(**locals())
    for warning in frozen.warnings:
        warnings.warn(warning, stacklevel=2)
    return Panel(frozen.panel)


def load_panel(panel: str | os.PathLike[str]) -> Panel:
    """Open a panel by its folder or its shipped name, and verify its digest."""
    return Panel(read_panel(os.fspath(panel)))
