"""The command that copies a file into a table."""

from __future__ import annotations

from argparse import Namespace

from madgpu.cli.declaration import command, flag, one_of, section
from madgpu.cli.flags import CONNECTION, connect, pick
from madgpu.cli.output import show
from madgpu.cli.values import as_names
from madgpu.client.loading.csv_options import CHOICES, OPTION_NAMES
from madgpu.client.terminal import printable, rows_table

_CSV = section(
    "CSV",
    flag("--encoding", metavar="NAME", help="the file's encoding, such as cp1250 or cp932"),
    flag("--delimiter", metavar="CHARACTER", help='one character, or "tab"'),
    flag(
        "--decimal",
        choices=CHOICES["decimal"],
        metavar="MARK",
        help="the decimal mark: a point or a comma",
    ),
    flag("--date-order", choices=CHOICES["date_order"], help="how to read 01/02/2024"),
    flag(
        "--earliest-year",
        type=int,
        metavar="YEAR",
        help="the earliest year that a two-digit year can mean",
    ),
    flag("--header-line", type=int, metavar="N", help="the line that has the column names"),
    flag("--no-header", action="store_true", help="name the columns column_1, column_2, ..."),
    flag("--totals", choices=CHOICES["totals"], help="what to do with rows of totals"),
    flag(
        "--skip-line", type=int, action="append", metavar="N", help="leave a line out; repeatable"
    ),
    flag("--null", action="append", metavar="VALUE", help="read this value as NULL; repeatable"),
    flag("--unit", action="append", help="remove this unit, such as kg, from numbers; repeatable"),
    flag("--text", action="append", metavar="COLUMN", help="load this column as text; repeatable"),
    flag(
        "--number",
        action="append",
        metavar="COLUMN",
        help="load this column as numbers, even if they look like codes; repeatable",
    ),
    description="You need these flags only when a message asks for one.",
)


@command(
    "load",
    "copy a file into a table",
    example="wine.csv wine --key id",
    flags=[
        flag("file", metavar="FILE", help="CSV (also compressed), Parquet or .npz"),
        flag("table", metavar="TABLE", help="the table to create"),
        one_of(
            flag("--replace", action="store_true", help="replace the table if it exists"),
            flag("--append", action="store_true", help="add to the table if it exists"),
        ),
        flag(
            "--key",
            metavar="COLUMN",
            help="make this column the primary key, which fit does not train on",
        ),
        flag("--columns", type=as_names, metavar="A,B", help="load only these columns"),
        _CSV,
        CONNECTION,
    ],
)
def load(arguments: Namespace) -> None:
    flags = pick(arguments, "replace", "append", "key", "columns", *OPTION_NAMES)
    with connect(arguments) as client:
        loaded = client.load(arguments.file, arguments.table, **flags)
    columns = rows_table([{"column": name, "type": t} for name, t in loaded["columns"].items()])
    summary = printable(f"Loaded {loaded['rows']:,} rows into {loaded['table']}.")
    show(arguments, loaded, columns, summary)
