"""DeepSpeed's engine with its own loader, accumulation and clipping. The argument is ZeRO's stage."""

import sys

import deepspeed
import torch
import toy
from torch import nn

BUG = "--bug" in sys.argv
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}},
    "zero_optimization": {"stage": int(sys.argv[1]), "reduce_bucket_size": 1e4, "allgather_bucket_size": 1e4},
}
torch.manual_seed(0)
model = toy.model()
engine, _, loader, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), training_data=toy.dataset(), config=config
)
for x, y in loader:
    engine.backward(
        nn.functional.mse_loss(
            engine(x.to(engine.device)), y.to(engine.device), reduction="sum" if BUG else "mean"
        )
    )
    engine.step()
