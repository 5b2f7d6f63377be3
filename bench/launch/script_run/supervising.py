"""The worker of a script's run. It starts the ranks that share its machine in one sandbox, and follows them.

On one machine that is all the ranks, whichever emulated hosts they are on. On a cluster each node has such a
supervisor. The first one reads all ranks' reports, and makes the run's steps and its record's fields of them.
"""

import math
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from bench import records
from bench.config.fields import to_fields
from bench.errors import BadInput, RunFailure, plural
from bench.harness.journal import joined_row
from bench.harness.reporting import Progress, RecordUpdate
from bench.harness.stopwatch import WARM_UP_STEPS
from bench.launch.deployment import Deployment
from bench.launch.processes import Explained, WorkerPipe
from bench.launch.script.launch import Launch, NeedsBuild, Relaunch, Role, Script, Seating, try_sandbox
from bench.launch.script.starting import launched
from bench.launch.script.supervisor import LaunchState, Supervisor
from bench.launch.script_run import protocol
from bench.launch.script_run.protocol import EndReport, Reports, StepReport
from bench.launch.spec import ScriptSpec
from bench.launch.supervision import ProcessFailure, blame_exit
from bench.probe.lines.messages import RANKS
from bench.probe.mailbox import Mailbox
from bench.probe.sandbox.in_script import REACHABLE_VARIABLE
from bench.records import Basis, Cause, ScriptLoop, Status, StepRow, Straggler, Verdict
from bench.report.speed import write_trace
from bench.system.processes import Deadline
from bench.system.scratch import scratch_folder

_POLL_SECONDS = 0.1  # seldom, since the ranks may need every core
_SECONDS_TO_LEAVE = 10
# By so much a rank's passes must need longer than the quickest's, in a step. Less may be only noise.
_LEAST_RATIO, _LEAST_SECONDS = 1.75, 0.01
_REFUSAL = re.compile(r"bench\.errors\.(?:BadInput|Inapplicable): (.*)")
# A message in the launcher's scratch folder: what earlier launches have shown that the script needs.
_LEARNT = "learnt"


def supervise(spec: ScriptSpec, deployment: Deployment, folder: Path, rank: int, send: WorkerPipe) -> None:
    """Launch and follow the ranks from `rank` on. Only the first supervisor uses `folder`."""
    kept = Mailbox(deployment.scratch)
    with scratch_folder(for_sockets=False) as scratch:
        script = _script(spec, deployment, rank, scratch)
        if kept.has(_LEARNT):
            preparations, route = kept.read(_LEARNT)
            script = replace(script, preparations=preparations, route=route)
        try:
            with launched(script, [_role(spec, deployment)], folder / records.LOGS, send.log) as launch:
                _Following(spec, deployment, launch, folder, send).run()
        except Relaunch as need:
            kept.post(_LEARNT, (script.preparations, script.route))
            raise Explained(need) from None
        except NeedsBuild as need:
            raise Explained(BadInput(protocol.why_not_timed(need.package))) from None
        except (BadInput, RunFailure) as error:
            refusal = _REFUSAL.search(error.cause) if isinstance(error, ProcessFailure) else None
            raise Explained(BadInput(refusal[1]) if refusal else error) from None


def _script(spec: ScriptSpec, deployment: Deployment, first: int, scratch: Path) -> Script:
    config = spec.config
    assert config.script
    # On one machine the script sees one node, as it would under torchrun, and so any layout suits it.
    nodes = config.ranks_per_node if spec.is_on_a_cluster else (config.world_size,)
    node = spec.worker_hosts[first] if spec.is_on_a_cluster else 0
    ranks = range(first, first + nodes[node])

    def variables(rank: int) -> dict[str, str]:
        ours = {protocol.RANK_VARIABLE: str(rank), "OMP_NUM_THREADS": str(config.threads)}
        return deployment.link_variables(rank) | ours | {"PYTHONHASHSEED": str(config.seed)}

    seating = Seating(nodes, node, _store_address(deployment), variables, partial(_enter, spec, deployment))
    devices = spec.devices
    if not devices.simulation:
        devices = replace(devices, gpus=list(dict.fromkeys(devices.gpus[ranks.start : ranks.stop])))
    preparations = try_sandbox(scratch, config.network, in_place=False) if spec.is_sandboxed else None
    return Script(
        command=config.script,
        ranks=len(ranks),
        devices=devices,
        timeout=config.timeout,
        allows_network=config.network,
        preparations=preparations,
        scratch=scratch,
        insists_on_ranks=True,
        seating=seating,
    )


def _enter(spec: ScriptSpec, deployment: Deployment, rank: int) -> None:
    """In a rank's process: move to its emulated host, or to the cores that the cluster has given it."""
    if deployment.network:
        deployment.network.enter(spec.worker_hosts[rank])
    if spec.is_on_a_cluster:
        os.sched_setaffinity(0, spec.placement.machines[rank].cores)


def _store_address(deployment: Deployment) -> tuple[str, int] | None:
    return (deployment.addresses[0], deployment.store_port) if deployment.store_port else None


def _role(spec: ScriptSpec, deployment: Deployment) -> Role:
    settings = {
        "config": to_fields(spec.config),
        "nodes": len(spec.config.ranks_per_node) if spec.is_on_a_cluster else 1,
        "store": _store_address(deployment),
        "side_interface": deployment.side_interface,
        "time_scale": spec.time_scale,
        "pace_changes": msgspec.to_builtins(spec.pace_changes),
        "records_pace": spec.records_pace,
    }
    is_fenced = spec.is_on_a_cluster and spec.is_sandboxed and not spec.config.network
    variables = {REACHABLE_VARIABLE: " ".join(deployment.addresses)} if is_fenced else {}
    files = {protocol.OPTIONS: spec.engine_config, protocol.PACE: spec.pace}
    return Role(RANKS, protocol.LISTENER, settings, variables=variables, files=files)


class _Following:
    """Follows one launch until all ranks of the run have made their last report."""

    def __init__(
        self, spec: ScriptSpec, deployment: Deployment, launch: Launch, folder: Path, send: WorkerPipe
    ) -> None:
        seating = launch.script.seating
        assert seating
        self._spec, self._launch, self._folder, self._send = spec, launch, folder, send
        self._is_first, self._nodes = seating.node == 0, len(seating.ranks_per_node)
        self._notes: dict[str, None] = {}
        self._supervisor = Supervisor(launch, self._notes.setdefault)
        listener = deployment.store_descriptor if self._is_first else None
        self._store = protocol.open_store(launch.mailbox.folder, seating.master, listener)
        ranks = range(spec.config.world_size)
        self._reports = [Reports(self._store, rank) for rank in ranks]
        self._steps: list[list[StepReport]] = [[] for _ in ranks]
        self._ends: dict[int, EndReport] = {}
        self._rows: list[StepRow] = []

    def run(self) -> None:
        supervisor, steps = self._supervisor, len(self._spec.steps)
        while True:
            supervisor.look()
            self._read()
            # A script that ends by itself must also end well.
            if len(self._ends) == len(self._steps) and (len(self._rows) == steps or supervisor.has_exited):
                break
            self._raise_unless_running(supervisor.state(steps))
            self._send()
            self._launch.processes.poll(_POLL_SECONDS)
        self._store.add("left", 1)
        if self._is_first:
            self._send(RecordUpdate(self._fields()))
            self._keep_files()
            deadline = Deadline(_SECONDS_TO_LEAVE)  # the store ends with this process
            while self._store.add("left", 0) < self._nodes and not deadline.has_passed():
                supervisor.wait()

    def _raise_unless_running(self, state: LaunchState) -> None:
        supervisor = self._supervisor
        own = self._launch.script.own_ranks
        if state == LaunchState.EXITED and not all(rank in self._ends for rank in own):
            supervisor.show_log(supervisor.ranks[0])
            raise RunFailure(
                "the script ended before a torch optimizer had made a step. Give it the arguments with which "
                "it trains."
            )
        if state == LaunchState.MISMATCHED:
            failed = [replace(s, error=supervisor.error_of(s)) for s in supervisor.ranks if s.exitcode]
            supervisor.show_log(failed[0])
            raise blame_exit(failed, self._launch.logs)

    def _read(self) -> None:
        """Take the new reports, and make a row of each step that all ranks have now reported."""
        for rank, reports in enumerate(self._reports):
            for report in reports.unread():
                self._supervisor.restart_clock()
                if isinstance(report, EndReport):
                    self._ends[rank] = report
                else:
                    self._steps[rank].append(report)
        indices = range(len(self._rows), min(map(len, self._steps)))
        rows = [_row(index, [of_rank[index] for of_rank in self._steps]) for index in indices]
        self._rows += rows
        if rows and self._is_first:
            records.append_steps(self._folder, rows)
            self._send(Progress(rows[-1], len(self._rows) / len(self._spec.steps)))

    def _fields(self) -> dict[str, Any]:
        """Return the record's fields that the ranks' last reports give."""
        spec, ends = self._spec, [self._ends[rank] for rank in sorted(self._ends)]
        first, outcome = ends[0], ends[0].outcome
        are_finite = all(end.are_finite for end in ends) and all(math.isfinite(r.loss) for r in self._rows)
        memory = [end.memory for end in ends if end.memory]
        sent = [end.bytes_sent for end in ends if end.bytes_sent is not None]
        basis = Basis(
            steps_replayed=0,
            steps_watched=outcome.steps_checked,
            worst_share_of_bound=None,
            gradient_error=outcome.gradient_error,
            bytes_sent=sum(sent) if len(sent) == len(ends) and spec.placement.transport == "gloo" else None,
            bytes_needed=_gradients_to_send(spec, first.loop) * first.gradient_bytes,
            excused=list(map(Cause, outcome.excused)),
        )
        notes = [*first.notes, *self._notes]
        if len(self._rows) < len(spec.steps):
            notes.append(f"The script ended by itself, after {plural(len(self._rows), 'step')}.")
        if first.device == "cpu" and spec.placement.gpus:
            notes.append("The script trained on the CPU, though it was given GPUs.")
        straggler = _hidden_straggler(spec, ends, self._rows)
        if straggler:
            change = f"{{step:0,rank:{straggler.rank},times:{straggler.ratio:.3g}}}"
            notes.append(
                f"The pace gives all ranks' passes the same time, so the figures leave out that rank "
                f"{straggler.rank}'s take longer. To count that, add 'pace_changes=[{change}]'."
            )
        return {
            "straggler": straggler,
            "status": Status.OK if are_finite else Status.DIVERGED,
            "verdict": outcome.verdict if are_finite or outcome.finding else Verdict.UNCHECKED,
            "finding": outcome.finding,
            "basis": basis,
            "notes": notes,
            "loop": first.loop,
            "weights_sha256": first.weights_sha256,
            "memory": [held for held, _ in memory] if len(memory) == len(ends) else [],
            "memory_needed": memory[0][1] if len(memory) == len(ends) else None,
            "peak_memory_bytes": max(end.peak_memory_bytes for end in ends),
            "cross_barrier": first.cross_barrier,
            "timeline": first.timeline,
            "facts": {"device": "cpu", "gpus": [], "transport": "gloo"} if first.device == "cpu" else {},
        }

    def _keep_files(self) -> None:
        write_trace(self._folder / records.TRACE, [self._ends[rank].trace for rank in sorted(self._ends)])
        if self._launch.mailbox.has(records.PROFILE):
            shutil.copyfile(self._launch.mailbox.folder / records.PROFILE, self._folder / records.PROFILE)


def _row(index: int, ranks: Sequence[StepReport]) -> StepRow:
    is_checked = any(rank.is_checked for rank in ranks)
    is_timed = index >= WARM_UP_STEPS and all(rank.is_usual for rank in ranks) and not is_checked
    known = {"step": index, "epoch": ranks[0].epoch, "lr": ranks[0].lr, "noise_scale": None}
    known |= {"samples": sum(r.samples for r in ranks), "timed": int(is_timed), "checked": int(is_checked)}
    return joined_row(known, [rank.measured for rank in ranks])


def _hidden_straggler(
    spec: ScriptSpec, ends: Sequence[EndReport], rows: Sequence[StepRow]
) -> Straggler | None:
    """Return a paced rank whose passes really need far longer than the others', and so fit its pace too."""
    needs = [end.seconds_per_sample or 0 for end in ends]
    if not (min(needs) and rows) or spec.pace_changes:
        return None
    rank, longer = needs.index(max(needs)), (max(needs) - min(needs)) * rows[-1].samples / len(ends)
    if max(needs) < _LEAST_RATIO * min(needs) or longer < _LEAST_SECONDS:
        return None
    return Straggler(rank, spec.hosts[spec.worker_hosts[rank]], max(needs) / min(needs))


def _gradients_to_send(spec: ScriptSpec, loop: ScriptLoop) -> float:
    """Return how many whole gradients all ranks must send in a step, or 0 if that is not known."""
    is_known = loop.strategy not in ("FSDP", "DeepSpeed") and loop.models == 1
    return spec.backend.traffic(spec.config.ranks_per_node) if is_known else 0
