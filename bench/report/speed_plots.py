"""Efficiency, bandwidth, and the split of a step."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bench.errors import as_typed
from bench.records import PHASES, Verdict
from bench.report.bandwidth import Bandwidth
from bench.report.efficiency import Efficiency
from bench.report.plots import (
    MOST_LEGEND_ENTRIES,
    MOST_PANELS,
    colour_of,
    distinctions,
    figure_at,
    names_of,
    plain_ticks,
    short,
)
from bench.report.runs import Launches, Run, grouped

_MARKERS = "os^DvP"


def _title(run: Run, with_size: bool = True) -> str:
    link = f", {as_typed(run['link'])}" if run["link"] else ""
    delay = f", {run['link_delay']}" if run["link_delay"] else ""
    size = f" of {run['model.mb']:g} MB" if with_size and run["model.mb"] else ""
    return f"{short(run['model'])}{size}{short(link + delay)[1:]}\n({run.origin})"


def _told_apart(titles: Sequence[str], runs: Sequence[Run]) -> list[str]:
    """Titles that are alike get a line with what differs between their runs."""
    found = list(titles)
    for alike in grouped(range(len(titles)), titles.__getitem__):
        apart = distinctions([runs[number] for number in alike], "backend", "nodes", "label")
        for number, own in zip(alike, apart, strict=True):
            found[number] += f"\n{short(' '.join(own), 48)}" * bool(own)
    return found


def _weight(variants: Sequence[Launches]) -> tuple[int, int, int]:
    """Where not all panels fit, speeds with an interval come first, then those that mean something."""
    usable = [own for own in variants if not own.obstacle]
    return sum(len(own.runs) > 1 for own in usable), len(usable), len(variants)


def _ranks(run: Run) -> str:
    return f"{run.record.world_size} rank{'s' * (run.record.world_size > 1)}"


def _panels(figure: Any, count: int) -> list[Any]:
    every = list(figure.subplots(-(-count // 2), min(count, 2), squeeze=False).flat)
    for axes in every[count:]:
        axes.remove()
    return every[:count]


def _size(panels: int, height: float = 4.4) -> tuple[float, float]:
    return 11 if panels > 1 else 8, height * -(-panels // 2)


def _styles(runs: Sequence[Run]) -> list[dict[str, object]]:
    """Several ranks a node are squares, a backend's further lines get other markers, and lossy is hollow."""
    kinds = [(run["backend"], max(run.config.ranks_per_node) > 1) for run in runs]
    return [
        {
            "color": colour_of(run["backend"]),
            "marker": _MARKERS[(2 * kinds[:number].count(kind) + kind[1]) % len(_MARKERS)],
            "fillstyle": "none" if run.record.verdict == Verdict.APPROXIMATE else "full",
        }
        for number, (run, kind) in enumerate(zip(runs, kinds, strict=True))
    ]


def _legend_below(axes: Any) -> None:
    axes.legend(fontsize="small", ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.16), frameon=False)


def efficiency_curves(found: Sequence[Efficiency], path: Path) -> None:
    def network(own: Efficiency) -> tuple[int, str]:
        return id(own.baseline), repr([own.variant.first["link"], own.variant.first["link_delay"]])

    panels = grouped(found, network)
    panels.sort(key=lambda panel: _weight([own.variant for own in panel]), reverse=True)
    del panels[MOST_PANELS:]
    titles = _told_apart(
        [f"{own.kind} scaling:{_title(own.variant.first)}" for own, *_ in panels],
        [own.variant.first for own, *_ in panels],
    )
    with figure_at(path, *_size(len(panels), 5)) as figure:
        for axes, panel, title in zip(_panels(figure, len(panels)), panels, titles, strict=True):
            axes.axhline(1, color="0.4", linewidth=0.8, label=" ideal")
            lines = grouped(panel, lambda own: own.variant.first.work_but("nodes", "backend.settings"))
            lines = lines[:MOST_LEGEND_ENTRIES]
            firsts = [line[0].variant.first for line in lines]
            names = names_of(firsts, "nodes", "nproc_per_node")
            for number, (line, name, style) in enumerate(zip(lines, names, _styles(firsts), strict=True)):
                line.sort(key=lambda own: own.variant.first.record.world_size)
                run, values = line[0].variant.first, [own.value for own in line if own.value]
                each = max(run.config.ranks_per_node)
                apart = 1 + 0.016 * (number - len(lines) / 2)  # or equal figures would hide each other
                axes.errorbar(
                    [own.variant.first.record.world_size * apart for own in line],
                    [value.median for value in values],
                    [[v.median - v.low for v in values], [v.high - v.median for v in values]],
                    label=name + f", {each} a node" * (each != 1) + _doubt(line[0].variant),
                    **style,
                )
            ticks = sorted({own.variant.first.record.world_size for own in panel})
            axes.set(xscale="log", xlabel="ranks", ylabel="efficiency", title=title)
            axes.set(
                xticks=ticks,
                xlim=(ticks[0] / 1.15, ticks[-1] * 1.15),
                ylim=(0, max(1.05, axes.get_ylim()[1])),
            )
            plain_ticks(axes.xaxis)
            _legend_below(axes)


def _doubt(variant: Launches) -> str:
    verdict = variant.first.record.verdict
    return f" ({verdict})" * (verdict in (Verdict.APPROXIMATE, Verdict.UNCHECKED))


def bandwidth_curves(found: Sequence[Bandwidth], path: Path) -> None:
    panels = grouped(found, lambda own: own.variant.first.work_but("backend", "model.mb", "steps", "servers"))
    panels = sorted(panels, key=len, reverse=True)[:MOST_PANELS]
    heads = [panel[0].variant.first for panel in panels]
    titles = _told_apart([f"{_ranks(run)}:{_title(run, with_size=False)}" for run in heads], heads)
    with figure_at(path, *_size(len(panels), 5)) as figure:
        for axes, panel, title in zip(_panels(figure, len(panels)), panels, titles, strict=True):
            panel.sort(key=lambda own: own.variant.first["model.mb"])
            lines = grouped(panel, lambda own: own.variant.first.work_but("model.mb", "steps"))
            lines = lines[:MOST_LEGEND_ENTRIES]
            firsts = [line[0].variant.first for line in lines]
            names = names_of(firsts, "model.mb", "steps")
            for line, run, name, style in zip(lines, firsts, names, _styles(firsts), strict=True):
                axes.plot(
                    [1e6 * own.variant.first["model.mb"] for own in line],
                    [own.busbw for own in line],
                    label=name + f", {run.hosts} hosts" * (run.hosts > 1) + _doubt(line[0].variant),
                    **style,
                )
            axes.set(xscale="log", xlabel="message size", ylabel="bus bandwidth, MB/s", ylim=0, title=title)
            plain_ticks(axes.xaxis, "B")
            _legend_below(axes)


def _caution(variant: Launches) -> str:
    return f"\n({variant.obstacle})" * (variant.obstacle not in ("", "different"))


def step_splits(panels: Sequence[Sequence[Launches]], path: Path) -> None:
    """The exposed exchange is in the backend's colour, and the compute in greys."""
    from matplotlib.patches import Patch

    greys = dict(
        zip(("data", "forward", "backward", "optimizer"), ("0.9", "0.75", "0.58", "0.35"), strict=True)
    )
    panels = [
        panel[:MOST_LEGEND_ENTRIES] for panel in sorted(panels, key=_weight, reverse=True)[:MOST_PANELS]
    ]
    heads = [panel[0].first for panel in panels]
    titles = _told_apart([f"{_ranks(run)}:{_title(run)}" for run in heads], heads)
    with figure_at(path, *_size(len(panels), 1.7 + 0.36 * max(map(len, panels)))) as figure:
        for axes, panel, title in zip(_panels(figure, len(panels)), panels, titles, strict=True):
            firsts, left = [variant.first for variant in panel], pd.Series([0.0] * len(panel))
            for phase in (*greys, PHASES[3]):
                widths = pd.Series([1000 * variant.phases[phase] for variant in panel])
                axes.barh(
                    left.index,
                    widths,
                    left=left,
                    color=greys.get(phase) or [colour_of(r["backend"]) for r in firsts],
                )
                left += widths
            names = zip(names_of(firsts), panel, strict=True)
            axes.set_yticks(
                left.index, [f"{name}: {own.verdict}{_caution(own)}" for name, own in names], fontsize="small"
            )
            axes.set(xlabel="ms", ylim=(len(panel) - 0.5, -0.5))
            axes.set_title(title, fontsize="medium")
            axes.grid(False, axis="y")
        handles = [Patch(color=grey, label=phase) for phase, grey in greys.items()]
        handles.append(Patch(color="C0", label="exposed exchange, in the backend's colour"))
        figure.legend(handles=handles, loc="outside upper center", ncols=5, fontsize="small")
