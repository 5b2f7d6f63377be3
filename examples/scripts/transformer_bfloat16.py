"""torch's own transformer under bfloat16 autocast, compiled outside DDP, with time as the first dimension."""

import torch
import toy
from torch import nn

toy.start()
layer = nn.TransformerEncoderLayer(32, 4, 64)
model = nn.Sequential(
    nn.Embedding(50, 32), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), nn.Linear(32, 50)
)
model = torch.compile(nn.parallel.DistributedDataParallel(model))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
text = torch.randint(50, (192, 12), generator=torch.Generator().manual_seed(0))
for (tokens,) in toy.batches(torch.utils.data.TensorDataset(text)):
    with torch.autocast("cpu", torch.bfloat16):
        loss = nn.functional.cross_entropy(model(tokens.T).flatten(0, 1), tokens.T.flip(0).flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
