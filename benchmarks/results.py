"""`make results`: run or carry on every study and benchmark, and put the records into results/MACHINE/."""

import argparse
import io
import re
import shlex
import shutil
import subprocess
import sys
import tarfile

from bench import records
from bench.config.compose import single
from bench.config.schema import SIZES
from bench.errors import Exit
from bench.launch.placement import this_machine
from bench.records.formats import format_of
from bench.records.privacy import anonymize, hide_arguments, in_a_name, mask_secrets, without_secrets
from bench.report.collect import ARCHIVE
from benchmarks import ROOT, figures
from benchmarks.catalogue import BENCHMARKS

# Sizes that two cores manage in half an hour at most. The scaling grid takes over two hours.
SIZE_OF = {
    "equivalence": "full",
    "faults": "full",
    "scripts": "full",
    "exact": "full",
    "collectives": "medium",
    "scaling": "full",
    "sharding": "medium",
    "prediction": "quick",
    "byteps_loss_curve": "medium",
    "duplicate_data": "medium",
    "multi_node": "full",
    "large_batch": "medium",
    "adaptive_batch": "medium",
}
OVERRIDES, COMMAND = "overrides.txt", "command.txt"
_OUTCOMES = {Exit.DONE: "its claims hold", Exit.CLAIM_FAILED: "a claim does not hold"}
_TIMES = ["seconds", *records.PHASES, "least_compute", "cpu_wait"]
_LONG_STEP = 5e-3  # from here on, rounding to 10 microseconds is off by at most a thousandth of a step
_PATHS = ("out", "data_dir", "resume", "replay")


def pack(sweep, target, with_timelines=False):
    """All that the tables need. Paths are left out, secrets are masked, and the steps' times are rounded."""
    target.mkdir(parents=True, exist_ok=True)
    content = io.BytesIO()
    # An earlier version's records may hold secrets, which their logs and their folders' names then echo.
    stored = (*sweep.rglob(records.RECORD), *sweep.rglob(records.SWEEP))
    hide_arguments([records.read_json(path) for path in stored])
    with tarfile.open(fileobj=content, mode="w:xz") as tar:
        # Like files side by side compress best.
        for path in sorted(sweep.rglob("*.*"), key=lambda path: (path.name, path)):
            if (kept := _kept(path, with_timelines)) is not None:
                member = tarfile.TarInfo("/".join(map(_masked_name, path.relative_to(sweep).parts)))
                member.size = len(kept)
                tar.addfile(member, io.BytesIO(kept))
    records.write_atomically(target / ARCHIVE, content.getvalue())


def _masked_name(name):
    masked = mask_secrets(name)
    return name if masked == name else in_a_name(masked)


def _masked(content):
    return mask_secrets(content.decode(errors="surrogateescape")).encode(errors="surrogateescape")


def _kept(path, with_timelines):
    if path.name in (records.RECORD, records.SWEEP):
        fields = records.read_json(path)
        for run in fields.get("runs", [fields]):
            run["config"] |= {key: None for key in _PATHS if key in run["config"]}
            if "backend" in run["config"]:  # a check has none
                run["config"]["backend"]["archive"] = None
        return records.as_json(without_secrets(fields), format_of(path))
    if path.name == records.STEPS:
        steps = records.read_steps(path.parent)
        digits = 5 if steps["seconds"].median() >= _LONG_STEP else 6
        return steps.round(dict.fromkeys(_TIMES, digits)).to_csv(index=False).encode()
    if path.match(f"{records.LOGS}/rank*.log") and not records.read_record(path.parent.parent).script:
        lines = _masked(path.read_bytes()).splitlines(keepends=True)
        return b"".join(line for line in lines if b"/" not in line)
    if path.name == records.TIMELINE:
        return (
            path.read_bytes() if with_timelines or records.read_record(path.parent).config["paced"] else None
        )
    if path.name in (OVERRIDES, COMMAND):
        return _masked(path.read_bytes())
    return path.read_bytes() if path.name == records.SAMPLES else None


def named_after_its_hardware():
    machine = this_machine()
    name = (
        f"{len(machine.gpus)}x {machine.gpus[0].name}"
        if machine.gpus
        else f"{len(machine.cores)} cores {machine.cpu}"
    )
    return "-".join(re.findall(r"[A-Za-z0-9.]+", re.sub(r"\(.*?\)", "", name)))


def arguments_for(study, size=None, data=None):
    # Not validated: a study's run keys need not make a run until one of its lines is added.
    config = single([f"experiment={study}"], None).config
    size = size if getattr(config.experiment, size or "", None) else SIZE_OF[study]
    reads_files = data and config.dataset.name in ("mnist", "cifar10")
    return [f"experiment={study}", f"size={size}", *([f"data_dir={data}"] if reads_files else [])]


def run_study(study, sweep, size=None, data=None, overrides=()):
    """Start it in the folder `sweep`, or carry it on there. Returns its exit status."""
    arguments = [*arguments_for(study, size, data), *overrides]
    arguments.append(f"{'resume' if (sweep / records.SWEEP).exists() else 'out'}={sweep}")
    return _run("bench", *arguments)


def _publish_study(study, sweep, target, options):
    """Returns its outcome in words, or None if it did not finish."""
    status = run_study(study, sweep, options.size, options.data, options.overrides)
    if status in _OUTCOMES:
        (sweep / OVERRIDES).write_text(shlex.join(anonymize(options.overrides)), "utf-8")
        pack(sweep, target / study)
    return _OUTCOMES.get(status)


def _publish_benchmark(name, scratch, target, options):
    """Likewise. One that was cut short starts anew."""
    record = scratch / f"{name}.json"
    if not record.exists() and _run("benchmarks", name, "--out", str(scratch)):
        return None
    (target / figures.FOLDER).mkdir(parents=True, exist_ok=True)
    shutil.copy(record, target / figures.FOLDER)
    return "measured"


def _run(*arguments):
    with subprocess.Popen([sys.executable, "-m", *arguments]) as process:
        try:
            return process.wait()
        except KeyboardInterrupt:  # a study got it too, and needs a moment to save its runs
            process.wait()
            sys.exit("Interrupted. Run this again to carry on.")


def main(arguments, root=ROOT):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.results", description=__doc__)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="for every run of a study")
    parser.add_argument("--machine", help="its folder in results/; by default named after the hardware")
    parser.add_argument(
        "--data", help="a folder that holds MNIST and CIFAR-10; by default they are downloaded"
    )
    parser.add_argument("--size", choices=SIZES, help="for every study that has it")
    names = [*SIZE_OF, *BENCHMARKS]
    parser.add_argument("--only", action="append", choices=names, help="may be repeated")
    options = parser.parse_intermixed_args(arguments)
    machine = options.machine or named_after_its_hardware()
    if not re.fullmatch(r"\w[\w.-]*", machine):
        parser.error("name the machine with letters, digits and dashes, as in: make results MACHINE=8xA100")
    scratch, outcomes = root / "runs/results" / machine, {}
    for name in dict.fromkeys(options.only or names):
        print(f"\n== {name}", flush=True)
        publish = _publish_study if name in SIZE_OF else _publish_benchmark
        outcomes[name] = publish(name, scratch / name, root / "results" / machine, options)
    print()
    for name, outcome in outcomes.items():
        print(f"{name:<18} {outcome or 'did not finish'}")
    if unfinished := [name for name, outcome in outcomes.items() if not outcome]:
        sys.exit(f"Run this again to carry on, or delete {scratch / unfinished[0]} to start that one anew.")
    # Only now, or carrying on would run them again.
    for name in outcomes:
        shutil.rmtree(scratch / name)
    print(f"The records are in results/{machine}/.")


if __name__ == "__main__":
    main(sys.argv[1:])
