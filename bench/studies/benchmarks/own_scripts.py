"""These parts measure runs of a script: what the probe costs it, and what each backend gains it."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import records
from bench.config.check import SCRIPTS
from bench.config.request import Request
from bench.errors import not_one_of
from bench.launch.deployment import Launcher
from bench.launch.script_run.pilot import with_paces
from bench.launch.spec import Spec
from bench.launch.time_scale import with_time_scale
from bench.records import Record
from bench.records.benchmark import Figure
from bench.studies.benchmarks.launching import interleaved, launched, measured, ratios, time_python
from bench.studies.repositories import language, language_data, vision, vision_data
from bench.studies.repositories.running import laid_out, require_cases
from bench.system.gpus import NO_GPUS
from bench.system.heap import MALLOC_VARIABLES

_PLAIN = "times_itself.py"
_OWN_CLOCK = re.compile(r"seconds a step: (\S+)")
_HOSTS = 4
_CLUSTER = "launcher=emulated link=10gbit paced=true backend.colocate=true"
_MOST_COST, _MOST_APART, _LEAST_GAIN = 1.03, 0.05, 1.15
# The scripts are those that `check` is tried on, with models of about ten million parameters.
_PUBLISHED = {
    "nanogpt": replace(
        language.NANOGPT,
        command="train.py --dataset=tiny --n_layer=6 --n_head=6 --n_embd=384 --block_size=64 --batch_size=4 "
        "--gradient_accumulation_steps=4 --eval_iters=1",
    ),
    "timm": replace(
        vision.TIMM,
        command="train.py --data-dir tiny --model resnet18 --num-classes 6 --img-size 32 -b 32 -j 2",
        prepare=partial(vision_data.image_folders, train=2048),
    ),
    "trl_sft": replace(
        language.TRL_SFT,
        command="trl/scripts/sft.py --model_name_or_path tiny-model --dataset_name tiny-data "
        "--per_device_train_batch_size 8 --output_dir out",
        prepare=partial(language_data.trl_sft, width=384, layers=6, lines=2048),
    ),
}


def probe(rounds: int, model: str, ranks: int, loop_steps: int, names: str = "cpu") -> Iterator[Figure]:
    """Time a script by its own clock, under torchrun and in a run. It `names` cuda or the cpu."""
    words = [_PLAIN, model, str(loop_steps), names]
    reported: list[float] = []

    def own_clock(is_probed: bool) -> float:
        if not is_probed:
            return _under_torchrun(words, ranks)
        with launched(specs["probed"]) as run:
            seconds = _printed_step((run.folder / records.LOGS / "rank0.log").read_text())
            reported.append(measured(run.record.step_seconds) / seconds)
            return seconds

    with chdir(SCRIPTS):
        # With more steps than the script makes, it comes to print its own.
        specs = _ready({"probed": f"nodes={ranks} steps={loop_steps + 3}"}, {"probed": words})
        seconds = interleaved(own_clock, [False, True], rounds)
    case = f"{model}, {ranks} rank{'s' * (ranks > 1)}" + (", naming cuda" if names == "cuda" else "")
    yield Figure(f"{case}: ms a step under torchrun", [1000 * s for s in seconds[False]], ".1f")
    yield Figure(f"{case}: in a run, over that", ratios(seconds[True], seconds[False]), ".3f", _MOST_COST)
    yield Figure(f"{case}: the run's figure over the script's own", reported, ".3f")


def beside_the_harness(rounds: int, backends: str, speed: int, loop_steps: int) -> Iterator[Figure]:
    """Train ResNet-18 on an emulated cluster, in a plain script and in our own loop, under each backend."""
    keys = f"{_CLUSTER} nodes={_HOSTS} paced_speed={speed} steps={loop_steps}"
    names = backends.split("+")
    lines = {f"{name} script": f"backend={name} {keys}" for name in names}
    scripts = dict.fromkeys(lines, (_PLAIN, "resnet18", "1000"))
    ours = "model=resnet18 dataset=synthetic dataset.test_samples=0 check=none"
    lines |= {f"{name} harness": f"backend={name} {keys} {ours}" for name in names}
    with chdir(SCRIPTS):
        found = _launches(_ready(lines, scripts), rounds)
    seconds = {arm: [record.step_seconds for record in launches] for arm, launches in found.items()}
    for name in names:
        ratio = ratios(seconds[f"{name} script"], seconds[f"{name} harness"])
        yield Figure(f"{name}: ms a step in the script", _milliseconds(found[f"{name} script"]), ".1f")
        yield Figure(f"{name}: over the harness's step", ratio, ".3f")
        yield Figure(f"{name}: apart by", [abs(each - 1) for each in ratio], ".3f", at_most=_MOST_APART)
    gain = ratios(seconds["ddp script"], seconds["bucketed script"])
    yield Figure("the script under bucketed: over its own DDP", gain, at_least=_LEAST_GAIN)
    yield from _evidence("ResNet-18", found)


def published(
    rounds: int, case: str, backends: str, speed: int, loop_steps: int, clones: str | None = None
) -> Iterator[Figure]:
    """Run a public script, unedited: alone, and on an emulated cluster under its DDP and other backends."""
    if case not in _PUBLISHED:
        raise not_one_of("case", case, _PUBLISHED)
    script, keys = _PUBLISHED[case], f"{_CLUSTER} paced_speed={speed} steps={loop_steps}"
    lines = {name: f"backend={name} nodes={_HOSTS} {keys}" for name in ("ddp", *backends.split("+"))}
    lines["alone"] = f"nodes=1 {keys}"
    with laid_out(script, require_cases([script], clones)):
        found = _launches(_ready(lines, dict.fromkeys(lines, shlex.split(script.command))), rounds)
    speeds = {arm: [record.sustained_samples_per_second for record in runs] for arm, runs in found.items()}
    for name in list(lines)[:-1]:
        efficiency = [each / _HOSTS for each in ratios(speeds[name], speeds["alone"])]
        yield Figure(f"{case}, {name}: ms a step", _milliseconds(found[name]), ".1f")
        yield Figure(f"{case}, {name}: efficiency", efficiency, ".0%")
        if name != "ddp":
            yield Figure(f"{case}, {name}: over its own DDP", ratios(speeds[name], speeds["ddp"]))
    yield from _evidence(case, found)


def _ready(lines: Mapping[str, str], scripts: Mapping[str, Sequence[str]]) -> dict[str, Spec]:
    """Prepare each line, with its script if it has one. They get one pace and one time scale, as a sweep."""
    specs = []
    for arm, line in lines.items():
        request = Request.of(["device=cpu", *line.split()], False, None, scripts.get(arm, ()))
        specs.append(Launcher().prepare(request.resolved().config))
    return dict(zip(lines, with_time_scale(with_paces(specs)), strict=True))


def _launches(specs: Mapping[str, Spec], rounds: int) -> dict[str, list[Record]]:
    def launch(arm: str) -> Record:
        with launched(specs[arm]) as run:
            return run.record

    return interleaved(launch, list(specs), rounds)


def _milliseconds(launches: Sequence[Record]) -> list[float]:
    return [1000 * measured(record.step_seconds) for record in launches]


def _evidence(case: str, found: Mapping[str, Sequence[Record]]) -> Iterator[Figure]:
    """Yield what shows that the figures may be trusted."""
    every = [record for launches in found.values() for record in launches]
    verdicts = [record.agrees for record in every if record.loop and record.world_size > 1]
    yield Figure(f"{case}: time scale", [every[0].time_scale], "g")
    yield Figure.counting(f"{case}: runs of the script that are consistent", verdicts, at_least=1)
    kept_up = (not record.emulation_fell_short for record in every)
    yield Figure.counting(f"{case}: runs in which the machine kept up", kept_up, at_least=1)


def _under_torchrun(words: Sequence[str], ranks: int) -> float:
    """Run the script without Lockstep, but with a run's settings of threads and of malloc."""
    variables = os.environ | MALLOC_VARIABLES | NO_GPUS | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as logs:
        options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", "--redirects=1"]
        time_python(["-m", "torch.distributed.run", *options, f"--log-dir={logs}", *words], env=variables)
        return _printed_step("".join(path.read_text() for path in Path(logs).rglob("stdout.log")))


def _printed_step(output: str) -> float:
    found = _OWN_CLOCK.search(output)
    return measured(float(found[1]) if found else None)
