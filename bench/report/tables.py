"""Tables on standard output."""

import sys

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(frame: pd.DataFrame) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name, column in frame.items():
        is_number = column.astype(str).str.fullmatch(r"[-+\d.,%e]*").all()
        table.add_column(Text(str(name)), justify="right" if is_number else "left", no_wrap=True)
    for row in frame.itertuples(index=False):
        table.add_row(*(Text(str(cell)) for cell in row))
    # Wider than any terminal: a line that wraps is better than a figure that is cut.
    Console(file=sys.stdout, width=10_000).print("", table, "")
