"""The training state in last.pt, and resuming from it."""

import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from dab_detr import DABDETR, Checkpoint, InputError, load, read_checkpoint
from dab_tools.data.records import Split, compute_fingerprint
from dab_tools.training.ema import ExponentialMovingAverage
from dab_tools.training.options import build_dataclass
from dab_tools.training.updater import Updater
from dab_tools.utils.console import log_message


@dataclass
class Progress:
    """Each field is a key of last.pt."""

    steps_per_epoch: int
    images: int  # the number of training images, readable or not
    labels: str  # the dataset's fingerprint at the start of the run; empty in format 1
    step: int = 0
    seconds: float = 0.0  # since the start, including evaluation
    unreadable: list[str] = field(default_factory=list)  # the error messages of skipped images

    # Of the current epoch:
    losses: dict[str, list[float]] = field(default_factory=dict)
    training_seconds: float = 0.0
    lr: float | None = None  # at its latest step
    skipped: int = 0  # steps that were not finite


def get_training_state(
    updater: Updater, ema: ExponentialMovingAverage, progress: Progress
) -> dict[str, Any]:
    states: dict[Any, Any] = {}
    for optimizer in updater.optimizers:
        states |= optimizer.state
    return asdict(progress) | {
        "optimizer": {
            name: states[p] for name, p in updater.model.named_parameters() if p in states
        },
        "scaler": updater.scaler.state_dict(),
        "ema": ema.averages,
    }


def restore_training_state(
    updater: Updater, ema: ExponentialMovingAverage, state: dict[str, Any]
) -> None:
    for optimizer in updater.optimizers:
        content = optimizer.state_dict()
        for group in content["param_groups"]:
            for index, name in zip(group["params"], group.get("param_names", [])):
                if name in state["optimizer"]:
                    content["state"][index] = state["optimizer"][name]
        optimizer.load_state_dict(content)
    if state["scaler"]:  # only a run in fp16 has one
        updater.scaler.load_state_dict(state["scaler"])
    for name, average in ema.averages.items():
        average.copy_(state["ema"][name])


def read_run_checkpoint(source: str, model_class: type[DABDETR]) -> Checkpoint:
    """`source` is a run directory or its last.pt."""
    path = Path(source)
    if path.is_dir() or not source.endswith(".pt"):
        path = path / "last.pt"
    if not path.is_file():
        raise InputError(f"{path} is missing, so there is nothing to resume.")
    checkpoint = read_checkpoint(path, model_class)
    if "optimizer" not in checkpoint.state:
        raise InputError(
            f"{path} has no optimizer state, which --resume requires. "
            "Resume the run's last.pt, or start a new run from this file with --weights."
        )
    if path.name != "last.pt":
        raise InputError(f"To resume {path}, move it to a directory of its own as last.pt.")

    if checkpoint.version == 1:
        checkpoint.state.update(upgrade_version_1(checkpoint, model_class))
    checkpoint.state["settings"].setdefault("grouping", "shape")  # as in releases up to 0.4.0
    checkpoint.state["settings"]["out"] = str(path.parent)
    return checkpoint


def upgrade_version_1(checkpoint: Checkpoint, model_class: type[DABDETR]) -> dict[str, Any]:
    """Return the entries that convert a training state of format 1 to format 2."""
    state = checkpoint.state
    _, image_count, *_ = state["identity"]

    # AdamW's parameters are numbered in the order of the weights, with the backbone last.
    parameters = dict(load(checkpoint, model_class).named_parameters())
    names = [name for name in checkpoint.weights if name in parameters]
    names.sort(key=lambda name: name.startswith("backbone"))
    adamw = {names[index]: value for index, value in state["optimizer"]["state"].items()}
    muon = {name: {"momentum": momentum} for name, momentum in state["momenta"].items()}
    recent = state.get("recent", [])
    return {
        "optimizer": adamw | muon,
        "images": image_count,
        "steps_per_epoch": math.ceil(image_count / state["settings"]["batch_size"]),
        "labels": "",
        "losses": {"loss": [loss for loss, _ in recent]},
        "training_seconds": sum(seconds for _, seconds in recent),
    }


def make_initial_progress(train_set: Split, val_set: Split, steps_per_epoch: int) -> Progress:
    image_count = len(train_set) + train_set.unreadable
    return Progress(steps_per_epoch, image_count, compute_fingerprint(train_set, val_set))


def resume_progress(checkpoint: Checkpoint, current: Progress, classes: list[str]) -> Progress:
    """Return the saved progress, at the same fraction of the schedule on the `current` dataset."""
    saved = build_dataclass(Progress, checkpoint.state)
    saved_classes = list(checkpoint.config["classes"])
    if saved_classes != classes:
        raise InputError(
            f"The run's classes were {', '.join(saved_classes)}, but the dataset's differ. "
            "Start a new run from it with --weights."
        )

    if saved.images != current.images:
        log_message(
            f"The run had {saved.images:,} training images, and now has {current.images:,}. It "
            "resumes at the same fraction of its schedule, and earlier AP may not be comparable."
        )
    elif saved.labels not in ("", current.labels):
        log_message(
            "The labels have changed since the run began; earlier AP may not be comparable."
        )

    step = saved.step * current.steps_per_epoch // saved.steps_per_epoch
    return replace(saved, step=step, steps_per_epoch=current.steps_per_epoch, images=current.images)
