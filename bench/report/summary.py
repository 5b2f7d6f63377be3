"""Runs in words, for the terminal: the summary that ends a run, and the notes below a table of several."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from bench.errors import Exit, listed, most_serious, plural
from bench.records import (
    MODEL,
    PLOT,
    PROFILE,
    RECORD,
    Reading,
    Record,
    Shift,
    Status,
    Straggler,
    Verdict,
)
from bench.report.checks import describe_failure, format_lines
from bench.report.convergence import Convergence
from bench.report.network import describe_outlier
from bench.report.ranking import WITHIN_A_WORKLOAD
from bench.report.runs import HELD, Repeats, Run, conflicts, group_by
from bench.report.speed import describe_loading
from bench.report.table import format_mb, format_share, format_speed
from bench.report.tensorboard import EVENTS

INTERVALS = (
    "[Intervals] hold the median over launches with 50% confidence for 2, 75% for 3, and 95% from 6 on."
)
_ON_THE_SPEED = ("Its speed is not ranked", ": the speed is ")  # words of the notes that only doubt that
_NO_AVERAGE = "the steps after the warm-up held no average. Use more steps, or a shorter backend.period"
CONFLICT = (
    "These runs have the same workload, and each is identical to its reference, yet their weights differ. So "
    "do not trust that they trained one model: look for randomness that no seed fixes, state that no replay "
    "follows, or a step that was not replayed."
)


def exit_status(runs: Sequence[Run]) -> Exit:
    """Return the status of several runs together. Those that contradict each other count as different."""
    if conflicts([run for run in runs if run.record.status == Status.OK]):
        return Exit.DIFFERENT
    return most_serious(run.record.exit_status for run in runs)


def format_run(run: Run) -> str:
    """Return the summary that ends a run."""
    return format_lines([*_figures(run), *_events_and_outcome(run)])


def _figures(run: Run) -> Iterator[tuple[str, str]]:
    """Yield the labelled lines on what the run reached, and at what cost."""
    record, barrier = run.record, run.record.cross_barrier
    if record.status != Status.OK:
        yield "status", describe_failure(record)
    if run.own_strategy == "parallelize":
        yield "strategy", f"{run.strategy_in_words}: the script was timed as it is"
    elif run.own_strategy:
        yield "strategy", f"{run.own_strategy}: the script was timed as it is, with no backend of Lockstep's"
    if record.loss is not None:
        by_targets = record.environment.get("weighting") == "targets"
        weighing = ", whose micro-batches are weighed by their targets" if by_targets else ""
        yield "loss", f"{record.loss:.4f}, the mean over the last epoch's steps{weighing}"
    if record.test_accuracy is not None:
        yield "accuracy", f"{record.test_accuracy:.2%} of {record.environment['data']['test']:,} test samples"
    if run["target_accuracy"] and record.readings:
        yield "target", _target(run)
    if record.steps:
        yield "speed", _speed(run)
    if run["script"] and run.samples_per_step:
        counted = "counted along the first axis of the model's first input"
        yield "samples", f"{run.samples_per_step:,} a step over all ranks, {counted}"
    phases = Repeats([run]).phases if record.phases else {}
    if phases:
        yield "step, ms", ", ".join(f"{phase} {1000 * seconds:,.1f}" for phase, seconds in phases.items())
    if record.time_scale != 1:
        yield "slowed", _time_scale(record.time_scale)
    if barrier and barrier.crossed:
        steps = plural(barrier.steps, "step")
        yield "barrier", f"crossed by {steps}, whose exchange overlapped the next forward pass"
    elif barrier:
        yield "barrier", f"kept between steps: {barrier.reason}"
    mb = {figure: format_mb(size / 1e6) for figure, size in run.memory.items() if size is not None}
    if "held" in mb:
        parts = ", ".join(f"{kind} {mb[kind]}" for kind in HELD)
        peak = f"; {mb['peak']} at the peak" if "peak" in mb else ""
        yield "memory", f"{mb['held']} MB a rank ({parts}), where {mb['needed']} is needed{peak}"
    if run.memory["to send"]:
        yield "sent", f"{mb['sent']} MB a step by all ranks, where {mb['to send']} is needed"
    elif record.loop and run.memory["sent"] and run.ranks > 1:
        yield "sent", f"{mb['sent']} MB a step by all ranks"


def _events_and_outcome(run: Run) -> Iterator[tuple[str, str]]:
    """Yield the labelled lines on what happened on the way, and then the verdict, the files and the notes."""
    record, whole = run.record, run.record.whole_batch
    if record.straggler:
        yield "straggler", _straggler(record.straggler, run)
    scales = run.steps.get("noise_scale") if record.steps else None
    if scales is not None and scales.notna().any():
        yield "noise", f"the gradient noise scale ended at {scales.dropna().iloc[-1]:,.0f} samples"
    if run["adaptive_batch"]:
        sizes = [run.config.samples_per_step, *(decision.global_batch for decision in record.decisions)]
        decisions = plural(len(record.decisions), "decision")
        yield "batch", f"from {sizes[0]} to {sizes[-1]}, at most {max(sizes)}, by {decisions}"
    if record.resumed and not run["script"]:  # which has no checkpoints, and so began anew
        yield "resumed", f"at step {record.resumed[-1].step}; the speed is that of the steps since"
    if record.shift:
        yield "shift", _shift(record.shift, run)
    if record.links:
        rates = [rate / 1e6 for link in record.links for rate in (link.achieved_up, link.achieved_down)]
        yield "links", f"{len(record.links)} hosts, measured at {min(rates):.4g} to {max(rates):.4g} Mbit/s"

    yield "verdict", verdict(record)
    if whole and not (whole.reason or record.is_different):
        text = f"the first step is within {whole.error:.0e} of one pass over its {whole.samples:,} samples"
        mode = f", with {listed(whole.in_eval_mode[:3])} in eval mode" if whole.in_eval_mode else ""
        yield "one batch", text + mode
    if record.weights_sha256:
        yield "weights", f"sha256 {record.weights_sha256[:16]}"
    for label, name in (("plot", PLOT), ("model", MODEL), ("profile", PROFILE)):
        if (run.folder / name).exists():
            yield label, str(run.folder / name)
    if (run.folder / EVENTS).exists():
        yield "curves", shlex.join(["tensorboard", "--logdir", str(run.folder)])
    yield "record", str(run.folder / RECORD)
    if not record.is_finished:
        label = "run anew" if run["script"] else "carry on"
        yield label, f"python -m bench {shlex.quote(f'resume={run.folder}')}"
    yield from (("note", note) for note in record.notes)


def format_reading(reading: Reading) -> str:
    return (
        f"Epoch {reading.epochs:.4g}: {reading.updates} updates, loss {reading.loss:.4f}, accuracy "
        f"{reading.train_accuracy:.1%} in training and {reading.test_accuracy:.1%} in the test, "
        f"{format_speed(reading.samples_per_second)} samples/s"
    )


def verdict(record: Record) -> str:
    """Return a run's verdict in words, with what it rests on."""
    basis, is_script = record.basis, bool(record.config.get("script"))
    if record.finding:
        return f"different: {record.finding.message} ({record.finding.cause})"
    if record.verdict == Verdict.UNCHECKED or basis is None:
        reasons = {
            "the run did not end": not record.is_finished,
            "check=none": record.config["check"] == "none",
            "the numbers were not finite": record.status == Status.DIVERGED,
            "one rank has no exchange to check": is_script and record.world_size == 1,
        }
        return "unchecked: " + next((why for why, applies in reasons.items() if applies), "see the notes")
    rests_on = f"{basis.steps_replayed} steps replayed, invariants on all {basis.steps_watched}"
    if is_script:
        rests_on = f"{plural(basis.steps_watched, 'step')} watched; `check` compares with one process"
    if record.config["expect"] and basis.excused != []:
        return f"{record.verdict}, apart from the expected causes ({rests_on})"
    if record.verdict == Verdict.IDENTICAL:
        return f"identical to the serial reference in every bit ({rests_on})"
    if record.verdict == Verdict.EQUIVALENT:
        return f"equivalent to the serial reference, apart from rounding ({rests_on})"
    if record.verdict == Verdict.CONSISTENT:
        return f"consistent: the replicas stayed equal, and the optimizer got the mean ({rests_on})"
    facts = ["lossy as declared"]
    if basis.gradient_error is not None:
        facts.append(f"gradients err by {format_share(basis.gradient_error)}")
    if basis.drift is not None:
        facts.append(f"replicas drift by up to {format_share(basis.drift)}")
    if basis.bytes_sent is not None and basis.bytes_needed:
        saved = 1 - basis.bytes_sent / basis.bytes_needed
        facts.append(f"{saved:.0%} of the bytes saved" if saved > 0 else "no bytes saved")
    return f"approximate: {', '.join(facts)} ({rests_on})"


def describe_setup(runs: Sequence[Run]) -> str:
    """Return the models and links of a study's runs, which its table would repeat in every row."""
    models = dict.fromkeys(
        run["model"] + (f" paced at {run['paced_speed']:g} samples/s" if run["paced_speed"] else "")
        for run in runs
    )
    rates = sorted({link.bits_per_second / 1e6 for run in runs for link in run.record.links})
    if rates:
        where = f"emulated links of {', '.join(f'{rate:g}' for rate in rates)} Mbit/s"
    else:
        where = "real hosts" if any(run.record.origin == "measured" for run in runs) else "one machine"
    return f"{', '.join(models)}, on {where}." + (f" {INTERVALS}" if runs[0]["repeats"] > 1 else "")


def describe_workload(runs: Sequence[Run]) -> str:
    sizes = ((run, run.record.environment["data"]["train"]) for run in runs)
    texts = (f"{run.name_of('model')} on {size:,} samples of {run.name_of('dataset')}" for run, size in sizes)
    return "; ".join(dict.fromkeys(texts))


def notes(runs: Sequence[Run], shown: Sequence[Convergence] = ()) -> list[str]:
    """Return what a table has no room for. A note that several runs share is made once, under their names.

    `shown` are the rows of a table of time to accuracy. That has the lossy runs' errors already, and makes no
    use of the speed of a training that a paced run has timed.
    """
    in_a_table = {run.folder for row in shown for run in (*row.launches, *row.clock.launches.runs)}
    on_a_clock = {run.folder for row in shown for run in row.clock.launches.runs}
    about: dict[str, list[Run]] = {}
    for run in runs:
        record = run.record
        texts = [describe_failure(record)] if record.status != Status.OK else []
        is_untold = record.verdict == Verdict.APPROXIMATE and run.folder not in in_a_table
        texts += [verdict(record)] if record.verdict == Verdict.DIFFERENT or is_untold else []
        if run.folder in in_a_table and run.folder not in on_a_clock:
            texts += [note for note in record.notes if not any(words in note for words in _ON_THE_SPEED)]
        else:
            texts += [_straggler(record.straggler, run)] if record.straggler else []
            texts += [_shift(record.shift, run)] if record.shift else []
            texts += record.notes
        for text in texts:
            about.setdefault(text, []).append(run)
    for conflict in conflicts(runs):
        about.setdefault(CONFLICT, []).extend(conflict)
    launches = Counter(run.name for run in runs)

    def names(some: list[Run]) -> Iterator[str]:
        for alike in group_by(some, lambda run: run.name):
            name, folders = alike[0].name, listed(run.folder.name for run in alike)
            yield name if len(alike) == launches[name] else f"{name} (only {folders})"

    return [f"{'; '.join(names(some))}\n  {text}" for text, some in about.items()]


def on_the_sweep(runs: Sequence[Run]) -> Iterator[str]:
    """Yield the lines below a sweep's table that are about all its runs."""
    if any(run["repeats"] > 1 for run in runs):
        yield INTERVALS
    for factor in sorted({run.record.time_scale for run in runs} - {1}):
        yield f"Pace and links were slowed {_time_scale(factor)}."
    yield from _on_hashes(runs)


def _on_hashes(runs: Sequence[Run]) -> Iterator[str]:
    """Say whether a script's lossless backends ended in the same weights, wherever they had one layout."""
    lossless = (run for run in runs if run.record.verdict == Verdict.CONSISTENT and run.record.weights_sha256)
    layouts = group_by(lossless, lambda run: run.key_without(*WITHIN_A_WORKLOAD))
    compared = [alike for alike in layouts if len({run.key_without() for run in alike}) > 1]

    def outcome(alike: Sequence[Run]) -> str:
        if len({run.record.weights_sha256 for run in alike}) == 1:
            return "ended in one hash."
        apart = "ended in different hashes, which does not make them `different`."
        if alike[0].ranks > 2 and alike[0]["reduction"] != "ordered":
            return (
                f"{apart} From three ranks on, a ring rounds otherwise. reduction=ordered adds in one order."
            )
        return (
            f"{apart} Unless a note below explains it, look for randomness that no seed fixes, or for "
            "kernels that are not deterministic."
        )

    for same in group_by(compared, outcome):
        ranks = listed(sorted({alike[0].ranks for alike in same}))
        yield f"On {ranks} ranks, the lossless backends {outcome(same[0])}"


def _time_scale(factor: float) -> str:
    return f"by time_scale={factor:g}, and all figures are scaled back to the cluster that was asked for"


def _target(run: Run) -> str:
    target, readings = run["target_accuracy"], run.record.readings
    goal, reading = f"{100 * target:g}%", run.first_reading_at(target)
    if not reading:
        best = max(readings, key=lambda one: one.test_accuracy)
        return (
            f"{goal} not reached: the best was {best.test_accuracy:.2%}, after {plural(best.updates, 'step')}"
        )
    sent = f", {format_mb(reading.bytes_sent / 1e6)} MB sent" if reading.bytes_sent else ""
    later = ", but the run then diverged" if run.record.status == Status.DIVERGED else ""
    cost = f"{plural(reading.updates, 'step')}, {format_mb(reading.seconds)} s ({run.origin}){sent}"
    return f"{goal} reached at {cost}{later}"


def _speed(run: Run) -> str:
    record, sustained = run.record, run.record.sustained_samples_per_second
    if record.step_seconds is None or record.samples_per_second is None:
        if run["script"]:
            return "not timed: every step was warm-up, watched or short. Use more steps"
        return "not timed: every step was warm-up, replayed or short. Use more steps, and check=auto"
    if run.may_drift:
        if not run.speed:
            return f"not timed: {_NO_AVERAGE}"
        return (
            f"{format_speed(run.speed)} samples/s sustained, {1000 * run.figure('step_seconds'):,.2f} ms "
            f"a step ({run.origin}, the mean with its share of the exchanges)"
        )
    text = (
        f"{format_speed(record.samples_per_second)} samples/s, {1000 * record.step_seconds:,.2f} ms a step "
        f"({run.origin}, median of {plural(record.steps_timed, 'step')})"
    )
    return f"{text}; {format_speed(sustained)} samples/s sustained" if sustained else text


def _straggler(slow: Straggler, run: Run) -> str:
    loading = describe_loading(slow.ratio, run.data_share_of(slow.rank))
    if loading:
        return f"Rank {slow.rank}, on {slow.host}, took {loading}."
    return f"Rank {slow.rank}, on {slow.host}, computed {slow.ratio:.2f} times as long as the quickest rank."


def _shift(shift: Shift, run: Run) -> str:
    """Describe a change of speed. A stored cause is repeated only if today's rules could have found it."""
    why = "The measurements single out no cause."
    if (
        shift.cause == "network" and run.record.origin != "local"
    ):  # an earlier version's record may blame loopback
        why = "The network changed: the exchange accounts for it."
        if shift.outliers:
            why += f" In a test after the run, {' '.join(map(describe_outlier, shift.outliers))}"
        if shift.outliers and not shift.host:
            why += " That may have been so before, and does not show who slowed the run."
    elif shift.cause == "compute":
        why = "Every rank's compute changed."
    elif shift.rank is not None and shift.host and shift.ratio:
        why = f"In the slower part: {_straggler(Straggler(shift.rank, shift.host, shift.ratio), run)}"
    return (
        f"From step {shift.step} on, a step took {1000 * shift.seconds_after:,.1f} ms and not "
        f"{1000 * shift.seconds_before:,.1f}, so the median mixes two speeds. {why}"
    )
