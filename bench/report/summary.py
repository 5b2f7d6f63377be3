"""What is said when a run or a sweep ends."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

import pandas as pd

from bench.errors import listed
from bench.records import MODEL, PHASES, PLOT, RECORD, Reading, Record, Shift, Status, Straggler, Verdict
from bench.report.formats import speed_form
from bench.report.runs import Launches, Run, by_config, grouped, settings
from bench.report.statistics import estimate, ratio

INTERVALS = (
    "[Intervals] hold the median over launches with 50% confidence for 2, 75% for 3, and 95% from 6 on."
)
CONFLICT = (
    "These runs did the same work, and each is identical to its reference, yet their weights differ. So do "
    "not trust that they trained one model: look for randomness that no "
    "seed fixes, state that no replay follows, or a step that was not replayed."
)
# With one global batch and number of ranks, none of these changes a bit of an identical run.
_SAME_BITS = (
    *("backend", "nodes", "nproc_per_node", "servers", "accumulate", "global_batch", "label", "check"),
    *("link", "link_delay", "link_changes", "loader_workers", "pin_memory", "model.find_unused"),
)


def of_run(run: Run) -> str:
    record = run.record
    lines = {}
    if record.status != Status.OK:
        lines["status"] = trouble(record)
    if record.loss is not None:
        lines["loss"] = f"{record.loss:.4f}, the mean over the last epoch's steps"
    if record.test_accuracy is not None:
        lines["accuracy"] = (
            f"{record.test_accuracy:.2%} of {record.environment['data']['test']:,} test samples"
        )
    if record.steps:
        lines["speed"] = _speed(run)
    if record.phases:
        split = ", ".join(f"{phase} {1000 * record.phases[phase]['p50']:,.1f}" for phase in PHASES)
        lines["step, ms"] = split
    if record.straggler:
        lines["straggler"] = _straggler(record.straggler)
    if record.steps and (scales := run.steps.get("noise_scale")) is not None and scales.notna().any():
        lines["noise"] = f"the gradient noise scale ended at {scales.dropna().iloc[-1]:,.0f} samples"
    if record.config.get("adaptive_batch"):
        sizes = [
            run.config.samples_per_step,
            *(made.global_batch for made in record.decisions),
        ]
        lines["batch"] = (
            f"from {sizes[0]} to {sizes[-1]}, at most {max(sizes)}, by {len(sizes) - 1} decisions"
        )
    if record.resumed:
        lines["resumed"] = f"at step {record.resumed[-1].step}; the speed is that of the steps since"
    if record.shift:
        lines["shift"] = _shift(record.shift, record.origin)
    if record.links:
        rates = [rate / 1e6 for link in record.links for rate in (link.achieved_up, link.achieved_down)]
        lines["links"] = f"{len(record.links)} hosts, measured at {min(rates):.4g} to {max(rates):.4g} Mbit/s"
    lines["verdict"] = verdict(record)
    if record.weights_sha256:
        lines["weights"] = f"sha256 {record.weights_sha256[:16]}"
    if (run.folder / PLOT).exists():
        lines["plot"] = str(run.folder / PLOT)
    if (run.folder / MODEL).exists():
        lines["model"] = str(run.folder / MODEL)
    lines["record"] = str(run.folder / RECORD)
    if not record.is_finished:
        lines["carry on"] = f"python -m bench {shlex.quote(f'resume={run.folder}')}"
    labelled = [*lines.items(), *(("note", note) for note in record.notes)]
    return "\n".join(["", *(f"{label:<9} {text}" for label, text in labelled)])


def of_reading(reading: Reading) -> str:
    return (
        f"Epoch {reading.epochs:.4g}: {reading.updates} updates, loss {reading.loss:.4f}, accuracy "
        f"{reading.train_accuracy:.1%} in training and {reading.test_accuracy:.1%} in the test, "
        f"{reading.samples_per_second:{speed_form(reading.samples_per_second)}} samples/s"
    )


def verdict(record: Record) -> str:
    basis = record.basis
    if record.finding:
        return f"different: {record.finding.message} ({record.finding.cause})"
    if record.verdict == Verdict.UNCHECKED or basis is None:
        if record.status not in (Status.OK, Status.DIVERGED):
            return "unchecked: the run did not end"
        if record.config["check"] == "none":
            return "unchecked: check=none"
        return "unchecked: " + (
            "see the notes" if record.status == Status.OK else "the numbers were not finite"
        )
    rests_on = f"{basis.steps_replayed} steps replayed, invariants on all {basis.steps_watched}"
    if record.config["expect"] and any(note.startswith("Expected") for note in record.notes):
        return f"{record.verdict}, apart from the expected causes in the notes ({rests_on})"
    if record.verdict == Verdict.IDENTICAL:
        return f"identical to the serial reference in every bit ({rests_on})"
    if record.verdict == Verdict.EQUIVALENT:
        return f"equivalent to the serial reference, apart from rounding ({rests_on})"
    facts = ["lossy as declared"]
    if basis.gradient_error is not None:
        facts.append(f"gradients err by {100 * basis.gradient_error:.3g}%")
    if basis.bytes_sent is not None and basis.bytes_needed:
        saved = 1 - basis.bytes_sent / basis.bytes_needed
        facts.append(f"{saved:.0%} of the bytes saved" if saved > 0 else "no bytes saved")
    return f"approximate: {', '.join(facts)} ({rests_on})"


def sweep_figures(runs: Sequence[Run]) -> pd.DataFrame:
    fields = ("status", "verdict", "loss", "test_accuracy", "samples_per_second", "origin", "weights_sha256")
    rows = [
        [
            run.folder.name,
            *(getattr(run.record, field) for field in fields),
            " ".join(run.record.notes),
            run.record.sustained_samples_per_second,
        ]
        for run in runs
    ]
    return pd.DataFrame(rows, columns=["run", *fields, "notes", "sustained_samples_per_second"])


def sweep_table(runs: Sequence[Run]) -> pd.DataFrame:
    variants = by_config(runs)
    rows = []
    for variant, own in zip(variants, settings(variants, "backend"), strict=True):
        run = variant.first
        hashes = {(launch.record.weights_sha256 or "-")[:12] for launch in variant.runs}
        form = speed_form(min(variant.figures("samples_per_second"), default=1))
        figures = {
            title: shown(estimate(values) if (values := variant.figures(field)) else None, its_form)
            for title, field, its_form in (
                ("loss", "loss", ".4f"),
                ("accuracy", "test_accuracy", ".2%"),
                ("samples/s", "samples_per_second", form),
                ("sustained", "sustained_samples_per_second", form),
            )
        }
        rows.append(
            {"backend": run["backend"]}
            | own
            | {"ranks": run.record.world_size, "verdict": variant.verdict, **figures, "origin": run.origin}
            | {"weights": hashes.pop() if len(hashes) == 1 else "vary"}
        )
        if len(variants) > 1 and any(len(other.runs) > 1 for other in variants):
            rows[-1]["against the first"] = _against(variant, variants[0])
    return pd.DataFrame(rows)


def _against(variant: Launches, first: Launches) -> str:
    speeds = [side.figures("samples_per_second") for side in (variant, first)]
    if variant is first or not len(speeds[0]) == len(speeds[1]) > 1:
        return "-"
    records = [run.record for side in (variant, first) for run in side.runs]
    if any(record.exit_status or record.environment["sends_for_each_rank"] for record in records):
        return "not ranked"
    speed = ratio(*speeds)
    return "no detectable difference" if speed.low <= 1 <= speed.high else f"{speed:.2f} times as fast"


def set_up(runs: Sequence[Run]) -> str:
    """The models and links of a study's runs, which its table would repeat in every row."""
    models = dict.fromkeys(
        run["model"] + (f" paced at {run['paced_speed']:g} samples/s" if run["paced_speed"] else "")
        for run in runs
    )
    rates = sorted({link.bits_per_second / 1e6 for run in runs for link in run.record.links})
    links = f"emulated links of {', '.join(f'{rate:g}' for rate in rates)} Mbit/s" if rates else ""
    links = links or ("real hosts" if any(run.record.origin == "measured" for run in runs) else "one machine")
    return f"{', '.join(models)}, on {links}." + (f" {INTERVALS}" if runs[0]["repeats"] > 1 else "")


def trained_on(runs: Sequence[Run]) -> str:
    works = (
        f"{r['model']} on {r.record.environment['data']['train']:,} samples of {r['dataset']}" for r in runs
    )
    return "; ".join(dict.fromkeys(works))


def remarks(runs: Sequence[Run]) -> list[str]:
    """What a table has no room for. A remark that several runs share is made once."""
    about: dict[str, list[Run]] = {}
    for run in runs:
        record = run.record
        texts = [trouble(record)] if record.status != Status.OK else []
        texts += [verdict(record)] if record.verdict in (Verdict.DIFFERENT, Verdict.APPROXIMATE) else []
        texts += [_straggler(record.straggler)] if record.straggler else []
        texts += [_shift(record.shift, record.origin)] if record.shift else []
        for text in texts + record.notes:
            about.setdefault(text, []).append(run)
    for conflict in conflicts(runs):
        about.setdefault(CONFLICT, []).extend(conflict)
    launches = Counter(run.name for run in runs)

    def names(some: list[Run]) -> Iterator[str]:
        for alike in grouped(some, lambda run: run.name):
            name, folders = alike[0].name, listed(run.folder.name for run in alike)
            yield name if len(alike) == launches[name] else f"{name} (only {folders})"

    return [f"{'; '.join(names(some))}\n  {text}" for text, some in about.items()]


def conflicts(runs: Sequence[Run]) -> list[list[Run]]:
    """Runs of one work that are each identical to their reference, and yet end in different weights."""

    def work(run: Run) -> str:
        ranks = None if run["reduction"] == "exact" else run.record.world_size
        return f"{run.config.samples_per_step} {ranks} {run.work_but(*_SAME_BITS)}"

    candidates = (r for r in runs if r.record.verdict == Verdict.IDENTICAL and not r["adaptive_batch"])
    return [
        same for same in grouped(candidates, work) if len({run.record.weights_sha256 for run in same}) > 1
    ]


def spread(values: Sequence[float | None], form: str = ".1%") -> str:
    """The mean over a few seeds, with the least and the most."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return shown(known[0] if known else None, form)
    return f"{sum(known) / len(known):{form}} [{min(known):{form}}, {max(known):{form}}]"


def shown(value: object, form: str) -> str:
    return "-" if value is None else format(value, form)


def trouble(record: Record) -> str:
    if record.status == Status.DIVERGED:
        return f"diverged: the loss or the weights were not finite at step {record.steps - 1}. Lower lr."
    return f"{record.status} after {record.steps} steps" + (f": {record.error}" if record.error else "")


def _straggler(found: Straggler) -> str:
    return (
        f"Rank {found.rank}, on {found.host}, computed {found.ratio:.2f} times as long as the quickest rank."
    )


def _shift(shift: Shift, origin: str) -> str:
    why = "The measurements single out no cause."
    if shift.cause == "network" and origin != "local":  # an earlier version's record may blame loopback
        why = "The network changed: the exchange accounts for it."
    elif shift.cause == "compute":
        why = "Every rank's compute changed."
    elif shift.rank is not None and shift.host and shift.ratio:
        why = f"In the slower part: {_straggler(Straggler(shift.rank, shift.host, shift.ratio))}"
    elif shift.cause == "rank" and origin != "local":
        why = f"The version that recorded it blamed rank {shift.rank}, on less evidence than is needed now."
    return (
        f"From step {shift.step} on, a step took {1000 * shift.seconds_after:,.1f} ms and not "
        f"{1000 * shift.seconds_before:,.1f}, so the median mixes two speeds. {why}"
    )


def _speed(run: Run) -> str:
    record = run.record
    if record.step_seconds is None or record.samples_per_second is None:
        return "not timed: every step was warm-up, replayed or short. Use more steps, and check=auto"
    form, sustained = speed_form(record.samples_per_second), record.sustained_samples_per_second
    return (
        f"{record.samples_per_second:{form}} samples/s, {1000 * record.step_seconds:,.2f} ms a step "
        f"({run.origin}, median of {record.steps_timed} steps)"
    ) + (f"; {sustained:{form}} samples/s sustained" if sustained else "")
