"""From `resume=DIR` or `replay=DIR` back to the request that made the folder."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench import records
from bench.config.compose import Variant
from bench.config.fields import (
    INCIDENTAL,
    Fields,
    differences,
    flat,
    from_fields,
    identity_fields,
    to_fields,
    with_overrides,
)
from bench.config.layout import Allocation
from bench.config.request import Kind, Request
from bench.config.schema import GROUPS, SHARDED, Config
from bench.config.secrets import refuse_masks, with_secrets
from bench.errors import BadInput, as_typed
from bench.launch import pacing
from bench.records.privacy import TEMPLATES, anonymize, deanonymize, templates, without_secrets
from bench.records.timeline import Timeline
from bench.report.checks import refuse_check

# None of these changes the mathematics, and under reduction=exact not a bit.
_LAYOUT = {
    *("backend.shard", "backend.stage"),
    *("backend", "backend.bucket_mb", "backend.colocate", "nodes", "nproc_per_node", "servers", "transport"),
    *("gpus", "launcher", "link", "link_delay", "link_changes"),
}


def write_sweep(folder: Path, kind: Kind, variants: Sequence[Variant]) -> None:
    runs = []
    for variant in variants:
        fields = to_fields(variant.config)
        runs.append(anonymize({"config": fields, "varied": list(variant.varied)}))
        if exact := templates(fields):
            runs[-1][TEMPLATES] = exact
    records.write_json(folder / records.SWEEP, {"kind": kind, "runs": runs})


def request_to_resume(request: Request, folder: Path, allocation: Allocation | None) -> Request:
    """The folder's own request, with those of the typed keys that may change."""
    refuse_check(folder, f"resume={folder}")
    typed = flat(to_fields(request.config))
    if typed["out"] and Path(typed["out"]).expanduser().resolve() != folder.resolve():
        raise BadInput(f"resume={folder} carries on in its own folder. Leave out={typed['out']} out.")
    incidental = {key: typed[key] for key in request.given & INCIDENTAL - {"out", "resume"}}
    configs = [variant.config for variant in request.variants]
    if (folder / records.SWEEP).exists():
        saved, for_secrets = _sweep_in(folder, configs)
        if request.given - INCIDENTAL - for_secrets and not _configs_of(saved, request.given) <= _configs_of(
            request.resolved(allocation), request.given
        ):
            raise BadInput(f"resume={folder} holds another sweep than this. Give resume={folder} alone.")
    elif (folder / records.RECORD).exists():
        config, for_secrets = with_secrets(_config_of(record := records.read_record(folder)), configs)
        refuse_masks(with_overrides(config, incidental))
        if incidental.get("save_model") and record.is_finished and not (folder / records.MODEL).exists():
            raise BadInput(
                f"resume={folder} has finished without saving. Use replay={folder} save_model=true."
            )
        if request.kind != Kind.RUN:
            raise BadInput(f"resume={folder} holds one run, not a sweep. Give resume={folder} alone.")
        saved = Request(Kind.RUN, [Variant(_with_typed(config, request.config, request.given - for_secrets))])
        _refuse_another_model(config, saved.config)
    else:
        raise BadInput(
            f"resume={folder} holds neither {records.RECORD} nor {records.SWEEP}. "
            "Give the folder that a run or a sweep printed, or use out= to start a new one."
        )
    _remember_timelines(folder, configs)
    variants = [
        replace(variant, config=with_overrides(variant.config, incidental)) for variant in saved.variants
    ]
    return replace(saved, variants=variants).resolved(allocation)


def request_to_replay(request: Request, folder: Path) -> Request:
    """The folder's run again, with its decisions, as a new run in which any key may change."""
    refuse_check(folder, f"replay={folder}")
    if not (folder / records.RECORD).exists():
        raise BadInput(f"replay={folder} holds no {records.RECORD}. Give the folder of one run.")
    record = records.read_record(folder)
    config = replace(_config_of(record), out=None)
    if config.adaptive_batch and not record.is_finished:
        raise BadInput(f"replay={folder} has yet to make all its decisions. Finish it with resume={folder}.")
    if config.adaptive_batch:
        config = replace(config, decisions=[vars(decision) for decision in record.decisions])
    _remember_timelines(folder, [variant.config for variant in request.variants])
    variants = []
    for variant in request.variants:
        typed = flat(to_fields(variant.config))
        new, for_secrets = with_secrets(config, [variant.config])
        new = _with_typed(new, variant.config, request.given - for_secrets)
        new = with_overrides(new, {key: typed[key] for key in request.given & INCIDENTAL})
        variants.append(replace(variant, config=new))
    return replace(request, variants=variants).resolved()


def _config_of(record: records.Record) -> Config:
    return from_fields(deanonymize(record.config, record.environment.get(TEMPLATES)))


def _with_typed(config: Config, typed: Config, given: frozenset[str]) -> Config:
    """`config`, with the typed keys and what cannot stay as it was beside them."""
    fields = identity_fields(to_fields(typed))
    values = {key: value for key, value in fields.items() if key in given}
    for group in (group for group in GROUPS if group in given):
        if getattr(typed, group).name != getattr(config, group).name:
            values |= {key: value for key, value in fields.items() if key.startswith(f"{group}.")}
            values |= {"lr": typed.lr} if group == "optimizer" else {}
    if values.get("adaptive_batch") is False:
        values |= {key: fields[key] for key in ("decisions", "min_global_batch", "max_global_batch")}
    each = values.get("nproc_per_node")
    if values.get("gpus"):
        values = {"nproc_per_node": typed.gpus, "device": "cuda"} | values
    elif config.gpus and (each or isinstance(typed.nodes, list)):
        values = {"gpus": 0} | values  # it was only short for the device and the ranks
    if isinstance(each, list):
        values = {"nodes": len(each)} | values
    if isinstance(typed.nodes, list) or (typed.nodes and isinstance(config.nproc_per_node, list)):
        is_as_it_was = typed.nodes == len(config.ranks_per_node)
        values = {"nproc_per_node": config.nproc_per_node if is_as_it_was else 1} | values
    after = with_overrides(config, values)
    if after.world_size != config.world_size and not given & {"global_batch", "accumulate"}:
        # The steps keep their samples.
        return replace(after, global_batch=config.samples_per_step, accumulate=1)
    return after


def _refuse_another_model(before: Config, after: Config) -> None:
    def fields(config: Config) -> Fields:
        config = replace(config, global_batch=config.samples_per_step, accumulate=1, label=None)
        return identity_fields(to_fields(config))

    # Most sharded backends have no exact reduction. PowerSGD's memory belongs to its ranks.
    backends = {before.backend.name, after.backend.name}
    may_move = before.reduction == "exact" or (backends & set(SHARDED) and "ddp_powersgd" not in backends)
    for key, (then, now) in differences(fields(before), fields(after)).items():
        if not (key in _LAYOUT and may_move):
            unless = (
                ", unless it was started with reduction=exact, or one side is sharded"
                if key in _LAYOUT
                else ""
            )
            raise BadInput(
                f"{key}={as_typed(now)} would train another model: this run has {key}={as_typed(then)}, and "
                f"a resume cannot change that{unless}. Leave it out."
            )


def _sweep_in(folder: Path, typed: Sequence[Config]) -> tuple[Request, set[str]]:
    """The folder's sweep, and the typed keys that only gave its secrets again."""
    path = folder / records.SWEEP
    try:
        saved = records.read_json(path)
        variants, for_secrets = [], set()
        for run in without_secrets(saved["runs"]):
            config, used = with_secrets(from_fields(deanonymize(run["config"], run.get(TEMPLATES))), typed)
            variants.append(Variant(config, tuple(run["varied"])))
            for_secrets |= used
        return Request(Kind(saved["kind"]), variants), for_secrets
    except records.READ_ERRORS as error:
        raise BadInput(f"{path} is damaged: {error}. Restore it, or resume its runs one by one.") from error


def _configs_of(request: Request, given: frozenset[str]) -> set[str]:
    """The command that started a sweep resumes it, though the default weighting has changed since."""
    fields = (anonymize(to_fields(variant.config)) for variant in request.variants)
    untyped = dict.fromkeys({"loss.weighting"} - given)
    return {json.dumps(identity_fields(config) | untyped) for config in fields}


def _remember_timelines(folder: Path, typed: Sequence[Config]) -> None:
    """So that the rest of a paced run or sweep waits out what its beginning did."""
    for path in (*folder.glob(records.TIMELINE), *folder.glob(f"*/{records.TIMELINE}")):
        config, _ = with_secrets(_config_of(records.read_record(path.parent)), typed)
        if not config.paced:
            continue
        try:
            pacing.remember(config, Timeline.from_json(json.loads(path.read_bytes())))
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{path} is damaged: {error}. Restore it, or delete it to record anew.") from error
