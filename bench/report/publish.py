"""`python -m bench report`: the tables in four formats, the plots, and one page that holds them all."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from bench.errors import BadInput, Exit, listed, plural
from bench.report import drawing
from bench.report.collect import collect_runs
from bench.report.formats import escape_markdown, to_csv, to_json, to_latex, to_markdown
from bench.report.page import render_page
from bench.report.sections import TITLES, Sections, for_people
from bench.report.table import one_line
from bench.system.progress import print_stderr

PAGE = "index.html"


def report(roots: Sequence[Path], out: Path) -> Exit:
    files = [PAGE, *drawing.FILES]
    files += [f"{name}.{suffix}" for name in TITLES for suffix in ("md", "csv", "json", "tex")]
    is_a_report = (out / PAGE).is_file() and b'content="Lockstep"' in (out / PAGE).read_bytes()[:500]
    if not is_a_report and (taken := [name for name in files if (out / name).exists()]):
        raise BadInput(
            f"{out / taken[0]} is not from a report, and would be overwritten. Choose another --out."
        )
    with collect_runs(roots) as found, _staging(out) as staged:
        tables = _write(Sections(found), staged)
        for name in files:  # the page first, by which a report is known
            if (staged / name).exists():
                (staged / name).replace(out / name)
            else:
                (out / name).unlink(missing_ok=True)
    for name, why in found.unreadable.items():
        print_stderr(one_line(f"{name}: {why}"))
    for line in found.left_out:
        print_stderr(one_line(line))
    copies = f", and {found.copies:,} copies of them that are left out" if found.copies else ""
    counts = [f"{len(found.runs):,} runs"] if found.runs else []
    counts += [plural(len(found.checks), "check")] if found.checks else []
    counts += [f"{plural(len(found.predictions), 'file')} of predictions"] if found.predictions else []
    print(f"{listed(counts)}{copies}: {', '.join(tables)}. Open {out / PAGE}")
    return Exit.DONE


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """An earlier report stays until this one is whole."""
    try:
        out.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(prefix=".", dir=out) as staged:
            yield Path(staged)
    except OSError as error:
        raise BadInput(f"Cannot write to --out {out}: {error.strerror}. Choose another folder.") from error


def _write(sections: Sections, out: Path) -> list[str]:
    """Returns the names of the tables."""
    plots = drawing.draw(sections, out)
    printed = {}
    for name, table in sections.tables().items():
        printed[name] = for_people(table)
        (out / f"{name}.csv").write_text(to_csv(table), "utf-8")
        (out / f"{name}.json").write_text(to_json(table), "utf-8")
        below = _shared_settings(sections) if "settings" in table.columns else ""
        (out / f"{name}.md").write_text(to_markdown(printed[name]) + below, "utf-8")
        (out / f"{name}.tex").write_text(to_latex(printed[name]), "utf-8")
    (out / PAGE).write_text(render_page(sections, printed, plots), "utf-8")
    return list(printed)


def _shared_settings(sections: Sections) -> str:
    """What the column `settings` leaves out, as paragraphs of Markdown."""
    return "".join(
        "\n" + escape_markdown(f"All {model} runs{study and f' of {study}'} have {words}") + "\n"
        for study, model, words in sections.settings.shared()
    )
