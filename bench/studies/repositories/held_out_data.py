"""Makes the tiny data sets that the held-out scripts read. Each function fills one case's folder.

All is drawn from fixed seeds. Texts and recordings differ in length, as real ones do.
"""

import json
import random
import string
import wave
from pathlib import Path

import numpy as np

from bench.studies.repositories.vision_data import image_folders

_SAMPLE_RATE = 16_000


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def for_dino(folder: Path) -> None:
    """Write pictures, and an empty list of models where the script would cache one from torch's hub."""
    image_folders(folder)
    _write(folder / "tiny/hub/facebookresearch_xcit_main/hubconf.py", "")


def for_minimind(folder: Path) -> None:
    """Write lines of 4 to 24 random words. The repository has its own tokenizer."""
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=3)) for _ in range(128)]
    lines = (" ".join(chance.choices(words, k=chance.randint(4, 24))) for _ in range(512))
    _write(folder / "tiny.jsonl", "".join(f"{json.dumps({'text': line})}\n" for line in lines))


def _write_sound(path: Path, signal: np.ndarray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setnchannels(1)
        file.setsampwidth(2)
        file.setframerate(_SAMPLE_RATE)
        file.writeframes((signal.clip(-1, 1) * 32767).astype("<i2").tobytes())


def for_speechbrain(folder: Path) -> None:
    """Write hummed notes with their manifests, and noises beside the archive that would have held them."""
    generator = np.random.default_rng(0)
    for split, count in {"train": 48, "valid": 4, "test": 4}.items():
        manifest = {}
        for number in range(count):
            name, seconds = f"{split}{number:02}", generator.uniform(0.6, 1.2)
            phase = 2 * np.pi * generator.uniform(100, 300) * np.arange(0, seconds, 1 / _SAMPLE_RATE)
            note = sum(np.sin(overtone * phase) / overtone for overtone in range(1, 9))
            _write_sound(folder / f"tiny/{name}.wav", 0.2 * note + generator.normal(0, 0.01, len(phase)))
            manifest[name] = {"wav": f"{{data_root}}/{name}.wav", "length": seconds}
        _write(folder / f"{split}.json", json.dumps(manifest))
    for number in range(32):
        _write_sound(folder / f"tiny/noise/{number:02}.wav", generator.normal(0, 0.1, 2 * _SAMPLE_RATE))
    _write(folder / "tiny/noise/data.zip", "")
