"""What all plots share: the figure, a backend's colour, and names that fit."""

import colorsys
import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench.errors import as_typed
from bench.report.runs import Run, group_by, varying_keys
from bench.report.table import one_line

# In the order of seaborn's colour-blind palette.
_BACKENDS = "ddp allreduce byteps byteps_optimizer byteps_ddp ddp_fp16 bucketed serial ddp_powersgd".split()  # noqa: SIM905
# That has only ten. These are Paul Tol's indigo, olive and wine.
_SHARDED = {"fsdp": "#332288", "zero": "#999933", "deepspeed": "#882255"}
# For the user's own: the palette's last colour, black, and Paul Tol's purple, green and rose.
_FOR_OWN = (f"C{len(_BACKENDS)}", "#000000", "#aa4499", "#117733", "#cc6677")
_own_backends: dict[str, int] = {}
MOST_LEGEND_ENTRIES = 20
MOST_PANELS = 6
DASHES = ("-", "--", "-.", ":")
LEGEND_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "frameon": False}


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Any]:
    # Imported late: workers are forked from this process, and would each count these 60 MB as theirs.
    import seaborn as sns
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A user's label is text, even with two dollar signs in it.
    with (
        rc_context(sns.axes_style("whitegrid") | {"text.parse_math": False}),
        sns.color_palette("colorblind"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=110)


def with_palette(plot: Path, kind: str = "PNG") -> bytes:
    """In 256 colours. That takes a third of the bytes as a PNG, and a fifth as a WebP."""
    from PIL import Image

    with Image.open(plot) as image, io.BytesIO() as content:
        fewer = image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
        # White has been averaged with the shades near it.
        fewer.putpalette([255 if level > 250 else level for level in fewer.getpalette() or ()])
        fewer.save(content, kind, lossless=True)
        return content.getvalue()


def plain_ticks(axis: Any, unit: str = "") -> None:
    """For a log axis, whose own labels are mathematics, which `saved_figure` turns off."""
    from matplotlib.ticker import EngFormatter, NullFormatter

    axis.set_major_formatter(EngFormatter(unit) if unit else "{x:g}")
    axis.set_minor_formatter(NullFormatter())


def colour_of(backend: str) -> str:
    """The user's own backend gets the next free colour when it is first drawn, and keeps it."""
    if backend in _BACKENDS:
        return f"C{_BACKENDS.index(backend)}"
    if backend in _SHARDED:
        return _SHARDED[backend]
    number = _own_backends.setdefault(backend, len(_own_backends))
    if number < len(_FOR_OWN):
        return _FOR_OWN[number]
    # Steps of the golden ratio never come back to a hue.
    levels = colorsys.hls_to_rgb(number * 0.618 % 1, 0.4, 0.7)
    return "#" + "".join(f"{round(255 * level):02x}" for level in levels)


def shorten(text: str, longest: int = 60) -> str:
    """With a space in front, since a legend hides a name that begins with an underscore."""
    return " " + one_line(text if len(text) <= longest else text[: longest - 1] + "…")


def wrapped(text: str, width: int) -> str:
    """A title, on three lines at most."""
    return textwrap.fill(one_line(text), width, max_lines=3, placeholder=" …", break_on_hyphens=False)


def backend_order(run: Run) -> tuple[int, str]:
    """The same in every panel."""
    known = [*_BACKENDS, *_SHARDED]
    return known.index(run["backend"]) if run["backend"] in known else len(known), run.backend


def distinguishing_overrides(runs: Sequence[Run], *ignored: str) -> list[list[str]]:
    """For each run, its settings that are not the same in all. `ignored` has keys and groups."""
    keys = varying_keys([run.fields for run in runs], *ignored)
    keys = [key for key in keys if key.partition(".")[0] not in ignored]
    return [
        [f"{key.removesuffix('.name')}={as_typed(run.fields[key])}" for key in keys if run.fields.get(key)]
        for run in runs
    ]


def legend_labels(runs: Sequence[Run], *ignored: str) -> list[str]:
    """Each run's backend and label, and whatever else sets it apart from others with those."""
    names = [" ".join(filter(None, [run.backend, run["label"]])) for run in runs]
    for alike in group_by(range(len(runs)), names.__getitem__):
        differences = distinguishing_overrides([runs[number] for number in alike], *ignored)
        for number, overrides in zip(alike, differences, strict=True):
            names[number] = " ".join([names[number], *overrides])
    return list(map(shorten, names))
