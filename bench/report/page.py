"""One page that holds every table and plot, and needs no other file."""

import base64
from collections.abc import Mapping
from pathlib import Path

import jinja2

from bench.report.plots import MOST_PANELS
from bench.report.sections import TITLES
from bench.report.table import Table, one_line

MOST_CHECK_PLOTS = 100
# The page shows these in parts, each under its own check.
_BY_CHECK = ("check_notes", "check_tensors")


def render_page(tables: Mapping[str, Table], images: Mapping[str, bytes], runs: int) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    source = Path(__file__).with_suffix(".html").read_text("utf-8")
    template = environment.from_string(source, {"zip": zip, "one_line": one_line})
    encoded = {name: base64.b64encode(image).decode() for name, image in images.items()}
    return template.render(
        tables={name: table for name, table in tables.items() if name not in _BY_CHECK},
        by_check={name: tables[name].split_by("check") if name in tables else {} for name in _BY_CHECK},
        titles=TITLES,
        images=encoded,
        runs=runs,
        most_panels=MOST_PANELS,
        most_check_plots=MOST_CHECK_PLOTS,
    )
