"""From a parsed command to a run that is ready to train: its settings, its data and its model."""

import os
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from dab_detr import (
    DABDETR,
    Checkpoint,
    Config,
    InputError,
    built_for,
    check_model_class,
    load,
    read_checkpoint,
)
from dab_tools.data import read_dataset
from dab_tools.data.records import Split, compute_image_keys, log_dataset_summary
from dab_tools.data.shapes import draw_shapes
from dab_tools.hooks import get_hooks
from dab_tools.training.checkpoint import read_run_checkpoint
from dab_tools.training.options import (
    DATA_OPTIONS,
    RESUME_OVERRIDES,
    Command,
    Options,
    SettingValues,
    build_dataclass,
)
from dab_tools.training.presets import apply_preset, format_paper_differences
from dab_tools.training.variants import BUILT_IN_CLASSES, apply_limits, get_per_class_tensor_names
from dab_tools.utils.console import format_examples, log_message
from dab_tools.utils.device import DeviceConfig
from dab_tools.utils.distributed import RANK, all_gather
from dab_tools.utils.output_directory import (
    check_paths_absent,
    check_training_directory,
    write_dataset_report,
)

# The fields of Config that flags may change when fine-tuning. Added modules are newly initialized.
FINE_TUNING_OVERRIDES = {"size", "iou_aware", "one_to_many", "proposals", "fine"}


@dataclass
class TrainingSetup[S: Options]:
    model: DABDETR  # already on the device
    settings: S
    device_config: DeviceConfig
    train_set: Split
    val_set: Split
    resume_checkpoint: Checkpoint | None  # last.pt of the run that is being resumed
    test_set: Split | None = None  # with --split test: evaluated once, after the last epoch


# ---- Settings ----


def read_command_checkpoint(command: Command, model_class: type[DABDETR]) -> Checkpoint | None:
    """Read the checkpoint that --resume or --weights names, and check it against `model_class`."""
    if command.mode == "resume":
        source = command.paths[0]
        checkpoint = read_run_checkpoint(source, model_class)
    elif source := command.cli_args.get("weights", ""):
        checkpoint = read_checkpoint(source, model_class)
    else:
        return None

    check_model_class(checkpoint, model_class)
    # A base class's tensors can fit a variant that computes something else with them.
    is_exact = model_class in BUILT_IN_CLASSES or checkpoint.class_name in (
        None,
        model_class.__name__,
    )
    if not is_exact and command.mode not in ("train", "demo"):
        raise InputError(
            f"{source} holds a {checkpoint.class_name}, not a {model_class.__name__}. "
            "With this class it can only be fine-tuned, with --coco and --weights."
        )
    return checkpoint


def resolve_options(
    command: Command, model_class: type[DABDETR], checkpoint: Checkpoint | None
) -> Options:
    """Return the options that are needed to read the dataset, before `resolve_settings` can run."""
    saved = checkpoint.state["settings"] if checkpoint and command.mode == "resume" else {}
    return build_dataclass(Options, model_class.preset | saved | command.cli_args)


def resolve_settings[S: Options](
    command: Command,
    model_class: type[DABDETR],
    checkpoint: Checkpoint | None,
    train_set: Split,
    settings_class: type[S],
) -> tuple[Config, S, list[str]]:
    """Return the run's config and settings, and messages that explain the automatic choices.

    Flags override the checkpoint, which overrides the preset. This function has no side effects.
    """
    cli_args = command.cli_args
    messages: list[str] = []
    if checkpoint and command.mode == "resume":
        saved = asdict(build_dataclass(model_class.config_class, checkpoint.config))
        saved |= asdict(build_dataclass(settings_class, checkpoint.state["settings"]))
        check_unchanged(cli_args, saved, RESUME_OVERRIDES)
        values = saved | cli_args
    else:
        inherited = get_inherited_values(checkpoint, cli_args) if checkpoint else {}
        is_demo = command.mode == "demo"
        values, messages = apply_preset(inherited | cli_args, is_demo, train_set, model_class)
        values |= apply_limits(values, cli_args, model_class)
        values["classes"] = tuple(train_set.classes)
        values["num_classes"] = len(train_set.classes)
        values["white"] = train_set.white

    config = build_dataclass(model_class.config_class, values)
    return config, build_dataclass(settings_class, values), messages


def get_inherited_values(checkpoint: Checkpoint, cli_args: SettingValues) -> SettingValues:
    """Return the fields of the checkpoint's config that a fine-tuning run keeps."""
    inherited = asdict(build_dataclass(Config, checkpoint.config)) | checkpoint.config

    # The preset chooses these again, for the new dataset. No tensor's shape depends on them.
    merged = inherited | cli_args
    is_published = not checkpoint.state
    if merged["proposals"]:
        del inherited["anchors"]
    if merged["fine"] and not is_published:
        del inherited["size"]
    check_unchanged(cli_args, inherited, FINE_TUNING_OVERRIDES)
    return inherited


def check_unchanged(
    cli_args: SettingValues, saved: SettingValues, overrides: Collection[str]
) -> None:
    for name, value in cli_args.items():
        if name in saved and name not in overrides and value != saved[name]:
            raise InputError(
                f"`{name}` must be {saved[name]!r}, as in the checkpoint, got {value!r}."
            )


# ---- Data ----


def read_splits(
    options: Options, both: bool = True, white: float = 0, masks: bool = False
) -> tuple[Split, Split]:
    """Call `read_dataset` with the paths and the split in `options`.

    For training (`both`), the test split is replaced by val, so that it cannot select best.pt.
    """
    label_directory = os.path.dirname(options.train_json or options.val_json)
    dataset_root = options.coco or label_directory or options.images
    if both and options.split == "test":
        options = replace(options, split="val", val_json="")  # --val-json names the test labels
    paths = options.train_json, options.val_json, options.images
    return read_dataset(dataset_root, options.split, both, *paths, white, masks)


def check_test_split(test_set: Split, train_set: Split, val_set: Split) -> None:
    """The test split is read separately, so the reader may not have compared it with the others."""
    seen_keys = np.concatenate([compute_image_keys(train_set), compute_image_keys(val_set)])
    overlap = np.isin(compute_image_keys(test_set), seen_keys).sum()
    message = f"{overlap:,} of the {len(test_set):,} test images are training or validation images."
    if overlap == len(test_set):
        raise InputError(f"{message} Pass separate test labels, or omit --split test.")
    if overlap:
        log_message(f"Warning: {message}")


def write_demo_dataset(directory: Path) -> str:
    check_paths_absent([directory])
    if RANK == 0:
        draw_shapes(directory)
    return all_gather(os.path.abspath(directory))[0]  # also a barrier for the other processes


def log_new_classes(classes: Sequence[str], checkpoint_classes: Sequence[str]) -> None:
    new_classes = [name for name in classes if name not in checkpoint_classes]
    if new_classes:
        log_message(f"Classes that are not in the checkpoint: {', '.join(new_classes)}")


# ---- Model ----


def build_initial_model(
    model_class: type[DABDETR], config: Config, train_set: Split, checkpoint: Checkpoint | None
) -> DABDETR:
    """Build the model of a new run, with the weights of `checkpoint` if there is one."""
    model = built_for(model_class, config)(config)
    get_hooks(model_class).before_training(model, train_set)
    if not checkpoint:
        return model.load_imagenet() if config.imagenet else model

    # A backbone that --backbone-share 0 froze entirely is trainable again in a new run.
    frozen = checkpoint.frozen
    was_frozen = all(
        name.startswith(frozen) for name, _ in model.backbone.named_parameters("backbone")
    )
    if was_frozen:
        frozen = tuple(name for name in frozen if not name.startswith("backbone."))
    is_new = not model.backbone.state_dict(prefix="backbone.").keys() <= checkpoint.weights.keys()
    if config.imagenet and (is_new or was_frozen):
        model.load_imagenet()  # which freezes the layers that the recipe does not train

    loaded_keys = load_matching_weights(model, checkpoint)
    for name, parameter in model.named_parameters():
        if name in loaded_keys and name.startswith(frozen):
            parameter.requires_grad_(False)
    return model


def load_matching_weights(model: DABDETR, checkpoint: Checkpoint) -> set[str]:
    """Copy the tensors whose name and shape match, and per-class rows by class name.

    Return the keys that were loaded.
    """
    checkpoint_classes = list(checkpoint.config["classes"])
    log_new_classes(model.config.classes, checkpoint_classes)
    state = model.state_dict()
    per_class_keys = get_per_class_tensor_names(model)
    loaded_keys = set()
    for key, tensor in checkpoint.weights.items():
        if key in per_class_keys and state[key].shape[1:] == tensor.shape[1:]:
            for label, class_name in enumerate(model.config.classes):
                if class_name in checkpoint_classes:
                    state[key][label] = tensor[checkpoint_classes.index(class_name)]
            loaded_keys.add(key)
        elif key in state and state[key].shape == tensor.shape:
            state[key].copy_(tensor)
            loaded_keys.add(key)

    missing = [key for key in state if key not in loaded_keys]
    unused = [key for key in checkpoint.weights if key not in loaded_keys]
    # Without a class name, unused tensors are the only evidence of a different architecture.
    if checkpoint.class_name is None and set(unused) - {"centres", "sizes"}:
        raise InputError(
            f"The weights do not fit a {type(model).__name__}: {format_examples(unused)}"
        )
    if missing:
        log_message(f"{len(missing)} tensors are newly initialized: {format_examples(missing)}")
    if unused:
        log_message(f"{len(unused)} checkpoint tensors are not used: {format_examples(unused)}")
    return loaded_keys


# ---- The whole setup ----


def prepare_training[S: Options](
    command: Command,
    model_class: type[DABDETR],
    checkpoint: Checkpoint | None,
    options: Options,
    device_config: DeviceConfig,
    settings_class: type[S],
) -> TrainingSetup[S]:
    resume_checkpoint = checkpoint if command.mode == "resume" else None
    hooks = get_hooks(model_class)
    output_directory = Path(options.out)
    if not resume_checkpoint:
        check_training_directory(output_directory, hooks.output_files)
    if command.mode == "demo" and not command.cli_args.keys() & DATA_OPTIONS:
        options = replace(options, coco=write_demo_dataset(output_directory / "shapes"))

    white = resume_checkpoint.config.get("white", 0) if resume_checkpoint else 0
    train_set, val_set = read_splits(options, white=white, masks=hooks.needs_masks)
    if not any(record.has_boxes() for record in train_set.records):
        raise InputError(
            "Found no training images with boxes. Pass their labels with --train-json."
        )
    if not val_set.is_annotated:
        raise InputError("The validation split has no annotations, so it cannot select best.pt.")
    test_set = None
    if options.split == "test":
        _, test_set = read_splits(options, False, train_set.white, hooks.needs_masks)
        check_test_split(test_set, train_set, val_set)
    log_dataset_summary(train_set, val_set)

    config, settings, messages = resolve_settings(
        command, model_class, checkpoint, train_set, settings_class
    )
    settings = replace(settings, coco=options.coco, out=options.out)
    for message in messages:
        log_message(message)
    max_box_count = max(train_set.get_max_box_count(), val_set.get_max_box_count())
    query_count = config.anchors * max(config.patterns, 1)
    if max_box_count > query_count:
        log_message(
            f"Warning: an image has {max_box_count} boxes, but the model has {query_count} "
            "queries. Increase --anchors to detect them all."
        )

    if resume_checkpoint:
        model = load(resume_checkpoint, model_class)
    else:
        torch.manual_seed(settings.seed)
        model = build_initial_model(model_class, config, train_set, checkpoint)
    if getattr(settings, "backbone_share", None) == 0:
        model.backbone.requires_grad_(False)
    for line in format_paper_differences(model, settings):
        log_message(line)

    write_dataset_report(output_directory, train_set.report)
    model = device_config.prepare(model)
    return TrainingSetup(
        model, settings, device_config, train_set, val_set, resume_checkpoint, test_set
    )
