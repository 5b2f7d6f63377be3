"""What a backend gains by sending less over each link than a ring of all ranks does.

`within_nodes` measures the gain from summing within each node first, and `wire` that from BytePS's server
hosts. Both are only runs side by side, so conf/experiment/ lists them as it does for any study.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench.records.benchmark import Figure
from bench.records.schema import Claim
from bench.report.runs import Run, by_config, group_by
from bench.report.summary import describe_setup
from bench.studies.benchmarks.launching import ratios
from bench.studies.outcome import Outcome, all_agree, outcome_of_figures

# The least speed of the first backend over the second.
_TARGETS = {("bucketed", "ddp"): 1.55, ("byteps", "allreduce"): 1.42, ("byteps", "byteps_optimizer"): 1.6}


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    figures = []
    for alike in group_by(runs, lambda run: run.key_without("backend")):
        timed = {one.first["backend"]: one for one in by_config(alike) if len(one.timed) == len(one.runs)}
        for (ours, rival), target in _TARGETS.items():
            if ours in timed and rival in timed:
                gains = ratios(timed[rival].values("step_seconds"), timed[ours].values("step_seconds"))
                what = f"{_setup(timed[ours].first)}: {ours}'s speed over {rival.replace('ddp', 'DDP')}'s"
                figures.append(Figure(what, gains, at_least=target))
    if not figures:
        return Outcome({}, [Claim("there are timed runs of a backend and of its rival", False)])
    outcome = outcome_of_figures(figures, describe_setup(runs))
    return replace(outcome, claims=[all_agree(runs), *outcome.claims])


def _setup(run: Run) -> str:
    size, nodes = f"{run['model.mb']:g} MB", run.config.ranks_per_node
    if run.further_hosts:
        return f"{size} from {run.ranks} workers, with {run.further_hosts} server hosts"
    return f"{size} from {len(nodes)} nodes of {nodes[0]} ranks"
