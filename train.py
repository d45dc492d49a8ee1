"""Train, evaluate and run DAB-DETR. Flags override the preset, which overrides the paper's recipe.

python train.py --demo | --coco DIR [--weights SOURCE] | --resume RUN    (or torchrun, for N GPUs)
python train.py --weights SOURCE (--eval --coco DIR | --predict IMAGE_OR_DIRECTORY ...)
"""

# This file is the recipe of App. A, from top to bottom: settings, augmentation, the step and the
# loop. Reading datasets, batching, evaluation and checkpoints are in dab_tools/.
# For a loop that needs only dab_detr.py, see extras/minimal_train.py.

__lazy_modules__ = ["torchvision.transforms"]

import math
import random
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from torchvision.transforms import v2

from dab_detr import DABDETR, Config, InputError, check_minimum, input_shape
from dab_tools.cli import run_command
from dab_tools.data import read_dataset
from dab_tools.data.batches import Batch, Grouping, group_by_shape
from dab_tools.data.records import Record, Split
from dab_tools.data.transforms import Transform, TransformParams
from dab_tools.data.windows import sample_window
from dab_tools.training.muon import Muon, get_hidden_matrix_names
from dab_tools.training.options import Options, check_fractions
from dab_tools.training.setup import TrainingSetup
from dab_tools.training.trainer import Trainer
from dab_tools.training.updater import Updater
from dab_tools.training.validator import EpochCallback, Validator
from dab_tools.utils.output_directory import LogRecord

read_coco = read_dataset  # the public name: train.read_coco(directory)

# ---- Settings ----

WEIGHT_DECAY = 1e-4
MAX_GRADIENT_NORM = 0.1
LR_DROP_FRACTION = 0.8  # of the run: after 40 of 50 epochs
LR_DROP_FACTOR = 10
WARMUP_FRACTION = 0.05  # of the run, with --cosine


@dataclass
class Settings(Options):
    """The defaults are the paper's recipe, and each field is a flag.

    Options adds the paths, the device and the seed. The model's settings are in dab_detr.Config.
    """

    epochs: Annotated[int, "passes over the training images"] = 50
    batch_size: Annotated[int, "images in each optimizer step, over all processes"] = 16
    lr: Annotated[float, "learning rate"] = 1e-4
    backbone_share: Annotated[float, "the backbone's learning rate, as a fraction of --lr"] = 0.1
    crops: Annotated[float, "probability of a random crop"] = 0.5
    smallest: Annotated[float, "minimum training scale, as a fraction of --size"] = 0.6
    mirror: Annotated[bool, "flip half of the training images horizontally"] = True

    grouping: Annotated[Grouping, "what a batch's images share; none in the paper"] = "scale"
    mirror_for: Annotated[float, "fraction of the epochs with --mirror (not the paper)"] = 1.0
    color_jitter: Annotated[float, "strength of color jitter, such as 0.3 (not the paper)"] = 0.0
    window: Annotated[int, "train on crops of this side length in pixels (not the paper)"] = 0
    repeats: Annotated[int, "samples of each image in an epoch (not the paper)"] = 1
    cosine: Annotated[bool, "linear warmup and cosine decay (not the paper)"] = False
    muon: Annotated[bool, "train hidden matrices with Muon, not AdamW (not the paper)"] = False
    ema: Annotated[float, "decay of the weights' EMA, such as 0.99 (not the paper)"] = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_minimum(1, self, "epochs", "batch_size", "repeats")
        check_minimum(0, self, "lr", "backbone_share", "window")
        check_fractions(self, "crops", "smallest", "mirror_for", "color_jitter")
        if not 0 <= self.ema < 1:
            raise InputError(f"`ema` must be >= 0 and < 1, got {self.ema}.")


def get_learning_rate(settings: Settings, progress: float) -> float:
    """Return the learning rate when the fraction `progress` of the run is complete."""
    if settings.cosine:
        warmup = min(progress / WARMUP_FRACTION, 1)
        return settings.lr * warmup * (1 + math.cos(math.pi * progress)) / 2
    return settings.lr / LR_DROP_FACTOR if progress > LR_DROP_FRACTION else settings.lr


# ---- Augmentation ----

# DETR's, in pixels for a model that is evaluated at a short side of 800.
MAX_SHORT_SIDE = 800
SHORT_SIDE_STEP = 32  # training scales are 480, 512, ... 800
SHORT_SIDES_BEFORE_CROP = (400, 500, 600)
MIN_CROP_SIZE = 384
MAX_CROP_SIZE = 600
HFLIP_PROBABILITY = 0.5


def sample_crop_size(side: int, scale: float, rng: random.Random) -> int:
    """Sample a crop's width or height in the original, as if the image were resized by `scale`."""
    max_size = min(side * scale, MAX_CROP_SIZE)
    return max(round(rng.uniform(MIN_CROP_SIZE, max_size) / scale), 1)


def sample_transform(
    record: Record, config: Config, settings: Settings, rng: random.Random
) -> TransformParams:
    """Crop half of the images, resize each to a random scale, and flip half."""
    if settings.window:  # not the paper
        params = sample_window(record, config, settings.window, settings.smallest, rng)
        return params._replace(flip=rng.random() < HFLIP_PROBABILITY)

    width, height = record.size
    x, y, w, h = 0, 0, width, height
    if rng.random() < settings.crops:
        # The authors resize, crop and resize again. Cropping the original needs one resize.
        scale = rng.choice(SHORT_SIDES_BEFORE_CROP) / min(width, height)
        w = sample_crop_size(width, scale, rng)
        h = sample_crop_size(height, scale, rng)
        x = rng.randint(0, width - w)
        y = rng.randint(0, height - h)

    min_short_side = round(MAX_SHORT_SIDE * settings.smallest)
    short_side = rng.choice(range(MAX_SHORT_SIDE, min_short_side - 1, -SHORT_SIDE_STEP))
    shape = input_shape((w, h), config, scale_factor=short_side / MAX_SHORT_SIDE)
    return TransformParams(record, (x, y, w, h), shape, flip=rng.random() < HFLIP_PROBABILITY)


def add_color_jitter(transform: Transform | None, strength: float) -> Transform | None:
    """Not the paper. Any transforms.v2 transform can follow the crop, resize and flip."""
    if not strength:
        return transform
    jitter = v2.ColorJitter(brightness=strength, contrast=strength, saturation=strength)
    return v2.Compose([jitter, transform]) if transform else jitter


def make_epoch_batches(
    data: Split, config: Config, settings: Settings, epoch: int
) -> list[list[TransformParams]]:
    """Sample an epoch's batches. They depend only on the seed and the epoch."""
    rng = random.Random(f"{settings.seed} {epoch}")
    records = data.records * settings.repeats
    shuffled = rng.sample(records, len(records))
    all_params = [sample_transform(record, config, settings, rng) for record in shuffled]
    has_flipping_ended = epoch + 1 > settings.mirror_for * settings.epochs  # False in the paper
    if not settings.mirror or has_flipping_ended:
        all_params = [params._replace(flip=False) for params in all_params]

    # Not the paper: similar scales share a batch, as random batches would be half padding.
    batches = group_by_shape(all_params, settings.batch_size, settings.grouping)
    return rng.sample(batches, len(batches))


# ---- The step ----


def make_optimizers(
    model: DABDETR, settings: Settings, dtype: torch.dtype = torch.float32
) -> list[torch.optim.Optimizer]:
    """AdamW, with a lower rate for the pretrained backbone. "lr_scale" multiplies --lr."""
    all_names = {name for name, _ in model.named_parameters()}
    muon_names = get_hidden_matrix_names(model) if settings.muon else set()  # not the paper

    def make_groups(names: set[str]) -> list[dict[str, object]]:
        groups = defaultdict(list)
        for name, parameter in model.named_parameters():
            if name in names:
                lr_scale = settings.backbone_share if name.startswith("backbone.") else 1
                groups[lr_scale].append((name, parameter))
        return [{"params": params, "lr_scale": lr_scale} for lr_scale, params in groups.items()]

    adamw_groups = make_groups(all_names - muon_names)
    adamw = torch.optim.AdamW(adamw_groups, weight_decay=WEIGHT_DECAY, fused=True)
    return [adamw, Muon(make_groups(muon_names), dtype=dtype)] if muon_names else [adamw]


def train_step(model: DABDETR, updater: Updater, batch: Batch) -> torch.Tensor:
    """Forward, loss, backward, clip, update. Return the losses, still on the device."""
    # A batch that does not fit in memory is split, and its gradients are accumulated.
    for images, valid, targets in updater.iterate_micro_batches(batch):
        output = updater.forward(images, valid, targets)  # the model, under autocast
        losses = model.loss(output, targets, batch.num_boxes, batch.num_images)
        updater.backward(losses)
    updater.clip_gradients(MAX_GRADIENT_NORM)
    return updater.update()


# ---- The loop ----


def fit(
    setup: TrainingSetup[Settings],
    transform: Transform | None = None,
    on_epoch_end: EpochCallback | None = None,
) -> LogRecord:
    """Train to the last epoch, from the first or from a checkpoint. Return the last log record."""
    model = setup.model
    settings = setup.settings
    optimizers = make_optimizers(model, settings, setup.device_config.dtype)
    transform = add_color_jitter(transform, settings.color_jitter)
    trainer = Trainer(setup, train_step, optimizers, transform)  # runs steps, and writes last.pt
    validator = Validator(trainer, on_epoch_end)  # evaluates, and writes best.pt and the log

    with trainer.start():
        for epoch in range(validator.get_first_epoch(), settings.epochs):
            batches = make_epoch_batches(setup.train_set, model.config, settings, epoch)
            with trainer.load_epoch(epoch, batches) as loader:
                for batch in loader:
                    progress = (trainer.progress.step + 0.5) / trainer.total_steps
                    trainer.run_step(batch, get_learning_rate(settings, progress))
            should_stop = validator.validate()
            if should_stop:
                break
    return validator.finish()


def main(
    argv: list[str] | None = None,
    kind: type[DABDETR] = DABDETR,
    transform: Transform | None = None,
    on_epoch_end: EpochCallback | None = None,
) -> LogRecord | None:
    """Run the command line `argv` with the model class `kind`. Return the last log record.

    `transform` augments each training sample. `on_epoch_end` receives each log record, and ends
    the run by returning True. docs/experiments.md has examples.
    """
    fit_model = partial(fit, transform=transform, on_epoch_end=on_epoch_end)
    return run_command(argv, __doc__, kind, Settings, fit_model)


def run_from_shell() -> None:
    """The installed command. Its return value becomes the exit status, so it returns None."""
    main()


if __name__ == "__main__":
    main()
