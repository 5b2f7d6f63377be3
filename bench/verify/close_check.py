"""The exchange of a replayed step: verify it, and if it is wrong, find out how."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from bench.records import Cause, Finding
from bench.system.collectives import all_gather_json
from bench.verify.diagnosis import Scene, diagnose
from bench.verify.evidence import Evidence
from bench.verify.exchange import Exchange, Flat, Tally
from bench.verify.projection import first_oblique
from bench.verify.recorder import Recorder
from bench.verify.reference import Reference


def check_exchange(
    reference: Reference,
    recorder: Recorder,
    local: Sequence[Tensor | None],
    evidence: Evidence,
    delivered_before: Sequence[int | None],
) -> tuple[Tally, Finding | None]:
    """Collective. The finding is about what this rank received."""
    promise, names, rank = reference.promise, list(recorder.named), dist.get_rank()
    sizes = [parameter.numel() for parameter in recorder.named.values()]
    delivered = [parameter.grad for parameter in recorder.named.values()]
    terms = [Flat(local, sizes, torch.float64 if promise.exact else promise.dtype)]
    if promise.error_feedback:
        kept_back = [None if residual is None else -residual for residual in recorder.residuals()]
        terms += [Flat(term, sizes, promise.dtype) for term in (recorder.residuals_before, kept_back)]
    exchange = Exchange(terms, Flat(delivered, sizes, promise.dtype), promise)
    tally, prints = exchange.verify(), all_gather_json(evidence.delivered)

    if not tally.wrong and all(own == prints[0] for own in prints):
        index = first_oblique(delivered, recorder.residuals()) if promise.projects else None
        if index is None:
            return tally, None
        message = (
            f"at step {evidence.step} the gradient of {names[index]} is not a projection of the mean, so it "
            "errs by more than low-rank compression explains. Look at the sums inside the hook."
        )
        return tally, Finding(Cause.UNEXPLAINED, evidence.step, rank, names[index], message)

    errors = exchange.inspect()
    index = next((n for n, tensor in enumerate(errors) if tensor.wrong), None)
    if index is None:
        return tally, None
    scene = Scene.of(
        reference,
        evidence.step,
        rank,
        names[index],
        received=[own[index] for own in prints],
        received_before=delivered_before[index] if delivered_before else None,
        everywhere=all(tensor.wrong or not tensor.nonzero for tensor in errors),
    )
    return tally, diagnose(scene, errors)
