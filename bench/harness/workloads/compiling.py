"""`compile=true`. Block by block, so that every backend's hooks stay outside the compiled code."""

from collections.abc import Sequence

import torch
import torch._inductor.config
from torch import nn

# torch's own limit, for the model and for the verifier's copy.
_COMPILATIONS_FOR_A_BLOCK = 2 * 8


def compile_blocks(model: nn.Module, blocks: Sequence[str]) -> None:
    modules = [model.get_submodule(path) for path in dict.fromkeys(blocks)] or [model]
    kinds = {(type(module), *(p.shape for p in module.parameters())) for module in modules}
    torch._dynamo.config.recompile_limit = _COMPILATIONS_FOR_A_BLOCK * len(kinds)
    torch._dynamo.config.optimize_ddp = (
        False  # it would cut the graph at DDP's buckets, and so change the bits
    )
    torch._inductor.config.fallback_random = True  # so that the masks are those of the plan's seeds
    torch._inductor.config.compile_threads = 1
    for module in modules:
        module.forward = torch.compile(module.forward)
