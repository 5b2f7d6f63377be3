"""Time a bare script's step under `bench.parallelize` and under DDP, with a rank on each of the GPUs.

usage: python -m bench.studies.kit.parallelized KEY=VALUE ... out=FOLDER

On one GPU there is nothing to exchange, so the figures show only what each wrapper costs. It writes a
benchmark's record after each round, since the kit's time may run out.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.config.hydra_config import compose
from bench.errors import BadInput, plural
from bench.parallel.byteps.builder import ensure_built
from bench.records.benchmark import BENCHMARK, BenchmarkRecord, Figure
from bench.studies.benchmarks.launching import order_in_round, ratios
from bench.studies.kit.costs import bare_script
from bench.studies.outcome import describe_figure
from bench.system.environment import machine
from bench.system.gpus import visible_gpus

_ROUNDS = 3
_RANKS_ON_THE_CPU = 2


def main(overrides: Sequence[str]) -> None:
    config = compose(overrides)
    gpus = visible_gpus() if config.device == "cuda" else []
    if config.device == "cuda" and not gpus:
        raise BadInput("torch finds no GPU. Use device=cpu.")
    script = bare_script(config, [gpu.uuid for gpu in gpus], len(gpus) or _RANKS_ON_THE_CPU)
    about = f"A bare script's step on {plural(script.ranks, 'rank')}: under bench.parallelize, and under DDP"
    facts = machine() | {"gpus": [gpu.name for gpu in gpus]}
    seconds: dict[str, list[float]] = {backend: [] for backend in ("ddp", *_backends())}
    for number in range(_ROUNDS):
        for backend in order_in_round(list(seconds), number):
            seconds[backend].append(replace(script, backend=backend).launch()["wall_seconds"])
        figures = [Figure("the step under DDP, in seconds", seconds["ddp"], ".4f")]
        for backend in list(seconds)[1:]:
            over_ddp = ratios(seconds[backend], seconds["ddp"])
            figures.append(Figure(f"the step under {backend}, over DDP's", over_ddp, ".3f"))
        BenchmarkRecord(about, facts, figures).write(Path(config.out or "", BENCHMARK))
        print(*map(describe_figure, figures), sep="\n")


def _backends() -> list[str]:
    """Return those of `bench.parallelize` that this machine can run."""
    try:
        ensure_built()
    except BadInput as error:
        print(f"byteps is left out: {error}")
        return ["bucketed"]
    return ["bucketed", "byteps"]


if __name__ == "__main__":
    main(sys.argv[1:])
