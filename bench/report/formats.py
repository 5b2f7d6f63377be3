"""A table as Markdown, CSV, JSON and LaTeX. In each, the user's text stays text."""

import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

import pandas as pd

from bench.report.statistics import Estimate

Row = dict[str, Any]
_NAMED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_NAMED |= {"'": "quotesingle", '"': "quotedbl", "`": "asciigrave"}
_LATEX = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}
    | {char: f"\\text{name}{{}}" for char, name in _NAMED.items()}
)
# On paper a column with longer text gets a line of its own under each row.
_WIDEST_COLUMN = 32
_CELLS_REMEMBERED = 2**16  # most of a large table's cells are repeats
# Many spreadsheets split a line at semicolons.
_AFTER_SEMICOLON = re.compile(r"""(?<=;)(?=[\s"]*[-=+@])""")
_FIGURE = re.compile(r"~?[-+\d.,%e]*( \[.*\])?")
_LATEX_HEAD = r"""% Needs \usepackage{booktabs,longtable}, and LuaLaTeX or \usepackage[T1]{fontenc}.
% Wide tables need a landscape page.
{\scriptsize\setlength{\tabcolsep}{3pt}"""


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    rows: Sequence[Row]  # of text, numbers, estimates and None
    forms: Mapping[str, str | Callable[[float], str]] = field(default_factory=dict)

    @cached_property
    def columns(self) -> list[str]:
        """Those that say anything."""
        every = dict.fromkeys(column for row in self.rows for column in row)
        return [column for column in every if any(row.get(column) is not None for row in self.rows)]

    @cached_property
    def shown(self) -> pd.DataFrame:
        def text(value: Any, column: str) -> str:
            if value is None or isinstance(value, str):
                return "-" if value is None else one_line(value)
            form = self.forms.get(column, "")
            return format(value, form if isinstance(form, str) else form(getattr(value, "median", value)))

        cells = [[text(row.get(column), column) for column in self.columns] for row in self.rows]
        return pd.DataFrame(cells, columns=self.columns)

    @cached_property
    def raw(self) -> list[Row]:
        """With an estimate as three numbers, and every column, so that programs can rely on them."""
        every = dict.fromkeys(column for row in self.rows for column in row)
        spread = {column for row in self.rows for column, value in row.items() if isinstance(value, Estimate)}

        def cells(column: str, value: Any) -> Row:
            if column not in spread:
                return {column: value}
            ends = (value.low, value.high) if value and value.confidence else (None, None)
            return {column: value and value.median, f"{column} low": ends[0], f"{column} high": ends[1]}

        return [
            {k: v for column in every for k, v in cells(column, row.get(column)).items()} for row in self.rows
        ]

    def files(self) -> dict[str, str]:
        return {
            f"{self.name}.md": markdown(self.shown),
            f"{self.name}.csv": csv(pd.DataFrame(self.raw, dtype=object)),
            f"{self.name}.json": "[\n" + ",\n".join(json.dumps(row) for row in self.raw) + "\n]\n",
            f"{self.name}.tex": latex(self.shown),
        }


@lru_cache(_CELLS_REMEMBERED)
def one_line(text: str) -> str:
    """Without control characters, those that turn the writing's direction, or bytes that were no UTF-8."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", " ", text)


def speed_form(speed: float) -> str:
    """Whole numbers, but never fewer than three digits."""
    return f",.{max(0, 2 - math.floor(math.log10(speed)))}f"


def is_numeric(column: pd.Series) -> bool:
    return all(_FIGURE.fullmatch(str(cell)) for cell in column.unique())


@lru_cache(_CELLS_REMEMBERED)
def markdown_text(text: str) -> str:
    # Brackets make a link only before a parenthesis, and an underscore within a word is no emphasis.
    return re.sub(
        r"[\\`*<>|~$&@]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]|:(?=//)|(?<=www)\.", r"\\\g<0>", one_line(text)
    )


def markdown(frame: pd.DataFrame) -> str:
    lines = [[markdown_text(str(cell)) for cell in row] for row in [list(frame), *frame.values.tolist()]]
    lines.insert(1, ["--:" if is_numeric(column) else "---" for _, column in frame.items()])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def csv(frame: pd.DataFrame) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula, or a label for a number."""

    def inert(cell: Any, is_label: bool) -> Any:
        if not isinstance(cell, str):
            return cell
        is_formula = cell.lstrip().startswith(tuple("=+-@")) and not re.fullmatch(r"[-+][\d.,]*%?", cell)
        return "'" * (is_formula or (is_label and not cell[:1].isalpha())) + _AFTER_SEMICOLON.sub(
            "'", one_line(cell)
        )

    columns = {
        name: [inert(cell, name in ("label", "arm")) for cell in column] for name, column in frame.items()
    }
    return pd.DataFrame(columns, dtype=object).to_csv(index=False, lineterminator="\n")


@lru_cache(_CELLS_REMEMBERED)
def _latex_text(text: str) -> str:
    """A repeated dash or comma would become one sign."""
    return re.sub("([-,])(?=\\1)", r"\1{}", text.translate(_LATEX))


def latex(frame: pd.DataFrame) -> str:
    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(_latex_text, cells)) + r" \\"

    long = [name for name, column in frame.items() if column.str.len().max() > _WIDEST_COLUMN]
    long = long[1:] if len(long) == len(frame.columns) else long
    short = frame.drop(columns=long)
    alignment = "".join("r" if is_numeric(column) else "l" for _, column in short.items())
    lines = [
        _LATEX_HEAD,
        rf"\begin{{longtable}}{{{alignment}}}",
        r"\toprule",
        line(map(str, short)),
        r"\midrule",
        r"\endhead",
    ]
    across = rf"\multicolumn{{{len(alignment)}}}{{p{{0.96\linewidth}}}}"
    for cells, below in zip(short.to_numpy(), frame[long].to_numpy(), strict=True):
        lines.append(line(cells) + "*" * bool(long))  # no page break before the row's own lines
        for name, cell in zip(long, below, strict=True):
            if cell != "-":
                font = r"\ttfamily" * (name == "command")
                lines.append(rf"{across}{{\raggedright\emph{{{name}:}}{font}{{}} {_latex_text(cell)}}} \\")
        lines += [r"\addlinespace"] * bool(long)
    return "\n".join([*lines, r"\bottomrule", r"\end{longtable}}", ""])
