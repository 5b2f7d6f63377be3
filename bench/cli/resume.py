"""Rebuilds the request that made a folder, for `resume=DIR` and `replay=DIR`.

The settings come from the folder's run.json or sweep.json. What the user types beside them is laid over
those. A replay is a new run, in which any key may change. A resume must go on training the same model, so it
takes only incidental keys such as `timeout`, secrets that the record has masked, and sometimes a new layout.
"""

import json
import shlex
from dataclasses import replace
from pathlib import Path

from bench import records
from bench.cli.baseline import missing_baselines
from bench.config import fields
from bench.config.fields import INCIDENTAL, Fields, dotted, identity_fields, to_fields, with_overrides
from bench.config.hydra_config import Variant
from bench.config.launch_line import read_line
from bench.config.request import Kind, Request, refuse_masks, with_secrets
from bench.config.schema import GROUPS, SHARDED, Config
from bench.config.script import refuse_keys_of_our_loop
from bench.config.validate import Allocation
from bench.errors import BadInput, as_typed
from bench.launch import pacing
from bench.records.credentials import MASK
from bench.records.privacy import TEMPLATES, anonymize, deanonymize, templates, without_secrets
from bench.records.timeline import Timeline
from bench.report.checks import refuse_check

# None of these changes the mathematics, and under reduction=exact not a bit.
_LAYOUT = {
    *("backend", "backend.bucket_mb", "backend.colocate", "backend.shard", "backend.stage", "transport"),
    *("nodes", "nproc_per_node", "gpus", "servers", "launcher", "link", "link_delay", "link_changes"),
}
_WITH_MEMORY = ("ddp_powersgd", "topk", "local_sgd")
_ORDERED_UNASKED = ("serial", "bucketed", "byteps")  # which they were not in earlier releases


def write_sweep(folder: Path, request: Request) -> None:
    """Write sweep.json, from which a resume learns of the runs that have not begun."""
    runs = []
    for variant in request.variants:
        config = to_fields(variant.config)
        run = anonymize({"config": config, "varied": list(variant.varied)})
        exact = templates(config)
        runs.append(run | {TEMPLATES: exact} if exact else run)
    records.write_json(folder / records.SWEEP, {"kind": request.kind, "runs": runs})


def request_to_resume(typed: Request, folder: Path, allocation: Allocation | None) -> Request:
    """Return the folder's own request, with those of the typed keys that may change."""
    refuse_check(folder, f"resume={folder}")
    out = typed.config.out
    if out and Path(out).expanduser().resolve() != folder.resolve():
        raise BadInput(f"resume={folder} carries on in its own folder. Leave out={out} out.")
    changes = _incidental(typed.config, typed.given - {"out", "resume"})
    if (folder / records.SWEEP).exists():
        saved = _saved_sweep(folder, typed, allocation)
    elif (folder / records.RECORD).exists():
        saved = _saved_run(folder, typed, changes)
    else:
        raise BadInput(
            f"resume={folder} holds neither {records.RECORD} nor {records.SWEEP}. "
            "Give the folder that a run or a sweep printed, or use out= to start a new one."
        )
    if typed.config.script and typed.config.script != saved.config.script:
        raise BadInput(
            f"resume={folder} did not run this script with these arguments. Give resume={folder} alone."
        )
    _validate_script(saved.config, typed)
    _remember_timelines(folder, typed)
    variants = [replace(v, config=with_overrides(v.config, changes)) for v in saved.variants]
    return replace(saved, variants=variants, resumed=folder).resolved(allocation)


def request_to_replay(typed: Request, folder: Path) -> Request:
    """Return the folder's run, with its decisions and the typed keys, as a new run or sweep."""
    refuse_check(folder, f"replay={folder}")
    if not (folder / records.RECORD).exists():
        raise BadInput(f"replay={folder} holds no {records.RECORD}. Give the folder of one run.")
    record = records.read_record(folder)
    stored = replace(_config_of(record, folder), out=None)
    if stored.adaptive_batch and not record.is_finished:
        raise BadInput(f"replay={folder} has yet to make all its decisions. Finish it with resume={folder}.")
    if stored.adaptive_batch:
        stored = replace(stored, decisions=[vars(decision) for decision in record.decisions])
    if typed.config.script and not stored.script:
        raise BadInput(
            f"replay={folder} is a run of Lockstep's own loop. Leave it out, or the script after --."
        )
    stored = replace(stored, script=typed.config.script or stored.script)
    _validate_script(stored, typed)
    _remember_timelines(folder, typed)
    variants = []
    for variant in typed.variants:
        config, for_secrets = with_secrets(stored, [variant.config])
        config = _with_typed(config, variant.config, typed.given - for_secrets)
        config = with_overrides(config, _incidental(variant.config, typed.given))
        if (
            record.predates_order
            and "reduction" not in typed.given
            and config.backend.name == stored.backend.name
        ):
            config = _with_earlier_sums(config)
        variants.append(replace(variant, config=config))
    return replace(typed, variants=variants).resolved()


def _saved_run(folder: Path, typed: Request, changes: Fields) -> Request:
    """Return the folder's run, in any new layout that was typed. `changes` are the typed incidental keys."""
    record = records.read_record(folder)
    before, for_secrets = with_secrets(_config_of(record, folder), typed.configs)
    _validate_script(before, typed)
    refuse_masks(with_overrides(before, changes))
    if changes.get("save_model") and record.is_finished and not (folder / records.MODEL).exists():
        raise BadInput(f"resume={folder} has finished without saving. Use replay={folder} save_model=true.")
    if typed.kind != Kind.RUN:
        raise BadInput(f"resume={folder} holds one run, not a sweep. Give resume={folder} alone.")
    after = _with_typed(before, typed.config, typed.given - for_secrets)
    _refuse_another_model(before, after)
    return Request(Kind.RUN, [Variant(_with_earlier_sums(after) if record.predates_order else after)])


def _saved_sweep(folder: Path, typed: Request, allocation: Allocation | None) -> Request:
    """Return the folder's sweep. Other keys may be typed only to repeat the command that started it."""
    path = folder / records.SWEEP
    variants, for_secrets = [], set()
    try:
        sweep = records.read_json(path)
        for run in without_secrets(sweep["runs"]):
            stored = fields.from_fields(deanonymize(run["config"], run.get(TEMPLATES)))
            config, used = with_secrets(stored, typed.configs)
            variants.append(Variant(config, tuple(run["varied"])))
            for_secrets |= used
        saved = Request(Kind(sweep["kind"]), variants)
    except records.READ_ERRORS as error:
        raise BadInput(f"{path} is damaged: {error}. Restore it, or resume its runs one by one.") from error
    given = typed.given
    repeats_command = given - INCIDENTAL - for_secrets
    if repeats_command:
        again = typed.resolved(allocation)
        again = replace(again, variants=[*again.variants, *missing_baselines(again, allocation)])
        if not _work_of(saved, given) <= _work_of(again, given):
            raise BadInput(f"resume={folder} holds another sweep than this. Give resume={folder} alone.")
    begun = (records.read_record(run.parent) for run in folder.glob(f"*/{records.RECORD}"))
    if any(record.predates_order for record in begun):
        return replace(saved, variants=[replace(v, config=_with_earlier_sums(v.config)) for v in variants])
    return saved


def _validate_script(stored: Config, typed: Request) -> None:
    """Refuse a stored script that cannot be started again, and the typed keys that it would not honour."""
    if not stored.script:
        return
    refuse_keys_of_our_loop(typed.config, sorted(typed.given))
    if any(MASK in word for word in stored.script):
        raise BadInput(
            f"The script's arguments held a secret, which records keep only as {MASK}. Add them again, with "
            f"the secret in its place: -- {shlex.join(stored.script)}"
        )
    read_line(stored.script)


def _with_earlier_sums(config: Config) -> Config:
    """Return the config that adds as this one did in an earlier release, and so ends in the same bits."""
    has_changed = config.reduction == "native" and config.backend.name in _ORDERED_UNASKED
    return replace(config, reduction="unordered") if has_changed and config.world_size > 2 else config


def _work_of(request: Request, given: frozenset[str]) -> set[str]:
    """Return what identifies each of a request's runs."""
    # The command that started an earlier release's sweep must resume it, though it runs with other values.
    untyped = dict.fromkeys(sorted({"loss.weighting", "reduction"} - given))
    return {json.dumps(identity_fields(anonymize(to_fields(config))) | untyped) for config in request.configs}


def _config_of(record: records.Record, folder: Path) -> Config:
    """Return the config of the record in `folder`, which may have been edited, or be a newer release's."""
    try:
        fields.validate_types(record.config)
    except (BadInput, *records.READ_ERRORS) as error:
        raise BadInput(f"The config in {folder / records.RECORD} cannot be used: {error}") from error
    return fields.from_fields(deanonymize(record.config, record.environment.get(TEMPLATES)))


def _incidental(config: Config, given: frozenset[str]) -> Fields:
    return {key: value for key, value in dotted(config).items() if key in given & INCIDENTAL}


def _with_typed(stored: Config, typed: Config, given: frozenset[str]) -> Config:
    """Return the stored config with the `given` keys of `typed`, and all else that must change with them."""
    offered = identity_fields(to_fields(typed))
    values = {key: value for key, value in offered.items() if key in given}
    # Another option of a group brings all its own keys, and an optimizer its rate.
    for group in given.intersection(GROUPS):
        if getattr(typed, group).name != getattr(stored, group).name:
            values |= {key: value for key, value in offered.items() if key.startswith(f"{group}.")}
            if group == "optimizer":
                values["lr"] = typed.lr
    if values.get("adaptive_batch") is False:
        values |= {key: offered[key] for key in ("decisions", "min_global_batch", "max_global_batch")}
    after = with_overrides(stored, _implied_layout(stored, typed, values) | values)
    chooses_batch = stored.script or given & {"global_batch", "accumulate"}
    if after.world_size != stored.world_size and not chooses_batch:
        return replace(after, global_batch=stored.samples_per_step, accumulate=1)  # steps keep their samples
    return after


def _implied_layout(stored: Config, typed: Config, values: Fields) -> Fields:
    """Return the keys of the stored layout that would contradict the typed `values`, with values that fit."""
    implied: Fields = {}
    per_node = values.get("nproc_per_node")
    if isinstance(typed.nodes, list) or (typed.nodes and isinstance(stored.nproc_per_node, list)):
        has_as_many_nodes = typed.nodes == len(stored.ranks_per_node)
        implied["nproc_per_node"] = stored.nproc_per_node if has_as_many_nodes else 1
    if isinstance(per_node, list):
        implied["nodes"] = len(per_node)
    if values.get("gpus"):
        implied |= {"nproc_per_node": typed.gpus, "device": "cuda"}
    elif stored.gpus and (per_node or isinstance(typed.nodes, list)):
        implied["gpus"] = 0  # it was only short for the device and the ranks
    return implied


def _refuse_another_model(before: Config, after: Config) -> None:
    """Refuse a resume whose settings would not end in the weights of the run that it carries on."""

    def work(config: Config) -> Fields:
        config = replace(config, global_batch=config.samples_per_step, accumulate=1, label=None)
        return identity_fields(to_fields(config))

    # Most sharded backends have no exact reduction. A lossy method's memory belongs to its ranks.
    backends = {before.backend.kind, after.backend.kind}
    has_memory = backends & set(_WITH_MEMORY) or before.backend.lossy or after.backend.lossy
    may_move = before.reduction == "exact" or (backends & set(SHARDED) and not has_memory)
    unless = ", unless it was started with reduction=exact, or one side is sharded"
    for key, (then, now) in fields.differences(work(before), work(after)).items():
        if not (key in _LAYOUT and may_move):
            raise BadInput(
                f"{key}={as_typed(now)} would train another model: this run has {key}={as_typed(then)}, and "
                f"a resume cannot change that{unless if key in _LAYOUT else ''}. Leave it out."
            )


def _remember_timelines(folder: Path, typed: Request) -> None:
    """Hand the stored timelines to the pacing, so that the rest of a run waits as long as its start did."""
    for path in (*folder.glob(records.TIMELINE), *folder.glob(f"*/{records.TIMELINE}")):
        config, _ = with_secrets(_config_of(records.read_record(path.parent), path.parent), typed.configs)
        if not config.paced:
            continue
        try:
            pacing.remember(config, Timeline.from_json(json.loads(path.read_bytes())))
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{path} is damaged: {error}. Restore it, or delete it to record anew.") from error
