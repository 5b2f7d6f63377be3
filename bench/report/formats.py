"""A table on the terminal, and as Markdown, CSV, JSON and LaTeX. In each, the user's text stays text."""

import json
import re
import sys
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import pandas as pd
import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from bench.report.table import CELL_CACHE_SIZE, MISSING, Table, one_line

_NAMED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_NAMED |= {"'": "quotesingle", '"': "quotedbl", "`": "asciigrave"}
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}
    | {char: f"\\text{name}{{}}" for char, name in _NAMED.items()}
)
# On paper a column with longer text gets a line of its own under each row.
_WIDEST_COLUMN = 32
# Many spreadsheets split a line at semicolons.
_AFTER_SEMICOLON = re.compile(r"""(?<=;)(?=[\s"]*[-=+@])""")
_LATEX_HEAD = r"""% Needs \usepackage{booktabs,longtable}, and LuaLaTeX or \usepackage[T1]{fontenc}.
% Wide tables need a landscape page.
{\scriptsize\setlength{\tabcolsep}{3pt}"""


class Link(NamedTuple):
    """A cell that Markdown shows as a link."""

    text: str
    target: str

    def __str__(self) -> str:
        return self.text


def print_table(table: Table) -> None:
    grid = rich.table.Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in table.columns:
        grid.add_column(Text(name), justify="right" if name in table.numeric_columns else "left")
    for row in table.text.to_numpy():
        grid.add_row(*map(Text, row))
    # Wider than any terminal: a line that wraps is better than a figure that is cut.
    Console(file=sys.stdout, width=10_000).print("", grid, "")


@lru_cache(CELL_CACHE_SIZE)
def escape_markdown(text: str) -> str:
    # Brackets make a link only before a parenthesis, and an underscore within a word is no emphasis.
    special = r"[\\`*<>|~$&@]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", one_line(text))


def to_markdown(table: Table) -> str:
    def cell(value: object, text: str) -> str:
        text = escape_markdown(text)
        return f"[{text}]({value.target})" if isinstance(value, Link) else text

    columns = [map(cell, table[name], table.text[name]) for name in table.columns]
    rule = ["--:" if name in table.numeric_columns else "---" for name in table.columns]
    lines = [map(escape_markdown, table.columns), rule, *zip(*columns, strict=True)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def to_json(table: Table) -> str:
    return "[\n" + ",\n".join(map(json.dumps, table.raw.to_dict("records"))) + "\n]\n"


def to_csv(table: Table, formatted: bool = False) -> str:
    """With the raw values, or with the figures as they are printed."""
    frame = (table.text if formatted else table.raw).astype(object)
    for name in table.columns:
        cells = zip(table[name], frame[name], strict=True)
        escaped = [_escape_csv(value, name) if isinstance(value, str) else cell for value, cell in cells]
        frame[name] = pd.Series(escaped, dtype=object)
    return frame.to_csv(index=False, lineterminator="\n")


def _escape_csv(text: str, column: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula, or a label for a number."""
    escaped = _AFTER_SEMICOLON.sub("'", one_line(text))
    if text.lstrip().startswith(tuple("=+-@")) or (column in ("label", "arm") and not text[:1].isalpha()):
        return f"'{escaped}"
    return escaped


@lru_cache(CELL_CACHE_SIZE)
def _escape_latex(text: str) -> str:
    """A repeated dash or comma would become one sign."""
    return re.sub("([-,])(?=\\1)", r"\1{}", text.translate(_LATEX))


def to_latex(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(_escape_latex, cells)) + r" \\"

    wide = [name for name in table.columns if table.text[name].str.len().max() > _WIDEST_COLUMN]
    wide = wide[1:] if wide == table.columns else wide
    narrow = [name for name in table.columns if name not in wide]
    alignment = "".join("r" if name in table.numeric_columns else "l" for name in narrow)
    across = rf"\multicolumn{{{len(narrow)}}}{{p{{0.96\linewidth}}}}"
    lines = [_LATEX_HEAD, rf"\begin{{longtable}}{{{alignment}}}", r"\toprule"]
    lines += [line(narrow), r"\midrule", r"\endhead"]
    for cells, below in zip(table.text[narrow].to_numpy(), table.text[wide].to_numpy(), strict=True):
        lines.append(f"{line(cells)}*" if wide else line(cells))  # no page break before the row's own lines
        for name, cell in zip(wide, below, strict=True):
            if cell != MISSING:
                font = r"\ttfamily" if name == "command" else ""
                lines.append(rf"{across}{{\raggedright\emph{{{name}:}}{font}{{}} {_escape_latex(cell)}}} \\")
        if wide:
            lines.append(r"\addlinespace")
    return "\n".join([*lines, r"\bottomrule", r"\end{longtable}}", ""])
