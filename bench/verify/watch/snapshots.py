"""What a rank tells the others of its weights and its step."""

import zlib
from collections.abc import Mapping

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.verify.fingerprints import fingerprint, fingerprints
from bench.verify.watch.backward import Loss
from bench.verify.watch.invariants import Replica, Seen
from bench.verify.watch.subjects import has_ddp, optimized, require_replica, unwrapped_model
from bench.verify.watch.witness import Witness


def of_weights(model: nn.Module, optimizer: Optimizer) -> Replica:
    require_replica(model, optimizer)
    model = unwrapped_model(model)
    named = dict(model.named_parameters()) | optimized(model, optimizer)
    trained = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
    return Replica(
        layout=_layout(named),
        trained={name: fingerprint(parameter) for name, parameter in trained.items()},
        frozen={name: fingerprint(parameter) for name, parameter in named.items() if name not in trained},
        has_nan=any(bool(parameter.isnan().any()) for parameter in trained.values()),
    )


def of_step(model: nn.Module, optimizer: Optimizer, witness: Witness) -> Seen:
    loss = witness.passes[-1] if witness.passes else Loss(1, [])
    return Seen(
        layout=_layout(witness.named),
        saw_forward=witness.saw_forward,
        under_ddp=witness.saw_ddp or has_ddp(model),
        buffers=witness.buffers,
        inputs=witness.inputs,
        random_state=witness.random_state,
        rates=[float(group.get("lr") or 0) for group in optimizer.param_groups],
        left_over=witness.left_over,
        local_gradient=fingerprints(witness.sums.get(name) for name in witness.named),
        delivered=witness.gradient_prints(),
        is_finite=all(bool(magnitude.isfinite().all()) for magnitude in witness.magnitudes.values()),
        passes=len(witness.passes),
        samples=witness.samples,
        elements=witness.elements,
        # A scaler leaves the unscaling to a fused optimizer.
        loss=loss if getattr(optimizer, "grad_scale", None) is None else loss._replace(by_scaler=1),
    )


def _layout(named: Mapping[str, Tensor]) -> int:
    return zlib.crc32(repr([(name, tensor.shape, tensor.dtype) for name, tensor in named.items()]).encode())
