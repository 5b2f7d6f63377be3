"""The scripts that train vision models, with their true answers and the mistakes that are planted in them.

Each command is the repository's documented one, with a small model, small pictures and few loader workers.
"""

from bench.records import Cause
from bench.studies.repositories import vision_data
from bench.studies.repositories.case import Edit, InstalledPackage, Plant, Repository, ScriptCase, Truth

_OPEN_CLIP = Repository("mlfoundations/open_clip", "89fb801f1e6087880e951fc8354b8a2077b79c6d", ["src"])
_DIFFUSERS = Repository(
    "huggingface/diffusers",
    "58eb52c0803ea9af3abec60841c2a093bdf1f951",
    ["src", "examples/unconditional_image_generation", "examples/text_to_image"],
)
_EXAMPLES = Repository(
    "pytorch/examples", "77f55b912142e11fcfdf5b530231fb9c52f181e8", ["imagenet", "distributed/minGPT-ddp"]
)
_YOLO_OFFLINE = {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": "tiny"}

TIMM = ScriptCase(
    "timm",
    Repository("huggingface/pytorch-image-models", "aa4b5850c1543fa488abf260f18390eda46cf85d"),
    "./distributed_train.sh 2 --data-dir tiny --model test_resnet --num-classes 6 --img-size 32 -b 4 -j 1 "
    "--drop-path 0.2 --model-ema --amp",
    Truth(
        "Each rank has a seed of its own (train.py:529) and takes a mean over as many pictures as the "
        "others. The sampler gets each epoch (1109). No optimizer holds the averaged copy (999)."
    ),
    vision_data.image_folders,
)
_OPEN_CLIP_SHARDS = ScriptCase(
    "open_clip",
    _OPEN_CLIP,
    "torchrun --nproc_per_node 2 -m open_clip_train.main --train-data 'tiny/train-{0..3}.tar' "
    "--train-num-samples 48 --dataset-type webdataset --model tiny --batch-size 4 --precision amp "
    "--workers 1",
    Truth(
        "Every rank computes the whole batch's loss, but only its own features carry a gradient "
        "(open_clip/loss.py:45-50). DDP then averages parts that should be added, so both towers get half "
        "their gradient.",
        [Cause.GRADIENT_SCALE],
    ),
    vision_data.for_open_clip,
    ["timm", "ftfy", "webdataset<=0.2.86", "braceexpand"],
    folder="src",
)
_OPEN_CLIP_LOCAL_LOSS = ScriptCase(
    "open_clip_local_loss",
    _OPEN_CLIP,
    "torchrun --nproc_per_node 2 -m open_clip_train.main --train-data tiny/train.csv --model tiny "
    "--batch-size 4 --workers 1 --local-loss --gather-with-grad",
    Truth(
        "Each rank takes the mean over its own rows of the whole matrix (open_clip/loss.py:103), and the "
        "gather passes gradients back (40). The ranks are seeded apart (open_clip_train/main.py:313)."
    ),
    vision_data.for_open_clip,
    _OPEN_CLIP_SHARDS.packages,
    folder="src",
)
_DIT = ScriptCase(
    "dit",
    Repository("facebookresearch/DiT", "ed81ce2229091fd4ecc9a223645f95cf379d582b"),
    "torchrun --nnodes=1 --nproc_per_node=2 train.py --model DiT-S/8 --data-path tiny/train "
    "--global-batch-size 4 --num-workers 1",
    Truth(
        "The seed includes the rank (train.py:121), so noise and time steps differ. The loss is a mean over "
        "equal shares (207), and the sampler gets each epoch (196)."
    ),
    vision_data.for_dit,
    ["timm", "diffusers"],
)
_UNCONDITIONAL = ScriptCase(
    "diffusers_unconditional",
    _DIFFUSERS,
    "accelerate launch --mixed_precision=fp16 --multi_gpu train_unconditional.py --train_data_dir=tiny/train "
    "--model_config_name_or_path=tiny/unet.json --resolution=16 --center_crop --random_flip "
    "--train_batch_size=4 --use_ema --mixed_precision=fp16 --eval_batch_size=1 --ddpm_num_inference_steps=2",
    Truth(
        "Nothing sets a seed, so the ranks' noise differs. Accelerate shards the loader "
        "(train_unconditional.py:531), and clipping follows the exchange (629). The warm-up is half as long "
        "as one process's (526), which `check` counts as a note."
    ),
    vision_data.for_unconditional,
    ["accelerate", "datasets", "tensorboard"],
    folder="examples/unconditional_image_generation",
    variables={"PYTHONPATH": "../../src"},
)
_TEXT_TO_IMAGE = ScriptCase(
    "diffusers_text_to_image",
    _DIFFUSERS,
    "accelerate launch --mixed_precision=fp16 --multi_gpu train_text_to_image.py "
    "--pretrained_model_name_or_path=tiny/model --train_data_dir=tiny/train --use_ema --resolution=64 "
    "--center_crop --random_flip --train_batch_size=1 --gradient_accumulation_steps=4 "
    "--gradient_checkpointing --max_train_steps=100 --lr_scheduler=constant --lr_warmup_steps=0",
    Truth(
        "Without --seed the ranks' noise differs (train_text_to_image.py:578). Every pass takes a mean over "
        "as many values (1023), and clipping waits for the last pass (1047)."
    ),
    vision_data.for_text_to_image,
    ["accelerate", "datasets", "tensorboard", "transformers"],
    folder="examples/text_to_image",
    variables={"PYTHONPATH": "../../src"},
)
_YOLOV5 = ScriptCase(
    "yolov5",
    Repository("ultralytics/yolov5", "5081342f04fb287fc2e5f2b5a4e06752b7937b1c"),
    "python -m torch.distributed.run --nproc_per_node 2 train.py --data tiny.yaml --weights '' "
    "--cfg yolov5n.yaml --img 64 --batch 8 --workers 1",
    Truth(
        "The box and class losses are means over the rank's own matches (utils/loss.py:154, 169), whose "
        "numbers differ. And the endless loader prefetches the second epoch before set_epoch "
        "(utils/dataloaders.py:205), so that repeats the first one's order.",
        [Cause.UNEQUAL_WEIGHTING, Cause.ORDER_REPEATS],
        or_else=Cause.COUPLED_SAMPLES,
    ),
    vision_data.for_yolo,
    ["ultralytics", "ultralytics-thop", "opencv-python-headless"],
    variables=_YOLO_OFFLINE | {"YOLOV5_CONFIG_DIR": "tiny/Ultralytics"},
)
_ULTRALYTICS = ScriptCase(
    "ultralytics",
    InstalledPackage("ultralytics", "8.4.190"),
    "yolo detect train data=tiny.yaml model=yolo11n.yaml imgsz=64 batch=8 workers=1 device=0,1",
    Truth(
        "Each rank divides by the sum of its own targets' scores (utils/loss.py:462). And the endless loader "
        "prefetches the second epoch before set_epoch (data/build.py:75), so that repeats the first one's "
        "order.",
        [Cause.UNEQUAL_WEIGHTING, Cause.ORDER_REPEATS],
    ),
    vision_data.for_yolo,
    ["ultralytics-thop", "opencv-python-headless", "polars"],
    "steps=4 twin_args=device=0",
    variables=_YOLO_OFFLINE,
)
_MMENGINE = ScriptCase(
    "mmengine",
    Repository("open-mmlab/mmengine", "254342938d9bde1775c39ea7d5181c5d294026c4", ["mmengine", "examples"]),
    "torchrun --nproc-per-node 2 examples/distributed_training.py --launcher pytorch",
    Truth(
        "The Runner gives all ranks one seed (mmengine/runner/utils.py:63), and the loader has no workers "
        "(examples/distributed_training.py:76). So the ranks crop and flip their pictures alike.",
        [Cause.SHARED_RANDOMNESS],
    ),
    vision_data.for_mmengine,
    ["addict", "yapf", "termcolor", "opencv-python-headless"],
    "steps=3",
    variables={"PYTHONPATH": ".:tiny"},
)
_DETR = ScriptCase(
    "detr",
    Repository("facebookresearch/detr", "29901c51d7fe8712168b8d0d64351170bc0f83e0"),
    "python -m torch.distributed.launch --nproc_per_node=2 --use_env main.py --coco_path tiny "
    "--backbone resnet18 --enc_layers 1 --dec_layers 2 --hidden_dim 32 --dim_feedforward 64 --num_queries 10 "
    "--batch_size 1 --num_workers 1",
    Truth(
        "The box losses are divided by the count of all ranks (models/detr.py:231). But the class loss is a "
        "weighted mean over the rank's own queries (121), whose weights depend on its number of boxes. A "
        "picture's padding also depends on the others in its batch.",
        [Cause.UNEQUAL_WEIGHTING],
        or_else=Cause.COUPLED_SAMPLES,
    ),
    vision_data.for_detr,
    ["pycocotools"],
    "steps=3",
    variables={"TORCH_HOME": "tiny"},
)
_IMAGENET = ScriptCase(
    "imagenet",
    _EXAMPLES,
    "python main.py -a squeezenet1_1 -b 4 -j 0 --dist-url tcp://127.0.0.1:23456 --dist-backend nccl "
    "--multiprocessing-distributed --world-size 1 --rank 0 tiny",
    Truth(
        "DDP averages means over equal shares (main.py:182, 337). The sampler gets each epoch (283), and the "
        "spawned ranks have no common seed."
    ),
    vision_data.image_folders,
    folder="imagenet",
)
_MINGPT = ScriptCase(
    "mingpt",
    _EXAMPLES,
    "torchrun --standalone --nproc_per_node=2 main.py data_config.path=tiny.txt data_config.block_size=16 "
    "gpt_config.n_layer=2 gpt_config.n_embd=32 trainer_config.batch_size=8 "
    "trainer_config.data_loader_workers=1",
    Truth(
        "Each rank splits the data at random with no common seed (main.py:28). So the sampler deals out "
        "different lists: some samples come on both ranks, and others on none.",
        [Cause.DUPLICATE_SAMPLES],
        or_else=Cause.SAMPLES_DROPPED,
    ),
    vision_data.for_mingpt,
    ["boto3"],
    folder="distributed/minGPT-ddp/mingpt",
)

_NEVER_SYNCED = Plant(
    "no_sync() covers the updating pass too",
    Cause.NOT_REDUCED,
    [Edit("train.py", 1376, "if has_no_sync:")],
    also_true=[Cause.REPLICAS_DIFFER],
)
_OWN_NEGATIVES = Plant(
    "the loss is not told of the other ranks",
    Cause.COUPLED_SAMPLES,
    [Edit("src/open_clip/loss.py", 72, "self.world_size = 1")],
)
_ONE_SEED = Plant(
    "one seed for all ranks", Cause.SHARED_RANDOMNESS, [Edit("train.py", 121, "seed = args.global_seed")]
)
_SCRIPT = f"{_UNCONDITIONAL.folder}/train_unconditional.py"
_UNPREPARED_LOADER = Plant(
    "the loader is not given to Accelerate",
    Cause.DUPLICATE_SAMPLES,
    [
        Edit(
            _SCRIPT,
            531,
            "model, optimizer, lr_scheduler = accelerator.prepare(model, optimizer, lr_scheduler)",
            3,
        ),
        Edit(_SCRIPT, 596, "batch = {key: value.to(accelerator.device) for key, value in batch.items()}", 0),
    ],
)
_NO_SET_EPOCH = Plant("no set_epoch", Cause.ORDER_REPEATS, [Edit("imagenet/main.py", 283, "pass")])

CASES = [
    TIMM,
    _OPEN_CLIP_SHARDS,
    _OPEN_CLIP_LOCAL_LOSS,
    _DIT,
    _UNCONDITIONAL,
    _TEXT_TO_IMAGE,
    _YOLOV5,
    _ULTRALYTICS,
    _MMENGINE,
    _DETR,
    _IMAGENET,
    _MINGPT,
    TIMM.planted("timm_never_synced", _NEVER_SYNCED),
    _OPEN_CLIP_LOCAL_LOSS.planted("open_clip_own_negatives", _OWN_NEGATIVES),
    _DIT.planted("dit_one_seed", _ONE_SEED),
    _UNCONDITIONAL.planted("diffusers_unprepared_loader", _UNPREPARED_LOADER),
    _IMAGENET.planted("imagenet_no_set_epoch", _NO_SET_EPOCH),
]
