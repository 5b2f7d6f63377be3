"""Makes the tiny data, tokenizers and models of the cases in `language`.

The text is random words. Its lines differ in length, as real ones do, so that a loss which is averaged
over each rank's own tokens shows. Where a script names a model or a dataset of Hugging Face's hub, a folder
of that name takes its place.

Each public function writes below the folder that it is given, and imports what only its own case needs.
"""

import importlib
import json
import pickle
import random
import struct
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

_SPECIAL_TOKENS = {"unk_token": "<unk>", "pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
_VOCABULARY = 128
_WORDS = [f"w{number}" for number in range(_VOCABULARY - len(_SPECIAL_TOKENS))]
_WIDTH = 32
_HIDDEN_WIDTH = 64
_LAYERS = 2
_HEADS = 2
_CONTEXT = 128


def _lines(count: int, seed: int) -> list[str]:
    """Return lines of 4 to 24 words."""
    chance = random.Random(seed)
    return [" ".join(chance.choices(_WORDS, k=chance.randint(4, 24))) for _ in range(count)]


def _write(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def _write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    _write(path, "".join(f"{json.dumps(row)}\n" for row in rows))


def _write_text(path: Path, count: int, seed: int = 0) -> None:
    _write_rows(path, ({"text": line} for line in _lines(count, seed)))


def _write_tokenizer(folder: Path) -> None:
    """Write a tokenizer with one token for each word, in Hugging Face's format."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    special = list(_SPECIAL_TOKENS.values())
    numbers = {token: number for number, token in enumerate([*special, *_WORDS])}
    tokenizer = Tokenizer(models.WordLevel(numbers, unk_token=_SPECIAL_TOKENS["unk_token"]))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    _write(folder / "tokenizer.json", tokenizer.to_str())
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": _CONTEXT}
    _write(folder / "tokenizer_config.json", json.dumps(settings | _SPECIAL_TOKENS))


def _write_llama(folder: Path, width: int = _WIDTH, layers: int = _LAYERS) -> None:
    """Write a Llama with random weights and its tokenizer, as `from_pretrained` reads them."""
    import transformers

    sizes: dict[str, Any] = {
        "vocab_size": _VOCABULARY,
        "hidden_size": width,
        "intermediate_size": width * _HIDDEN_WIDTH // _WIDTH,
        "num_hidden_layers": layers,
        "num_attention_heads": _HEADS,
        "max_position_embeddings": _CONTEXT,
    }
    config = transformers.LlamaConfig(pad_token_id=1, bos_token_id=2, eos_token_id=3, **sizes)
    transformers.set_seed(0)
    llama: Any = transformers.LlamaForCausalLM
    llama(config).save_pretrained(folder)
    _write_tokenizer(folder)


def nanogpt(folder: Path) -> None:
    """Write two files of token numbers, and the size of their vocabulary."""
    data = folder / "data/tiny"
    generator = np.random.default_rng(0)
    for split in ("train", "val"):
        _write(data / f"{split}.bin", generator.integers(_VOCABULARY, size=20_000, dtype=np.uint16).tobytes())
    _write(data / "meta.pkl", pickle.dumps({"vocab_size": _VOCABULARY}))


def _register_trl(folder: Path) -> None:
    """Write the metadata that installing the clone would. TRL reads its version there for each checkpoint."""
    version = (folder / "VERSION").read_text().strip()
    _write(folder / "trl.dist-info/METADATA", f"Metadata-Version: 2.1\nName: trl\nVersion: {version}\n")


def trl_sft(folder: Path, width: int = _WIDTH, layers: int = _LAYERS, lines: int = 128) -> None:
    _register_trl(folder)
    _write_llama(folder / "tiny-model", width, layers)
    _write_text(folder / "tiny-data/train.jsonl", lines)


def trl_dpo(folder: Path) -> None:
    """Write prompts that each have a chosen and a rejected answer."""
    _register_trl(folder)
    _write_llama(folder / "tiny-model")
    columns = zip(*(_lines(128, seed) for seed in range(3)), strict=True)
    rows = ({"prompt": prompt, "chosen": f" {good}", "rejected": f" {bad}"} for prompt, good, bad in columns)
    _write_rows(folder / "tiny-data/train.jsonl", rows)


def torchtitan(folder: Path) -> None:
    """Write only the text, since the repository has a tokenizer for its debugging model."""
    _write_text(folder / "tiny-data/train.jsonl", 512)


def nanochat(folder: Path) -> None:
    """Write a tokenizer of single bytes, and two Parquet files, of which the last is for validation."""
    import pandas as pd
    import torch

    base = folder / "tiny-base"
    tokens = {bytes([number]): number for number in range(256)}
    encoding = importlib.import_module("tiktoken").Encoding(
        "bytes", pat_str=r"\S+|\s+", mergeable_ranks=tokens, special_tokens={"<|bos|>": len(tokens)}
    )
    _write(base / "tokenizer/tokenizer.pkl", pickle.dumps(encoding))
    torch.save(torch.tensor([1] * len(tokens) + [0]), base / "tokenizer/token_bytes.pt")
    shards = base / "base_data_climbmix"
    shards.mkdir()
    for number in range(2):
        # The ranks share out the row groups, and each keeps 1,000 documents in a buffer.
        table = pd.DataFrame({"text": _lines(4096, seed=number)})
        table.to_parquet(shards / f"shard_{number:05}.parquet", row_group_size=256)


def litgpt(folder: Path) -> None:
    """Write instructions with their answers, and a Llama in the format of litgpt's checkpoints."""
    import torch

    pairs = zip(_lines(80, seed=0), _lines(80, seed=1), strict=True)
    _write_rows(folder / "tiny.jsonl", ({"instruction": asked, "output": answer} for asked, answer in pairs))
    checkpoint = folder / "checkpoints/tiny"
    _write_tokenizer(checkpoint)
    config = {
        "name": "tiny",
        "block_size": _CONTEXT,
        "n_layer": _LAYERS,
        "n_embd": _WIDTH,
        "n_head": _HEADS,
        "intermediate_size": _HIDDEN_WIDTH,
        "padded_vocab_size": _VOCABULARY,
        "norm_class_name": "RMSNorm",
        "mlp_class_name": "LLaMAMLP",
        "parallel_residual": False,
        "bias": False,
    }
    _write(checkpoint / "model_config.yaml", yaml.safe_dump(config))
    of_a_layer = {
        "norm_1": (_WIDTH,),
        "attn.qkv": (3 * _WIDTH, _WIDTH),
        "attn.proj": (_WIDTH, _WIDTH),
        "norm_2": (_WIDTH,),
        "mlp.fc_1": (_HIDDEN_WIDTH, _WIDTH),
        "mlp.fc_2": (_HIDDEN_WIDTH, _WIDTH),
        "mlp.proj": (_WIDTH, _HIDDEN_WIDTH),
    }
    shapes: dict[str, tuple[int, ...]] = {"transformer.ln_f": (_WIDTH,)}
    shapes |= dict.fromkeys(["transformer.wte", "lm_head"], (_VOCABULARY, _WIDTH))
    for layer in range(_LAYERS):
        shapes |= {f"transformer.h.{layer}.{name}": shape for name, shape in of_a_layer.items()}
    torch.manual_seed(0)
    weights = {
        f"{name}.weight": torch.ones(shape) if len(shape) == 1 else 0.02 * torch.randn(shape)
        for name, shape in shapes.items()
    }
    torch.save(weights, checkpoint / "lit_model.pth")


def accelerate_accumulation(folder: Path) -> None:
    """Write the model and the dataset under the names that the script has for them. It takes 500 rows."""
    _write_llama(folder / "HuggingFaceTB/SmolLM-360M")
    data = folder / "Salesforce/wikitext"
    counts = {"train": 500, "validation": 16}
    for seed, (split, count) in enumerate(counts.items()):
        _write_text(data / f"{split}.jsonl", count, seed)
    files = [{"split": split, "path": f"{split}.jsonl"} for split in counts]
    card = yaml.safe_dump({"configs": [{"config_name": "wikitext-2-v1", "data_files": files}]})
    _write(data / "README.md", f"---\n{card}---\n")


def accelerate_deepspeed(folder: Path) -> None:
    _write_llama(folder / "tiny-model")
    _write(folder / "tiny.txt", "\n".join(_lines(400, seed=0)))


def mnist(roots: Iterable[str], folder: Path) -> None:
    """Write the same random digits below each root, in the IDX files that torchvision would download."""
    generator = np.random.default_rng(0)
    files = {}
    for split, count in {"train": 1024, "t10k": 64}.items():
        images = generator.integers(256, size=(count, 28, 28), dtype=np.uint8)
        labels = generator.integers(10, size=count, dtype=np.uint8)
        files[f"{split}-images-idx3-ubyte"] = _as_idx(images)
        files[f"{split}-labels-idx1-ubyte"] = _as_idx(labels)
    for root in roots:
        for name, content in files.items():
            _write(folder / root / "MNIST/raw" / name, content)


def _as_idx(array: np.ndarray) -> bytes:
    """Return an array of bytes after its header: two zeros, 8 for that type, its rank and its sizes."""
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()
