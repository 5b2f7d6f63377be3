"""One page that holds every table and plot, and needs no other file."""

import base64
from collections.abc import Mapping
from pathlib import Path

import jinja2

from bench.report.plots import MOST_PANELS
from bench.report.sections import TITLES
from bench.report.table import Table


def render_page(tables: Mapping[str, Table], images: Mapping[str, bytes], runs: int) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_suffix(".html").read_text("utf-8"), {"zip": zip})
    encoded = {name: base64.b64encode(image).decode() for name, image in images.items()}
    return template.render(tables=tables, titles=TITLES, images=encoded, runs=runs, most_panels=MOST_PANELS)
