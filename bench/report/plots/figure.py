"""What all plots share: the one place where a figure is saved, the backends' colours, and names that fit.

matplotlib and seaborn are imported only when a figure is drawn: workers are forked from this process, and
would each count their 60 MB as theirs.
"""

import colorsys
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from bench.errors import as_typed
from bench.report.runs import Run, group_by, varying_keys
from bench.report.table import one_line

MOST_LEGEND_ENTRIES = 20
MOST_PANELS = 6
DASHES = ("-", "--", "-.", ":")
LEGEND_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "frameon": False}
# Backends are drawn in this order. The first have the colours of seaborn's colour-blind palette, and as that
# has too few, Horovod and the sharded ones have Paul Tol's red, teal, olive and wine.
_IN_THE_PALETTE = ["ddp", "allreduce", "byteps", "byteps_optimizer", "byteps_ddp", "ddp_fp16", "bucketed"]
_IN_THE_PALETTE += ["serial"]
_COLOURS = {backend: f"C{number}" for number, backend in enumerate(_IN_THE_PALETTE)}
_COLOURS |= {"horovod": "#cc3311", "fsdp": "#44aa99", "zero": "#999933", "deepspeed": "#882255"}
# The methods that send less have his purple, green and indigo.
_COLOURS |= {"ddp_powersgd": "#aa4499", "topk": "#117733", "local_sgd": "#332288"}
# For the user's own: the palette's sky blue, black, Paul Tol's rose, and last the palette's faint yellow.
_FOR_OWN = ("C9", "#000000", "#cc6677", "C8")
_own_backends: dict[str, int] = {}

# The vector formats, each with the metadata that leaves out the date, so that equal figures have equal bytes.
_UNDATED: dict[str, dict[str, None]] = {"pdf": {"CreationDate": None}, "svg": {"Date": None}}
# Publishers refuse Type 3 fonts, and 42 is TrueType. Without a salt, an SVG's identifiers are random.
_FOR_VECTORS = {"pdf.fonttype": 42, "svg.hashsalt": "lockstep"}
_wants_vectors = ContextVar("wants_vectors", default=False)


@contextmanager
def also_as_vectors() -> Iterator[None]:
    """Within this block, every figure is also saved as a PDF and an SVG file beside its PNG."""
    token = _wants_vectors.set(True)
    try:
        yield
    finally:
        _wants_vectors.reset(token)


@contextmanager
def saved_figure(path: Path, width: float, height: float, dpi: int = 110) -> Iterator[Any]:
    """Yield a matplotlib figure of that many inches in the project's style, and then save it."""
    import seaborn as sns
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A user's label is text, even with two dollar signs in it.
    style = sns.axes_style("whitegrid") | {"text.parse_math": False} | _FOR_VECTORS
    with rc_context(style), sns.color_palette("colorblind"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=dpi)
        if _wants_vectors.get():
            figure.set_layout_engine("none")  # the PNG's layout serves, which saves most of the time
            for suffix, metadata in _UNDATED.items():
                figure.savefig(path.with_suffix(f".{suffix}"), metadata=metadata)


@contextmanager
def saved_panels(path: Path, count: int, height: float = 5) -> Iterator[Any]:
    """Yield a figure whose `axes` are that many panels, in two columns, and then save it."""
    rows = math.ceil(count / 2)
    with saved_figure(path, 11 if count > 1 else 8, height * rows) as figure:
        for number in range(count):
            figure.add_subplot(rows, min(count, 2), number + 1)
        yield figure


def with_palette(plot: Path, kind: str = "PNG") -> bytes:
    """Return the image in 256 colours, which takes a third of the bytes as a PNG and a fifth as a WebP."""
    from PIL import Image

    with Image.open(plot) as image, io.BytesIO() as content:
        fewer = image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
        # White has been averaged with the shades near it.
        fewer.putpalette([255 if level > 250 else level for level in fewer.getpalette() or ()])
        fewer.save(content, kind, lossless=True)
        return content.getvalue()


def plain_ticks(axis: Any, unit: str = "") -> None:
    """Label a log axis with plain numbers. Its own labels are mathematics, which `saved_figure` turns off."""
    from matplotlib.ticker import EngFormatter, NullFormatter

    axis.set_major_formatter(EngFormatter(unit) if unit else "{x:g}")
    axis.set_minor_formatter(NullFormatter())


def colour_of(backend: str) -> str:
    """Return a backend's colour. The user's own gets the next free one when first drawn, and keeps it."""
    if backend in _COLOURS:
        return _COLOURS[backend]
    number = _own_backends.setdefault(backend, len(_own_backends))
    if number < len(_FOR_OWN):
        return _FOR_OWN[number]
    # Steps of the golden ratio never come back to a hue.
    levels = colorsys.hls_to_rgb(number * 0.618 % 1, 0.4, 0.7)
    return "#" + "".join(f"{round(255 * level):02x}" for level in levels)


def backend_order(run: Run) -> tuple[int, str]:
    """Return a sort key that gives backends the same order in every panel."""
    name = run.own_strategy or run["backend"]
    return [*_COLOURS, name].index(name), run.backend


def shorten(text: str, longest: int = 60) -> str:
    """Fit a name into a legend, with a space in front, since a legend hides one that begins with `_`."""
    return " " + one_line(text if len(text) <= longest else text[: longest - 1] + "…")


def wrapped(text: str, width: int) -> str:
    """Fit a title into three lines at most."""
    return textwrap.fill(one_line(text), width, max_lines=3, placeholder=" …", break_on_hyphens=False)


def telling_apart(runs: Sequence[Run], names: Sequence[str], *ignored: str) -> list[list[str]]:
    """Return each run's overrides that differ from those of others with its name, but for these keys."""
    keys = {}
    for alike in group_by(range(len(runs)), names.__getitem__):
        varying = varying_keys([runs[number].fields for number in alike], *ignored)
        keys[names[alike[0]]] = [key for key in varying if key.partition(".")[0] not in ignored]
    return [
        [f"{key.removesuffix('.name')}={as_typed(run[key])}" for key in keys[name] if run[key]]
        for run, name in zip(runs, names, strict=True)
    ]


def legend_labels(runs: Sequence[Run], *ignored: str) -> list[str]:
    """Return each run's backend and label, and whatever else sets it apart from others with those."""
    names = [" ".join(filter(None, [run.backend, run["label"]])) for run in runs]
    overrides = telling_apart(runs, names, *ignored)
    return [shorten(" ".join([name, *own])) for name, own in zip(names, overrides, strict=True)]
