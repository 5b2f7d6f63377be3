"""Which columns a paper's table shows, and its three files.

The user picks the columns. Whatever they pick, the table also shows what tells its rows apart, names any
verdict that is no pass, and says where its times come from. What all rows share goes into the caption.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from string import ascii_lowercase
from typing import Any

from bench.config.fields import DEFAULTS
from bench.config.target import LINK_KEYS
from bench.errors import BadInput, as_typed, did_you_mean, listed, near, plural
from bench.records import Verdict
from bench.report.latex import to_tabular
from bench.report.paper.rows import TIMED, Configs, PaperRow, TimesToAccuracy
from bench.report.runs import doubts_in, group_by
from bench.report.sections import Sections
from bench.report.statistics import Estimate
from bench.report.table import Format, Table, escape_markdown, to_csv, to_markdown

_KEYS = {key.removesuffix(".name"): key for key in DEFAULTS}  # by the name that a user types
# Other columns tell these keys, or they bear on no figure. They show only if two rows would look alike.
_LAST_RESORT = (
    *("seed", "label", "backend", "model.name", "model.factory", "dataset.name", "dataset.factory"),
    *(*LINK_KEYS, "paced", "time_scale", "target_accuracy", "check", "test_every", "record_samples"),
)
_MOST_KEY_COLUMNS = 2  # more than these that nobody picked share the column `settings`
Columns = dict[str, list[Any]]


def paper_files(sections: Sections, names: Sequence[str] = ()) -> dict[str, str]:
    """Return the text of each file by its name, with the columns of these names or else the usual ones."""
    if not sections.found.runs:
        if names:
            raise BadInput("--columns picks from a table of runs, and these folders hold none. Leave it out.")
        return {}
    paper = PaperTable(sections, names)
    printed = paper.for_people()
    return {
        "table.tex": to_tabular(printed, paper.caption),
        "table.md": f"{to_markdown(printed)}\n{escape_markdown(paper.caption)}\n",
        "table.csv": to_csv(paper.for_programs()),
    }


class PaperTable:
    """The chosen columns of a report's rows, and their caption."""

    def __init__(self, sections: Sections, names: Sequence[str] = ()) -> None:
        found = sections.convergences
        self._source = TimesToAccuracy(found) if found else Configs(sections.found.runs)
        self._rows = rows = self._source.rows
        # Missing seconds keep their column, so that the caption says why they are missing.
        usual = (
            n for n in self._source.usual if n == "seconds" or any(c is not None for c in self._cells(n))
        )
        picked = dict(map(self._column, names)) if names else {name: self._cells(name) for name in usual}
        self._is_timed = bool(picked.keys() & set(TIMED))
        caveats = [row.caveat if self._is_timed and "caution" not in picked else "" for row in rows]
        # One that all rows share needs no mark. A number in brackets would look like a citation.
        kinds = list(dict.fromkeys(filter(None, caveats)))
        self._marks = {
            text: f"({ascii_lowercase[n % 26] * (1 + n // 26)})" if _varies(caveats) else ""
            for n, text in enumerate(kinds)
        }
        self._caveats = caveats
        self._columns = self._completed(picked, [sections.machine_of(row.timed_by) for row in rows])

    def for_people(self) -> Table:
        """Return the table with headings that label emulated figures, and with marks for the caveats."""
        origins = set(self._cells("origin"))
        label = _what_stood_in(origins.pop()) if len(origins) == 1 else ""
        headings = {name: f"{name} ({label})" if label and name in TIMED else name for name in self._columns}
        formats: dict[str, Format] = {headings.get(k, k): how for k, how in self._source.formats.items()}
        if "accuracy" in headings:
            headings["accuracy"], formats["accuracy (%)"] = "accuracy (%)", _in_percent
        columns = {headings[name]: cells for name, cells in self._columns.items()}
        if any(self._marks.values()):
            marks = (self._marks.get(caveat, "") for caveat in self._caveats)
            columns["method"] = [f"{a} {b}".strip() for a, b in zip(columns["method"], marks, strict=True)]
        return _table(columns, formats)

    def for_programs(self) -> Table:
        """Return the table for CSV, which has no caption, and so ends with columns for what that says."""
        names = ["target"] * ("target" in self._rows[0].cells) + ["origin"] * self._is_timed
        more = {name: self._cells(name) for name in names}
        if any(self._caveats):
            more["caution"] = [caveat or None for caveat in self._caveats]
        return _table(self._columns | more, {})

    @property
    def caption(self) -> str:
        runs = [row.runs[0] for row in self._rows]
        facts = [{run.task for run in runs}, {plural(run.ranks, "rank") for run in runs}]
        facts += [] if "link" in self._columns else [set(self._cells("link"))]
        shared = ", ".join(alike.pop() for alike in facts if len(alike) == 1)
        sentences = [
            f"{self._source.subject}{shared and ': '}{shared}.",
            *self._source.explain(self._columns),
        ]
        if self._is_timed:
            sentences += _on_origins(self._cells("origin"))
        lossy = dict.fromkeys(row.cells["method"] for row in self._rows if row.runs[0].is_lossy)
        if lossy and "verdict" not in self._columns:
            sentences.append(f"Lossy by design: {listed(lossy)}.")
        if any(Verdict.DIFFERENT in verdict for verdict in self._cells("verdict")):
            sentences.append("A run that is different failed Lockstep's checks of its method.")
        sentences += [f"{mark or 'In every row:'} {caveat}." for caveat, mark in self._marks.items()]
        return " ".join(sentences)

    def _cells(self, column: str) -> list[Any]:
        return [row.cells.get(column) for row in self._rows]

    def _column(self, name: str) -> tuple[str, list[Any]]:
        """Return the heading and the cells of the column that a user has named."""
        own = {_easy_to_type(column): column for column in self._rows[0].cells}
        if _easy_to_type(name) in own:
            return own[_easy_to_type(name)], self._cells(own[_easy_to_type(name)])
        key = _KEYS.get(name.removesuffix("="))
        if not key:
            raise BadInput(
                f"--columns: there is no column {name or 'without a name'}."
                f"{did_you_mean(near(name, [*own, *_KEYS]))} Use any of {', '.join(own)}, or a config key "
                "such as lr or backend.ratio."
            )
        return self._heading_of(key), [_cell(row.values_of(key)) for row in self._rows]

    def _heading_of(self, key: str) -> str:
        """Return a key's heading. One that has the name of a figure, as `steps` has, ends in `=`."""
        name = key.removesuffix(".name")
        return f"{name}=" if name in self._rows[0].cells else name

    def _completed(self, picked: Columns, machines: Sequence[int]) -> Columns:
        """Return the picked columns, with those added that tell the rows apart or qualify their figures."""
        rows = self._rows
        context: Columns = {
            **{name: self._cells(name) for name in ("model", "dataset", "link", "target", "seeds")},
            "origin": self._cells("origin") if self._is_timed else [],
        }
        if _varies(row.timed_by.machine | {"launcher": None} for row in rows):
            context["machine"] = list(machines)
        added = {name: cells for name, cells in context.items() if _varies(cells) and name not in picked}
        keys = [key for key in rows[0].runs[0].fields if self._heading_of(key) not in picked]
        telling = [key for key in keys if not {key, key.partition(".")[0]} & set(_LAST_RESORT)]
        added |= self._key_columns([key for key in telling if self._is_untold(key)])

        naming = [
            n for n in picked if n in (*context, "method", "label", "backend") or n not in rows[0].cells
        ]
        methods = [self._method(row, "verdict" in picked) for row in rows]
        is_marked = methods != self._cells("method") or any(self._marks.values())
        is_spelled_out = {"backend", "label"} & picked.keys() and not _parts(
            methods, [picked[n] for n in naming]
        )
        if "method" in picked:
            picked = picked | {"method": methods}
        elif is_marked or (_varies(methods) and not is_spelled_out):
            picked, naming = {"method": methods} | picked, ["method", *naming]

        for name, cells in self._last_resorts(keys, machines):
            if _parts(cells, [*(picked[n] for n in naming), *added.values()]):
                added[name] = cells
        # They stand before the first figure.
        place = next((n for n, name in enumerate(picked) if name not in naming), len(picked))
        columns = list(picked.items())
        return dict([*columns[:place], *added.items(), *columns[place:]])

    def _is_untold(self, key: str) -> bool:
        """Return whether the rows differ in a key, and their methods' names do not all give its value."""
        is_named = all(f" {key.removesuffix('.name')}=" in method for method in self._cells("method"))
        return _varies(row.values_of(key) for row in self._rows) and not is_named

    def _key_columns(self, keys: Sequence[str]) -> Columns:
        columns = {self._heading_of(k): _without_folders([r.values_of(k) for r in self._rows]) for k in keys}
        if len(keys) <= _MOST_KEY_COLUMNS:
            return columns
        settings = (
            " ".join(
                f"{name.removesuffix('=')}={cells[number]}"
                for key, (name, cells) in zip(keys, columns.items(), strict=True)
                if row.values_of(key) != [DEFAULTS[key]]
            )
            for number, row in enumerate(self._rows)
        )
        return {"settings": [text or None for text in settings]}

    def _last_resorts(self, keys: Sequence[str], machines: Sequence[int]) -> Iterator[tuple[str, list[Any]]]:
        """Yield all else in which two rows may differ. What only a hash identifies is numbered."""
        yield "origin", self._cells("origin")
        for key in keys:
            if key != "seed":
                yield from self._key_columns([key]).items()
        inputs = [row.timed_by.inputs | row.runs[0].inputs for row in self._rows]
        for key in dict.fromkeys(key for one in inputs for key in one):
            yield f"{key.removesuffix('.sha256')} version", _numbered([one.get(key) for one in inputs])
        yield "machine", list(machines)
        yield "row", list(range(1, len(self._rows) + 1))

    @staticmethod
    def _method(row: PaperRow, has_verdict: bool) -> str:
        """Return the method's name, and any verdict that is no pass unless the verdict has its own column."""
        doubts = doubts_in(row.cells["verdict"])
        return str(row.cells["method"]) + (f" ({', '.join(doubts)})" if doubts and not has_verdict else "")


def _easy_to_type(heading: str) -> str:
    """Return a column's name in a shell: `step_ms` for "step ms", and `samples_per_s` for "samples/s"."""
    return re.sub("[ -]", "_", heading.lower().replace("/", " per "))


def _table(columns: Columns, formats: dict[str, Format]) -> Table:
    return Table(
        (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)), formats
    )


def _cell(values: Sequence[Any]) -> Any:
    """Return a config key's cell: a number if it is one, and else as it would be typed."""
    if values in ([], [None]):
        return None
    is_number = len(values) == 1 and type(values[0]) in (int, float)
    return values[0] if is_number else ", ".join(map(as_typed, values))


def _without_folders(values: Sequence[Sequence[Any]]) -> list[Any]:
    """Return a key's cells with any paths cut to their files, and numbered if only the folders differ."""
    cells = list(map(_cell, values))
    short = [re.sub(r"[^\s=,:\[{]*/", "", cell) if isinstance(cell, str) else cell for cell in cells]
    if len(set(short)) == len(set(cells)):
        return short
    return [f"{text} ({number})" for text, number in zip(short, _numbered(cells), strict=True)]


def _numbered(values: Sequence[Any]) -> list[int]:
    numbers: dict[str, int] = {}
    return [numbers.setdefault(repr(value), len(numbers) + 1) for value in values]


def _varies(values: Iterable[Any]) -> bool:
    return len(set(map(repr, values))) > 1


def _parts(cells: Sequence[Any], columns: Sequence[Sequence[Any]]) -> bool:
    """Return whether the cells tell apart any two rows that are alike in all of these columns."""
    alike = group_by(range(len(cells)), lambda row: repr([column[row] for column in columns]))
    return any(_varies(cells[row] for row in rows) for rows in alike)


def _in_percent(share: Estimate) -> str:
    return format(Estimate(100 * share.median, 100 * share.low, 100 * share.high, share.confidence), ".2f")


def _what_stood_in(origin: str) -> str:
    """Return the word for times that no real hardware gave, or "" if it did."""
    return next((word for word in ("simulated", "emulated", "paced") if word in origin), "")


def _on_origins(origins: Sequence[str]) -> Iterator[str]:
    meanings = {
        "emulated": "emulated on one machine, not measured on a cluster",
        "local": "local, with all ranks on one machine",
        "measured": "measured on real hosts",
        "simulated": "from simulated GPUs",
    }
    found = [text for word, text in meanings.items() if any(word in origin for origin in origins)]
    yield f"Times are{', as each row says,' * _varies(origins)} {'; '.join(found)}."
    if any("paced" in origin for origin in origins):
        yield "A paced run waits in place of computing."
