"""The scripts that were held out while `check` was written, with their true answers.

They were chosen for their popularity and variety, and their answers were model-labelled from their source,
before `check` had run on any. Each command is the documented one, with a small model and small inputs.
"""

from bench.records import Cause
from bench.studies.repositories import held_out_data, vision_data
from bench.studies.repositories.case import Repository, ScriptCase, Truth

_SWIN = ScriptCase(
    "swin",
    Repository("microsoft/Swin-Transformer", "f82860bfb5225915aca09c3227159ee9e1df874d"),
    # The default schedule passes an argument that timm has since dropped, so this takes another.
    "python -m torch.distributed.launch --nproc_per_node 2 --master_port 12345 main.py "
    "--cfg configs/swin/swin_tiny_patch4_window7_224.yaml --data-path tiny --batch-size 4 "
    "--opts DATA.IMG_SIZE 56 DATA.NUM_WORKERS 1 MODEL.SWIN.EMBED_DIM 24 MODEL.SWIN.DEPTHS '[2,2]' "
    "MODEL.SWIN.NUM_HEADS '[3,6]' TRAIN.LR_SCHEDULER.NAME step",
    Truth(
        "Every generator's seed includes the rank (main.py:319-323), the sampler gets each epoch (156), and "
        "the loss is a mean over equal shares (195), whose gradient is clipped after the exchange (200). "
        "Mixup pairs pictures within a rank (191), but a partner is as random as in one process, so the "
        "expected gradient is the same. The rate is scaled on purpose (327)."
    ),
    vision_data.image_folders,
    ["timm", "yacs", "termcolor"],
)
_DINO = ScriptCase(
    "dino",
    Repository(
        "facebookresearch/dino",
        "7c446df5b9f45747937fb0d72314eb9f7b66930a",
        ["main_dino.py", "utils.py", "vision_transformer.py"],
    ),
    # Without --use_env, the launcher passes --local-rank, which the script knows only by its older spelling.
    "python -m torch.distributed.launch --use_env --nproc_per_node=2 main_dino.py --arch vit_tiny "
    "--data_path tiny/train --output_dir out --patch_size 32 --out_dim 256 --local_crops_number 2 "
    "--batch_size_per_gpu 2 --num_workers 1",
    Truth(
        "All ranks get one seed (main_dino.py:134, utils.py:219), and so do their loaders' workers. So the "
        "ranks crop, flip and tint their pictures alike. The rest agrees: the loss is a mean over equal "
        "shares (main_dino.py:400), the teacher's centre is that of all ranks (412), and the sampler gets "
        "each epoch (270). The rate is scaled on purpose (239).",
        [Cause.SHARED_RANDOMNESS],
    ),
    held_out_data.for_dino,
    variables={"TORCH_HOME": "tiny"},
)
_MINIMIND = ScriptCase(
    "minimind",
    Repository(
        "jingyaogong/minimind", "d65ef2c00ebc6082f9df11541e1b191655eddb00", ["dataset", "model", "trainer"]
    ),
    "torchrun --nproc_per_node 2 train_pretrain.py --data_path tiny.jsonl --hidden_size 64 "
    "--num_hidden_layers 2 --max_seq_len 64 --batch_size 2 --num_workers 1",
    Truth(
        "Padding has no label (dataset/lm_dataset.py:54), and each pass takes the mean over its rank's own "
        "tokens (model/model_minimind.py:252), whose numbers differ. The ranks share a seed in each epoch "
        "(trainer/train_pretrain.py:159), but neither the model nor the data draws anything. The sampler "
        "gets each epoch (158).",
        [Cause.UNEQUAL_WEIGHTING],
    ),
    held_out_data.for_minimind,
    ["datasets", "transformers"],
    folder="trainer",
)
_SPEECHBRAIN = ScriptCase(
    "speechbrain",
    Repository(
        "speechbrain/speechbrain",
        "9c826ef3937bac885c8a6ca86c6889a30f256fb5",
        ["speechbrain", "templates/enhancement"],
    ),
    "torchrun --standalone --nproc_per_node=2 train.py train.yaml --data_folder tiny --batch_size 4 "
    "--num_workers 1",
    Truth(
        "Each rank divides by its own number of unpadded frames (speechbrain/nnet/losses.py:954), and the "
        "two-way LSTM also reads the padding, which depends on the others in its batch. All ranks get one "
        "seed (train.yaml:12), so they add the same noises at the same levels "
        "(speechbrain/augment/time_domain.py:146, 218). The ranks shuffle (speechbrain/core.py:685) where a "
        "plain process goes by length, but an epoch has the same samples.",
        [Cause.UNEQUAL_WEIGHTING, Cause.SHARED_RANDOMNESS],
        or_else=Cause.COUPLED_SAMPLES,
    ),
    held_out_data.for_speechbrain,
    ["hyperpyyaml", "joblib", "requests", "sentencepiece", "soundfile", "torchaudio"],
    folder="templates/enhancement",
    variables={"PYTHONPATH": "../.."},
)
_GUIDED_DIFFUSION = ScriptCase(
    "guided_diffusion",
    Repository("openai/guided-diffusion", "22e0df8183507e13a7813f8d38d51b072ca1e67c"),
    "mpiexec -n 2 python scripts/image_train.py --data_dir tiny/train --image_size 16 --num_channels 32 "
    "--channel_mult 1,2 --num_res_blocks 1 --attention_resolutions 8 --diffusion_steps 1000 "
    "--noise_schedule linear --lr 1e-4 --batch_size 4",
    Truth(
        "Each rank keeps every second file (guided_diffusion/image_datasets.py:95) and shuffles its own anew "
        "in each epoch (64). Nothing sets a seed, so noise, time steps and flips differ, and the weights are "
        "broadcast (guided_diffusion/train_util.py:123). DDP averages means over equal shares (210)."
    ),
    vision_data.image_folders,
    ["blobfile", "mpi4py", "mpich"],
    variables={"PYTHONPATH": ".", "OPENAI_LOGDIR": "out"},
)

CASES = [_SWIN, _DINO, _MINIMIND, _SPEECHBRAIN, _GUIDED_DIFFUSION]
