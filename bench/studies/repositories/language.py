"""The scripts that train language models, with their true answers and planted mistakes.

The examples of DeepSpeed, Horovod and BytePS are here too, and one script of reinforcement learning.
"""

from functools import partial

from bench.records import Cause
from bench.studies.repositories import language_data
from bench.studies.repositories.case import Edit, Plant, Repository, ScriptCase, Truth

_TRL = Repository(
    "huggingface/trl",
    "f2cd57710ae345ea6428ae95363267fcf38a3dc8",
    ["VERSION", "trl", "examples/accelerate_configs"],
)
# Only its examples are taken. They run on the Accelerate that is installed.
_ACCELERATE = Repository("huggingface/accelerate", "16cb6eb80dd9aa8b4df1a63ef57863e455d53b83", ["examples"])
_ACCUMULATION = "examples/by_feature/gradient_accumulation_for_autoregressive_models.py"
_HOROVOD_MNIST = "examples/pytorch/pytorch_mnist.py"
_BYTEPS_MNIST = "example/pytorch/train_mnist_byteps.py"

NANOGPT = ScriptCase(
    "nanogpt",
    Repository("karpathy/nanoGPT", "3adf61e154c3fe3fca428ad6bc3818b27a3b8291"),
    "torchrun --standalone --nproc_per_node=2 train.py --dataset=tiny --n_layer=2 --n_head=2 --n_embd=32 "
    "--block_size=16 --batch_size=4 --gradient_accumulation_steps=4 --eval_iters=2",
    Truth(
        "Each rank draws windows of one length under a seed of its own (train.py:106). The ranks share out "
        "the accumulation steps (:95), DDP averages on the last (:298), and clipping comes after that (:309)."
    ),
    language_data.nanogpt,
)

TRL_SFT = ScriptCase(
    "trl_sft",
    _TRL,
    "accelerate launch --config_file examples/accelerate_configs/multi_gpu.yaml --num_processes 2 "
    "trl/scripts/sft.py --model_name_or_path tiny-model --dataset_name tiny-data "
    "--per_device_train_batch_size 2 --gradient_accumulation_steps 2 --output_dir out",
    Truth(
        "The summed loss is divided by the count of targets that the Trainer passes in "
        "(trl/trainer/sft_trainer.py:233). The Trainer counts over all ranks and passes, and multiplies by "
        "the number of ranks, which undoes DDP's mean."
    ),
    language_data.trl_sft,
    packages=["accelerate", "datasets", "transformers"],
    variables={"PYTHONPATH": "."},
)

TRL_DPO = ScriptCase(
    "trl_dpo",
    _TRL,
    "accelerate launch --config_file examples/accelerate_configs/deepspeed_zero3.yaml --num_processes 2 "
    "trl/scripts/dpo.py --model_name_or_path tiny-model --dataset_name tiny-data "
    "--per_device_train_batch_size 2 --output_dir out",
    Truth(
        "The default loss has one term for each pair of answers (trl/trainer/dpo_trainer.py:1434), and is "
        "their mean. All ranks have as many pairs, and ZeRO stage 3 averages over the ranks."
    ),
    language_data.trl_dpo,
    packages=["accelerate", "datasets", "deepspeed", "transformers"],
    variables={"PYTHONPATH": "."},
)

TORCHTITAN = ScriptCase(
    "torchtitan",
    Repository(
        "pytorch/torchtitan",
        "73a0e6979dd10b6b1904098eb3c8f62c18ab87ce",  # v0.2.2
        ["run_train.sh", "torchtitan", "tests/assets/tokenizer"],
    ),
    "./run_train.sh --training.dataset_path tiny-data --training.seq_len 16 --training.local_batch_size 2",
    Truth(
        "The summed loss is divided by all ranks' count of tokens (torchtitan/train.py:538, :571), and FSDP2 "
        "is told to sum (models/llama3/infra/parallelize.py:284). Each rank packs its own share of the "
        "documents (hf_datasets/text_datasets.py:91)."
    ),
    language_data.torchtitan,
    packages=["datasets", "einops", "tensorboard", "tokenizers", "torchdata", "tyro"],
    variables={"NGPU": "2"},
)

NANOCHAT = ScriptCase(
    "nanochat",
    Repository("karpathy/nanochat", "92d63d4e8bb4df75c3b71618f31ddde2378b2bcd", ["nanochat", "scripts"]),
    "torchrun --standalone --nproc_per_node=2 -m scripts.base_train -- --depth=2 --aspect-ratio=16 "
    "--head-dim=16 --max-seq-len=32 --device-batch-size=2 --total-batch-size=256 --eval-tokens=256",
    Truth(
        "There is no DDP. The ranks start from one seed (nanochat/common.py:186), and fill rows of one "
        "length from their own row groups (dataloader.py:62). The optimizer averages the gradients in its "
        "step, and each rank updates whole matrices or rows, which are then gathered (optim.py:284-416)."
    ),
    language_data.nanochat,
    packages=["pyarrow", "rustbpe", "tiktoken", "wandb"],
    variables={"NANOCHAT_BASE_DIR": "tiny-base"},
)

LITGPT = ScriptCase(
    "litgpt",
    Repository("Lightning-AI/litgpt", "26857050fe3ff627cd714fe92f5838f51a3d5efa", ["litgpt"]),
    "python -m litgpt finetune_full checkpoints/tiny --devices 2 --data JSON --data.json_path tiny.jsonl "
    "--train.global_batch_size 4",
    Truth(
        "Every pass takes the mean over one sample's tokens, and is divided by the number of passes "
        "(litgpt/finetune/full.py:284). That is the global batch over the devices (args.py:64), and FSDP "
        "averages over those, so each sample weighs what it does with --devices 1."
    ),
    language_data.litgpt,
    packages=["jsonargparse>=4.37,<=4.41", "docstring-parser", "lightning", "tokenizers"],
    settings="steps=4 twin_args='--devices 1'",
)

ACCELERATE_ACCUMULATION = ScriptCase(
    "accelerate_accumulation",
    _ACCELERATE,
    f"accelerate launch --config_file examples/config_yaml_templates/fsdp.yaml {_ACCUMULATION} "
    "--gradient_accumulation_steps 2",
    Truth(
        "The summed loss is divided by the count of labels over all ranks and passes (line 231), and the "
        "means of Accelerate and FSDP are undone (:250). Accelerate's clipping knows the shards (:255)."
    ),
    language_data.accelerate_accumulation,
    packages=["accelerate", "datasets", "transformers"],
)

ACCELERATE_DEEPSPEED = ScriptCase(
    "accelerate_deepspeed",
    _ACCELERATE,
    "accelerate launch --num_processes 2 --use_deepspeed "
    "--deepspeed_config_file examples/deepspeed_config_templates/zero_stage2_config.json "
    "examples/by_feature/deepspeed_with_config_support.py --model_name_or_path tiny-model "
    "--train_file tiny.txt --block_size 16 --per_device_train_batch_size 4 --output_dir out",
    Truth(
        "The text is cut into blocks of one length (line 454), so the mean of the ranks' means is the mean "
        "over all tokens. Accelerate shares out one shuffled order (:545), and ZeRO stage 2 averages."
    ),
    language_data.accelerate_deepspeed,
    packages=["accelerate", "datasets", "deepspeed", "transformers"],
)

DEEPSPEED_EXAMPLE = ScriptCase(
    "deepspeed_example",
    Repository(
        "deepspeedai/DeepSpeedExamples",
        "45b4b7156c8794a3452a5a7d03dbd8d797068569",
        ["training/bf16_master_weight/train.py", "training/bf16_master_weight/configs"],
    ),
    "deepspeed --num_gpus=2 train.py --deepspeed_config configs/baseline.json --num_layers 2 --hidden_dim 32 "
    "--num_heads 2 --vocab_size 128 --seq_length 16",
    Truth(
        "All ranks take one seed (train.py:206), and by default draw their tokens and labels at random "
        "(:292). So they all train on the same batch.",
        [Cause.SHARED_RANDOMNESS, Cause.DUPLICATE_SAMPLES],
    ),
    packages=["deepspeed"],
    folder="training/bf16_master_weight",
)

HOROVOD_MNIST = ScriptCase(
    "horovod_mnist",
    Repository("horovod/horovod", "2626dc87a3a8eb8fb7d2216198ce45bce0f9e65a", [_HOROVOD_MNIST]),
    f"horovodrun -np 2 python {_HOROVOD_MNIST}",
    Truth(
        "A DistributedSampler shares out the data (line 189) and is told the epoch (:103). The weights are "
        "broadcast (:222), and the optimizer averages (:232). The rate is scaled on purpose (:218)."
    ),
    partial(language_data.mnist, ["data"]),
    packages=["torchvision"],
)

BYTEPS_MNIST = ScriptCase(
    "byteps_mnist",
    Repository("bytedance/byteps", "f5df52fe2794d4e3d2931a9dcfa5ca56151062a1", [_BYTEPS_MNIST]),
    f"bpslaunch python3 {_BYTEPS_MNIST}",
    Truth(
        "A DistributedSampler shares out the data (line 52) and is told the epoch (:114). The weights are "
        "broadcast (:108), and the optimizer averages (:102). The rate is scaled on purpose (:95)."
    ),
    partial(language_data.mnist, ["data-0", "data-1"]),
    packages=["torchvision"],
)

CLEANRL = ScriptCase(
    "cleanrl_ppo",
    Repository(
        "vwxyzjn/cleanrl",
        "fe8d8a03c41a7ef5b523e2e354bd01c363e786bb",
        ["cleanrl/ppo_atari_multigpu.py", "cleanrl_utils"],
    ),
    # Tetris is the one game that comes with the emulator's package.
    "torchrun --standalone --nnodes=1 --nproc_per_node=2 cleanrl/ppo_atari_multigpu.py "
    "--env-id ALE/Tetris-v5 --local-num-envs 2 --num-steps 8",
    Truth(
        "The gradients are averaged by hand (line 367), but each rank normalizes the advantages by the mean "
        "and deviation of its own minibatch (:332). One process would take those of all.",
        [Cause.COUPLED_SAMPLES],
    ),
    packages=[
        "ale-py==0.8.1",
        "gymnasium==0.29.1",
        "opencv-python-headless",
        "shimmy<2",
        "tensorboard",
        "tyro",
    ],
    variables={"PYTHONPATH": "."},
)

_PLANTED = [
    NANOGPT.planted(
        "nanogpt_never_syncs",
        Plant(
            "The exchange waits for a pass whose number is one too high, and so never comes.",
            Cause.NOT_REDUCED,
            [
                Edit(
                    "train.py",
                    298,
                    "model.require_backward_grad_sync = micro_step >= gradient_accumulation_steps",
                )
            ],
            also_true=[Cause.REPLICAS_DIFFER],
        ),
    ),
    NANOCHAT.planted(
        "nanochat_same_documents",
        Plant(
            "Every rank begins at the first row group.",
            Cause.DUPLICATE_SAMPLES,
            [Edit("nanochat/dataloader.py", 62, "rg_idx = 0")],
            also_true=[Cause.SAMPLES_DROPPED],
        ),
    ),
    ACCELERATE_ACCUMULATION.planted(
        "accelerate_own_count",
        Plant(
            "To save a collective, each rank takes the others to have as many labels as it has.",
            Cause.UNEQUAL_WEIGHTING,
            [
                Edit(
                    _ACCUMULATION,
                    231,
                    "num_items_in_batch = int(local_num_items_in_batch) * accelerator.num_processes",
                )
            ],
        ),
    ),
    HOROVOD_MNIST.planted(
        "horovod_sum",
        Plant(
            "The optimizer sums the gradients, though the rate has been scaled already.",
            Cause.GRADIENT_SCALE,
            [Edit(_HOROVOD_MNIST, 232, "op=hvd.Sum,")],
        ),
    ),
    BYTEPS_MNIST.planted(
        "byteps_no_set_epoch",
        Plant("The sampler is never told the epoch.", Cause.ORDER_REPEATS, [Edit(_BYTEPS_MNIST, 114, "")]),
    ),
]

CASES = [
    NANOGPT,
    TRL_SFT,
    TRL_DPO,
    TORCHTITAN,
    NANOCHAT,
    LITGPT,
    ACCELERATE_ACCUMULATION,
    ACCELERATE_DEEPSPEED,
    DEEPSPEED_EXAMPLE,
    HOROVOD_MNIST,
    BYTEPS_MNIST,
    CLEANRL,
    *_PLANTED,
]
