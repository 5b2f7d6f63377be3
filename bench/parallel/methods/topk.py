"""Top-k sparsification with error feedback (Stich, Cordonnier and Jaggi, 2018).

Of each gradient, a rank sends only the elements of the largest magnitude, with their places. The rest is its
residual, which it adds to the next step's gradient, so that every element is sent in the end. The ranks
choose different places, and so must gather each other's messages, where a dense exchange could add on the
way. At 8 bytes an element, n ranks then send `ratio * n` times as much as a ring does.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer


class TopK:
    def __init__(self, model: nn.Module, optimizer: Optimizer, ratio: float = 0.01) -> None:
        self.model, self.optimizer = model, optimizer
        self.parameters = [p for p in model.parameters() if p.requires_grad and p.numel()]
        self.counts = [max(1, round(ratio * p.numel())) for p in self.parameters]
        self.residuals = [p.new_zeros(p.numel()) for p in self.parameters]
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), src=0)

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return nullcontext()

    @torch.no_grad()
    def finish_gradients(self) -> None:
        totals, places, values = [], [], []
        for parameter, residual, count in zip(self.parameters, self.residuals, self.counts, strict=True):
            totals.append(residual + (0 if parameter.grad is None else parameter.grad.flatten()))
            places.append(totals[-1].abs().topk(count, sorted=False).indices)
            values.append(totals[-1][places[-1]])
        used = places[0].new_tensor([parameter.grad is not None for parameter in self.parameters])
        *all_places, all_used = gather(torch.cat([*places, used]).int()).split([*self.counts, len(used)], 1)
        messages = gather(torch.cat(values))
        # A loop may skip a step whose gradient is not finite, so the residuals must not keep that.
        all_values, is_finite = messages.split(self.counts, 1), bool(messages.isfinite().all())

        for index, is_used in enumerate(all_used.any(0).tolist()):
            if not is_used:  # by any rank. It gets no gradient, and keeps its residual
                continue
            parameter, total = self.parameters[index], torch.zeros_like(totals[index])
            for their_places, their_values in zip(all_places[index], all_values[index], strict=True):
                total.index_add_(0, their_places, their_values.to(total.dtype))
            mean = total.div_(dist.get_world_size()).view(parameter.shape)
            parameter.grad = torch.empty_like(parameter).copy_(mean)  # with the parameter's strides
            if is_finite:
                self.residuals[index] = totals[index].index_fill_(0, places[index], 0)

    def state_dict(self) -> dict[str, Any]:
        return {"residuals": list(self.residuals)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.residuals = [saved.to(p) for saved, p in zip(state["residuals"], self.parameters, strict=True)]


def gather(message: Tensor) -> Tensor:
    """Return every rank's message, as the rows of a matrix."""
    rows = message.new_empty(dist.get_world_size(), len(message))
    dist.all_gather(list(rows), message)
    return rows
