"""Makes the tiny data sets and models that the vision scripts read. Each function fills one case's folder.

All is drawn from fixed seeds. The pictures are coloured boxes on noise, so no two are alike.
"""

import io
import json
import pickle
import shutil
import string
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

CLASSES = ("red", "green", "blue", "grey", "pink", "teal")  # timm reports the five likeliest
_COLOURS = ((220, 30, 30), (30, 200, 30), (30, 30, 220), (128, 128, 128), (250, 160, 200), (0, 128, 128))
_SIZE = 64
# torchvision refuses CIFAR-10's files unless they have the checksums of the real ones.
_WITHOUT_CHECKSUMS = """\
from bench.system.patching import once_imported


def accept_any_content(cifar):
    cifar.check_integrity = lambda path, md5=None: True


once_imported("torchvision.datasets.cifar", accept_any_content)
"""


@dataclass(frozen=True)
class Picture:
    """One sample, with its labels for every kind of task."""

    number: int
    image: Image.Image
    boxes: list[tuple[int, int, int, int, int]]  # the class, and the left, top, width and height in pixels

    @property
    def label(self) -> int:
        return self.boxes[0][0]

    @property
    def caption(self) -> str:
        return f"{self.number} " + " and ".join(CLASSES[box[0]] for box in self.boxes)


def pictures(count: int, seed: int = 0, size: int = _SIZE) -> Iterator[Picture]:
    """Yield pictures with one to five boxes each, as real ones have unequal numbers of objects."""
    generator = np.random.default_rng(seed)
    for number in range(count):
        pixels = generator.integers(0, 256, (size, size, 3), dtype=np.uint8)
        boxes = []
        for place in range(generator.integers(1, 6)):
            kind = (number + place) % len(CLASSES)
            width, height = map(int, generator.integers(size // 4, size // 2, 2))
            left, top = int(generator.integers(size - width)), int(generator.integers(size - height))
            pixels[top : top + height, left : left + width] = _COLOURS[kind]
            boxes.append((kind, left, top, width, height))
        yield Picture(number, Image.fromarray(pixels), boxes)


def _splits(train: int = 48) -> dict[str, list[Picture]]:
    return {"train": list(pictures(train)), "val": list(pictures(12, seed=1))}


def _save(picture: Picture, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{picture.number:03d}.png"
    picture.image.save(path)
    return path


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def image_folders(folder: Path, train: int = 48) -> None:
    """Write tiny/train and tiny/val, with a folder for each class."""
    for split, samples in _splits(train).items():
        for picture in samples:
            _save(picture, folder / "tiny" / split / CLASSES[picture.label])


def for_open_clip(folder: Path) -> None:
    """Write the same captioned pictures as a table and as four shards, and a small model."""
    samples = list(pictures(48))
    rows = [
        f"{_save(picture, folder / 'tiny').relative_to(folder)}\t{picture.caption}" for picture in samples
    ]
    _write(folder / "tiny/train.csv", "\n".join(["filepath\ttitle", *rows]))
    for shard in range(4):
        with tarfile.open(folder / f"tiny/train-{shard}.tar", "w") as tar:
            for picture in samples[shard::4]:
                name, caption = f"{picture.number:03d}", picture.caption.encode()
                tar.add(folder / f"tiny/{name}.png", f"{name}.png")
                member = tarfile.TarInfo(f"{name}.txt")
                member.size = len(caption)
                tar.addfile(member, io.BytesIO(caption))
    model = {
        "embed_dim": 32,
        "vision_cfg": {"image_size": 32, "layers": 2, "width": 64, "patch_size": 8},
        "text_cfg": {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 2},
    }
    _write(folder / "open_clip/model_configs/tiny.json", json.dumps(model))


def _autoencoder() -> Any:
    """Return one that shrinks a picture eightfold into four channels, as Stable Diffusion's does."""
    from diffusers import AutoencoderKL  # type: ignore[import-not-found]

    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(4,) * 4,
        norm_num_groups=2,
        mid_block_add_attention=False,
    )


def for_dit(folder: Path) -> None:
    """Write pictures, and an autoencoder into the folder whose name the script takes for one on the hub."""
    import torch

    image_folders(folder)
    torch.manual_seed(0)
    _autoencoder().save_pretrained(folder / "stabilityai/sd-vae-ft-ema")


def for_unconditional(folder: Path) -> None:
    image_folders(folder)
    model = {
        "sample_size": 16,
        "layers_per_block": 1,
        "block_out_channels": [8, 16],
        "norm_num_groups": 4,
        "down_block_types": ["DownBlock2D", "AttnDownBlock2D"],
        "up_block_types": ["AttnUpBlock2D", "UpBlock2D"],
    }
    _write(folder / "tiny/unet.json", json.dumps(model))


def for_text_to_image(folder: Path) -> None:
    """Write captioned pictures, and the five parts of a Stable Diffusion whose tokens are single letters."""
    import torch
    from diffusers import DDPMScheduler, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    rows = [
        json.dumps({"file_name": _save(picture, folder / "tiny/train").name, "text": picture.caption})
        for picture in pictures(48)
    ]
    _write(folder / "tiny/train/metadata.jsonl", "\n".join(rows))
    letters = string.ascii_lowercase + string.digits
    tokens = ["<|startoftext|>", "<|endoftext|>", *letters, *(f"{letter}</w>" for letter in letters)]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    encoder = CLIPTextConfig(
        vocab_size=len(tokens),
        bos_token_id=0,
        eos_token_id=1,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    torch.manual_seed(0)
    parts = {
        "scheduler": DDPMScheduler(),
        "tokenizer": CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=16),
        "text_encoder": CLIPTextModel(encoder),
        "vae": _autoencoder(),
        "unet": UNet2DConditionModel(
            layers_per_block=1,
            block_out_channels=(8, 16),
            norm_num_groups=4,
            down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=2,
        ),
    }
    for name, part in parts.items():
        part.save_pretrained(folder / "tiny/model" / name)


def for_yolo(folder: Path) -> None:
    """Write pictures with YOLO's labels, and a font in the place of the one that would be downloaded."""
    import matplotlib

    for split, samples in _splits().items():
        for picture in samples:
            name = _save(picture, folder / "tiny/images" / split).stem
            lines = []
            for kind, left, top, width, height in picture.boxes:
                box = (left + width / 2, top + height / 2, width, height)
                lines.append(" ".join([str(kind), *(str(pixels / _SIZE) for pixels in box)]))
            _write(folder / f"tiny/labels/{split}/{name}.txt", "\n".join(lines))
    data = {"path": "tiny", "train": "images/train", "val": "images/val", "names": CLASSES}
    _write(folder / "tiny.yaml", json.dumps(data))
    font = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    (folder / "tiny/Ultralytics").mkdir()
    shutil.copy(font, folder / "tiny/Ultralytics/Arial.ttf")


def for_detr(folder: Path) -> None:
    """Write pictures with COCO's labels, and random weights where the pretrained backbone would be cached."""
    import torch
    from torchvision.models import ResNet18_Weights, resnet18

    for split, samples in _splits(train=16).items():
        images, objects = [], list[dict[str, Any]]()
        for picture in samples:
            name = _save(picture, folder / f"tiny/{split}2017").name
            images.append({"id": picture.number, "file_name": name, "width": _SIZE, "height": _SIZE})
            for kind, *box in picture.boxes:
                label = {"category_id": kind + 1, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
                objects.append({"id": len(objects) + 1, "image_id": picture.number, **label})
        categories = [{"id": kind + 1, "name": name} for kind, name in enumerate(CLASSES)]
        labels = {"info": {}, "images": images, "annotations": objects, "categories": categories}
        _write(folder / f"tiny/annotations/instances_{split}2017.json", json.dumps(labels))
    cache = folder / "tiny/hub/checkpoints"
    cache.mkdir(parents=True)
    torch.manual_seed(0)
    torch.save(resnet18().state_dict(), cache / Path(ResNet18_Weights.IMAGENET1K_V1.url).name)


def for_mmengine(folder: Path) -> None:
    """Write pictures in CIFAR-10's files, and a start-up module that lets torchvision accept them."""
    target = folder / "data/cifar10/cifar-10-batches-py"
    target.mkdir(parents=True)
    for seed, name in enumerate([*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]):
        samples = list(pictures(64, seed, size=32))
        data = np.stack([np.asarray(picture.image).transpose(2, 0, 1).ravel() for picture in samples])
        batch = {"data": data, "labels": [picture.label for picture in samples]}
        (target / name).write_bytes(pickle.dumps(batch))
    (target / "batches.meta").write_bytes(pickle.dumps({"label_names": CLASSES}))
    _write(folder / "tiny/sitecustomize.py", _WITHOUT_CHECKSUMS)


def for_mingpt(folder: Path) -> None:
    """Write a text, of which the script keeps the first twentieth."""
    letters = np.random.default_rng(0).choice(list(string.ascii_lowercase), 4000)
    _write(folder / "tiny.txt", "".join(letters))
