"""A queue: the user's unlabelled rows, with a column for each of a panel's fields."""

from collections.abc import Sequence
from dataclasses import dataclass

from evalkit.data.sources.cells import cell_text
from evalkit.data.sources.opening import open_table
from evalkit.data.sources.table import Table, Wanted
from evalkit.errors import InputError


@dataclass(frozen=True, kw_only=True)
class QueueSource:
    """The source of a queue, with the options for reading it."""

    source: object
    text: str | int | Sequence[str | int] | None = None  # where they are not named as the fields
    header: bool = True
    encoding: str | None = None
    sheet: str | int | None = None
    split: str | None = None

    @property
    def columns(self) -> list[str]:
        """Return the text columns that the user named, or an empty list if none."""
        given = [self.text] if isinstance(self.text, str | int) else self.text
        return list(map(str, given or ()))

    def open(self, fields: list[str], *, whole: bool = False) -> Table:
        """Open the source with one column for each field. `whole` also keeps each full row."""
        if self.columns and len(self.columns) != len(fields):
            raise InputError(f"give --text once for each of the panel's {', '.join(fields)}")
        wanted = Wanted(self.columns or fields, header=self.header, whole=whole)
        sheet = None if self.sheet is None else str(self.sheet)
        return open_table(
            self.source, wanted, encoding=self.encoding, sheet=sheet, split=self.split
        )


def texts_of(values: Sequence[object]) -> list[str]:
    """Convert a row's cells to text, normalized in the same way as a panel's items."""
    try:
        return [cell_text(value).encode(errors="replace").decode() for value in values]
    except UnicodeDecodeError:
        raise InputError("a column of the queue holds bytes that are not UTF-8 text") from None
