"""Records the pace of a script in a short launch of its own. One recording serves a whole sweep."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from bench import records
from bench.config.schema import BackendConfig, Config
from bench.errors import RunFailure
from bench.harness.reporting import RecordUpdate
from bench.launch.deployment import deploy_locally
from bench.launch.prepare_script import prepare_script
from bench.launch.script_run.attempts import train_script
from bench.launch.spec import ScriptSpec, Spec
from bench.records.timeline import Timeline
from bench.system.console import print_stderr
from bench.system.scratch import scratch_folder

_STEPS = 5


def with_paces(specs: Sequence[Spec], resumed: Path | None = None) -> list[Spec]:
    """Return the specs, with a timeline in those that pace a script. A `resumed` folder keeps its own."""
    stored = dict(_paces_in(resumed)) if resumed and specs[0].config.script else {}
    recorded: dict[int, Timeline] = {}  # by the number of threads, since a sweep has one script
    paced: list[Spec] = []
    for spec in specs:
        config = spec.config
        if isinstance(spec, ScriptSpec) and config.paced and not config.dry_run:
            if (config.threads, config.paced_speed) in stored:
                paced.append(replace(spec, pace=stored[config.threads, config.paced_speed]))
                continue
            if config.threads not in recorded:
                most = max(each.config.world_size for each in specs)
                recorded[config.threads] = _record(config, ranks=min(2, most))
            own = recorded[config.threads]
            pace = own.at(config.paced_speed) if config.paced_speed else own
            spec = replace(spec, pace=pace, cpu_seconds=own.seconds)
        paced.append(spec)
    return paced


def _paces_in(folder: Path) -> Iterator[tuple[tuple[int, float | None], Timeline]]:
    """Yield the timelines that runs have begun with, by their threads and their speed."""
    for path in (*folder.glob(records.TIMELINE), *folder.glob(f"*/{records.TIMELINE}")):
        config = records.read_record(path.parent).config
        if config["paced"]:
            yield (
                (config["threads"], config["paced_speed"]),
                Timeline.from_json(json.loads(path.read_bytes())),
            )


def _record(config: Config, ranks: int) -> Timeline:
    """Return the CPU's time for each layer, under the script's own exchange."""
    print_stderr(f"Recording the timeline of the script, in {_STEPS} steps")
    kept = ("script", "seed", "threads", "timeout", "network", "in_place")
    short = Config(backend=BackendConfig("ddp"), nodes=ranks, device="cpu", steps=_STEPS, check="none")
    spec = replace(
        prepare_script(replace(short, **{key: getattr(config, key) for key in kept})), records_pace=True
    )
    messages: list[object] = []
    with scratch_folder() as folder, deploy_locally(spec) as deployment:
        records.append_steps(folder)
        try:
            train_script(spec, deployment, folder, messages.append)
        except RunFailure as failure:  # whose logs go with the folder
            cause = str(failure).partition(" Its log is")[0]
            raise RunFailure(f"The script's pace could not be recorded: {cause}") from None
    timeline: Timeline | None = next(m for m in messages if isinstance(m, RecordUpdate)).fields["timeline"]
    if not (timeline and timeline.seconds):
        raise RunFailure(
            "The script's pace could not be recorded: that takes three steps, through a model that is an "
            "nn.Module. Let it train for longer, or leave paced=true out."
        )
    return timeline
