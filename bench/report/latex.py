"""A table as LaTeX: a `longtable` for all that a report knows, and a `tabular` for a paper's text column.

Whatever a user typed stays text, and compiles under pdfLaTeX with no package but those that a file names.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

from bench.report.table import CELLS_CACHED, MISSING, Table, one_line

_NAMES = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater"}
_NAMES |= {"|": "bar", "'": "quotesingle", "`": "asciigrave"}
_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "&%$#_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}
    | {char: f"\\text{name}{{}}" for char, name in _NAMES.items()}
    | {'"': r"\UseTextSymbol{T1}{\textquotedbl}"}  # LaTeX's default encoding has none
)
_LONGTABLE_HEAD = r"""% Needs \usepackage{booktabs,longtable}, and LuaLaTeX or \usepackage[T1]{fontenc}.
% Wide tables need a landscape page.
{\scriptsize\setlength{\tabcolsep}{3pt}"""
_WIDEST_ON_PAPER = 32
# What pdfLaTeX can set in its default encoding: these signs, and Latin letters with one of these accents.
_SIGNS = "ßæÆøØœŒłŁµ°±…\N{MULTIPLICATION SIGN}\N{EN DASH}\N{EM DASH}"
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_GREEK = re.compile(
    "GREEK SMALL LETTER (?!OMICRON)([A-Z]+)"
    "|GREEK CAPITAL LETTER (GAMMA|DELTA|THETA|LAMDA|XI|PI|SIGMA|UPSILON|PHI|PSI|OMEGA)"
)
_TABULAR_HEAD = r"""% Needs \usepackage{booktabs}. Use it as in:
%   \begin{table} \centering \input{table} \caption{\lockstepcaption} \end{table}"""
# The text of the class `article`, at any of its sizes, is about this many ems of each font wide.
_TEXT_WIDTHS = {"footnotesize": 39.0, "scriptsize": 42.0}
_GAP, _NARROWEST = 0.7, 4.0  # in ems: between two columns, and of a column of text that is wrapped
_LONGEST_WORD = 12.0  # in ems, that a caption does not break
# Upper bounds on the widths of Computer Modern's letters, in ems. Any other letter counts as 1.05.
_LETTERS = {
    0.28: "il.,:;[]'!",
    0.4: "fjrst()- ",
    0.5: "0123456789acegoz/",
    0.56: "bdhknpquvxy_",
    0.85: "mw%=",
}
_LETTERS[0.8] = "ABCDEFGHIJKLNOPQRSTUVXYZ"
_EMS = {letter: ems for ems, letters in _LETTERS.items() for letter in letters}


def to_latex(table: Table) -> str:
    """Return a longtable. A column with long text gets a line of its own under each row."""

    def line(cells: Iterable[str]) -> str:
        return " & ".join(map(escape_latex, cells)) + r" \\"

    wide = [name for name in table.columns if table.text[name].str.len().max() > _WIDEST_ON_PAPER]
    wide = wide[1:] if wide == table.columns else wide
    narrow = [name for name in table.columns if name not in wide]
    alignment = "".join("r" if name in table.numeric_columns else "l" for name in narrow)
    across = rf"\multicolumn{{{len(narrow)}}}{{p{{0.96\linewidth}}}}"
    lines = [_LONGTABLE_HEAD, rf"\begin{{longtable}}{{{alignment}}}", r"\toprule"]
    lines += [line(narrow), r"\midrule", r"\endhead"]
    for cells, below in zip(table.text[narrow].to_numpy(), table.text[wide].to_numpy(), strict=True):
        lines.append(f"{line(cells)}*" if wide else line(cells))  # no page break before the row's own lines
        for name, cell in zip(wide, below, strict=True):
            if cell != MISSING:
                font = r"\ttfamily" if name == "command" else ""
                lines.append(rf"{across}{{\raggedright\emph{{{name}:}}{font}{{}} {escape_latex(cell)}}} \\")
        if wide:
            lines.append(r"\addlinespace")
    return "\n".join([*lines, r"\bottomrule", r"\end{longtable}}", ""])


def to_tabular(table: Table, caption: str) -> str:
    """Return a tabular for a float, and define `\\lockstepcaption` as the caption.

    Where it would be wider than the text, the intervals go below their figures, then long text is wrapped,
    and then the font is smaller. A table of very many columns may remain too wide.
    """
    sides = ["r" if name in table.numeric_columns else "l" for name in table.columns]
    columns = [[[text] for text in table.text[name]] for name in table.columns]
    if _total(_column_widths(table.columns, columns)) > _TEXT_WIDTHS["footnotesize"]:
        columns = [
            [re.split(r" (?=[\[(])|(?<=,) (?=in )", text) if side == "r" else [text] for (text,) in cells]
            for side, cells in zip(sides, columns, strict=True)
        ]
    natural = _column_widths(table.columns, columns)
    font, widths = _fitted(natural, [number for number, side in enumerate(sides) if side == "l"])
    headings, body = [], []
    for name, cells, side, width, needed in zip(table.columns, columns, sides, widths, natural, strict=True):
        if width < needed:
            headings.append(_paragraph(name, width, "b"))
            body.append([_paragraph(text, width, "t") for (text,) in cells])
        else:
            headings.append(_stacked(_heading_lines(name, width), side, "b"))
            body.append([_stacked(lines, side, "t") for lines in cells])
    is_tall = widths != natural or any(len(lines) > 1 for cells in columns for lines in cells)
    rows = [" & ".join(row) + r" \\" for row in zip(*body, strict=True)]
    lines = [
        _TABULAR_HEAD,
        rf"\gdef\lockstepcaption{{\emergencystretch=3em {_breakable(one_line(caption), _LONGEST_WORD)}}}%",
        rf"{{\{font}\setlength{{\tabcolsep}}{{{_GAP / 2}em}}%",
        rf"\begin{{tabular}}{{@{{}}{''.join(sides)}@{{}}}}",
        r"\toprule",
        " & ".join(headings) + r" \\",
        r"\midrule",
        ("\n\\addlinespace[2pt]\n" if is_tall else "\n").join(rows),
        r"\bottomrule",
        r"\end{tabular}}%",
    ]
    return "\n".join(lines) + "\n"


def _ems(text: str) -> float:
    """Return about how wide a text is set, and rather too much than too little."""
    return sum(_EMS.get(char, 1.05 if _spelled(char) else 4.5) for char in text)


def _column_widths(headings: Sequence[str], columns: Sequence[Sequence[Sequence[str]]]) -> list[float]:
    """Return the width of each column's longest line, or of the longest word in its heading."""
    return [
        max(map(_ems, [*heading.split(), *(line for lines in cells for line in lines)]))
        for heading, cells in zip(headings, columns, strict=True)
    ]


def _total(widths: Sequence[float]) -> float:
    return sum(widths) + _GAP * (len(widths) - 1)


def _fitted(natural: Sequence[float], of_text: Sequence[int]) -> tuple[str, list[float]]:
    """Return the largest font at which the table fits, and its columns' widths. The widest text gives way."""
    for font, room in _TEXT_WIDTHS.items():
        widths = list(natural)
        while _total(widths) > room and any(widths[number] > _NARROWEST for number in of_text):
            widths[max(of_text, key=widths.__getitem__)] -= 0.1
        if _total(widths) <= room:
            return font, widths
    return font, widths


def _heading_lines(heading: str, width: float) -> list[str]:
    first, *words = heading.split()
    lines = [first]
    for word in words:
        if _ems(f"{lines[-1]} {word}") <= width:
            lines[-1] += f" {word}"
        else:
            lines.append(word)
    return lines


def _stacked(lines: Sequence[str], side: str, anchor: str) -> str:
    """Return a cell of one line or several. By `anchor`, its top or bottom line is level with the row."""
    text = r"\\".join(map(escape_latex, lines))
    return rf"\begin{{tabular}}[{anchor}]{{@{{}}{side}@{{}}}}{text}\end{{tabular}}" if lines[1:] else text


def _paragraph(text: str, width: float, anchor: str) -> str:
    """Return a cell that TeX wraps to that width."""
    if _ems(text) <= width:
        return escape_latex(text)
    return rf"\parbox[{anchor}]{{{width:.1f}em}}{{\raggedright\strut {_breakable(text, width)}\strut}}"


def _breakable(text: str, width: float) -> str:
    """Escape a text. A word that is wider than `width` may break after a sign, or else anywhere."""
    words = []
    for word in text.split(" "):
        parts = re.split("(?<=[_=:/,])|(?<=[a-z][.])", word) if _ems(word) > width else [word]
        pieces = [piece for part in parts for piece in (part if _ems(part) > width else [part]) if piece]
        words.append(r"\allowbreak{}".join(map(escape_latex, pieces)))
    return " ".join(words)


@lru_cache(CELLS_CACHED)
def escape_latex(text: str) -> str:
    """Escape the special characters, and part a repeated dash or comma, which would become one sign.

    XeLaTeX and LuaLaTeX get a letter that pdfLaTeX lacks as it is, and pdfLaTeX prints its code point.
    """

    def beyond_ascii(match: re.Match[str]) -> str:
        return _spelled(match[0]) or rf"\ifdefined\Umathchar {match[0]}\else(U+{ord(match[0]):04X})\fi{{}}"

    # An apostrophe in a word stays. The straight quote is often only a bitmap, which publishers refuse.
    parts = re.split("(?<=[A-Za-z])'(?=[A-Za-z])", unicodedata.normalize("NFC", text))
    escaped = re.sub("([-,])(?=\\1)", r"\1{}", "'".join(part.translate(_ESCAPES) for part in parts))
    return re.sub("[^\x00-\x7f]", beyond_ascii, escaped)


def _spelled(char: str) -> str | None:
    """Return how pdfLaTeX can set a character, or None if it cannot."""
    is_accented = char < "\u0180" and _ACCENTED.fullmatch(unicodedata.normalize("NFD", char))
    if char.isascii() or char in _SIGNS or is_accented:
        return char
    greek = _GREEK.fullmatch(unicodedata.name(char, "")) if "\u0391" <= char <= "\u03c9" else None
    if not greek:
        return None
    name = greek[1].lower() if greek[1] else greek[2].title()
    return rf"\ensuremath{{\{name.replace('amda', 'ambda')}}}"
