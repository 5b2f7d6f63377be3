"""Images that lie on the device, so that a step's time is not that of the loading."""

import torch

_POOL = 256


class Resident(torch.utils.data.Dataset):
    def __init__(self, side):
        device = "cuda" if torch.cuda.is_available() else "cpu"
        self.images = torch.randn(_POOL, 3, side, side).to(device)
        self.labels = torch.randint(1000, [_POOL]).to(device)

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        return index % _POOL

    def collate_fn(self, indices):
        chosen = torch.tensor(indices).to(self.images.device, non_blocking=True)
        return self.images[chosen], self.labels[chosen]
