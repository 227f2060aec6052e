"""Reading a source to its end, without drawing a panel from it."""

from evalkit.data.sources.opening import open_table
from evalkit.data.sources.table import Wanted


def table_of(source, columns="text label", header=True, **options):
    names = columns.split()
    table = open_table(source, Wanted(names, names[1] if names[1:] else None, header), **options)
    table.rows = list(table.rows)
    return table


def cells_of(source, columns="text label", **options):
    return [tuple(cells) for _, cells in table_of(source, columns, **options).rows]
