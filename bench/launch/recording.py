"""Composes a run's record: what is known before it starts, and what its steps show once it has ended.

The notes are composed here too. They tell the user whatever limits the meaning of the figures.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

import pandas as pd

from bench.config.fields import to_fields
from bench.errors import BadInput, listed
from bench.harness.faults.catalogue import FAULTS
from bench.launch.deployment import Deployment
from bench.launch.emulation import LEAST_SHARE_OF_RATE
from bench.launch.spec import RunSpec, Spec
from bench.parallel.rank_order import reference_order
from bench.records import CrossBarrier, Record, Resumption, Status, Verdict, WholeBatch
from bench.records.privacy import TEMPLATES, anonymize, templates, without_secrets
from bench.report import speed
from bench.report.speed import Hosts, disturbance, find_shift, find_straggler, percentiles
from bench.system import environment

_MOST_SHARE_OF_PACE = 1.1
_BEFORE_RESUMING = "Before it was resumed"


def opening_record(
    spec: Spec, deployment: Deployment, built: dict[str, Any], compared: WholeBatch | None = None
) -> Record:
    """Return the record of a run that is about to start. `built` is what the launcher's build returned."""
    config, placement = spec.config, spec.placement
    busy, cores = placement.crowding(0 if spec.timeline else config.threads)
    facts = {
        "launcher": placement.launcher,
        "machines": len({machine.id for machine in placement.machines}),
        "cpus": sorted({machine.cpu for machine in placement.machines}),
        "device": "simulated" if placement.is_simulated else placement.device,
        "gpus": [gpu.name for gpu in dict.fromkeys(placement.gpus)],
        "shared_gpus": placement.shares_gpus,
        "transport": placement.transport,
        "threads": config.threads,
        "crowded": busy > cores,
        "ranks_per_node": list(config.ranks_per_node),
        "servers": len(spec.server_hosts),
        "server_hosts": list(spec.server_hosts),
        "sends_for_each_rank": spec.backend.sends_for_each_rank and max(config.ranks_per_node) > 1,
        "sums_within_nodes": spec.backend.sums_within_nodes(config.ranks_per_node, placement.transport),
        "ordered": spec.engine_config.ordered,
        "settings": environment.settings(deployment.inherited_environment()),
        "byteps": None,
        "horovod": None,
        "code": dict(spec.code),
        **spec.facts,
    }
    exact = templates(to_fields(config))
    if exact:
        facts[TEMPLATES] = exact
    return Record(
        config=anonymize(to_fields(config)),
        environment=environment.machine() | facts | built,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        world_size=config.world_size,
        origin=spec.origin,
        time_scale=spec.time_scale,
        whole_batch=compared and dataclasses.replace(compared, reason=anonymize(compared.reason)),
        cross_barrier=CrossBarrier(False, reason=anonymize(spec.why_barrier)) if spec.why_barrier else None,
        notes=[*_caveats(spec, facts), *anonymize(_on_whole_batch(compared))],
    )


def _on_whole_batch(found: WholeBatch | None) -> list[str]:
    """Return a note if the first step is not what one pass over its batch gives, or was not compared."""
    if not (found and found.reason):
        return []
    one_pass = f"one pass over all its {found.samples:,} samples"
    if found.error is None:
        return [f"The first step was not compared with {one_pass}: {found.reason}."]
    far = f"{100 * found.error:.3g}%" if found.error < 9 else f"{100 * found.error:,.0f}%"
    return [f"The first step's gradient is {far} away from that of {one_pass}: {found.reason}."]


def _caveats(spec: Spec, facts: Mapping[str, Any]) -> Iterator[str]:
    """Yield a note for each thing in the set-up that limits what the speed or the weights say."""
    config, placement = spec.config, spec.placement
    nodes = len(set(spec.worker_hosts))
    yield from placement.notes
    operation = isinstance(spec, RunSpec) and spec.workload.architecture.nondeterministic_op
    if operation:
        yield f"{operation} has no deterministic kernel, so bits may vary, and attention's too."
    if facts["crowded"]:
        busy, cores = placement.crowding(config.threads)
        yield f"{busy} busy threads shared {cores} cores: the speed is the CPU's, not the backend's."
    if placement.shares_gpus:
        yield f"{len(placement.gpus)} ranks shared {len(facts['gpus'])} GPU(s): the speed is not a cluster's."
    if 1 < facts["machines"] < nodes:
        yield f"The {nodes} nodes were on {facts['machines']} machines, so some had no network between them."
    if facts["sends_for_each_rank"]:
        yield "This wrapper cannot sum within a node, as BytePS does on GPUs: do not rank its speed."
    senders = config.world_size if spec.backend.sends_for_each_rank else nodes
    has_order = spec.engine_config.ordered or config.reduction == "exact"
    if spec.server_hosts and senders > 2 and not (has_order or spec.is_mock):
        fix = "reduction=ordered" if spec.backend.can_order else "backend=byteps"
        without = "" if config.backend.compression == "none" else ", and without compression,"
        yield (
            "BytePS's server adds in order of arrival, so the weights differ by rounding from launch to "
            f"launch. With {fix}{without} they repeat."
        )
    if spec.backend.negotiates and config.world_size > 2 and not spec.is_mock:
        yield (
            "Horovod fuses whichever gradients are ready, which changes the order of its sums. So the "
            "weights differ by rounding from launch to launch."
        )
    for key in ("pin_memory", "tf32"):
        if getattr(config, key) and not placement.gpus:
            yield f"{key}=true had no effect: it needs a GPU."


def resumed_record(before: Record, record: Record, step: int) -> Record:
    """Return `record` as the continuation of `before` from `step` on, with notes on what has changed."""
    then, now = before.environment, record.environment
    if then["data"]["sha256"] != now["data"]["sha256"]:
        raise BadInput("The data is not what this run began with. Point data_dir at that copy.")
    notes = [note for note in before.notes if note.startswith(_BEFORE_RESUMING)]
    others = [key for key in ("torch", "cpu", "device") if then[key] != now[key]]
    others += [
        f"version of {key}" for key, sha in then.get("code", {}).items() if sha != now["code"].get(key)
    ]
    if record.config["reduction"] != "exact":
        reduction = record.config["reduction"]
        orders = {reference_order(facts["ranks_per_node"], reduction) for facts in (then, now)}
        if before.world_size != record.world_size:
            others.append("number of ranks")
        elif len(orders) > 1:
            others.append("number of ranks on a node")
        others += ["backend"] if before.config["backend"]["name"] != record.config["backend"]["name"] else []
    if step and others:
        notes.append(
            f"{_BEFORE_RESUMING} at step {step} it had another {listed(others)}, so its bits may differ from "
            "those of an uninterrupted run."
        )
    if before.finding and before.finding.step >= step:
        notes.append(f"{_BEFORE_RESUMING}, in steps that were then redone: {before.finding.message}")
    resumption = Resumption(step, record.started, before.config["backend"]["name"], before.world_size)
    return dataclasses.replace(
        record, started=before.started, resumed=[*before.resumed, resumption], notes=notes + record.notes
    )


def closing_record(
    spec: Spec,
    record: Record,
    updates: dict[str, Any],
    steps: pd.DataFrame,
    cores_of_others: float | None = None,
) -> Record:
    """Return the final record: the opening one, with the workers' `updates` and the figures of the steps.

    `cores_of_others` is how many cores other programs kept busy meanwhile, if that was measured.
    """
    fields: dict[str, Any] = updates | {"steps": len(steps)}
    fields["environment"] = record.environment | fields.pop("facts", {})  # as a script turned out to run
    if len(steps) and not spec.is_mock:
        last = steps[steps["epoch"] == steps["epoch"].iloc[-1]]
        loss = float((last["loss"] * last["samples"]).sum(skipna=False) / last["samples"].sum())
        fields["loss"] = loss if math.isfinite(loss) else None
    timed = timed_steps(spec, steps)
    if len(timed):
        seconds = float(timed["seconds"].median())
        hosts = hosts_of(spec)
        fields |= {
            "steps_timed": len(timed),
            "step_seconds": seconds,
            "samples_per_second": float(timed["samples"].median()) / seconds,
            "sustained_samples_per_second": speed.samples_over_time(record, steps, timed),
            "disturbance": disturbance(record, timed, cores_of_others),
            "phases": percentiles(timed),
            "slowest_rank": int(timed["slowest_rank"].mode()[0]),
            "straggler": find_straggler(timed, hosts) or updates.get("straggler"),
            "shift": updates.get("shift") or find_shift(timed, hosts),
        }
    if fields["status"] != Status.OK and not fields.get("finding"):
        fields["verdict"] = Verdict.UNCHECKED
    closed = dataclasses.replace(record, **fields)
    shortfalls = list(_shortfalls(spec, closed, timed))
    notes = [*updates.get("notes", []), *record.notes, *_idle_fault(spec, closed), *shortfalls]
    share = closed.disturbance or 0
    if share >= speed.LEAST_DISTURBANCE:
        notes.append(
            f"Other programs disturbed this run: {share:.0%} of a step went in waiting for cores that "
            "they had. Its speed is not ranked. Run it again on a quiet machine."
        )
    return dataclasses.replace(closed, notes=without_secrets(notes), emulation_fell_short=bool(shortfalls))


def timed_steps(spec: Spec, steps: pd.DataFrame) -> pd.DataFrame:
    return speed.timed_steps(steps, spec.steps.start, spec.config.adaptive_batch)


def hosts_of(spec: Spec) -> Hosts:
    return Hosts(
        by_rank=[spec.hosts[host] for host in spec.worker_hosts],
        have_network=spec.origin != "local" and len({*spec.worker_hosts, *spec.server_hosts}) > 1,
        share_a_machine=spec.origin != "measured",
    )


def samples_of_first_worker(spec: Spec, timed: pd.DataFrame) -> float:
    """Return how many samples the first worker takes in a usual step."""
    if not isinstance(spec, RunSpec):
        return float(timed["samples"].median()) / spec.config.world_size
    return sum(len(batch.indices) for batch in spec.plan.step(0).micro_batches(spec.ranks))


def _idle_fault(spec: Spec, record: Record) -> Iterator[str]:
    """Yield a note if a fault was injected, and yet the run agrees with the reference."""
    fault = FAULTS.get(spec.config.fault)
    if fault and fault.cause and record.agrees and fault.cause not in spec.config.expected_causes:
        yield (
            f"fault={spec.config.fault} left no trace. Whether it acts depends on the numbers, such as a "
            "clip that is reached or a step where no rank uses a parameter. Try more steps, or "
            "check=every_step."
        )


def _shortfalls(spec: Spec, record: Record, timed: pd.DataFrame) -> Iterator[str]:
    """Yield a note for each emulated link or pace that this machine could not keep up with."""
    slower = f"Add time_scale={2 * spec.time_scale:g}."
    if not spec.links:
        slower = "With launcher=emulated, Lockstep slows the pace and the links until it keeps up."
    for link in record.links:
        achieved = min(link.achieved_up, link.achieved_down)
        if achieved < LEAST_SHARE_OF_RATE * link.bits_per_second:
            yield (
                f"{link.host}'s link carried only {achieved / 1e6:.0f} of {link.bits_per_second / 1e6:g} "
                "Mbit/s when measured. This machine may be too slow or busy for it."
                + (f" {slower}" if spec.config.paced else "")
            )
    is_steady = not (spec.pace_changes or spec.config.adaptive_batch)
    timeline = spec.timeline
    if spec.config.paced and timeline and record.phases and is_steady:
        took = record.phases["forward"]["p50"] + record.phases["backward"]["p50"]
        share = took / (timeline.seconds * samples_of_first_worker(spec, timed) / timeline.samples)
        if share > _MOST_SHARE_OF_PACE:
            yield (
                f"Paced compute took {share:.2f} times its timeline, as the backend's hooks or a full CPU "
                f"held it up. {slower}"
            )
