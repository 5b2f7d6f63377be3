"""What to change. Each of the `_RULES` yields its advice if it applies.

A change that the sweep has measured is given with its gain. Any other comes with a command to measure it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from statistics import median

from bench.config.target import idle_keys
from bench.errors import listed, plural
from bench.records import is_own_backend
from bench.report.answer import edits
from bench.report.answer.rivals import (
    LEAST_GAIN,
    Rivals,
    is_plain_ddp,
    overrides_apart,
    why_unfit,
)
from bench.report.answer.schema import Advice, Culprit
from bench.report.ranking import LEAST_LAUNCHES
from bench.report.runs import Repeats, group_by

_REPEATS = f"repeats={LEAST_LAUNCHES}"
_SEEDS, _USUAL_TARGET = "seed=1,2,3,4,5", 0.9
_MOSTLY = 0.5
# A sweep may give these keys to all its backends, and DDP stays as it is.
_NOT_FOR_DDP = (
    "backend.hook",
    "backend.factory",
    "backend.args",
    "backend.colocate",
    "backend.lossy",
    *idle_keys("ddp"),
)


def advice_for(rivals: Rivals, culprit: Culprit) -> list[Advice]:
    return [advice for rule, needs in _RULES if needs in (None, culprit) for advice in rule(rivals)]


def _slow_host(rivals: Rivals) -> Iterator[Advice]:
    found = ((run, run.record.straggler) for run in rivals.present.runs)
    if median(run.data_share_of(slow.rank) for run, slow in found if slow) > _MOSTLY:
        yield Advice("look at that rank's loader and disk, and at what it alone does between the passes")
    else:
        yield Advice("see whether that rank has more work than the others, or a slower or busier host")


def _slow_loading(rivals: Rivals) -> Iterator[Advice]:
    run, loop = rivals.run, rivals.run.record.loop
    if not loop:
        workers = run["loader_workers"]
        if (
            all(rival.first["loader_workers"] == workers for rival in rivals.variants)
            and not run["adaptive_batch"]
        ):
            command = run.command_with(f"loader_workers={workers},{max(2, 2 * workers)}", _REPEATS)
            yield Advice("try more loader workers", command=command)
    elif loop.loader_workers is None:
        text = "no DataLoader was seen, so look in a trace for what runs between the passes"
        yield Advice(text, command=run.command_with("profile=3"))
    else:
        text = f"if it is the loader, give that more workers than its {loop.loader_workers}"
        yield Advice(text, edits=edits.for_loader(loop, max(2, 2 * loop.loader_workers)), command=run.command)


def _needless_exchanges(rivals: Rivals) -> Iterator[Advice]:
    run, loop = rivals.run, rivals.run.record.loop
    # The passes of several models, as in a GAN, each need their exchange.
    if loop and loop.models == 1 and loop.exchanges > 1 and run.ranks > 1 and not run.own_strategy:
        text = f"exchange once a step and not {loop.exchanges} times, if those passes add up to one gradient"
        yield Advice(text, edits=edits.for_no_sync(loop), command=run.command)


def _faster_rival(rivals: Rivals) -> Iterator[Advice]:
    """Name the fastest lossless rival, and then a lossy one whose steps are clearly faster still."""
    lossless, lossy, best = rivals.fastest(lossy=False), rivals.fastest(lossy=True), rivals.present
    if lossless:
        gain, name = rivals.gain(lossless), rivals.name(lossless)
        ran = f"ran {gain.times:.2f} times as fast as {gain.over}"
        if gain.is_clear:
            best = lossless
            yield _switch_to(lossless, rivals)
        elif gain.times < LEAST_GAIN:
            yield Advice(f"no other choice helps: the best, {name}, {ran}", gain=gain)
        else:
            noise = f"steps. Add {_REPEATS} to tell" if gain.launches < LEAST_LAUNCHES else "repeats"
            yield Advice(f"none is proven: {name} {ran}, which is within the noise of the {noise}", gain=gain)
    if lossy and rivals.gain(lossy).is_clear and rivals.is_faster(lossy, best):
        yield _worth_a_trial(lossy, rivals)


def _worth_a_trial(rival: Repeats, rivals: Rivals) -> Advice:
    """Say that a lossy rival's steps are quicker, which is no reason to switch, and how to find out."""
    run, gain = rival.first, rivals.gain(rival)
    settings = _settings_of(rival, rivals)
    text = (
        f"none yet: the steps of {settings} ran {gain.times:.2f} times as fast as {gain.over}'s "
        f"({run.origin}), but it is lossy and may need more of them"
    )
    if run["script"]:
        text += ". Before you keep it, compare the time to your own validation score"
        return Advice(text, settings, gain, True, edits.for_backend(run))
    text += ". Judge it by its time to your target_accuracy"
    present, command = rivals.run, None
    is_named = run["backend"] != present["backend"] and not any(
        "compression=" in word for word in run.overrides
    )
    if is_named and run["model"] != "payload":
        # Somewhat below where the present config ended, so that most seeds get there.
        target = math.floor(95 * (present.record.test_accuracy or 0)) / 100 or _USUAL_TARGET
        keys = [f"backend={present['backend']},{run['backend']}", f"target_accuracy={target:g}", _SEEDS]
        own = [word for word in run.overrides if word.startswith("backend.")]
        # The few steps of a paced run were enough to time it, and are too few to train.
        command = run.command_with(*keys, *own, without=["steps"] if run["paced"] else [])
    return Advice(text, settings, gain, True, command=command)


def _settings_of(rival: Repeats, rivals: Rivals) -> str:
    return " ".join(overrides_apart(rival.first, [rivals.run])) or f"backend={rival.first['backend']}"


def _switch_to(rival: Repeats, rivals: Rivals) -> Advice:
    run, gain = rival.first, rivals.gain(rival)
    settings = _settings_of(rival, rivals)
    launches = f"{plural(gain.launches, 'launch')} each"
    is_tentative = gain.launches < LEAST_LAUNCHES
    basis = run.origin if is_tentative else f"{launches}, {run.origin}"
    text = f"{settings} ran {gain.times:.2f} times as fast as {gain.over} ({basis})"
    if is_tentative:
        text += f". That rests on only {launches}, so confirm it with {_REPEATS} or more"
    if run.further_hosts > rivals.run.further_hosts:
        text += f". It took {plural(run.further_hosts, 'further host')} for its servers"
    lines, command = edits.for_backend(run), None
    if run["script"] and not lines and run["backend"] == "byteps":
        text += ". A script by itself has a server on each node, and may gain less"
        command = run.command_with(
            "backend=ddp,byteps", "backend.colocate=true", _REPEATS, without=["servers"]
        )
    elif run["script"] and not lines and not is_plain_ddp(run):
        text += ". Lockstep has no lines that bring it into a script"
    return Advice(text, settings, gain, False, lines, command)


def _unfit_rivals(rivals: Rivals) -> Iterator[Advice]:
    """Name the rivals that were passed over, since one of them might be the best."""
    if rivals.run.ranks == 1 or rivals.present.caveat:
        return
    unfit = [rival for rival in rivals.variants if rival is not rivals.present and why_unfit(rival)]
    for alike in group_by(unfit, why_unfit):
        yield Advice(f"not judged for {listed(map(rivals.name, alike))}: {why_unfit(alike[0])}")


def _missing_original(rivals: Rivals) -> Iterator[Advice]:
    """Propose to run the script under its own DDP too, since that is what any change would replace."""
    run = rivals.run
    if run["script"] and run.ranks > 1 and run["backend"] != "ddp" and not rivals.present.caveat:
        own = [word for word in run.overrides if word.startswith(_NOT_FOR_DDP)]
        name = "custom" if is_own_backend(run.record.config["backend"]) else run["backend"]
        command = run.command_with(f"backend=ddp,{name}", *own, _REPEATS)
        yield Advice("the gain over the script's own DDP is not known", command=command)


def _untried_backend(rivals: Rivals) -> Iterator[Advice]:
    """Propose the usual remedies for a slow exchange, the lossless one first, unless a rival has helped."""
    run, fastest = rivals.run, rivals.fastest(lossy=False)
    if run["backend"] != "ddp" or run.own_strategy or (fastest and rivals.gain(fastest).is_clear):
        return
    has_lossy = any(rival.is_lossy for rival in rivals.variants)
    if not any(rival.first["backend"] == "bucketed" for rival in rivals.variants):
        command = run.command_with("backend=ddp,bucketed", _REPEATS)
        yield Advice("try bucketed, which can hide more of the exchange behind the passes", command=command)
    elif fastest and not has_lossy and run["reduction"] not in ("ordered", "exact"):
        command = run.command_with("backend=ddp,ddp_fp16", _REPEATS)
        yield Advice("try ddp_fp16, which sends half the bytes but is lossy", is_lossy=True, command=command)


# Each rule with the bottleneck that it is for, or None if it is for any.
_RULES: Sequence[tuple[Callable[[Rivals], Iterator[Advice]], Culprit | None]] = (
    (_slow_host, Culprit.STRAGGLER),
    (_slow_loading, Culprit.DATA),
    (_needless_exchanges, None),
    (_faster_rival, None),
    (_unfit_rivals, None),
    (_missing_original, None),
    (_untried_backend, Culprit.EXCHANGE),
)
